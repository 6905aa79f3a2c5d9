"""Runs the statements of a Triton kernel on shapes. A loop's body is visited once, and both arms of a branch."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from autotile.errors import InputError
from autotile.frontends.triton.dataflow import movers
from autotile.frontends.triton.expressions import Evaluator
from autotile.frontends.triton.language import Range
from autotile.frontends.triton.source import Function, is_jit
from autotile.frontends.triton.symbols import (
    Atom,
    Int,
    Point,
    atoms,
    call,
    cdiv,
    conjuncts,
    negation,
    of_atom,
    substitute,
)
from autotile.frontends.triton.trace import BlockPointer, Loop, Pointer, Tile
from autotile.frontends.triton.tracer import MAX_TILES
from autotile.ir.dtypes import bool_, i32

_MAX_CALLS = 32  # inside one another
_UNKNOWN_TRIPS = 8  # of a `while` that counts nothing


class _Returned(NamedTuple):
    value: Any


class Interpreter(Evaluator):
    """One call of one function."""

    def run(self, function: Function, variables: dict[str, Any]) -> Any:
        inner, node = Interpreter(self.tracer, function, variables), function.node
        inner.depth = self.depth + 1
        if inner.depth > _MAX_CALLS:
            raise InputError(f"calls are nested over the limit of {_MAX_CALLS}")
        if isinstance(node, ast.Lambda):
            return inner.value(node.body)
        if not is_jit(node):
            raise InputError(f"{node.name} is not under @triton.jit")
        with self.tracer.scope():
            returned = inner.block(node.body)
        return returned and returned.value

    def block(self, body: Sequence[ast.stmt]) -> _Returned | None:
        for number, node in enumerate(body):
            with self.at(node):
                if isinstance(node, ast.If) and self.truth(condition := self.value(node.test)) is None:
                    if any(isinstance(each, ast.Return) for each in ast.walk(node)):  # the rest is part of both arms
                        rest = list(body[number + 1 :])
                        return self._branch(condition, node.body + rest, node.orelse + rest)
                    self._branch(condition, node.body, node.orelse)
                elif isinstance(node, ast.If):
                    if returned := self.block(node.body if self.truth(condition) else node.orelse):
                        return returned
                elif isinstance(node, ast.Return):
                    return _Returned(node.value and self.value(node.value))
                else:
                    self._statement(node)
        return None

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                found = self.value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                self._assign(target, self.value(ast.copy_location(ast.BinOp(ast.Name(name), op, value), node)))
            case ast.Expr(value):
                self.value(value)
            case ast.For(ast.Name(name), values, body, []):
                self._for(name, self.value(values), body)
            case ast.While(test, body, []):
                self._while(test, body)
            case ast.With(_, body):  # the vendor's scopes say only where something runs
                self.block(body)
            case ast.Pass() | ast.Assert() | ast.AnnAssign():
                pass
            case _:
                raise InputError(f"`{ast.unparse(node).splitlines()[0]:.60}` is not part of Triton's language")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
                if isinstance(value, Tile) and (not value.name or value.op == "load"):
                    value.name = name
            case ast.Tuple(targets) | ast.List(targets) if type(value) is tuple:
                for each, part in zip(targets, value, strict=True):
                    self._assign(each, part)
            case _:
                raise InputError(f"nothing like this can be assigned to {ast.unparse(target):.60}")

    def _branch(self, condition: Any, body: Sequence[ast.stmt], orelse: Sequence[ast.stmt]) -> _Returned | None:
        before, holds = self.variables, self.tracer.integer(self.tracer.cast(condition, bool_), "a branch's condition")
        arms, results = [], []
        for statements, when in ((body, holds), (orelse, negation(holds))):
            with self.tracer.scope():
                self.variables, self.tracer.condition = dict(before), self.tracer.condition * when
                results.append(self.block(statements))
                arms.append(self.variables)
        if any(results):
            first, second = (result and result.value for result in results)
            self.variables = arms[bool(results[0])]
            return _Returned(None if first is None or second is None else self.chosen(condition, first, second))
        self.variables = arms[0] | arms[1]
        for name in (name for name in arms[0] if name in arms[1]):
            try:
                self.variables[name] = self.chosen(condition, arms[0][name], arms[1][name])
            except InputError:  # the arms may use one name for different things, if nothing reads it afterwards
                del self.variables[name]
        return None

    def _for(self, name: str, values: Any, body: Sequence[ast.stmt]) -> None:
        if not isinstance(values, Range):
            raise InputError("a loop runs over range, tl.range or tl.static_range")
        tracer = self.tracer
        start, stop, step = (tracer.integer(end, "a loop's bound") for end in values[:3])
        if step == 0:
            raise InputError("the step of a loop is 0")
        sign = -1 if Point(tracer.blocks, lambda _: 1)(step) < 0 else 1
        trips = call("max", cdiv((stop - start) * sign, step * sign), 0)
        # Bounds that only say which row a program has do not make its loop depend on how the rows are dealt.
        blocks = tracer.trace.blocks_behind(stop - start, step)

        def iteration(loop: Loop) -> None:
            loop.start, loop.stop = start, stop
            self.variables[name] = tracer.index(start + step * of_atom(loop.counter), i32)
            self._body(body)

        as_loop = partial(self._loop, partial(tracer.enter, trips, blocks, unrolled=values.unrolled), iteration, body)
        if not (values.unrolled and all(isinstance(each, int) for each in (start, stop, step))) or self._runs(as_loop):
            as_loop()
            return
        for self.variables[name] in range(start, stop, step)[:MAX_TILES]:  # type: ignore[arg-type]
            self._body(body)

    def _runs(self, attempt: Callable[[], object]) -> bool:
        """Whether a `static_range` can do without its variable as a constant."""
        before = dict(self.variables)
        try:
            with self.tracer.trial():
                attempt()
        except InputError:
            return False
        finally:
            self.variables = before
        return True

    def _while(self, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        tracer = self.tracer

        def iteration(loop: Loop) -> None:
            holds = tracer.integer(tracer.cast(self.value(test), bool_), "a loop's condition")
            loop.blocks |= tracer.trace.blocks_behind(holds)
            tracer.dataflow.keep(tracer.dataflow.unfinished(holds))
            for limit in (atom.args[0] for atom in conjuncts(holds) if atom.op == "negative"):
                first = substitute(limit, {loop.counter: 0})
                if (step := substitute(limit, {loop.counter: 1}) - first) != 0:
                    loop.trips = call("max", cdiv(-first, step), 0)
            self._body(body)

        # Its blocks are known only from its condition, so it is first tried for those.
        with tracer.trial():
            before = dict(self.variables)
            loop = self._loop(partial(tracer.enter, _UNKNOWN_TRIPS, frozenset()), iteration, [ast.Expr(test), *body])
        self.variables = before
        self._loop(partial(tracer.enter, _UNKNOWN_TRIPS, loop.blocks), iteration, [ast.Expr(test), *body])

    def _body(self, body: Sequence[ast.stmt]) -> None:
        if self.block(body):
            raise InputError("Triton has no return from within a loop")

    def _loop(self, enter: Callable[[], Loop], iteration: Callable[[Loop], None], body: Sequence[ast.stmt]) -> Loop:
        tracer, before = self.tracer, dict(self.variables)
        starts = {name: before[name] for name in _carried_names(body) if name in before}
        starts = {name: value for name, value in starts.items() if _leaves(value)}
        steps = self._steps(starts, enter, iteration)
        first, carried = len(tracer.trace.accesses), {}
        with tracer.scope():
            loop = enter()

            def entering(key: tuple[str, int], start: Tile) -> Tile:
                if key in steps:
                    return self._stepped(start, steps[key], of_atom(loop.counter))
                tile = carried[key] = tracer.add("carried", [start], start.dtype.settled(), start.shape)
                tile.flow, tile.name = tracer.dataflow.entering(start, tile, loop), key[0]
                return tile

            self.variables = before | {name: self._mapped(name, value, entering) for name, value in starts.items()}
            iteration(loop)
        inside = frozenset().union(*(movers(access.address) for access in tracer.trace.accesses[first:]))

        def leaving(key: tuple[str, int], last: Tile) -> Tile:
            if not last.flow and last.index is not None and key not in carried:
                return tracer.index(substitute(last.index, {loop.counter: loop.trips - 1}), last.dtype, last.shape)
            flow = tracer.dataflow.leaving(last, tile := carried.get(key), loop, inside)
            if tile:
                tile.operands += (last,)
            return tracer.add("result", [tile or last], last.dtype.settled(), last.shape, flow=flow, name=key[0])

        changed = {name: value for name, value in self.variables.items() if value is not before.get(name)}
        self.variables |= {
            name: self._mapped(name, value, leaving) for name, value in changed.items() if name in starts
        }
        # Triton lets nothing out of a loop that was not defined before it.
        for name in changed.keys() - starts.keys():
            value = self.variables.pop(name)
            self.variables |= {name: self._mapped(name, value, leaving)} if name in before else {}
        return loop

    def _steps(
        self, starts: dict[str, Any], enter: Callable[[], Loop], iteration: Callable[[Loop], None]
    ) -> dict[tuple[str, int], Int]:
        """Return what each iteration adds to the pointers and integers to which it always adds the same."""
        tracer, before, marked = self.tracer, self.variables, {}

        def mark(key: tuple[str, int], start: Tile) -> Tile:
            if start.index is None or start.flow or start.dtype == bool_:
                return start
            marked[key] = start.index + of_atom(Atom("counter", key=(*key, len(tracer.loops))))
            return tracer.index(marked[key], start.dtype.settled(), start.shape)

        with tracer.trial():
            variables = before | {name: self._mapped(name, value, mark) for name, value in starts.items()}
            if not marked:
                return {}
            self.variables, loop = variables, enter()
            iteration(loop)
            ends = {(n, k): end for n in starts for k, end in enumerate(_leaves(self.variables.get(n)))}
        self.variables, steps = before, {}
        for key, start in marked.items():
            end = ends.get(key)
            index = end.index if isinstance(end, Tile) and not end.flow else end if isinstance(end, int) else None
            step = None if index is None else index - start
            made = (atom.key for atom in atoms(step or 0) if atom.op in ("counter", "data"))
            if step is not None and all(_is_older(number, loop, len(tracer.loops)) for number in made):
                steps[key] = step
        return steps

    def _stepped(self, start: Tile, step: Int, count: Int) -> Tile:
        assert start.index is not None
        return self.tracer.add("add", [start], start.dtype.settled(), start.shape, index=start.index + step * count)

    def _mapped(self, name: str, value: Any, change: Callable[[tuple[str, int], Tile], Tile]) -> Any:
        """Return the value with each of its `_leaves` changed."""
        tiles = [change((name, k), self.tracer.tile(leaf)) for k, leaf in enumerate(_leaves(value))]
        if isinstance(value, BlockPointer):
            return value._replace(base=value.base._replace(offset=tiles[0]), offsets=tuple(tiles[1:]))
        return value._replace(offset=tiles[0]) if isinstance(value, Pointer) else tiles[0] if tiles else value


def _is_older(number: Any, loop: Loop, depth: int) -> bool:
    """Whether a counter or data is from before the loop. The marks of the loops around it end in a lower depth."""
    return bool(number[-1] < depth if isinstance(number, tuple) else number < loop.counter.key)


def _leaves(value: Any) -> Sequence[Any]:
    """Return the parts of a value that a loop may change."""
    if isinstance(value, BlockPointer):
        return value.base.offset, *value.offsets
    return [value.offset] if isinstance(value, Pointer) else [value] if isinstance(value, Tile | int | float) else []


def _carried_names(body: Sequence[ast.stmt]) -> Iterator[str]:
    """Yield the names that a loop assigns, but for those that each iteration sets before it reads them."""
    fresh: set[str] = set()
    seen: dict[str, bool] = {}  # whether it is assigned
    for statement in body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        if isinstance(statement, ast.Assign):
            fresh |= {node.id for node in names} - read - seen.keys()
        for node in names:
            seen[node.id] = seen.get(node.id, False) or isinstance(node.ctx, ast.Store)
    return (name for name, assigned in seen.items() if assigned and name not in fresh)
