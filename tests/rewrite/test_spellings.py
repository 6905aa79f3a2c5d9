"""A kernel is planned as well as its best spelling, and still computes what Python does."""

import contextlib
import itertools
import json
import os
import random

import numpy as np
import pytest

import autotile
from autotile.frontends.source import load_kernel
from autotile.program.respelling import RESPELLINGS, respelled
from benchmarks import spelled_kernels, spellings
from benchmarks.spelled_kernels import nest, with_sizes
from tests.checks import needs_c, needs_triton
from tests.interpreter import run_python
from tests.spelled import assert_agrees_with_python_when_respelled, contents


def flat_product(n):
    loops, plain = f"m:{3 * n} j:{2 * n}", f"A: f16[{3 * n}, {n}], B: f16[{n}, {2 * n}], C: f32[{3 * n}, {2 * n}]"
    flat, at = f"A: f16[{3 * n * n}], B: f16[{2 * n * n}], C: f32[{6 * n * n}]", f"C[m * {2 * n} + j]"
    return (
        nest(flat, (loops, f"{at} = 0", (f"k:{n}", f"{at} += A[m * {n} + k] * B[k * {2 * n} + j]"))),
        nest(plain, (loops, "C[m, j] = 0", (f"k:{n}", "C[m, j] += A[m, k] * B[k, j]"))),
    )


def flat_rows_from_data(n):
    loops = f"t:8 j:{n}"
    return (
        nest(f"S: f32[{9 * (n + 8)}], I: i32[8], V: f32[8, {n}]", (loops, f"S[I[t] * {n + 8} + j + 2] = V[t, j]")),
        nest(f"S: f32[9, {n + 8}], I: i32[8], V: f32[8, {n}]", (loops, "S[I[t], j + 2] = V[t, j]")),
    )


def scratch_outside(n):
    tensors, scratch = f"X: f32[{n}, {n}], Y: f32[{n}, {n}]", f"e: f32[{n}]"
    body = "s: f32 = 0", (f"c:{n}", "e[c] = exp(X[r, c])", "s += e[c]"), (f"c:{n}", "Y[r, c] = e[c] / s")
    return nest(tensors, scratch, (f"r:{n}", *body)), nest(tensors, (f"r:{n}", scratch, *body))


def two_products(n):
    tensors, terms = f"A: f16[{n}, {n}], B: f16[{n}, {n}], C: f32[{n}, {n}]", ("A[i, k] * B[j, k]", "B[i, k] * A[j, k]")
    return tuple(
        nest(tensors, (f"i:{n} j:{n}", "C[i, j] = 0", (f"k:{n}", *(f"C[i, j] += {term}" for term in each))))
        for each in ([" + ".join(terms)], terms)
    )


def overlapping_sum(n):
    tensors, zero = (
        f"X: f16[{n}, {n}], W: f16[3, {n}, {n}], Y: f32[{2 * n + 1}, {n}]",
        (f"t:{2 * n + 1} f:{n}", "Y[t, f] = 0"),
    )
    add = "Y[2 * t + r, f] += X[t, c] * W[r, c, f]"
    return tuple(nest(tensors, zero, (f"{outer} f:{n} c:{n}", add)) for outer in (f"t:{n} r:3", f"r:3 t:{n}"))


def heads_around_chunks(n):
    tensors = f"K: f16[6, 3, {n}, {n}], H: f16[6, 3, {n}, {n}], S: f32[6, {n}, {n}]"
    keep = f"k:{n} v:{n}", "H[h, c, k, v] = f16(S[h, k, v])"
    step = f"k:{n} v:{n}", "u: f32 = 0", (f"i:{n}", "u += K[h, c, i, k] * H[h, c, i, v]"), f"S[h, k, v] = u / {n}"
    return nest(tensors, ("h:6 c:3", keep, step)), nest(tensors, ("c:3 h:6", keep, step))


def selective_scan(n):
    tensors = f"U: f32[2, {n}, {n}], A: f32[{n}, 16], C: f32[2, {n}, 16], Y: f32[2, {n}, {n}]"

    def steps(h):
        return "Y[b, t, d] = 0", ("s:16", f"{h} = A[d, s] * {h} + U[b, t, d]", f"Y[b, t, d] += {h} * C[b, t, s]")

    cleared = f"h: f32[2, {n}, 16]", (f"b:2 d:{n} s:16", "h[b, d, s] = 0")
    return (
        nest(tensors, (f"b:2 d:{n}", "h: f32[16]", ("s:16", "h[s] = 0"), (f"t:{n}", *steps("h[s]")))),
        nest(tensors, *cleared, (f"t:{n} b:2 d:{n}", *steps("h[b, d, s]"))),
    )


def attention(n):
    tensors, keys = f"Q: f16[{n}, 32], K: f16[{8 * n}, 32], V: f16[{8 * n}, 32], O: f16[{n}, 32]", f"j:{8 * n}"
    scores = keys, "s[j] = 0", ("d:32", "s[j] += Q[i, d] * K[j, d]"), "top = max(top, s[j])"
    sums = keys, "p: f32 = exp(s[j] - top)", "total += p", ("v:32", "acc[v] += f16(p) * V[j, v]")
    starts = f"s: f32[{8 * n}]", "top: f32 = -inf", "total: f32 = 0", "acc: f32[32]", ("v:32", "acc[v] = 0")
    text = nest(tensors, (f"i:{n}", *starts, scores, sums, ("v:32", "O[i, v] = f16(acc[v] / total)")))
    return text, text.replace("max(", "running_max(")


def reflection(n):
    tensors, loops = f"X: f32[{n}, {n}], Y: f32[{n}, {n + 2}]", f"r:{n} c:{n + 2}"
    return tuple(nest(tensors, (loops, f"Y[r, c] = X[r, {index}]")) for index in ("abs(c - 2)", "max(c - 2, 2 - c)"))


FAMILIES = [flat_product, flat_rows_from_data, scratch_outside, two_products, overlapping_sum]
FAMILIES += [heads_around_chunks, selective_scan, attention, reflection]


@pytest.mark.parametrize("target", ["ascend910b", "ascend950"])
@pytest.mark.parametrize("family", FAMILIES)
def test_twins_cost_alike(family, target):
    slow, fast = (
        autotile.tile(text, target).cycles for text in family(random.Random(family.__name__).randint(600, 900))
    )
    assert slow <= 1.1 * fast


def test_a_transposed_convolution_reaches_the_cube():
    assert any("L0" in band.levels for band in autotile.tile(overlapping_sum(512)[0]).bands)


@pytest.mark.parametrize("result", ["acc[v] / total", "acc[v]", "acc[v] / (total + 1)"])
def test_a_row_of_minus_infinity_gives_the_sources_nan(result):
    text = attention(64)[0].replace("acc[v] / total", result)
    assert bool(respelled(load_kernel(text, {}), RESPELLINGS).rewrites) == (result == "acc[v] / total")
    inputs = {"Q": np.full((64, 32), -np.inf), "K": np.ones((512, 32)), "V": np.ones((512, 32))}
    assert np.isnan(autotile.run(text, inputs=inputs)["O"]).all()


def layers(count):
    def layer(k):
        product = "s: f32 = 0", ("k:1024", f"s += T[{k}, m, k] * W{k}[k, n]")
        return "m:16 n:1024", *product, f"T[{k + 1}, m, n] = max(s, 0)"

    weights = ", ".join(f"W{k}: f16[1024, 1024]" for k in range(count))
    return nest(f"T: f16[{count + 1}, 16, 1024], {weights}", *map(layer, range(count)))


CENTRING = nest(
    "X: f32[4096, 300], U: f32[4096], V: f32[300], Y: f32[4096, 300]",
    ("r:4096", "U[r] = 0", ("c:300", "U[r] += X[r, c]")),
    ("c:300", "V[c] = 0", ("r:4096", "V[c] += X[r, c]")),
    ("r:4096 c:300", "Y[r, c] = X[r, c] - U[r] - V[c]"),
)


@pytest.mark.parametrize(("text", "starts"), [(layers(3), ["S3", "S6"]), (CENTRING, ["S2", "S4"])], ids=["mlp", "sums"])
def test_no_cuts_between_nests_beat_the_optimum(text, starts):
    plan = autotile.tile(text)
    assert plan.status == "optimal"
    assert all(plan.cycles <= 1.01 * autotile.tile(text, cut=cut).cycles for cut in (starts, starts[:1], starts[1:]))
    tiles = {f"{k}.{loop}": sizes for k, band in enumerate(plan.bands) for loop, sizes in band.tiles.items()}
    assert autotile.tile(text, fix=tiles).cycles == plan.cycles


@pytest.mark.parametrize("target", ["ascend910b", "ascend910"])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_are_the_sources(family, target):
    assert_agrees_with_python_when_respelled(family(11)[0], target)


def random_spelling(seed):
    """Statements over flat tensors and shared scratch, in loops of any order. Some carry values, and some overlap."""
    rng = random.Random(seed)

    def element(names, loops):
        name, (a, b) = rng.choice(names), (rng.choice(loops), rng.choice(loops))
        if name in "ef":
            return f"{name}[{rng.choice([loops[-1]] * 4 + [a, '0'])}]"
        others = [f"{a} * 6 + {b} + 2", f"30 - 6 * {a} + {b}", *[f"2 * {a} + {b}"] * (1 + 9 * (seed % 2))]
        return f"{name}[{rng.choice([f'{a} * 6 + {b}'] * 5 + others)}]"

    def statement(loops):
        write = element("eefYZ", loops)
        sources = [name for name in "ABefY" if name != write[0] or rng.random() < 0.1]
        terms = [
            " * ".join(element(rng.choice(["AB", sources]), loops) for _ in "ab") for _ in range(rng.randint(1, 2))
        ]
        line = f"{write} {rng.choice(['=', '=', '+='] if write[0] in 'ef' else ['=', '+=', '+='])} {' + '.join(terms)}"
        return f"if {rng.choice(loops)} > 0: {line}" if rng.random() < 0.1 else line

    def block(loops):
        free = [name for name in "ijk" if name not in loops]
        if not free or (len(loops) > 1 and rng.random() < 0.6):
            return statement(loops)
        name = rng.choice(free)
        count = rng.randint(1, 2) if loops[seed % 2 :] or not seed % 2 else 1
        return f"{name}:{rng.choice([5, 5, 5, 3])}", *(block([*loops, name]) for _ in range(count))

    starts = "e: i32[5]", "f: i32[5]", *[("c:5", "e[c] = 1", "f[c] = 2")] * rng.randint(0, 1)
    return nest(
        ", ".join(f"{name}: i32[36]" for name in "ABYZ"), *starts, *(block([]) for _ in range(rng.randint(1, 2)))
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOTILE_FUZZ", 40))))
def test_random_spellings_agree_with_python(seed):
    for text in map(random_spelling, itertools.count(1000 * seed + seed % 2, 2)):
        # Some read scratch that is not set, or outgrow Python's integers of 32 bits.
        with contextlib.suppress(autotile.InputError, TypeError, OverflowError), np.errstate(over="ignore"):
            run_python(text, contents(kernel := load_kernel(text, {})))
            if respelled(kernel, RESPELLINGS).rewrites:
                break
    assert_agrees_with_python_when_respelled(text, "ascend910b")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_plan_opens_with_or_without_its_mapping(family):
    text = family(640)[0]
    stored = json.loads(autotile.tile(text).to_json())
    for plan in (stored, stored | {"mapping": None}):
        assert f"\n{stored['cycles']:,} modelled cycles" in autotile.explain(text, plan=plan)


@pytest.mark.parametrize("backend", [pytest.param("c", marks=needs_c), pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("family", [flat_product, scratch_outside, attention])
@pytest.mark.sampled
def test_back_ends_take_the_declared_shapes(family, backend):
    assert autotile.verify(family(80)[0], backend=backend).ok


@pytest.mark.parametrize(
    "body",
    [
        [("c:8", "Y[r, c] = e[c]", "e[c] = X[r, c]")],  # it reads the last iteration's
        [("c:7", "e[c] = X[r, c]"), ("c:8", "Y[r, c] = e[c]")],  # the last element was never written in it
        [("c:8", "if X[r, c] > 0: e[c] = 1"), ("c:8", "Y[r, c] = e[c]")],
        [("c:8", "e[c] += X[r, c]", "Y[r, c] = e[c]")],
    ],
)
def test_scratch_that_carries_a_value_stays_shared(body):
    kernel = load_kernel(nest("X: f32[8, 8], Y: f32[8, 8]", "e: f32[8]", ("c:8", "e[c] = 0"), ("r:8", *body)), {})
    assert respelled(kernel, RESPELLINGS).kernel.tensors["e"].shape == (8,)


@pytest.mark.parametrize(
    ("index", "shape"),
    [
        ("r * 8 + c", (8, 8)),
        ("63 - r * 8 - c", (8, 8)),
        ("r * 8 + c + 1", (64,)),  # it runs over the end of a row
        ("r * 4 + c", (64,)),
        ("r * 9 + c", (64,)),  # the rows do not fill the tensor
    ],
)
def test_a_view_needs_whole_rows(index, shape):
    text = nest("X: f32[64], Y: f32[7, 8]", ("r:7 c:8", f"Y[r, c] = X[{index}]"))
    assert respelled(load_kernel(text, {}), RESPELLINGS).kernel.tensors["X"].shape == shape
    assert_agrees_with_python_when_respelled(text, "ascend910b")


@pytest.mark.parametrize("family", spelled_kernels.FAMILIES)
def test_spellings_cost_alike_and_no_pin_gains(family):
    trial = spellings.trial(family, 0)
    assert max(trial.spellings) <= 1.1 and max(trial.pins) <= 1.01 and trial.above_floor


@pytest.mark.parametrize("family", spelled_kernels.FAMILIES)
def test_every_spelling_agrees_with_python(family):
    draw = random.Random(family.__name__)
    sizes, texts = family(lambda _: draw.choice([3, 5, 9]))
    for text in texts.values():
        assert_agrees_with_python_when_respelled(with_sizes(sizes, text), draw.choice(["ascend910b", "ascend910"]))


def test_a_plan_has_the_sources_loops_unless_others_gain():
    def permutation(channels, height, width):
        tensors = f"X: f16[7, {channels}, {height}, {width}], Y: f16[7, {height}, {width}, {channels}]"
        return nest(tensors, (f"n:7 h:{height} w:{width} c:{channels}", "Y[n, h, w, c] = X[n, c, h, w]"))

    assert set(autotile.tile(permutation(197, 32, 2)).bands[0].tiles) == set("nhwc")
    assert set(autotile.tile(permutation(64, 8, 7)).bands[0].tiles) == {"n", "h_w", "c"}
    assert autotile.tile(permutation(64, 8, 7), fix={"h": 2}).bands[0].tiles["h"] == [2]


@pytest.mark.parametrize(
    ("tensors", "body"),
    [
        ("X: f32[5, 3], Y: f32[5, 3]", ("h:5 w:3", "Y[h, w] = X[h, w] + w")),  # a loop is a value
        ("X: f32[5, 4], Y: f32[5, 3]", ("h:5 w:3", "Y[h, w] = X[h, w]")),  # its rows have gaps
        ("X: f32[5, 3], Y: f32[3, 5]", ("h:5 w:3", "Y[w, h] = X[h, w]")),
        ("X: f32[5, 3], Y: f32[5]", ("h:5 w:3", "Y[h] += X[h, w]")),
    ],
)
def test_loops_merge_only_where_all_use_them_as_one(tensors, body):
    assert not respelled(load_kernel(nest(tensors, body), {}), ["merge_loops"]).rewrites


def test_a_report_blames_only_what_the_kernel_has():
    step = "h:4 c:1,9 i:64 j:64 k:64", "X[h, c, i, j] += X[h, c - 1, i, k] * W[k, j]"
    recurrence = nest("X: f32[4, 9, 64, 64], W: f32[64, 64]", step)
    assert "It lies on a dependence cycle" in autotile.explain(recurrence, cut=())
    product = "i:64 j:64 k:64", "C[i, j] += A[i, k] * B[k, j]"
    assert "and not i32" in autotile.explain(nest("A: i32[64, 64], B: i32[64, 64], C: i32[64, 64]", product))
