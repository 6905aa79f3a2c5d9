"""The tile program as text for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autotile.ir.affine import Affine, Atom, Floor
from autotile.ir.expr import COMPARISONS, Const, Expr, Load
from autotile.ir.tile_program import (
    Axis,
    Band,
    Barrier,
    Copy,
    Elementwise,
    Fill,
    For,
    If,
    Instruction,
    Let,
    Node,
    Pipe,
    Reduce,
    Signal,
    TileProgram,
    View,
    Wait,
)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "and": "and", "or": "or"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
PHASES = {"prologue": "prologue: early work for the first iteration", "ahead": "early work for the next iteration"}
_METHODS = {"tree": "as a tree of elementwise operations", "scalar": "on the scalar unit"}


def program_text(program: TileProgram) -> str:
    return "\n".join(_Printer(program.variables, None).lines(program.body))


def expression_text(value: Expr, names: Sequence[str]) -> str:
    return _Printer(names, None).text(value)


def band_title(band: Band) -> str:
    tensors = ", ".join(dict.fromkeys(member.statement.write.tensor for member in band.members))
    verb = {"clear": "clears", "join": "joins the parts of", None: "writes"}[band.role]
    first, last = band.lines[:1], band.lines[-1:]
    lines = "" if not first else f" (line {first[0]})" if first == last else f" (lines {first[0]} to {last[0]})"
    return f"Band {band.number}{lines} {verb} {tensors}"


def remainders(form: Affine) -> tuple[list[tuple[Floor, int]], Affine]:
    """Return the terms `n * (x % c)` that a form hides in `x - c * (x // c)`, and the rest of the form."""
    found = []
    for atom, coefficient in form.terms:
        if isinstance(atom, Floor) and coefficient % atom.divisor == 0:
            times = -coefficient // atom.divisor
            rest = form - (atom.dividend - Affine(((atom, atom.divisor),))) * times
            if len(rest.terms) < len(form.terms) - 1:
                found.append((atom, times))
                form = rest
    return found, form


def signed_sum(terms: Sequence[tuple[int, str]], constant: int) -> str:
    """Return a sum of multiples, with those that are added first."""
    parts = sorted([*terms, (constant, "")] if constant or not terms else terms, key=lambda term: term[0] < 0)
    products = ((c, text if abs(c) == 1 and text else f"{abs(c)} * {text}".removesuffix(" * ")) for c, text in parts)
    signed = "".join(f" {'-' if c < 0 else '+'} {text}" for c, text in products)
    return signed[3:] if signed[1] == "+" else f"-{signed[3:]}"


class _Printer:
    def __init__(self, names: Sequence[str], band: Band | None) -> None:
        self.names, self.band = names, band

    def lines(self, body: Sequence[Node]) -> Iterator[str]:
        for node in body:
            if isinstance(node, Band):
                yield f"for {node.variables[node.core]} in range({node.cores}):  # band {node.number}, all at once"
                yield from (f"  {line}" for line in _Printer(node.variables, node).lines(node.body))
            elif isinstance(node, For) and node.stop == node.start + 1:
                yield from self.lines([Let(variable=node.variable, value=node.start), *node.body])
            else:
                yield self._line(node)
                if isinstance(node, For | If):
                    yield from (f"  {line}" for line in self.lines(node.body))

    def _line(self, node: Node) -> str:
        match node:
            case For():
                return f"for {self.names[node.variable]} in range({self.text(node.start)}, {self.text(node.stop)}):"
            case If():
                return f"if {self.text(node.condition)}:" + (f"  # {PHASES[node.phase]}" if node.phase else "")
            case Let():
                return f"{self.names[node.variable]} = {self.text(node.value)}"
            case Signal() | Wait():
                ends = f"{self._pipe(node.source)} -> {self._pipe(node.to)}"
                return f"{type(node).__name__.lower()}({ends}, {self.text(node.event)})"
            case Instruction():
                return self._instruction(node)
        assert isinstance(node, Barrier)
        return "barrier(local)" if node.local else "barrier()"

    def _pipe(self, pipe: Pipe) -> str:
        return f"vector[{self.text(pipe.vector_core)}].{pipe.name}" if pipe.vector_core else pipe.name

    def _instruction(self, node: Instruction) -> str:
        views, notes = {view.buffer: view for view in node.views}, [self._pipe(node.pipe)]
        if isinstance(node, Fill):
            return f"{self._copy_of(node.views[0])} = {node.value}  # {notes[0]}"
        assert isinstance(node, Elementwise)
        operator = "<-" if isinstance(node, Copy) else "="
        if isinstance(node, Reduce):
            operator = f"{_INFIX.get(node.reduction, node.reduction)}="
        text = f"{self.text(node.write, views)} {operator} {self.text(node.value, views)}"
        if node.axes:
            text += f" for {', '.join(map(self._axis, node.axes))}"
        if tests := [self.text(test, views) for test in (node.mask, node.guard) if test]:
            text += f" where {' and '.join(tests)}"
        notes += self._copy_notes(node) if isinstance(node, Copy) else [_METHODS.get(getattr(node, "method", ""), "")]
        return f"{text}  # {', '.join(filter(None, notes))}"

    def _copy_notes(self, copy: Copy) -> Iterator[str]:
        if copy.pad is not None:
            yield f"padded with {copy.pad:g}"
        if copy.partial:
            yield f"for the next band to join by {copy.partial[1]}"
        if copy.combine:
            yield f"combined by atomic {copy.combine}" + (f" unless {self.text(copy.first)}" if copy.first else "")

    def _axis(self, axis: Axis) -> str:
        name, start = self.names[axis.variable], self.text(axis.start)
        return f"{name}={start}" if axis.stop == axis.start + 1 else f"{name}={start}:{self.text(axis.stop)}"

    def _copy_of(self, view: View) -> str:
        """The buffer's name, with its copy and its packed tile in braces if it has several."""
        buffer = self.band.buffers.get(view.buffer) if self.band else None
        which = [self.text(view.turn % buffer.copies)] if buffer and buffer.copies > 1 else []
        if buffer and buffer.packed > 1:
            which.append(f"tile {self.text(view.slot)}")
        return f"{view.buffer}{{{', '.join(which)}}}" if which else view.buffer

    def text(self, value: Expr, views: dict[str, View] | None = None) -> str:
        if isinstance(value, Affine):
            found, rest = remainders(value)
            terms = [(c, self._atom(atom, c)) for atom, c in rest.terms]
            terms += [(c, self._divided(atom, "%", c)) for atom, c in found]
            return signed_sum(terms, rest.const)
        if isinstance(value, Const):
            return str(value.value)
        if isinstance(value, Load):
            name = self._copy_of(views[value.tensor]) if views and value.tensor in views else value.tensor
            return f"{name}[{', '.join(self.text(s, views) for s in value.subscripts)}]" if value.subscripts else name
        if value.op in _INFIX:
            bare = value.op in COMPARISONS and all(isinstance(arg, Affine) for arg in value.args)
            left, right = (self.text(arg) if bare else self._operand(arg, views) for arg in value.args)
            return f"{left} {_INFIX[value.op]} {right}"
        args = ", ".join(self.text(arg, views) for arg in value.args)
        return f"{value.dtype if value.op == 'cast' else value.op}({args})"

    def _operand(self, value: Expr, views: dict[str, View] | None) -> str:
        text = self.text(value, views)
        loose = " " in text if isinstance(value, Affine) else getattr(value, "op", "") in _INFIX
        return f"({text})" if loose else text

    def _atom(self, atom: Atom, coefficient: int) -> str:
        if isinstance(atom, int):
            return self.names[atom]
        if isinstance(atom, Floor):
            return self._divided(atom, "//", coefficient)
        return f"{atom.op}({', '.join(map(self.text, atom.args))})"

    def _divided(self, atom: Floor, operator: str, coefficient: int) -> str:
        text = f"{self._operand(atom.dividend, None)} {operator} {atom.divisor}"
        return text if coefficient == 1 else f"({text})"
