"""Kernels over triangles and strips, with their masks written in several ways."""

from benchmarks.spelled_kernels import nest, with_sizes

# By name: the first key of row i, the one after its last, and the same as a condition.
SHAPES = {
    "causal": ("0", "i + 1", "j <= i"),
    "upper": ("i", "S", "j >= i"),
    "window": ("max(0, i - W + 1)", "i + 1", "i - W < j <= i"),
    "both sides": ("max(0, i - W)", "min(S, i + W + 1)", "abs(i - j) <= W"),
    "steep": ("0", "min(S, 2 * i + 1)", "j <= 2 * i"),
    "shallow": ("0", "i // 3 + 1", "3 * j <= i"),
    "falling": ("0", "S - i", "i + j < S"),
    "blocks": ("0", "min(S, i // W * W + W)", "j // W <= i // W"),
}
DENSE = ("0", "S", "j < S")


def _keys(shape, style):
    return f"j:{shape[0]},{shape[1]}".replace(" ", "") if style == "bounds" else "j:S"


def attention(shape, style, maximum="running_max", **sizes):
    """`style` is "bounds", or one of the ways to write a mask."""
    dot = "dot: f32 = 0", ("d:D", "dot += Q[h, i, d] * K[h, j, d]")
    scores = {
        "bounds": ["s[j] = 0", ("d:D", "s[j] += Q[h, i, d] * K[h, j, d]")],
        "select": [*dot, f"s[j] = dot if {shape[2]} else -inf"],
        "added": [*dot, f"s[j] = dot + (0 if {shape[2]} else -inf)"],
        "in place": ["s[j] = 0", ("d:D", "s[j] += Q[h, i, d] * K[h, j, d]"), f"s[j] = s[j] if {shape[2]} else -inf"],
        "else": [*dot, f"if {shape[2]}: s[j] = dot", "else: s[j] = -inf"],
        "after the sum": ["s[j] = 0", ("d:D", "s[j] += Q[h, i, d] * K[h, j, d]"), f"if not ({shape[2]}): s[j] = -inf"],
        "overwrite": [*dot, "s[j] = dot", f"if not ({shape[2]}): s[j] = -inf"],
    }[style]
    weights = "p: f32 = exp((s[j] - top) * 0.125)", "total += p"
    body = (
        "s: f32[S]", "top: f32 = -inf", (_keys(shape, style), *scores, f"top = {maximum}(top, s[j])"),
        "total: f32 = 0", "acc: f32[D]", ("v:D", "acc[v] = 0"),
        (_keys(shape, style), *weights, ("v:D", "acc[v] += f16(p) * V[h, j, v]")),
        ("v:D", "O[h, i, v] = f16(acc[v] / total)"),
    )  # fmt: skip
    return with_sizes(sizes, nest(", ".join(f"{name}: f16[H, S, D]" for name in "QKVO"), ("h:H i:S", *body)))


def triangular_operand(shape, style, **sizes):
    term = "O[i, v] += L[i, j] * V[j, v]"
    add = {"bounds": term, "select": f"{term} if {shape[2]} else 0", "overwrite": f"if {shape[2]}: {term}"}[style]
    body = "i:S v:D", "O[i, v] = 0", (_keys(shape, style), add)
    return with_sizes(sizes, nest("L: f16[S, S], V: f16[S, D], O: f32[S, D]", body))


def triangular_result(shape, style, **sizes):
    body = "c: f32 = 0", ("d:D", "c += L[i, d] * V[j, d]")
    store = "O[i, j] = c" if style == "bounds" else f"if {shape[2]}: O[i, j] = c"
    return with_sizes(
        sizes, nest("L: f16[S, D], V: f16[S, D], O: f32[S, S]", (f"i:S {_keys(shape, style)}", *body, store))
    )


def row_sums(shape, style, **sizes):
    term = "O[i] += L[i, j]"
    add = {"bounds": term, "select": f"{term} if {shape[2]} else 0", "overwrite": f"if {shape[2]}: {term}"}[style]
    return with_sizes(sizes, nest("L: f32[S, S], O: f32[S]", ("i:S", "O[i] = 0", (_keys(shape, style), add))))
