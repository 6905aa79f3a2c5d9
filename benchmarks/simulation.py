"""The simulator on a 1024^3 matmul, beside NumPy's own float32 product. Exits 1 if a target is missed."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

from autotile.api import planning as api
from autotile.check.execution import execute
from autotile.options.keywords import space_of
from autotile.pipeline import lower
from autotile.search.plans import best_plans
from benchmarks.timing import fastest

_NUMPY = """import sys, numpy as np
arrays = np.load(sys.argv[1])
np.savez(sys.argv[2], C=arrays["A"].astype("f4") @ arrays["B"].astype("f4"))"""


def main() -> None:
    generator = np.random.default_rng(0)
    arrays = {name: generator.normal(size=(1024, 1024)).astype(np.float16) for name in "AB"}
    a, b = (array.astype(np.float32) for array in arrays.values())
    missed = False
    for target in ("ascend910b", "ascend910"):
        planning = api.planning("matmul", target, None, space_of(), "cycles", "auto", 1)
        program = lower(planning, best_plans(planning, 1)[0])
        product, simulated = fastest([partial(np.matmul, a, b), partial(execute, program, arrays)], 5)

        tracemalloc.start()
        result = execute(program, arrays)["C"]
        tensors = result.nbytes + sum(array.nbytes for array in arrays.values())
        memory = (tracemalloc.get_traced_memory()[1] + tensors - result.nbytes) / tensors
        tracemalloc.stop()
        np.testing.assert_allclose(result, a @ b, atol=1e-2)

        with tempfile.TemporaryDirectory() as folder:
            inputs, outputs = str(Path(folder, "i.npz")), str(Path(folder, "o.npz"))
            np.savez(inputs, A=arrays["A"], B=arrays["B"])
            ours = ["-m", "autotile", "run", "matmul", "-t", target, "--inputs", inputs, "--outputs", outputs]
            commands = (["-c", _NUMPY, inputs, outputs], ours)
            bare, cold = fastest([partial(subprocess.run, [sys.executable, *c], check=True) for c in commands], 3)
        print(
            f"{target}: NumPy {product * 1e3:.0f} ms, simulator {simulated * 1e3:.0f} ms: {simulated / product:.1f}x"
            f" (target 30); as commands {bare * 1e3:.0f} and {cold * 1e3:.0f} ms;"
            f" memory {memory:.1f}x the tensors (target 4)"
        )
        missed |= simulated > 30 * product or memory > 4
    sys.exit(missed)


if __name__ == "__main__":
    main()
