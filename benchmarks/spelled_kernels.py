"""Families of ordinary kernels. Each is one computation, written in several ways."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Pick = Callable[[Sequence[int]], int]
Family = Callable[[Pick], tuple[dict[str, int], dict[str, str]]]  # sizes, and each spelling by name

SHORT, MEDIUM, LONG = (2, 3, 5, 8, 12), (20, 49, 64, 100, 128, 200), (320, 512, 1000, 1536, 3072)


def nest(parameters: str, *blocks: Any) -> str:
    """A block is a line, or a tuple of loops such as "r:8 c:16" and the blocks within them."""

    def lines(block: Any, depth: int) -> list[str]:
        if isinstance(block, str):
            return [" " * depth + block]
        heads = [f"{' ' * k}for {loop.replace(':', ' in range(')}):" for k, loop in enumerate(block[0].split(), depth)]
        return heads + [line for inner in block[1:] for line in lines(inner, depth + len(heads))]

    return "\n".join([f"def kernel({parameters}):", *(line for block in blocks for line in lines(block, 1))]) + "\n"


def with_sizes(sizes: dict[str, int], text: str) -> str:
    return "".join(f"{name} = {size}\n" for name, size in sizes.items()) + text


def bias_add(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    rows, flat = "X: f16[R, C], B: f16[C], Y: f16[R, C]", "X: f16[R * C], B: f16[C], Y: f16[R * C]"
    return {"R": pick(MEDIUM + LONG), "C": pick(MEDIUM + LONG)}, {
        "rows": nest(rows, ("r:R c:C", "Y[r, c] = X[r, c] + B[c]")),
        "remainder": nest(flat, ("i:R*C", "Y[i] = X[i] + B[i % C]")),
        "quotient": nest(rows, ("i:R*C", "Y[i // C, i % C] = X[i // C, i % C] + B[i % C]")),
    }


def split_heads(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    flat = "X: f16[T * H * D], Y: f16[H * T * D]"
    return {"T": pick(MEDIUM + LONG), "H": pick(SHORT), "D": pick((64, 80, 128))}, {
        "axes": nest("X: f16[T, H, D], Y: f16[H, T, D]", ("h:H t:T d:D", "Y[h, t, d] = X[t, h, d]")),
        "strides": nest(flat, ("t:T h:H d:D", "Y[(h * T + t) * D + d] = X[(t * H + h) * D + d]")),
        "digits": nest(flat, ("i:H*T*D", "Y[i] = X[i // D % T * H * D + i // (T * D) * D + i % D]")),
    }


def moving_average(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, step = "X: f32[T, D], Y: f32[T, D]", "Y[t, d] = 0.5 * {} + X[t, d]"
    carried = "s = 0.5 * s + X[t, d]", "Y[t, d] = s"
    return {"T": pick(MEDIUM + LONG), "D": pick(MEDIUM + LONG)}, {
        "first row": nest(tensors, ("d:D", "Y[0, d] = X[0, d]"), ("t:1,T d:D", step.format("Y[t - 1, d]"))),
        "select": nest(tensors, ("t:T d:D", step.format("(Y[t - 1, d] if t > 0 else 0)"))),
        "scalar": nest(tensors, ("d:D", "s: f32 = 0", ("t:T", *carried))),
    }


def rms_norm(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, square = "X: f32[R, C], G: f32[C], Y: f32[R, C]", "X[r, c] * X[r, c]"
    scale = "Y[r, c] = X[r, c] * rsqrt({} / C + 1) * G[c]"
    sums = "r:R", "s[r] = 0", ("c:C", f"s[r] += {square}")
    squares = ("c:C", f"q[c] = {square}"), "s: f32 = 0", ("c:C", "s += q[c]")
    return {"R": pick(MEDIUM + LONG), "C": pick(MEDIUM + LONG)}, {
        "scalar": nest(tensors, ("r:R", "s: f32 = 0", ("c:C", f"s += {square}"), ("c:C", scale.format("s")))),
        "two passes": nest(tensors, "s: f32[R]", sums, ("r:R c:C", scale.format("s[r]"))),
        "scratch": nest(tensors, "q: f32[C]", ("r:R", *squares, ("c:C", scale.format("s")))),
    }


def residual_product(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, loops, term = "A: f16[M, K], B: f16[K, N], R: f32[M, N], C: f32[M, N]", "m:M n:N", "A[m, k] * B[k, n]"
    scalar, in_place = ("k:K", f"s += {term}"), ("k:K", f"C[m, n] += {term}")
    return {"M": pick(MEDIUM + LONG), "N": pick(MEDIUM + LONG), "K": pick(MEDIUM + LONG)}, {
        "added after": nest(tensors, (loops, "s: f32 = 0", scalar, "C[m, n] = s + R[m, n]")),
        "starts the sum": nest(tensors, (loops, "s: f32 = R[m, n]", scalar, "C[m, n] = s")),
        "in the output": nest(tensors, (loops, "C[m, n] = R[m, n]", in_place)),
        "two passes": nest(tensors, (loops, "C[m, n] = 0", in_place), (loops, "C[m, n] += R[m, n]")),
    }


def triangular_product(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, add = "L: f16[S, S], V: f16[S, D], O: f32[S, D]", "O[i, v] += L[i, j] * V[j, v]"
    ways = {"bounds": ("j:i+1", add), "if": ("j:S", f"if j <= i: {add}"), "select": ("j:S", f"{add} if j <= i else 0")}
    return {"S": pick(LONG), "D": pick(MEDIUM + LONG)}, {
        name: nest(tensors, "assert finite(V)", ("i:S v:D", "O[i, v] = 0", sums)) for name, sums in ways.items()
    }


def causal_attention(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    def text(keys: str, maximum: str, *scores: Any) -> str:
        first = "s: f32[S]", "top: f32 = -inf", (keys, *scores, f"top = {maximum}(top, s[j])")
        starts = "total: f32 = 0", "acc: f32[D]", ("v:D", "acc[v] = 0")
        sums = keys, "p: f32 = exp(s[j] - top)", "total += p", ("v:D", "acc[v] += f16(p) * V[h, j, v]")
        body = *first, *starts, sums, ("v:D", "O[h, i, v] = f16(acc[v] / total)")
        return nest(", ".join(f"{name}: f16[H, S, D]" for name in "QKVO"), "assert finite(V)", ("h:H i:S", *body))

    scores = "s[j] = 0", ("d:D", "s[j] += Q[h, i, d] * K[h, j, d]")
    masked = "dot: f32 = 0", ("d:D", "dot += Q[h, i, d] * K[h, j, d]"), "s[j] = dot if j <= i else -inf"
    return {"H": pick(SHORT), "S": pick(LONG), "D": pick((64, 128))}, {
        "bounds": text("j:i+1", "running_max", *scores),
        "mask": text("j:S", "running_max", *masked),
        "mask, plain max": text("j:S", "max", *masked),
    }


def recurrent_layer(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors = "X: f16[T, B, N], W: f16[N, N], Y: f16[T + 1, B, N]"
    step = "n:N", "s: f32 = 0", ("k:N", "s += Y[t, b, k] * W[n, k]"), "Y[t + 1, b, n] = f16(tanh(s / 4 + X[t, b, n]))"
    return {"T": pick(MEDIUM), "B": pick(MEDIUM + LONG), "N": pick(MEDIUM)}, {
        "time outside": nest(tensors, ("t:T b:B", step)),
        "batch outside": nest(tensors, ("b:B t:T", step)),
    }


def two_streams(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors = "X: f16[M + 9, C], Y: f16[M + 9, C], U: f16[M, C], V: f16[M, C]"
    longer, shorter = "Y[r, c] = exp(X[r, c])", "V[r, c] = U[r, c] * 3"
    return {"M": pick(MEDIUM + LONG), "C": pick(MEDIUM + LONG)}, {
        "longer first": nest(tensors, ("r:M+9 c:C", longer), ("r:M c:C", shorter)),
        "shorter first": nest(tensors, ("q:M d:C", shorter.replace("r, c", "q, d")), ("r:M+9 c:C", longer)),
    }


def decode_scores(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    vector, row = "Q: f16[H, D], K: f16[H, S, D], O: f32[H, S]", "Q: f16[H, 1, D], K: f16[H, S, D], O: f32[H, 1, S]"
    return {"H": pick(SHORT + MEDIUM), "S": pick(MEDIUM + LONG), "D": pick((64, 128))}, {
        "vector": nest(vector, ("h:H j:S", "O[h, j] = 0", ("d:D", "O[h, j] += Q[h, d] * K[h, j, d]"))),
        "one row": nest(row, ("h:H i:1 j:S", "O[h, i, j] = 0", ("d:D", "O[h, i, j] += Q[h, i, d] * K[h, j, d]"))),
        "scalar": nest(vector, ("h:H j:S", "s: f32 = 0", ("d:D", "s += K[h, j, d] * Q[h, d]"), "O[h, j] = s")),
    }


def column_maximum(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, step = "X: f32[R, C], Y: f32[C]", "Y[c] = max(Y[c], X[r, c])"
    return {"R": pick(MEDIUM + LONG), "C": pick(SHORT + MEDIUM + LONG)}, {
        "columns": nest(tensors, ("c:C", "Y[c] = -inf", ("r:R", step))),
        "rows": nest(tensors, ("c:C", "Y[c] = -inf"), ("r:R c:C", step)),
        "scalar": nest(tensors, ("c:C", "m: f32 = -inf", ("r:R", "m = max(m, X[r, c])"), "Y[c] = m")),
    }


def channel_scale(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, body = "X: f16[N, C, H, W], G: f16[C], Y: f16[N, C, H, W]", "Y[n, c, h, w] = X[n, c, h, w] * G[c]"
    return {"N": pick(SHORT), "C": pick(MEDIUM), "H": pick((7, 14, 28)), "W": pick((7, 14, 28))}, {
        "planes": nest(tensors, ("n:N c:C h:H w:W", body)),
        "channels inside": nest(tensors, ("n:N h:H w:W c:C", body)),
        "pixels": nest(tensors.replace("H, W", "H * W"), ("n:N c:C w:H*W", body.replace("h, ", ""))),
    }


def gated_layer(pick: Pick) -> tuple[dict[str, int], dict[str, str]]:
    tensors, gate = "X: f16[M, K], G: f16[N, K], U: f16[N, K], Y: f16[M, N]", "Y[m, n] = f16(max({0}, 0) * {1})"
    g, u = "{} += X[m, k] * G[n, k]", "{} += X[m, k] * U[n, k]"
    apart = [("m:M n:N", f"{at} = 0", ("k:K", add.format(at))) for at, add in (("g[m, n]", g), ("u[m, n]", u))]
    together = "g: f32 = 0", "u: f32 = 0", ("k:K", g.format("g"), u.format("u")), gate.format("g", "u")
    return {"M": pick(SHORT + MEDIUM + LONG), "N": pick(LONG), "K": pick(MEDIUM + LONG)}, {
        "one nest": nest(tensors, ("m:M n:N", *together)),
        "three nests": nest(
            tensors, "g: f32[M, N]", "u: f32[M, N]", *apart, ("m:M n:N", gate.format("g[m, n]", "u[m, n]"))
        ),
    }


FAMILIES: list[Family] = [bias_add, split_heads, moving_average, rms_norm, residual_product, triangular_product]
FAMILIES += [causal_attention, recurrent_layer, two_streams, decode_scores, column_maximum, channel_scale, gated_layer]
