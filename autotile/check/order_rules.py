"""What must hold of a program's loops, decided by isl at full size from the bounds that the program states."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import islpy as isl

from autotile.check.conflicts import Conflict, Conflicts, earlier
from autotile.ir.affine import Affine, Extremum
from autotile.ir.expr import constraint
from autotile.ir.isl import IN, OUT, SET, Isl, next_question, set_text, space
from autotile.ir.kernel import Statement
from autotile.lower.tile_program import BandProgram, For, Instruction, Rotate, Select, TileProgram, Transfer
from autotile.polyhedral.band import Member


def _between(start: Affine, value: str, stop: Affine) -> list[str]:
    """With a constraint for each argument of a min or max: isl would split into cases, 2^n of them."""

    def parts(bound: Affine, op: str) -> list[Affine]:
        match bound.terms:
            case ((Extremum(found, args), 1),) if found == op:
                return [part for arg in args for part in parts(arg + bound.const, op)]
        return [bound]

    return [f"{low.text()} <= {value}" for low in parts(start, "max")] + [
        f"{value} < {high.text()}" for high in parts(stop, "min")
    ]


def loop_constraints(band: BandProgram, around: Sequence[For]) -> list[str]:
    """On the program's variables, inside these loops."""
    found = [f"{loop.start} <= i{k} < {loop.start + loop.extent}" for k, loop in enumerate(band.outer)]
    found.append(f"0 <= i{len(band.outer)} < {1 if band.ragged else band.cores}")  # there the loops hold every job
    for loop in around:
        found += _between(loop.start, f"i{loop.variable}", loop.stop)
        found += [f"({constraint(loop.condition)})"] if loop.condition else []
    return found


def coordinates(points: isl.Set) -> list[int]:
    """Of the first point."""
    next_question(points.get_ctx())
    point = points.lexmin().sample_point()
    return [point.get_coordinate_val(SET, k).to_python() for k in range(points.dim(SET))]


def _instance(statement: Statement, values: Sequence[int]) -> str:
    return f"{statement.name}[{', '.join(f'{name}={v}' for name, v in zip(statement.loops, values, strict=False))}]"


class _Execution(NamedTuple):
    band: int
    position: int
    instruction: Instruction
    around: tuple[For, ...]
    when: isl.Map  # from the statement's instances to the variables of the loops around it
    repeated: frozenset[int]  # variables of loops that the statement lacks


class OrderRules:
    def __init__(self, program: TileProgram, context: Isl) -> None:
        self.program, self.isl = program, context
        self._maps: dict[object, isl.Map] = {}
        self._verdicts: dict[object, isl.Map | None] = {}
        self.executions: dict[str, list[_Execution]] = {s.name: [] for s in program.kernel.statements}
        for number, band in enumerate(program.bands):
            for position, (instruction, around) in enumerate(band.instructions()):
                if member := instruction.performs:
                    repeated = frozenset(loop.variable for loop in around if member.schedule[loop.loop] is None)
                    when = self._when(band, member, instruction, around)
                    self.executions[member.statement.name].append(
                        _Execution(number, position, instruction, around, when, repeated)
                    )
        self.combined = {
            (number, instruction.far)
            for number, band in enumerate(program.bands)
            for instruction, _ in band.instructions()
            if isinstance(instruction, Transfer) and instruction.combines
        }

    @cached_property
    def conflicts(self) -> list[Conflict]:
        return list(Conflicts(self.isl).among(self.program.kernel.statements))

    def _when(self, band: BandProgram, member: Member, instruction: Instruction, around: Sequence[For]) -> isl.Map:
        key = (id(band), member.statement.domain, member.schedule, instruction.tile, *map(id, around))
        if key not in self._maps:
            names = [f"p{k}" for k in range(len(member.statement.loops))]
            found = loop_constraints(band, around) + [f"p{k} = i{k}" for k in range(len(band.outer))]
            for row, (start, stop) in zip(member.schedule, instruction.tile, strict=True):
                found += _between(start, row.text(names), stop) if row else []
            ends = f"{space(len(names), 'p')} -> {space(len(band.outer) + 1 + len(around))}"
            when = self.isl.map(f"{{ {ends} : {' and '.join(found)} }}")
            self._maps[key] = when.intersect_domain(self.isl.set(member.statement.domain))
        return self._maps[key]

    def coverage(self) -> Iterator[str]:
        """Every instance runs once. One that lacks a loop may run again in each of its tiles."""
        seen: set[int] = set()
        for statement in self.program.kernel.statements:
            found = self.executions[statement.name]
            if len(found) != 1:
                yield f"{statement.name} takes effect at {len(found)} steps"
                continue
            (run,) = found
            where = f"band {run.band}, step {run.instruction.step}, buffer {run.instruction.buffers[0]}"
            if run.repeated and self._updates_in_place(run, statement.write.tensor):
                yield f"{where}: {statement.name} updates {statement.write.tensor} again in each tile"
            if id(run.when) in seen:
                continue
            seen.add(id(run.when))
            missed = self.isl.set(statement.domain).subtract(run.when.domain())
            if not missed.is_empty():
                yield f"{where}: {_instance(statement, coordinates(missed))} never runs"
            twice = run.when.range_product(run.when)
            pairs = twice.range().unwrap()
            alike = pairs
            for variable in run.repeated:
                alike = alike.equate(IN, variable, OUT, variable)
            # To subtract the identity would take isl minutes where a condition has remainders.
            if not (alike := alike.intersect(isl.Map.lex_lt(pairs.get_space().domain()))).is_empty():
                repeated = coordinates(twice.intersect_range(alike.wrap()).domain())
                yield f"{where}: {_instance(statement, repeated)} runs twice"

    def _updates_in_place(self, run: _Execution, tensor: str) -> bool:
        """Whether the band reads the tensor before it writes it, so that a second run would see the first's result."""
        members = self.program.bands[run.band].members
        accesses = (access for member in members for access in member.statement.accesses if access.tensor == tensor)
        return next((access.reads for access in accesses if access.reads or access.exact), False)

    def dependences(self) -> Iterator[str]:
        return self._violations(races=False)

    def races(self) -> Iterator[str]:
        return self._violations(races=True)

    def _violations(self, races: bool) -> Iterator[str]:
        for conflict in self.conflicts:
            first, second = self.executions[conflict.first.name], self.executions[conflict.second.name]
            if len(first) != 1 or len(second) != 1 or (conflict.commutes and not races):
                continue
            a, b = first[0], second[0]
            # Each part has partial results of its own, and their stores take turns.
            combined = a.band == b.band and (a.band, conflict.first_access.tensor) in self.combined
            if combined and conflict.commutes:
                continue
            if a.band == b.band and (combined or not races) and self._rescaled(conflict, a, b):
                continue
            flows = conflict.first_access.writes and (combined or not conflict.second_access.writes)
            in_order = a.position < b.position or self.program.bands[a.band].recurrence
            key = (
                races,
                id(conflict.pairs),
                id(a.when),
                id(b.when),
                a.band,
                b.band,
                in_order,
                flows,
                conflict.commutes,
            )
            if key not in self._verdicts:
                wrong = self._wrong(conflict, a, b, races, in_order, flows)
                self._verdicts[key] = None if wrong is None or wrong.is_empty() else wrong
            if wrong := self._verdicts[key]:
                at = coordinates(wrong.wrap().flatten())
                one, other = _instance(conflict.first, at), _instance(conflict.second, at[len(conflict.first.loops) :])
                where = f"band {b.band}, step {b.instruction.step}, buffer {b.instruction.buffers[0]}"
                fault = f"{one} and {other} run on different cores" if races else f"{other} runs before {one}"
                yield f"{where}: {fault}, and {conflict.describe()} touch the same element there"

    def _rescaled(self, conflict: Conflict, a: _Execution, b: _Execution) -> bool:
        """Whether a running maximum is read early, in a band that then rescales. The simulator shows that it does."""
        first, second = a.instruction.performs, b.instruction.performs
        assert first and second
        early = any(
            own.maximum == first.index and second.index in own.readers for own in self.program.bands[a.band].online
        )
        return early and conflict.first.running and a.position < b.position

    def _wrong(
        self, conflict: Conflict, a: _Execution, b: _Execution, races: bool, in_order: bool, flows: bool
    ) -> isl.Map | None:
        """The pairs of instances that break the rule."""
        bands = self.program.bands
        shared = zip(
            conflict.first.nest[: len(bands[a.band].outer)],
            conflict.second.nest[: len(bands[b.band].outer)],
            strict=False,
        )
        outer = sum(x == y for x, y in shared)
        pairs = conflict.pairs
        for k in range(outer):  # these run in the source's order, with all cores meeting in between
            pairs = pairs.equate(IN, k, OUT, k)
        if a.band != b.band:
            return pairs if a.band > b.band and not races else None

        common = [loop.variable for loop, other in zip(a.around, b.around, strict=False) if loop is other]
        # A value that is computed anew in every tile is used in its own tile. Nothing else may depend on which.
        local = [v for v in common if v in a.repeated and (v in b.repeated or flows or conflict.commutes)]
        left, right = [f"i{v}" for v in common], [f"o{v}" for v in common]
        jobs = next((common[: n + 1] for n, loop in enumerate(a.around) if loop.deals), [])
        apart = " or ".join(f"i{v} != o{v}" for v in (outer, *jobs))
        bad = apart if races else earlier(right, left, not in_order)
        ends = f"{space(outer + 1 + len(a.around))} -> {space(outer + 1 + len(b.around), 'o')}"
        times = self.isl.map(f"{{ {ends} : {' and '.join([f'({bad})', *(f'i{v} = o{v}' for v in local)])} }}")
        return a.when.apply_range(times).apply_range(b.when.reverse()).intersect(pairs)

    def bounds(self) -> Iterator[str]:
        """Whatever tile a buffer stands for, its subscripts span no more than its shape. Transfers are clamped."""
        seen: set[object] = set()
        for number, band in enumerate(self.program.bands):
            for rotate, around in band.instructions():
                buffer = band.buffers[rotate.buffers[0]]
                if isinstance(rotate, Select) and (slots := self._slots(band, rotate, around)).stop > buffer.packed:
                    yield f"band {number}, step {rotate.step}: {buffer.name} packs fewer than {slots.stop} tiles"
                for dim, span in enumerate(
                    buffer.box if isinstance(rotate, Select if buffer.packed > 1 else Rotate) else ()
                ):
                    slot = buffer.slots[dim]
                    forms, width = (slot,) if slot else span.forms, buffer.shape[dim]
                    key = (number, forms, width, id(rotate.tile))
                    if key in seen or (width >= span.size and not slot):
                        continue
                    seen.add(key)
                    if (reach := self._reach(band, rotate, around, forms) or span.size) > width:
                        where = f"band {number}, step {rotate.step}, buffer {buffer.name}"
                        yield f"{where}: a tile reaches element {reach - 1} of dimension {dim}, which has {width}"

    def _slots(self, band: BandProgram, select: Select, around: Sequence[For]) -> range:
        count = len(band.outer) + 1 + len(around)
        tiles = self.isl.set(set_text(count, loop_constraints(band, around)))
        slots = tiles.apply(self.isl.map(f"{{ {space(count)} -> [{select.slot.text()}] }}"))
        return range(0) if slots.is_empty() else self.isl.ranges(slots)[0]

    def _reach(
        self, band: BandProgram, rotate: Instruction, around: Sequence[For], forms: Sequence[object]
    ) -> int | None:
        affine = [form for form in forms if isinstance(form, Affine)]
        if len(affine) < len(forms):
            return None
        count, outer = len(band.outer) + 1 + len(around), [f"i{k}" for k in range(len(band.outer))]
        names = [f"p{k}" for k in range(len(band.loops))] + outer
        used = sorted({k for form in affine for k in form.iterators if k < len(band.loops)})
        found = [text for k in used for text in _between(rotate.tile[k][0], f"p{k}", rotate.tile[k][1])]
        found.append(f"({' or '.join(f'x = {form.text(names)}' for form in affine)})")
        inner = f"exists {', '.join(names[k] for k in used)} : " * bool(used) + " and ".join(found)
        tiles = self.isl.set(set_text(count, loop_constraints(band, around)))
        reached = self.isl.map(f"{{ {space(count)} -> [x] : {inner} }}").intersect_domain(tiles)
        differences = reached.reverse().apply_range(reached).deltas()
        return 1 if differences.is_empty() else self.isl.ranges(differences)[0].stop
