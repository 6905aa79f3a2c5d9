"""Seeded random kernels of the families that people write for NPUs, at small sizes or at real ones."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence

FLOATS = ["f16", "f32", "bf16"]


class Draw(random.Random):
    def __init__(self, seed: int, small: bool) -> None:
        super().__init__(seed)
        self.small = small

    def size(self, least: int, most: int) -> int:
        """Round or odd, and evenly spread on a log scale."""
        if self.small:
            return self.randint(min(least, 17), min(most, 70))
        size = round(least * (most / least) ** self.random())
        return max(self.choice([size, 1 << size.bit_length() - 1, size // 64 * 64]), least)

    def value(self, operands: Sequence[str], depth: int) -> str:
        """An expression in f32 that stays finite."""
        if not depth:
            return f"f32({self.choice(operands)})"
        a, b = self.value(operands, depth - 1), self.value(operands, self.randrange(depth))
        binary = [f"({a} + {b})", f"({a} - {b})", f"({a} * {b})", f"({a} * 0.5 + {b})", f"max({a}, {b})"]
        unary = [f"max({a}, 0)", f"exp(-abs({a}))", f"(1 / (1 + exp(-{a})))", f"sqrt(abs({a}))", f"tanh({a})"]
        rare = [f"erf({a})", f"({a} if {b} > 0.3 else {a} * 0.1)", f"log(abs({a}) + 1)", f"sin({a})"]
        return self.choice([*binary, *binary, *unary, *rare, f"({a} / (abs({b}) + 1))", f"rsqrt({a} * {a} + 1)"])


def nest(tensors: Sequence[str], loops: Mapping[str, int], *body: str) -> str:
    lines = [f"def kernel({', '.join(tensors)}):"]
    lines += [f"{' ' * depth}for {name} in range({extent}):" for depth, (name, extent) in enumerate(loops.items(), 1)]
    return "\n".join([*lines, *(" " * (len(loops) + 1) + line for line in body)]) + "\n"


def elementwise(draw: Draw) -> str:
    r, c, t = draw.size(8, 20000), draw.size(8, 16000), draw.choice(FLOATS)
    tensors = [f"X: {t}[{r}, {c}]", f"Z: {draw.choice(FLOATS)}[{r}, {c}]", f"G: {t}[{c}]", f"S: f32[{r}]"]
    value = draw.value(["X[r, c]", "X[r, c]", "Z[r, c]", "G[c]", "S[r]"], draw.randint(1, 3))
    return nest([*tensors, f"Y: {t}[{r}, {c}]"], {"r": r, "c": c}, f"Y[r, c] = f32(X[r, c]) * {value}")


def flat(draw: Draw) -> str:
    n, t = draw.size(1000, 10**8), draw.choice(FLOATS)
    value = draw.value(["X[i]", "Z[i]"], draw.randint(1, 3))
    return nest([f"X: {t}[{n}]", f"Z: {t}[{n}]", "a: f32", f"Y: {t}[{n}]"], {"i": n}, f"Y[i] = a * {value}")


def batched(draw: Draw) -> str:
    b, h, c, t = draw.size(2, 512), draw.size(3, 200), draw.size(3, 600), draw.choice(FLOATS)
    value = draw.value(["X[b, h, c]", "G[h]", "W[b, c]"], 2)
    tensors = [f"X: {t}[{b}, {h}, {c}]", f"G: f32[{h}]", f"W: {t}[{b}, {c}]", f"Y: {t}[{b}, {h}, {c}]"]
    return nest(tensors, {"b": b, "h": h, "c": c}, f"Y[b, h, c] = X[b, h, c] + {value}")


def norm(draw: Draw) -> str:
    r, c, t = draw.size(4, 20000), draw.size(16, 12000), draw.choice(FLOATS)
    tensors, each = [f"X: {t}[{r}, {c}]", f"G: {t}[{c}]", f"Y: {t}[{r}, {c}]"], f"for c in range({c}):"
    x = "f32(X[r, c])"
    softmax = ["top: f32 = -inf", each, f" top = max(top, {x})", "s: f32 = 0", each, f" s += exp({x} - top)"]
    mean = ["m: f32 = 0", each, f" m += {x}", "s: f32 = 0", each, f" s += ({x} - m / {c}) * ({x} - m / {c})"]
    body, result = draw.choice(
        [
            (softmax, f"exp({x} - top) / s"),
            (softmax, f"{x} - top - log(s)"),
            (mean, f"({x} - m / {c}) * rsqrt(s / {c} + 1e-5) * G[c]"),
            (["s: f32 = 0", each, f" s += {x} * {x}"], f"{x} * rsqrt(s / {c} + 1e-6) * G[c]"),
        ]
    )
    return nest(tensors, {"r": r}, *body, each, f" Y[r, c] = {result}")


def reduction(draw: Draw) -> str:
    r, c, t = draw.size(4, 50000), draw.size(4, 30000), draw.choice(FLOATS)
    (kept, n), (folded, m) = draw.sample([("r", r), ("c", c)], 2)
    term = draw.value(["X[r, c]"], draw.randint(0, 2))
    start, update = draw.choice([("0", f"Y[{kept}] + {term}")] * 2 + [("-inf", f"max(Y[{kept}], {term})")])
    body = f"Y[{kept}] = {start}", f"for {folded} in range({m}):", f" Y[{kept}] = {update}"
    return nest([f"X: {t}[{r}, {c}]", f"Y: f32[{n}]"], {kept: n}, *body)


def quantise(draw: Draw) -> str:
    r, c, t = draw.size(4, 8000), draw.size(32, 8000), draw.choice(FLOATS)
    each = f"for c in range({c}):"
    body = ["top: f32 = 1e-4", each, " top = max(top, abs(f32(X[r, c])))", "S[r] = top / 127", each]
    tensors = [f"X: {t}[{r}, {c}]", f"Q: i8[{r}, {c}]", f"S: f32[{r}]"]
    if draw.random() < 0.5:
        return nest(tensors, {"r": r}, *body, " Q[r, c] = i8(round(f32(X[r, c]) * (127 / top)))")
    return nest(tensors, {"r": r, "c": c}, "X[r, c] = f32(Q[r, c]) * S[r]")


def moved(draw: Draw) -> str:
    r, c, t = draw.size(8, 8000), draw.size(8, 4000), draw.choice(FLOATS)
    tensors, body = draw.choice(
        [
            ([f"Y: {t}[{c}, {r}]"], ["Y[c, r] = X[r, c] * 2"]),
            ([f"Y: {t}[{r}, {c}]"], ["Y[r, c] = f32(X[r, c]) + X[r + 1, c] + X[r, c + 1] + X[r + 2, c + 2]"]),
            ([f"Y: {t}[{r}, {2 * c}]"], ["Y[r, 2 * c] = X[r, c]", "Y[r, 2 * c + 1] = -X[r + 1, c]"]),
            ([f"Y: {t}[{r}, {c}]"], ["Y[r, c] = X[r, c] if c <= r else 0"]),
            ([f"Y: {t}[{r}, {c}]"], ["Y[r, c] = X[r - 1, c - 1] if r > 0 and c > 0 else 0"]),
            ([f"Y: {t}[{r}, {c}]"], ["if X[r, c] > 0:", " Y[r, c] = X[r, c]"]),
        ]
    )
    return nest([f"X: {t}[{r + 2}, {c + 2}]", *tensors], {"r": r, "c": c}, *body)


def indexed(draw: Draw) -> str:
    r, c, t = draw.size(8, 8000), draw.size(8, 8000), draw.choice(FLOATS)
    tensors = [f"X: {t}[{r}, {c}]", f"I: {draw.choice(['i32', 'i64'])}[{r}]", f"Y: {t}[{r}, {c}]"]
    body = draw.choice([["Y[r, c] = X[I[r], c] * 2"], ["if I[r] >= 0:", " Y[I[r], c] = X[r, c]"]])
    return nest(tensors, {"r": r, "c": c}, *body)


def recurrence(draw: Draw) -> str:
    r, c = draw.size(4, 2000), draw.size(8, 50000)
    return nest(
        [f"X: f32[{r}, {c}]", f"Y: f32[{r + 1}, {c}]"], {"t": r, "c": c}, "Y[t + 1, c] = 0.5 * Y[t, c] + X[t, c]"
    )


def product(draw: Draw) -> str:
    m, n, k, t = draw.size(1, 8192), draw.size(16, 8192), draw.size(16, 8192), draw.choice(["f16", "f16", "bf16", "i8"])
    wide, loops = "i32" if t == "i8" else "f32", {"b": draw.choice([1, 1, 3]), "m": m, "n": n}
    (left, a), (right, b) = (
        draw.choice([(f"{m}, {k}", "m, k")] * 3 + [(f"{k}, {m}", "k, m")]),
        draw.choice([(f"{k}, {n}", "k, n"), (f"{n}, {k}", "n, k")]),
    )
    result = draw.choice(["s", "s", "f32(s) + V[n]", draw.value(["s", "s", "V[n]", "R[b, m, n]"], 2) + " + s"])
    tensors = [f"A: {t}[3, {left}]", f"B: {t}[{right}]", f"V: f32[{n}]", f"R: f16[3, {m}, {n}]"]
    tensors.append(f"C: {wide if t == 'i8' and result == 's' else draw.choice(['f16', 'f32'])}[3, {m}, {n}]")
    body = f"s: {wide} = 0", f"for k in range({k}):", f" s += A[b, {a}] * B[{b}]", f"C[b, m, n] = {result}"
    return nest(tensors, loops, *body)


def attention(draw: Draw) -> str:
    h, s, t, d = draw.size(1, 32), draw.size(16, 4096), draw.size(16, 4096), draw.choice([32, 64, 128])
    h, d = (2, 32) if draw.small else (h, d)
    tensors = [f"Q: f16[{h}, {s}, {d}]", f"K: f16[{h}, {t}, {d}]", f"V: f16[{h}, {t}, {d}]", f"O: f16[{h}, {s}, {d}]"]
    keys, values = f"for j in range({t}):", f"for v in range({d}):"
    body = [f"s: f32[{t}]", "top: f32 = -inf", keys, " s[j] = 0", f" for d in range({d}):"]
    body += ["  s[j] += Q[h, i, d] * K[h, j, d]", " top = running_max(top, s[j])", "total: f32 = 0", f"acc: f32[{d}]"]
    body += [values, " acc[v] = 0", keys, " p: f32 = exp((s[j] - top) * 0.125)", " total += p", f" {values}"]
    body += ["  acc[v] += f16(p) * V[h, j, v]", values, " O[h, i, v] = f16(acc[v] / total)"]
    return nest(tensors, {"h": h, "i": s}, *body)


FAMILIES = [elementwise, flat, batched, norm, reduction, quantise, moved, indexed, recurrence, product, attention]
FAMILIES += [elementwise, norm, product, product]


def random_kernel(seed: int, small: bool = False) -> tuple[str, str]:
    """Return a family's name and a kernel. A seed gives the same family at both kinds of size."""
    family = FAMILIES[seed % len(FAMILIES)]
    return family.__name__, family(Draw(seed, small))
