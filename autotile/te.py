"""Build a kernel from tensor expressions, as in TVM and AKG.

>>> from autotile import te
>>> A = te.placeholder((512, 256), "float16", name="A")
>>> B = te.placeholder((256, 128), "float16", name="B")
>>> k = te.reduce_axis((0, 256), name="k")
>>> C = te.compute((512, 128), lambda m, n: te.sum(A[m, k] * B[k, n], axis=k), name="C")

Pass the output, or a list of outputs, to `autotile.tile`.
"""

from autotile.frontends.te.expressions import *  # noqa: F403
from autotile.frontends.te.expressions import __all__ as __all__
