"""One small valid file for each reader, and the call that reads it."""

import json
from pathlib import Path

from autotile.alloc.buffer_csv import read_csv
from autotile.api import planning as api
from autotile.files import read_text
from autotile.frontends.source import load_kernel
from autotile.graph.readers.source import load_graph
from autotile.targets.reader import load_target
from tests.composites import composite, const, op, tensor

STORED, MLIR = map(Path(__file__).with_name, ("stored", "mlir"))

NEST = '''\
"""Scales rows, and sums every other element."""
M, N = 8, 2 * 32  # the sizes

def scale(X: f16[M, N], S: "f16[M]", Rows: i32[M], Y: f32[M]):
    t: f32
    for m in range(M):
        Y[m] = 0
        for n in range(0, min(N, 8 * m + 4), 2):
            t = X[Rows[m], n // 2] * S[m] + 0.5
            if n % 4 == 0 and m > 1:
                Y[m] += exp(t) if t < 3 else f32(-1)
'''

C = """\
#include <math.h>
#define M 8
#define AT(m, n) X[m][(n) / 2] /* every element twice */
typedef float real;

void scale(int n, const real X[M][32], int8_t *Rows, real Y[M]) {
#pragma scop
  for (int m = M - 1; m >= 0; m--) {
    real t = 0;
    for (int k = 0; k < 64 && k <= 8 * m; k += 2)
      if (k % 4 == 0 && Rows[m] > 1) t += fmaxf(AT(m, k), 0.5f);
    Y[m] = t < 3 ? t : (real)-1;
  }
#pragma endscop
}
"""

_X, _T = (tensor(name, [8, 32], "float32") for name in "xt")
_U, _V = tensor("u", [32, 8], "float32"), tensor("v", [4, 8, 8], "float32")
_W, _S, _Y = tensor("w", [4, 8, 8], "float32"), tensor("s", [2, 8, 8], "float32"), tensor("y", [2, 8], "float32")
COMPOSITE = composite(
    [_X],
    [
        op("Mul", [_X, const(0.5)], _T),
        op("Transpose", [_T], _U, perm=[1, 0]),
        op("Reshape", [_U], _V),
        op("BatchMatMul", [_V, _V], _W, transpose_a=False, transpose_b=True),
        op("StridedSlice", [_W], _S, begin=[0], end=[4], strides=[2]),
        op("ReduceSum", [_S], _Y, axis=[1]),
    ],
    [_Y],
)

CONTEST = {
    "Nodes": [
        {"Id": 0, "Op": "ALLOC", "BufId": 0, "Size": 512, "Type": "UB"},
        {"Id": 1, "Op": "COPY_IN", "Pipe": "MTE2", "Cycles": 1500, "Bufs": [0]},
        {"Id": 2, "Op": "FREE", "BufId": 0, "Size": 512, "Type": "UB"},
    ],
    "Edges": [[0, 1], [1, 2]],
}

# By the name of the file.
TEXTS = {
    "kernel.nest": NEST,
    "kernel.c": C,
    "affine.mlir": (MLIR / "bounds.mlir").read_text().replace("%n: index, ", "").replace("%n", "%i"),
    "linalg.mlir": (MLIR / "dense.mlir").read_text().replace("?x12", "23x12"),
    "composite.json": json.dumps(COMPOSITE, indent=1),
    "plan.json": (STORED / "strided.json").read_text(),
    "graph.json": (STORED / "graph-1.json").read_text(),
    "contest.json": json.dumps(CONTEST, indent=1),
    "case_Nodes.csv": "Id,Op,BufId,Size,Type,Pipe,Cycles,Bufs\n0,ALLOC,0,512,UB,,,\n1,COPY_IN,,,,MTE2,1500,0\n"
    "2,FREE,0,512,UB,,,\n",
    "case_Edges.csv": "StartNodeId,EndNodeId\n0,1\n1,2\n",
    "buffers.csv": 'id,lower,upper,size,alignment,offset,gaps\n"a, b",0,9,4096,32,,2-4 6-7@0:64\nc,1,9,2048,,64,\n',
    "target.toml": 'base = "ascend910b"\nname = "mine"\n\n[memory.UB]\nbytes = "184 KiB"\nreserved = [[0, 8192]]\n',
}


def read(folder, name, data):
    """Saves the data under the name of a sample, and reads it as that sample is read."""
    for other in ("case_Nodes.csv", "case_Edges.csv") if name.startswith("case") else ():
        (folder / other).write_text(TEXTS[other])
    path = folder / name
    path.write_bytes(data if isinstance(data, bytes) else data.encode(errors="surrogatepass"))
    match name:
        case "kernel.nest" | "kernel.c" | "affine.mlir" | "linalg.mlir" | "composite.json":
            return load_kernel(path, {})
        case "plan.json":
            return api.stored_plan(STORED / "strided.nest", None, None, path).plans[0]
        case "buffers.csv":
            return read_csv(read_text(path), str(path)).buffers[:2]
        case "target.toml":
            return load_target(path)
    return load_graph(path)
