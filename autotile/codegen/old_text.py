"""The tile program as readable pseudo-code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autotile.ir.expr import Expr, Load, Op, constraint, iterators, rewrite, show
from autotile.lower.tile_program import (
    BandProgram,
    Compute,
    For,
    Instruction,
    Outer,
    Rotate,
    Select,
    TileProgram,
    Transfer,
)


def pseudocode(program: TileProgram) -> Iterator[str]:
    return _outer(program, program.body, "")


def _outer(program: TileProgram, body: Sequence[Outer | int], indent: str) -> Iterator[str]:
    for node in body:
        if isinstance(node, Outer):
            yield f"{indent}for {node.name} in range({node.values.start}, {node.values.stop}):"
            yield from _outer(program, node.body, indent + "  ")
        else:
            band = program.bands[node]
            yield f"{indent}for core in range({band.cores}):  # band {node}: at once, and all meet at the end"
            yield from _Printer(band).block(band.body, indent + "  ")


def _bare(bound: Expr) -> Expr:
    return rewrite(bound, lambda node: node.args[0] if isinstance(node, Op) and node.op == "cast" else node)


class _Printer:
    def __init__(self, band: BandProgram) -> None:
        self.band, self.variables = band, [*(loop.name for loop in band.outer), "core"]
        self.iterators = [loop.name for loop in (*band.loops, *band.outer)]
        self.shown: dict[int, str] = {}

    def block(self, body: Sequence[For | Instruction], indent: str) -> Iterator[str]:
        depth = len(self.variables)
        for node in body:
            self.variables[depth:] = [node.name] if isinstance(node, For) else []
            if isinstance(node, For) and node.stop == node.start + 1 and not node.condition:
                yield f"{indent}{node.name} = {node.start.text(self.variables)}"
                yield from self.block(node.body, indent)
            elif isinstance(node, For):
                limits = f"range({node.start.text(self.variables)}, {node.stop.text(self.variables)})"
                dealt = "  # the cores take turns at those with work" * node.deals
                yield f"{indent}for {node.name} in {limits}{self._only_if(node.condition)}:{dealt}"
                yield from self.block(node.body, indent + "  ")
                self.shown.clear()
            elif text := self._instruction(node):
                yield from (indent + line for line in self._ranges(node))
                if node.vector_core and self.shown.get(-1) != (core := node.vector_core.text(self.variables)):
                    self.shown[-1] = core
                    yield f"{indent}# on vector core {core}"
                yield indent + text

    def _only_if(self, condition: Expr | None) -> str:
        return f" if {constraint(condition, self.variables)}" if condition else ""

    def _ranges(self, instruction: Instruction) -> Iterator[str]:
        """Each loop's values in the tile, whenever they change."""
        for k, (start, stop) in enumerate(instruction.tile):
            text = f"{self.iterators[k]} = {start.text(self.variables)} : {stop.text(self.variables)}"
            if ragged := self.band.loops[k].ragged:
                ends = (("counted from", ragged.start), ("below", ragged.stop))
                text += "".join(f", {word} {show(_bare(end), self.iterators)}" for word, end in ends if end)
            if self.shown.get(k) != text and k in self._loops(instruction):
                self.shown[k] = text
                yield text

    def _loops(self, instruction: Instruction) -> set[int]:
        spans = (span for name in instruction.buffers for span in self.band.buffers[name].box)
        return {k for span in spans for form in span.forms for k in iterators(form)}

    def _instruction(self, node: Instruction) -> str:
        buffer = self.band.buffers[node.buffers[0]]
        if isinstance(node, Rotate):
            rotation = [f"next copy of {buffer.name} (of {buffer.copies}, from byte {buffer.offset})"] * (
                buffer.copies > 1
            )
            return "; ".join(rotation + [f"{buffer.name} = {node.clear}"] * (node.clear is not None))
        if isinstance(node, Select):
            return f"{buffer.name} is its packed tile {node.slot.text(self.variables)} (of {buffer.packed})"
        if isinstance(node, Compute):
            action = node.action
            operator = {None: "=", "add": "+=", "mul": "*="}.get(action.reduction, f"{action.reduction}=")
            guard = f" where {show(action.guard, self.iterators)}" if action.guard else ""
            how = {"tree": "  # as a tree of elementwise operations", "scalar": "  # on the scalar unit"}
            text = f"{show(action.write, self.iterators)} {operator} {show(action.value, self.iterators)}{guard}"
            return text + how.get(node.method, "")
        assert isinstance(node, Transfer)
        if node.box is None or (node.routes and node.routes[0].far):
            parts = dict.fromkeys(
                show(Load(node.far, route.far, buffer.dtype), self.iterators) for route in node.routes
            )
            far = ", ".join(parts)
        else:
            spans = (" | ".join(show(form, self.iterators) for form in span.forms) for span in node.box)
            far = f"{node.far}[{', '.join(spans)}]"
        notes = [
            node.path.pipe,
            *["an iteration ahead"] * node.prefetch,
            *[f"padded with {node.pad}"] * (node.pad is not None),
        ]
        if node.workspace and node.part:
            far = f"{node.workspace}[{node.part.text(self.variables)}]{far.removeprefix(node.far)}"
            notes.append(f"for the next band to join by {node.combines}")
        elif node.combines:
            notes.append(f"combined by atomic {node.combines}" + (", but for the first" if node.first_stores else ""))
        if node.outward and node.in_ddr and node.path.block > 1:
            notes.append(f"in whole blocks of {node.path.block} B")
        move = f"{far} <- {buffer.name}" if node.outward else f"{buffer.name} <- {far}"
        return f"{move}{self._only_if(node.condition)}  # {', '.join(notes)}"
