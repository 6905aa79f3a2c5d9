"""How far apart the spellings of one kernel are planned, and whether a pin beats a plan that is called optimal."""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import autotile
from autotile.report.tables import table
from benchmarks.spelled_kernels import FAMILIES, Family, with_sizes

TARGETS = ("ascend910b", "ascend910b", "ascend950", "ascend910")
MOST_APART, SHARE_APART, WORST_APART, MOST_GAIN = 1.1, 0.03, 1.5, 1.01
STRIPS = {"causal": ("i + 1", 0.62), "window of 512": ("max(0, i - 511), i + 1", 0.3)}  # their keys, and targets
ATTENTION = """
H, S, D = 32, 4096, 128
def attention(Q: f16[H, S, D], K: f16[H, S, D], V: f16[H, S, D], O: f16[H, S, D]):
    for h in range(H):
        for i in range(S):
            score: f32[S]
            top: f32 = -inf
            for j in range({keys}):
                score[j] = 0
                for d in range(D):
                    score[j] += Q[h, i, d] * K[h, j, d]
                top = max(top, score[j])
            total: f32 = 0
            acc: f32[D]
            for v in range(D):
                acc[v] = 0
            for j in range({keys}):
                p: f32 = exp((score[j] - top) * rsqrt(D))
                total += p
                for v in range(D):
                    acc[v] += f16(p) * V[h, j, v]
            for v in range(D):
                O[h, i, v] = f16(acc[v] / total)
"""


class Trial(NamedTuple):
    what: str
    spellings: list[float]  # the cycles of each over those of the best, which is left out
    pins: list[float]  # the cycles of one spelling over its cycles under each pin
    above_floor: bool


def pins_for(plan: autotile.Plan, draw: random.Random) -> Iterator[dict[str, Any]]:
    """Yield a pin of each kind, on the loops and statements that the plan shows."""
    band = max(plan.bands, key=lambda band: band.cycles)
    loop, statements = draw.choice(list(band.tiles)), [name for each in plan.bands for name in each.statements]
    yield {"fix": {loop: draw.choice([16, 64, 256, 2 * band.tiles[loop][0]])}}
    yield {"order": draw.sample(band.order, len(band.order))}
    yield {"split": {loop: draw.choice([2, 4, 8])}}
    yield {"cores": draw.randint(1, band.cores)}
    yield {"cut": draw.choice(statements)}
    yield {"mixed": not band.stages}


def trial(family: Family, seed: int) -> Trial:
    draw = random.Random(f"{family.__name__} {seed}")
    (sizes, texts), target = family(draw.choice), draw.choice(TARGETS)
    plans = {name: autotile.tile(with_sizes(sizes, text), target) for name, text in texts.items()}
    best, *others = sorted(plan.cycles for plan in plans.values())
    name, gains = draw.choice(list(plans)), []
    for pin in pins_for(plans[name], draw):
        with suppress(autotile.Error):
            gains.append(plans[name].cycles / autotile.tile(with_sizes(sizes, texts[name]), target, **pin).cycles)
    above = all(plan.cycles >= (plan.floor or 0) for plan in plans.values())
    return Trial(f"{family.__name__} {sizes} on {target}", [cycles / best for cycles in others], gains, above)


def strips_hold() -> bool:
    """Print the cycles of attention over a triangle and a window, beside those over the whole square."""
    dense = autotile.tile(ATTENTION.format(keys="S")).cycles
    rows, hold = [], True
    for name, (keys, most) in STRIPS.items():
        text = ATTENTION.format(keys=keys)
        promised, unpromised = (autotile.tile(text, finite=finite).cycles / dense for finite in ("V", None))
        rows.append([name, f"{promised:.2f}", most, f"{unpromised:.2f}", 2 * most])
        hold &= promised <= most and unpromised <= 2 * most
    print("\n".join(table([f"over dense's {dense:,}", ">finite(V)", ">target", ">no promise", ">target"], rows)))
    return hold


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    trials = [trial(family, seed) for seed in range(parser.parse_args().seeds) for family in FAMILIES]
    apart, gains = [r for each in trials for r in each.spellings], [r for each in trials for r in each.pins]
    rows = [
        [name, len(ratios), f"{sum(ratio > limit for ratio in ratios)} over {limit}", f"{max(ratios):.3f}"]
        for name, ratios, limit in (
            ("spelling / best", apart, MOST_APART),
            ("plan / pinned", gains, MOST_GAIN),
        )
    ]
    print("\n".join(table(["modelled cycles", ">compared", ">beyond the target", ">worst"], rows)))
    for each in trials:
        if max(each.spellings) > MOST_APART or max(each.pins, default=1) > MOST_GAIN or not each.above_floor:
            print(each)
    far = sum(ratio > MOST_APART for ratio in apart) > SHARE_APART * len(apart) or max(apart) > WORST_APART
    if not strips_hold() or far or max(gains) > MOST_GAIN or not all(each.above_floor for each in trials):
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    main()
