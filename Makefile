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

BENCHMARKS := planning 'against 24f2425 --targets' ilp production spellings twins scaling hard_kernels simulation \
	graph_scaling agreement program_cycles tiling_functions sweeping

# All run, even after one has missed a target.
bench: .venv/installed
	@for each in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$each || missed="$$missed $${each%% *}"; done; \
		test -z "$$missed" || { echo "missed a target:$$missed"; exit 1; }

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
