"""The kernels that serving and training libraries tune, each beside a simpler twin that shows what it should cost."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import autotile
from autotile.report.tables import table
from benchmarks.spelled_kernels import nest
from benchmarks.spellings import ATTENTION


class Planned(NamedTuple):
    kernel: str
    sizes: dict[str, int] | None = None
    options: dict[str, Any] | None = None


class Row(NamedTuple):
    name: str
    kernel: Planned
    twin: Planned
    most: float
    target: str = "ascend910b"
    one_band: bool = False  # with only rings as workspace


def product(operand: str, total: str, result: str) -> Planned:
    parameters = f"A: {operand}[4096, 4096], B: {operand}[4096, 4096], C: {result}[4096, 4096]"
    body = f"a: {total} = 0", ("k:4096", "a += A[m, k] * B[k, n]"), "C[m, n] = a"
    return Planned(nest(parameters, ("m:4096 n:4096", *body)))


def maximum(rows: int, columns: int) -> Planned:
    body = "Y[t] = -inf", (f"v:{columns}", "Y[t] = max(Y[t], X[t, v])")
    return Planned(nest(f"X: f32[{rows}, {columns}], Y: f32[{rows}]", (f"t:{rows}", *body)))


def conv_state(slot: str) -> str:
    parameters = "X: bf16[128, 8192], W: bf16[4, 8192], Slot: i32[128], S: bf16[512, 3, 8192], Y: bf16[128, 8192]"
    taps = "a: f32 = f32(W[3, d]) * X[b, d]", ("w:3", f"a += W[w, d] * S[{slot}, w, d]")
    shift = ("w:2", f"S[{slot}, w, d] = S[{slot}, w + 1, d]"), f"S[{slot}, 2, d] = X[b, d]"
    return nest(parameters, ("b:128 d:8192", *taps, *shift, "Y[b, d] = a * sigmoid(a)"))


def latent_decode(cache: str, row: str) -> Planned:
    """DeepSeek's MLA: 128 heads share keys of 512 columns and 64 rotated ones, and the first are the values too."""
    parameters = f"Q: bf16[32, 128, 512], Qr: bf16[32, 128, 64], C: bf16[{cache}, 512], R: bf16[{cache}, 64], "
    parameters += "Table: i32[32, 32], Len: i32[32], O: bf16[32, 128, 512]"
    terms = ("d:512", f"s[j] += Q[b, h, d] * C[{row}, d]"), ("r:64", f"s[j] += Qr[b, h, r] * R[{row}, r]")
    scores = "j:ragged(Len[b])", "s[j] = 0", *terms, "top = running_max(top, s[j])"
    values = ("v:512", f"acc[v] += bf16(p) * C[{row}, v]")
    sums = "j:ragged(Len[b])", "p: f32 = exp((s[j] - top) * 0.07)", "total += p", values
    starts = "s: f32[4096]", "top: f32 = -inf", "total: f32 = 0", "acc: f32[512]", ("v:512", "acc[v] = 0")
    return Planned(nest(parameters, ("b:32 h:128", *starts, scores, sums, ("v:512", "O[b, h, v] = acc[v] / total"))))


INT8, TABLE = product("i8", "i32", "i32"), {"T": 8192, "V": 151936, "D": 4096}
PUT = nest("G: f32[8192, 4096], I: i32[8192], W: f32[151936, 4096]", ("t:8192 d:4096", "W[I[t], d] = G[t, d]"))
TOKENS = "Token: i32[65536], Count: i32[256]"
ROWS = [
    Row("fp8 matmul / int8", product("f8e4m3", "f32", "bf16"), INT8, 1.1, "ascend950"),
    Row("MXFP8 matmul / int8", Planned("matmul_mx"), INT8, 1.25, "ascend950", one_band=True),
    Row("group-scaled matmul / int8", Planned("matmul_group_scaled"), INT8, 3, "ascend950", one_band=True),
    Row(
        "embedding backward / a scatter",
        Planned("embedding_backward", TABLE),
        Planned(PUT, None, {"distinct": "I"}),
        2.5,
    ),
    Row(
        "histogram / compare and sum",
        Planned(nest(TOKENS, ("t:65536", "Count[Token[t]] += 1"))),
        Planned(nest(TOKENS, ("e:256 t:65536", "Count[e] += 1 if Token[t] == e else 0"))),
        1,
    ),
    Row(
        "conv state by slot / by row",
        Planned(conv_state("Slot[b]"), None, {"distinct": "Slot"}),
        Planned(conv_state("b")),
        1.5,
    ),
    Row("argmax of 64 rows / maximum", Planned("argmax"), maximum(64, 151936), 1.5),
    Row("argmax of 4 rows / maximum", Planned("argmax", {"T": 4, "V": 128256}), maximum(4, 128256), 1.5),
    Row("top 8 of 256 / argmax", Planned("top_k"), Planned("argmax", {"T": 4096, "V": 256}), 12),
    Row(
        "prefix sum / copy",
        Planned("cumsum"),
        Planned(nest("X: f32[64, 151936], Y: f32[64, 151936]", ("t:64 v:151936", "Y[t, v] = X[t, v]"))),
        8,
    ),
    Row(
        "attention backward / forward",
        Planned("attention_backward"),
        Planned(ATTENTION.format(keys="S")),
        3.5,
        one_band=True,
    ),
    Row(
        "paged MLA decode / contiguous",
        latent_decode("1024, 128", "Table[b, j // 128], j % 128"),
        latent_decode("32, 4096", "b, j"),
        1.15,
    ),
]


def measured(row: Row) -> tuple[int, int, bool]:
    """Return the cycles of the kernel and of its twin, and whether the target holds."""
    plan, twin = (autotile.tile(each.kernel, row.target, sizes=each.sizes, **each.options or {}) for each in row[1:3])
    rings = sum(ring.bytes * ring.copies * band.cores for band in plan.bands for ring in band.rings)
    fused = len(plan.bands) == 1 and plan.workspace_bytes == rings
    return plan.cycles, twin.cycles, plan.cycles <= row.most * twin.cycles and (fused or not row.one_band)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = [(row, *measured(row)) for row in ROWS]
    lines = [
        [row.name, row.target, cycles, twin, f"{cycles / twin:.2f}", f"{row.most:g}", "" if holds else "missed"]
        for row, cycles, twin, holds in results
    ]
    print("\n".join(table(["modelled cycles", "target", ">kernel", ">twin", ">ratio", ">at most", ""], lines)))
    if not all(holds for *_, holds in results):
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    main()
