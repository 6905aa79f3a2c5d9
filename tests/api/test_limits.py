"""What is over a limit is refused by name, in a process that has too little memory to try it first."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from tests.composites import composite, op, tensor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")

# The cap is what the imports took and 768 MiB more. A syntax tree of a million statements takes more.
CAPPED = """
import json, resource, sys, time
from autotile import Error, pack, unroll
from autotile.graph.readers.source import load_graph
from autotile.frontends.source import load_kernel

cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (768 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
readers = {
    "kernel": lambda path: load_kernel(path, {}),
    "graph": load_graph,
    "plan": lambda path: unroll("softmax", plan=path),
    "buffers": lambda path: pack(path, 64),
}
for reader, path in json.load(sys.stdin):
    start = time.process_time()
    try:
        readers[reader](path)
        said = "it was read"
    except Exception as error:
        said = str(error) if isinstance(error, Error) else f"crashed with {type(error)}"
    print(json.dumps([said[:1000], time.process_time() - start]), flush=True)
"""
PRIMES = [997, 991, 983, 977, 971, 967, 953, 947, 941, 937, 929, 919, 911, 907, 887, 883, 881, 877, 863, 859]
TOO_LARGE = "over the limit of 64 MiB"


def nest(body, size="1000"):
    return f"N = {size}\ndef f(X: f32[N], Y: f32[N]):\n for i in range(N):\n  {body}\n"


def loops(count):
    heads = "".join(f"{' ' * (k + 1)}for i{k} in range(2):\n" for k in range(count))
    return f"def f(Y: f32):\n{heads}{' ' * (count + 1)}Y += 1\n"


def chain(kind, count, shapes):
    values = [tensor(f"t{k}", shapes[k % len(shapes)]) for k in range(count + 1)]
    return json.dumps(composite(values[:1], [op(kind, [values[k]], values[k + 1]) for k in range(count)]))


# The reader, what makes the file, and the words of the refusal. A number is the size of a file of zeros.
CASES = {
    **{f"large {own}": (own, lambda: 1 << 32, TOO_LARGE) for own in ("kernel", "graph", "plan", "buffers")},
    **{f"deep {own}": (own, lambda: '{"a":[' * 10**6, "nested too deeply") for own in ("kernel", "graph", "plan")},
    **{f"digits {own}": (own, lambda: f"[{'9' * 10**7}]", "limit of 4,300 digits") for own in ("kernel", "plan")},
    "gzip": ("graph", lambda: gzip.compress(b" " * (16 << 20)) * 256, TOO_LARGE),
    "statements": ("kernel", lambda: nest("Y[i] = X[i]\n  " * 1_000_000), "limit of 10,000 statements"),
    "statements in a line": ("kernel", lambda: nest("Y[i] += 1;" * 1_000_000), "limit of 10,000 statements"),
    "ops": ("kernel", lambda: chain("Neg", 10_001, [[8]]), "limit of 10,000 statements"),
    "17 loops": ("kernel", lambda: loops(17), "limit of 16"),
    "1000 loops": ("kernel", lambda: loops(1000), "limit of 16"),
    "extent": ("kernel", lambda: nest("Y[i] = 0", "2 ** 40 + 1"), "limit is 2^40"),
    "loop": ("kernel", lambda: nest("for j in range(1 << 41): Y[i] += 1"), "limit of 2^40"),
    "shape": ("kernel", lambda: chain("Neg", 1, [[10**400]]), "limit of 2^40"),
    "size of a buffer": ("buffers", lambda: f"lower,upper,size\n0,1,{2**41}", "limit of 2^40"),
    "sum": ("kernel", lambda: nest("Y[i] = X[i]" + " + 1" * 201), "limit of 200"),
    "long sum": ("kernel", lambda: nest("Y[i] = X[i]" + "+1" * 3_000_000), "limit of 200"),
    "signs": ("kernel", lambda: nest("Y[i] = " + "-" * 30_000 + "1"), "limit of 200"),
    "brackets": ("kernel", lambda: nest("Y[i] = " + "(" * 10**6), "limit of 200"),
    "views": ("kernel", lambda: chain("Reshape", 2000, [[8], [8, 1]]), "limit of 200"),
    "power": ("kernel", lambda: nest("Y[i] = 9 ** 9 ** 9"), "limit of 128 bits"),
    "power as a size": ("kernel", lambda: nest("Y[i] = 0", "(-9) ** 9 ** 9"), "limit of 128 bits"),
    "shift": ("kernel", lambda: nest("Y[i] = 0", "1 << 10 ** 9"), "limit of 128 bits"),
    "decimal": ("kernel", lambda: nest("Y[i] = " + "9" * 10**6), "limit of 128 bits"),
    "hexadecimal": ("kernel", lambda: nest("Y[i] = i & 0x" + "f" * 10**6), "limit of 128 bits"),
    "coefficient": ("kernel", lambda: nest("Y[i] = X[i" + " * 2**127" * 150 + "]"), "limit of 128 bits"),
    "divisor": ("kernel", lambda: nest("Y[i] = X[i" + " // 2**127" * 150 + "]"), "limit of 128 bits"),
    "remainders": ("kernel", lambda: nest(f"Y[i] = X[i % {' % '.join(map(str, PRIMES))}]"), "limit of 10,000 terms"),
    "conditions": (
        "kernel",
        lambda: nest(f"for j in range(N):\n   if {' and '.join(f'i % {p} != j' for p in PRIMES)}: Y[i] = 1"),
        "limit of 1,000,000 steps",
    ),
    "operations": ("graph", lambda: '{"tensors": [], "ops": [' + "{}," * 2_000_000 + "{}]}", "limit of 2,000,000"),
    "case_Nodes.csv": ("graph", lambda: "Id,Op,Pipe,Cycles,Bufs\n" + "1,A,V,1,\n" * 2_000_001, "limit of 2,000,000"),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "case_Edges.csv").write_text("StartNodeId,EndNodeId\n")
    for name, (_, make, _) in CASES.items():
        with (folder / name).open("wb") as stream:
            if isinstance(data := make(), int):
                stream.truncate(data)
            else:
                stream.write(data if isinstance(data, bytes) else data.encode())
    jobs = json.dumps([(reader, str(folder / name)) for name, (reader, _, _) in CASES.items()])
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], input=jobs, capture_output=True, text=True, timeout=300, env=environment
    )
    for name in CASES:
        (folder / name).unlink()
    assert (done.returncode, done.stderr) == (0, "")
    return dict(zip(CASES, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_at_once_and_by_name(name, answers):
    said, seconds = answers[name]
    assert CASES[name][2] in said and f"/{name}:" in said
    assert seconds < 30
