"""The cycles of each shipped kernel's plan, beside those of its scheduled graph. All are modelled."""

from __future__ import annotations

import argparse
import statistics
import sys

from msgspec import structs

import autotile
from autotile.frontends.source import shipped_kernels
from autotile.graph.scheduling import EFFORT
from autotile.report.tables import table

TOLERANCE = 0.15
SMALLER = {
    "attention_backward": "attention_backward:H=24,S=256",
    "causal_attention": "causal_attention:H=6,S=1024",
    "window_attention": "window_attention:H=6,S=1024",
    "matmul_group_scaled": "matmul_group_scaled:M=1024,N=1024,G=8",
    "embedding_backward": "embedding_backward:T=1024",
    "flash_attention": "flash_attention:H=6,S=1024",
    "grouped": "grouped:M=2048,N=1024,K=1024",
    "swiglu_quant": "swiglu_quant:E=12,K=1024,N=1024",
}
MIXED = [
    "matmul_bias_gelu:M=512,N=1024,K=512",
    "matmul_bias_gelu",
    "w4a8:M=128,N=1024,K=1024",
    "w4a8",
    "grouped:M=512,N=512,K=512",
    "grouped:M=2048,N=1024,K=1024",
    "decode",
    "decode:P=8192",
    "flash_attention:H=2,S=512",
    "flash_attention:H=6,S=1024",
    "flash_attention:H=3,S=4096",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="each as NAME or NAME:SIZE=N,SIZE=N. By default, all that ship")
    parser.add_argument("-t", "--target", default=None)
    parser.add_argument("--effort", type=int, default=EFFORT, help="of the scheduler")
    parser.add_argument("--mixed", action="store_true", help="pin mixed bands. By default, the kernels that have one")
    options = parser.parse_args()

    rows, ratios = [], []
    for case in options.kernels or (MIXED if options.mixed else [SMALLER.get(n, n) for n in shipped_kernels()]):
        name, _, settings = case.partition(":")
        sizes = {size: int(value) for size, value in (pair.split("=") for pair in settings.split(",") if pair)}
        try:
            plan = autotile.tile(name, options.target, sizes=sizes, mixed=options.mixed or None)
        except autotile.Error as error:
            print(f"{case}: {error}", file=sys.stderr)
            continue
        graph = autotile.unroll(name, options.target, plan=plan)
        free = autotile.schedule(graph, options.target, effort=options.effort)
        fixed = autotile.schedule(structs.replace(graph, fixed_order=True), options.target, effort=1)
        ratios.append((free.cycles / plan.cycles, fixed.cycles / plan.cycles))
        rows.append([case, len(graph.ops), plan.cycles, free.cycles, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    print("\n".join(table(["kernel", ">ops", ">analytic", ">scheduled", ">ratio", ">fixed order"], rows)))
    for order, column in zip(["scheduled", "fixed order"], zip(*ratios, strict=True), strict=False):
        within, mean = sum(abs(ratio - 1) <= TOLERANCE for ratio in column), statistics.geometric_mean(column)
        print(f"{order}: {within} of {len(column)} within {TOLERANCE:.0%}; geometric mean {mean:.2f}")


if __name__ == "__main__":
    main()
