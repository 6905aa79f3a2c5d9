"""Which of a band's loops can be axes of Triton's blocks, and what their lengths must be multiples of."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotile.backends.framework import BLOCK_BITS
from autotile.codegen.triton.accesses import memory_order
from autotile.ir.affine import Affine
from autotile.ir.dtypes import bool_, i4
from autotile.ir.expr import Expr, Load, Op, iterators, substitute, walk
from autotile.ir.kernel import Access, Tensor
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.pages import pages_of
from autotile.program.program import Move, Operation, Program


def accesses(band: Band) -> Iterator[tuple[Member, Access, Load]]:
    """Yield each access of each statement, with its element in the band's loops."""
    for member in band.members:
        yield from ((member, each, substitute(each.element, member.iterators)) for each in member.statement.accesses)


def single_loops(program: Program) -> set[int]:
    """Return the loops that go one value at a time, since a block along them would be no block copy."""
    band, single = program.band, set[int]()
    loops = {k for k, loop in enumerate(band.loops) if loop.extent > 1}
    if band.recurrence:  # whose statements are written as in the source, with a load for each step
        single = {k for k in loops if band.loops[k].kind != "parallel"}
    for member, access, element in accesses(band):
        pages = pages_of(element.subscripts) if member.statement.paged and program.matrix else None
        moving = [iterators(index) & loops - set(pages[:1] if pages else ()) for index in element.subscripts]
        for index, along in zip(element.subscripts, moving, strict=True):
            if not _is_strided(index, along):
                # A gather of single elements stays a block, so that what follows it is one instruction.
                single |= along if access.writes or not along & moving[-1] else set()
            elif len(along) > 1 and (windows := {k for k in along if band.loops[k].kind == "reduced"}):
                single |= along - {max(along, key=lambda k: (k not in windows, band.loops[k].extent))}
        if access.writes and (guard := member.statement.guard) and not all(map(_is_plain, element.subscripts)):
            single |= iterators(substitute(guard, member.iterators)) & loops
    for action in (step.action for step in program.steps if isinstance(step, Operation) and step.action):
        if not program.matrix and narrows_to_bytes(action.value):
            single.update(memory_order(action.write.subscripts, loops)[:-1])
    for member in band.members if not program.matrix else ():
        written = iterators(substitute(member.statement.write.element, member.iterators)) & loops
        read = [iterators(element) & loops for other, _, element in accesses(band) if other is member]
        if member.statement.reduction == "add" and sum(bool(axes - written and written - axes) for axes in read) > 1:
            single.add(min(written))  # the compiler would take it for a matrix product, and move it to the cube
    return {k for k in single if not band.loops[k].whole}


def gathered_buffers(program: Program) -> Iterator[str]:
    """Yield those whose rows are no block copy. The compiler fills them element by element, and gives them one copy."""
    loops = block_loops(program)
    for step in program.steps:
        if isinstance(step, Move) and step.region and not step.stores:
            indices = (index for span in step.region.box[-1:] for index in span.forms)
            if not all(_is_strided(index, iterators(index) & loops) for index in indices):
                yield step.buffers[0]


def why_not_stored(program: Program) -> str | None:
    """Return why a store is no block copy, if that is so along a loop that the band keeps whole."""
    band, in_ddr = program.band, {tensor.name for tensor in moved_tensors(program)}
    whole = {k for k, loop in enumerate(band.loops) if loop.whole and loop.extent > 1 and not band.recurrence}
    for _, access, element in accesses(band):
        strided = (_is_strided(index, iterators(index) & whole) for index in element.subscripts)
        if access.writes and element.tensor in in_ddr and not all(strided):
            return f"the elements of {element.tensor} that a tile stores are not evenly spaced"
    return None


def _is_strided(index: Expr, along: frozenset[int]) -> bool:
    steps = dict(index.terms) if isinstance(index, Affine) and index.linear else {}
    return all(steps.get(k, 0) > 0 for k in along)


def _is_plain(index: Expr) -> bool:
    return isinstance(index, Affine) and len(index.terms) <= 1


def paged_loops(program: Program) -> dict[int, int]:
    """Return the loops that run through pages, each with a length that its blocks must divide to lie within one."""
    found: dict[int, int] = {}
    for k, rows in (step.pages for step in program.steps if isinstance(step, Move) and step.pages):
        found[k] = math.gcd(found.get(k, program.band.loops[k].start), rows)
    return found


def moved_tensors(program: Program) -> list[Tensor]:
    return [step.region.tensor for step in program.steps if isinstance(step, Move) and step.region]


def spaced_blocks(program: Program, single: set[int]) -> Iterator[tuple[Access, Load]]:
    """Yield the accesses to DDR whose blocks have rows, but not of consecutive elements."""
    loops, in_ddr = block_loops(program) - single, {tensor.name for tensor in moved_tensors(program)}
    for _, access, element in accesses(program.band):
        if element.tensor in in_ddr and len(axes := memory_order(element.subscripts, loops)) > 1:
            last = element.subscripts[-1]
            if not isinstance(last, Affine) or dict(last.terms).get(axes[-1]) != 1:
                yield access, element


def why_not_beside_product(program: Program, single: set[int]) -> str | None:
    """Return why the compiler cannot move some block of a band that is on the cube, or None if it can move all."""
    if not program.matrix:
        return None
    if any(loop.ragged and loop.ragged.start for k, loop in enumerate(program.band.loops) if k in paged_loops(program)):
        return "a block may lie across two pages"
    if packed := [tensor.name for tensor in moved_tensors(program) if tensor.dtype == i4]:
        return f"its compiler cannot unpack {packed[0]}, in i4, beside a product"
    for access, element in spaced_blocks(program, single):
        last = element.subscripts[-1]
        if access.writes:  # the cube's store has a stride between rows only, and the compiler drops any other
            return f"a product stores rows of consecutive elements, and the blocks of {access.tensor} have none"
        if isinstance(last, Affine) and any(step == 2 and k not in single for k, step in last.terms):
            return f"its compiler cannot load every other element of {access.tensor} beside a product"
    return None


def row_multiples(program: Program, single: set[int]) -> dict[int, int]:
    """Return, for each loop that rows run along, the length of 32 B. The compiler pads any other row at great cost."""
    band, multiples = program.band, dict[int, int]()
    loops = {k for k, loop in enumerate(band.loops) if loop.extent > 1} - single
    shapes = [(memory_order(element.subscripts, loops), access) for _, access, element in accesses(band)]
    for axes, access in shapes:
        # A smaller one costs little, unless it is stored: with a row of one element, its store would have gaps.
        stored = access.writes and not program.matrix and band.groups.isdisjoint(axes[-1:])
        large = len(axes) > 1 and (stored or not any(set(axes) < set(other) for other, _ in shapes))
        if large or (axes and access.element.dtype == i4):
            multiples[axes[-1]] = math.lcm(multiples.get(axes[-1], 1), BLOCK_BITS // max(access.element.dtype.bits, 4))
    unused = loops.difference(
        band.groups, *(axes for axes, _ in shapes)
    )  # terms are spread along these, so rows may be
    return multiples | dict.fromkeys(unused if len(loops) > 1 else (), BLOCK_BITS // 16)


def block_loops(program: Program) -> set[int]:
    return {k for k in range(len(program.band.loops)) if program.whole_tile(k) > 1}


def narrows_to_bytes(value: Expr) -> bool:
    """Whether it converts to 8-bit integers, which the compiler does cheaply only along one row."""
    casts = (node for node in walk(value) if isinstance(node, Op) and node.op == "cast")
    return any(node.dtype.name in ("i8", "u8") and node.args[0].dtype != bool_ for node in casts)
