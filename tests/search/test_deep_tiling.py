"""Recurrences in deep tiles: skewed ones, those with distant references apart, and those in wavefronts."""

import random
import re

import numpy as np
import pytest
from msgspec import structs

import autotile
from autotile.frontends.source import load_kernel
from autotile.ir.isl import Isl
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.occupancy import Occupancies
from autotile.polyhedral.recurrence import recurrent_band
from autotile.program.build import build
from autotile.search.placing import place
from autotile.search.plans import best_plans

JACOBI = """
def jacobi(A: f64[N, N], B: f64[N, N]):
    for t in range(T):
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                B[i, j] = 0.2 * (A[i, j] + A[i, j - 1] + A[i, j + 1] + A[i + 1, j] + A[i - 1, j])
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                A[i, j] = 0.2 * (B[i, j] + B[i, j - 1] + B[i, j + 1] + B[i + 1, j] + B[i - 1, j])"""
SEIDEL = """
def seidel(A: f32[N, N]):
    for t in range(T):
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                A[i, j] = (A[i - 1, j + 1] + A[i, j - 1] + A[i + 1, j - 1]) / 3"""
LU = """
def lu(A: f64[N, N]):
    for i in range(N):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[k, j]
            A[i, j] /= A[j, j]
        for j in range(i, N):
            for k in range(i):
                A[i, j] -= A[i, k] * A[k, j]"""
CHOLESKY = """
def cholesky(A: f64[N, N]):
    for i in range(N):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] /= A[j, j]
        for k in range(i):
            A[i, i] -= A[i, k] * A[i, k]
        A[i, i] = sqrt(A[i, i])"""
FLOYD = """
def floyd(P: i32[N, N]):
    for k in range(N):
        for i in range(N):
            for j in range(N):
                P[i, j] = min(P[i, j], P[i, k] + P[k, j])"""


def with_layout(text, target, sizes, tiles, like=None, **layout):
    """Return the plan with these tiles and this layout in each recurrence. Its bands are those at the sizes `like`."""
    kernel, chip = load_kernel(text, sizes), autotile.load_target(target)
    mapping = (autotile.tile(text, chip, sizes=like) if like else autotile.tile(kernel, chip, cut="none")).mapping

    def changed(band, built):
        if not built.program.band.recurrence:
            return band
        loops = built.program.band.loops
        chosen = {loop.name: (loop.extent if loop.whole else tiles(),) for loop in loops}
        plain = structs.replace(band, tiles=chosen, parts={}, copies={}, in_place=None, cores=None)
        return structs.replace(plain, layout=structs.replace(band.layout, **layout))

    bands = tuple(map(changed, mapping.bands, build(kernel, chip, mapping).bands))
    return best_plans(place(build(kernel, chip, structs.replace(mapping, bands=bands))), 1)[0]


def moved(verdict):
    (line,) = (line for line in str(verdict).splitlines() if line.startswith("traffic"))
    return sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) B", line))


@pytest.mark.parametrize(("text", "tiles"), [(JACOBI, (6, 20, 9)), (SEIDEL, (5, 16, 24)), (LU, (13, 7, 10))])
def test_tiles_with_work_are_estimated_within_a_fifth(text, tiles):
    kernel = load_kernel(text, {"N": 90} | ({"T": 40} if "T" in text else {}))
    band = recurrent_band(Analysis(kernel), range(len(kernel.statements)), 0, ())
    found = set()
    for member in band.members:
        points = np.meshgrid(*member.statement.ranges, indexing="ij")
        inside = autotile.ir.isl.contains(Isl().set(member.statement.domain), [axis.ravel() for axis in points])
        rows = [
            row.evaluate(points).ravel()[inside] - loop.start
            for row, loop in zip(member.schedule, band.loops, strict=True)
        ]
        found |= set(zip(*((row // tile).tolist() for row, tile in zip(rows, tiles, strict=True)), strict=True))
    assert Occupancies(Isl(), band).of_band().tiles(tiles) == pytest.approx(len(found), rel=0.2)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [(JACOBI, {"T": 500, "N": 1300}), (SEIDEL, {"T": 500, "N": 2000}), (LU, {"N": 2000}), (CHOLESKY, {"N": 2000})],
)
def test_deep_tiles_move_a_fraction_of_the_bytes(text, sizes):
    plan = autotile.tile(text, "scratchpad", sizes=sizes)
    (band,) = plan.bands
    outermost = next(iter(band.tiles))
    assert (band.outer, len(band.tiles)) == ([], 3)
    assert all(tiles[0] > 1 for tiles in band.tiles.values())
    assert 3 * plan.ddr_bytes < autotile.tile(text, "scratchpad", sizes=sizes, fix={outermost: 1}).ddr_bytes


def test_the_bytes_of_a_skewed_band_are_near_the_count():
    options = {"sizes": {"T": 100, "N": 30}, "fix": {"t": 4, "i": 16, "j": 16}}
    count = moved(autotile.verify(JACOBI, "scratchpad", full=True, **options))
    assert count <= autotile.tile(JACOBI, "scratchpad", **options).ddr_bytes <= 1.25 * count


def test_lu_in_small_buffers_gives_numpys_factors():
    given = np.random.default_rng(0).random((13, 13)) + 13 * np.eye(13)
    plan = with_layout(LU, "scratchpad", {"N": 13}, iter([4, 3, 5]).__next__, apart=True)
    assert sorted(buffer.shape for buffer in plan.bands[0].buffers) == [[4, 3], [4, 5], [5, 3]]
    both = autotile.run(LU, plan=plan, inputs={"A": given})["A"]
    np.testing.assert_allclose((np.tril(both, -1) + np.eye(13)) @ np.triu(both), given)


def test_cholesky_in_small_buffers_gives_numpys_factor():
    root = np.random.default_rng(0).random((12, 12))
    given = root @ root.T + np.eye(12)
    plan = with_layout(CHOLESKY, "scratchpad", {"N": 12}, iter([5, 3, 4]).__next__, apart=True)
    np.testing.assert_allclose(
        np.tril(autotile.run(CHOLESKY, plan=plan, inputs={"A": given})["A"]), np.linalg.cholesky(given)
    )


def test_wavefronts_keep_the_cores_busy():
    sizes = {"T": 500, "N": 2000}
    plan = autotile.tile(SEIDEL, "ascend910b", sizes=sizes)
    assert plan.bands[0].cores == 48
    assert 24 * plan.cycles < autotile.tile(SEIDEL, "ascend910b", sizes=sizes, cores=1).cycles
    assert autotile.verify(SEIDEL, plan=plan).ok
    assert "wavefronts" in autotile.explain(SEIDEL, plan=plan)


@pytest.mark.parametrize(("text", "sizes"), [(JACOBI, {"T": 4, "N": 12}), (FLOYD, {"N": 7})])
def test_wavefronts_run_in_c_and_unroll(text, sizes):
    plan = with_layout(
        text.replace("f64", "f32"),
        "ascend910b",
        sizes,
        lambda: 3,
        {"N": 2000} if text is FLOYD else None,
        apart=True,
        wavefronts=True,
    )
    assert plan.bands[0].cores > 1
    assert autotile.verify(text.replace("f64", "f32"), plan=plan, backend="c").ok
    assert autotile.emit(text.replace("f64", "f32"), plan=plan, format="graph")


@pytest.mark.parametrize("text", [SEIDEL, LU.replace("f64", "f32")])
def test_the_bands_alone_tell_a_deep_layout(text):
    plan = autotile.tile(text, "ascend910b", sizes={"N": 1000} | ({"T": 50} if "T" in text else {}))
    assert plan.mapping.bands[0].layout.wavefronts
    again = autotile.emit(text, plan=structs.replace(plan, mapping=None, checksums={}), format="json")
    assert autotile.Plan.from_json(again).bands == plan.bands
    with pytest.raises(autotile.InputError, match="emit it without --plan"):
        autotile.emit(text, plan=plan, format="triton")


def test_the_checker_sees_tiles_of_one_wavefront_that_depend_on_each_other(monkeypatch):
    plan = with_layout(SEIDEL, "ascend910b", {"T": 4, "N": 12}, lambda: 3, wavefronts=True)
    text = autotile.lower.loops.set_text
    first_only = lambda count, sides: text(count, [re.sub(r"^i2 \+ i3 \+ i4 = i0$", "i2 + 0 = i0", s) for s in sides])  # noqa: E731
    monkeypatch.setattr(autotile.lower.loops, "set_text", first_only)
    assert "run on different cores" in str(autotile.verify(SEIDEL, plan=plan))


def random_recurrence(draw):
    """Return a nest that updates one matrix in place, from near and distant elements of it."""
    loops, lines = "ijk"[: draw.choice([2, 3])], []
    for depth, name in enumerate(loops):
        stop = draw.choice(["7", "6", *loops[:depth]])
        lines.append(f"{' ' * (depth + 1)}for {name} in range(1, {stop}):")

    def element(names):
        return f"A[{', '.join(draw.choice(names) + draw.choice(['', '', '', ' - 1', ' + 1']) for _ in 'rc')}]"

    for depth in range(len(loops), draw.choice([len(loops) - 1, len(loops) - 2]), -1):
        names = loops[:depth]
        target = draw.choice([f"A[{names[0]}, {names[-1]}]", element(names)])
        lines.append(f"{' ' * (depth + 1)}{target} {draw.choice(['=', '+='])} {element(names)} - {element(names)} * 3")
    return "def f(A: i32[9, 9]):\n" + "\n".join(lines)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(48))
def test_random_recurrences_keep_their_values_in_any_layout(seed):
    draw = random.Random(seed)
    text = random_recurrence(draw)
    plan = with_layout(text, "ascend910b", {}, lambda: draw.randint(1, 4), apart=True, wavefronts=seed % 3 > 0)
    verdict = autotile.verify(text, plan=plan, full=True)
    assert verdict.ok, f"{text}\n{verdict}"
