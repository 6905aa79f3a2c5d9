"""The conflicts that are found without isl, against isl."""

import itertools
import random

from autotile.frontends.source import load_kernel
from autotile.polyhedral.dependences import Analysis, Conflict, _covered, _Order, _pinned, common_depth


def random_nest(draw):
    """Two statements in two or three short loops, of which they share some."""
    extents, lines = [draw.choice([1, 2, 2, 3]) for _ in range(3)], ["def f(Y: f32[4, 4]):"]
    for first in (0, draw.randrange(3)):
        depth = draw.randint(max(first, 2), 3)
        for k in range(first, depth):
            lines.append(f"{' ' * (k + 1)}for {'ijk'[k]} in range({draw.choice([extents[k], 2])}):")
        indices = [*"ijk"[:depth] * 4, "0", "1", "i + 1"]
        write, read = (f"Y[{draw.choice(indices)}, {draw.choice(indices)}]" for _ in range(2))
        lines.append(f"{' ' * (depth + 1)}{write} = {read} / 2")
    return load_kernel("\n".join(lines), {})


def test_plain_boxes_need_no_isl():
    draw, decided = random.Random(0), []
    for _ in range(60):
        analysis = Analysis(kernel := random_nest(draw))
        uses = [
            (n, statement, access) for n, statement in enumerate(kernel.statements) for access in statement.accesses
        ]
        for (m, first, a), (n, second, b) in itertools.product(uses, repeat=2):
            shared, depths = common_depth(first, second), (len(first.loops), len(second.loops))
            carrying = tuple(k for k in range(shared) if k not in _pinned(a.subscripts, b.subscripts))
            conflict = Conflict(analysis.isl, a, b, _Order(depths, shared, carrying, m < n, "true"))
            if conflict._box is not None:
                decided.append(conflict.exists)
                assert (conflict.exists, conflict.covers) == (not conflict.pairs.is_empty(), _covered([conflict]))
    assert 30 < sum(decided) < len(decided) - 30
