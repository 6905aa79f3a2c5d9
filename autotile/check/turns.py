"""Checks that each read of a buffer finds the turn that it names, so that a pipeline overwrites no live copy.

Turns are followed as expressions, for any number of iterations. Every loop and condition is taken to run: that
overwrites the most, and whether all that is needed gets written is for the other rules.
"""

from __future__ import annotations

from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Expr, loads
from autotile.ir.tile_program import Band, Body, Buffer, Elementwise, For, If, Instruction, Let, Reduce

Held = dict[str, frozenset[Affine]]  # the turns that each buffer's copies surely hold


def operands(node: Instruction) -> dict[str, tuple[bool, bool]]:
    """Return whether the instruction reads, and whether it writes, each buffer and tensor that it touches."""
    if not isinstance(node, Elementwise):
        return {node.views[0].buffer: (False, True)}
    sources = [node.value, *node.write.subscripts, *([node.guard] if node.guard else [])]
    read = dict.fromkeys(load.tensor for source in sources for load in loads(source))
    found = {view.buffer: (False, True) for view in node.views} | dict.fromkeys(read, (True, False))
    return found | {node.write.tensor: (isinstance(node, Reduce) or node.write.tensor in read, True)}


def turn_faults(band: Band) -> list[str]:
    faults: dict[str, None] = {}

    def run(body: Body, held: Held) -> Held:
        for node in body:
            if isinstance(node, Let):
                held = _assigned(held, node.variable, node.value)
            elif isinstance(node, If):
                held = run(node.body, held)
            elif isinstance(node, For):
                while True:
                    last = run(node.body, held)
                    after = _assigned(last, node.variable, iterator(node.variable) + 1)
                    before, held = held, {name: turns & after[name] for name, turns in held.items() if name in after}
                    if held == before:
                        break
                held = last
            elif isinstance(node, Instruction):
                held = execute(node, held)
        return held

    def execute(node: Instruction, held: Held) -> Held:
        used = operands(node)
        views = [view for view in node.views if view.buffer in band.buffers]
        for view in views:
            if used[view.buffer][0] and view.turn not in held.get(view.buffer, ()):
                turn = view.turn.text(band.variables)
                faults[f"step {node.step} reads turn {turn} of {view.buffer}, which may hold something else"] = None
        for view in (view for view in views if used[view.buffer][1]):
            buffer = band.buffers[view.buffer]
            gaps = ((turn, turn - view.turn) for turn in held.get(view.buffer, ()))
            kept = {turn for turn, gap in gaps if not gap.terms and gap.const % buffer.copies}
            held = {name: turns for name, turns in held.items() if not _overlap(band.buffers[name], buffer)}
            held[view.buffer] = frozenset({view.turn, *kept})
        return held

    run(band.body, {})
    return list(faults)


def _assigned(held: Held, variable: int, value: Expr) -> Held:
    """Return the turns in terms of the variable's new value. Unless it counts, those that name it are lost."""
    step = value.const if isinstance(value, Affine) and value.plain == variable else None

    def rewritten(turn: Affine) -> Affine:
        return turn.substitute({k: iterator(k) - (step or 0 if k == variable else 0) for k in turn.iterators})

    return {
        name: frozenset(rewritten(turn) for turn in turns if step is not None or variable not in turn.iterators)
        for name, turns in held.items()
    }


def _overlap(a: Buffer, b: Buffer) -> bool:
    return (
        a.memory == b.memory and a.offset < b.offset + b.bytes * b.copies and b.offset < a.offset + a.bytes * a.copies
    )
