"""Decides whether a band runs on the cube, and what part each of its statements then plays."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.expr import Load, Op, iterators
from autotile.ir.kernel import Statement
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.contraction import Contraction, contraction, is_zero_fill
from autotile.polyhedral.dependences import Analysis
from autotile.targets.schema import CubeType, Target


class CubeBand(Struct, frozen=True):
    matrix: tuple[int, int, int]  # the band's loops m, n and k
    sides: tuple[tuple[int, ...], tuple[int, ...]]  # the loops that could form m, and n
    rule: CubeType
    products: dict[int, Contraction]  # by statement
    riders: dict[str, Member]  # by accumulator: a cast that the move out of it performs
    epilogue: tuple[Member, ...]


def cube_product(statement: Statement, target: Target, depth: int = 0) -> Contraction | None:
    """Return the statement as a product, or None if it is not one or the cube does not take its types."""
    product = contraction(statement, depth) if target.cube else None
    rule = target.cube.rule(product.left.dtype.name, product.group) if target.cube and product else None
    return product if rule and _drains_to(statement.write.element, rule, target) else None


def rule_of(product: Contraction, target: Target) -> CubeType:
    """Return the cube's rule for a product that it takes."""
    rule = target.cube and target.cube.rule(product.left.dtype.name, product.group)
    assert rule
    return rule


def cube_products(band: Band, target: Target) -> dict[int, Contraction]:
    """Return the band's products that the cube takes, by statement."""
    depth = len(band.outer) + len(band.stepwise)
    found = {member.index: cube_product(member.statement, target, depth) for member in band.members}
    return {index: product for index, product in found.items() if product}


def match_cube(analysis: Analysis, target: Target, band: Band) -> CubeBand | None:
    products = cube_products(band, target)
    if not target.cube or not products or band.recurrence or band.mixed:
        return None
    roles = set()
    rows = columns = set(range(len(band.loops)))
    for index, product in products.items():
        member = band.member[index]
        if any(row is None and loop.extent > 1 for row, loop in zip(member.schedule, band.loops, strict=True)):
            return None
        m, n, k = (member.iterators[i].plain for i in (product.m, product.n, product.k))
        roles.add((m, n, k, rule_of(product, target), product.left.dtype))
        rows = rows & {member.iterators[i].plain for i in product.rows}
        columns = columns & {member.iterators[i].plain for i in product.columns}
    (m, n, k, rule, _), *others = roles
    if others or m is None or n is None or k is None:
        return None
    if any(loop.whole and loop.kind != "reduced" for loop in band.loops):
        return None

    users, forms = band.users, band.forms
    written = {member.statement.write.tensor for member in band.members}
    if any(
        load.tensor in written
        for product in products.values()
        for load in (product.left, product.right, *product.scales)
    ):
        return None

    reduced = [place for place, loop in enumerate(band.loops) if loop.kind == "reduced" and loop.extent > 1]
    on_cube, riders = set(products), {}
    for name in dict.fromkeys(band.member[index].statement.write.tensor for index in products):
        if not (parted := accumulator_users(band, users[name], products.keys())) or len(forms[name]) > 1:
            return None
        if any(k in reduced for index in next(iter(forms[name])) for k in iterators(index)):
            return None  # it is drained once, after all the reduced loops
        on_cube.add(parted[0].index)
        if rider := rider_of(analysis, target, band, rule, name, parted[2]):
            riders[name] = rider
    on_cube.update(member.index for member in riders.values())

    epilogue = tuple(member for member in band.members if member.index not in on_cube)
    if any(member.schedule[place] is not None for member in epilogue for place in reduced):
        return None
    if epilogue and not target.between(target.cube.accumulator, target.vector.memory):
        return None
    return CubeBand((m, n, k), (tuple(sorted(rows)), tuple(sorted(columns))), rule, products, riders, epilogue)


def accumulator_users(
    band: Band, users: Sequence[Member], products: Collection[int]
) -> tuple[Member, list[Member], list[Member]] | None:
    """Return an accumulator's zero fill, its products and its other users, or None unless they come in that order."""
    fill, *later = users
    if fill.statement.atomic is not None:  # its share starts from zero, so the first product stands for the fill
        return (fill, list(users), []) if all(member.index in products for member in users) else None
    rest = [member for member in later if member.index not in products]
    sums, depth = later[: len(later) - len(rest)], len(band.outer)
    every_run = all(m.statement.ranges[:depth] == fill.statement.ranges[:depth] for m in later)
    in_order = is_zero_fill(fill.statement) and all(member.index in products for member in sums)
    return (fill, sums, rest) if in_order and every_run else None


def rider_of(
    analysis: Analysis, target: Target, band: Band, rule: CubeType, name: str, rest: Sequence[Member]
) -> Member | None:
    """Return the accumulator's only other user, if that is a cast which the move out of it can perform."""
    private = analysis.kernel.tensors[name].role == "temporary" and analysis.readers[name] <= band.member.keys()
    if not private or len(rest) != 1:
        return None
    result = rest[0].statement.write.tensor
    alone = band.users[result][0] is rest[0] and len(band.forms[result]) == 1
    return rest[0] if alone and _rides(rest[0], band, rule, target) else None


def _drains_to(result: Load, rule: CubeType, target: Target) -> bool:
    path = target.between(*target.drain()[:2])
    assert path
    return result.dtype.name in (rule.accumulator, *path.casts.get(rule.accumulator, ()))


def _rides(member: Member, band: Band, rule: CubeType, target: Target) -> bool:
    """Whether the statement only converts the accumulator, element for element, as the drain can."""
    statement = member.statement
    value = statement.value
    source = value.args[0] if isinstance(value, Op) and value.op == "cast" else value
    if not isinstance(source, Load) or statement.reduction or not statement.rectangular or not statement.write.exact:
        return False
    layouts = [
        [index.terms if isinstance(index, Affine) else None for index in band.subscripts(load, member)]
        for load in (source, statement.write.element)
    ]
    same = [t for t in layouts[0] if t != ()] == [t for t in layouts[1] if t != ()]
    return same and _drains_to(statement.write.element, rule, target)
