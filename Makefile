PYTHON ?= python3
TRITON_PYTHON ?= python3.11
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile

# Packages are installed without bytecode. If none could be written, each process would compile them anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint triton bench peers

demo: .venv/installed
	$(BIN)/autotile tile matmul_cast -t ascend910

test: .venv/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-all:
	AUTOTILE_ALL=1 $(MAKE) test

lint: .venv/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

triton: .venv/installed .triton/installed

bench: .venv/installed
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.against 24f2425
	$(BIN)/python -m benchmarks.ilp
	$(BIN)/python -m benchmarks.production
	$(BIN)/python -m benchmarks.spellings
	$(BIN)/python -m benchmarks.twins
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.hard_kernels
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.graph_scaling
	$(BIN)/python -m benchmarks.agreement
	$(BIN)/python -m benchmarks.program_cycles
	$(BIN)/python -m benchmarks.tiling_functions
	$(BIN)/python -m benchmarks.sweeping

peers: .venv/installed
	$(BIN)/python -m benchmarks.peers $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[test]'
	$(BIN)/python -m compileall -q autotile
	touch $@

# The toolchain needs Python 3.11 and an older NumPy, so it has an environment of its own.
.triton/installed: pyproject.toml
	$(TRITON_PYTHON) -m venv .triton
	.triton/bin/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['triton'], sep='\n')" \
		| .triton/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement /dev/stdin
	touch $@

.venv/linters: .venv/installed
	$(INSTALL) --editable '.[lint]'
	touch $@
