"""What must hold of a program's loops, decided by isl at full size from the bounds that the program states."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import islpy as isl

from autotile.check.conflicts import Conflict, Conflicts, earlier
from autotile.check.instructions import buffer_of, joined_by, stored_tensor, stores
from autotile.check.scopes import Scope, scoped_instructions
from autotile.ir.isl import IN, OUT, SET, Isl, next_question, space
from autotile.ir.kernel import Kernel, Statement, relation_text
from autotile.ir.tile_program import Band, Compute, For, Instruction, Member


def coordinates(points: isl.Set) -> list[int]:
    """Return the coordinates of the lexicographically first point of a set."""
    next_question(points.get_ctx())
    point = points.lexmin().sample_point()
    return [point.get_coordinate_val(SET, k).to_python() for k in range(points.dim(SET))]


def _instance(statement: Statement, values: Sequence[int]) -> str:
    return f"{statement.name}[{', '.join(f'{name}={v}' for name, v in zip(statement.loops, values, strict=False))}]"


class _Execution(NamedTuple):
    """The instruction at which a statement takes effect."""

    band: Band
    member: Member
    position: int
    instruction: Instruction
    around: tuple[For, ...]
    when: isl.Map  # from the statement's instances to the dimensions of the instruction's scope
    repeated: frozenset[int]  # those of the dimensions that step through a loop which the statement lacks

    @property
    def where(self) -> str:
        return f"band {self.band.number}, step {self.instruction.step}, buffer {buffer_of(self.band, self.instruction)}"


class OrderRules:
    def __init__(self, kernel: Kernel, bands: Sequence[Band], context: Isl) -> None:
        """The bands are those that run the kernel's statements."""
        self.kernel, self.bands, self.isl = kernel, bands, context
        self._maps: dict[object, isl.Map] = {}
        self._domains: dict[int, isl.Set] = {}  # of those maps, by id
        self._verdicts: dict[object, isl.Map | None] = {}
        self.combined = {
            (band.number, stored_tensor(store)) for band in bands for store, _ in stores(band) if joined_by(store)
        }

    @cached_property
    def executions(self) -> dict[str, list[_Execution]]:
        """By statement."""
        found: dict[str, list[_Execution]] = {statement.name: [] for statement in self.kernel.statements}
        for band in self.bands:
            members = {member.statement.name: member for member in band.members}
            for position, (instruction, scope) in enumerate(scoped_instructions(band)):
                if instruction.performs:
                    member = members[instruction.performs]
                    loops = enumerate(scope.loops, len(band.outer) + 1)
                    repeated = frozenset(n for n, loop in loops if loop.tiles and not member.schedule[loop.tiles[0]])
                    when = self._when(band, member, instruction, scope)
                    run = _Execution(band, member, position, instruction, scope.loops, when, repeated)
                    found[instruction.performs].append(run)
        return found

    @cached_property
    def conflicts(self) -> list[Conflict]:
        return list(Conflicts(self.isl).among(self.kernel.statements))

    def _when(self, band: Band, member: Member, instruction: Instruction, scope: Scope) -> isl.Map:
        """A compute runs the instances that its axes and mask give. Any other instruction runs those in its tile."""
        compute = instruction if isinstance(instruction, Compute) else None
        exact = compute is not None and not compute.padded
        points = (compute.axes, compute.mask, compute.instance) if compute else None
        key = (scope, member.statement.domain, member.schedule, instruction.tile, points, exact)
        if key not in self._maps:
            names = [f"p{k}" for k in range(len(member.statement.loops))]
            inner = scope.inside(compute.axes, compute.mask) if compute else scope
            found = [*inner.constraints, *(f"p{k} = i{k}" for k in range(band.source_depth))]
            for name, value in zip(names, compute.instance, strict=True) if compute else ():
                found += [f"{name} = {form.text()}"] if (form := inner.affine(value)) else []
            for row, (start, stop) in zip(member.schedule, instruction.tile, strict=True):
                found += scope.between(start, row.text(names), stop) if row and not exact else []
            when = self.isl.map(f"{{ {space(len(names), 'p')} -> {space(inner.count)} : {' and '.join(found)} }}")
            when = when.project_out(OUT, scope.count, inner.count - scope.count)
            self._maps[key] = when if exact else when.intersect_domain(self.isl.set(member.statement.domain))
        return self._maps[key]

    def coverage(self) -> Iterator[str]:
        """Every instance that matters runs once. One that lacks a loop may run again in each of its tiles."""
        seen: set[int] = set()
        for statement in self.kernel.statements:
            found = self.executions[statement.name]
            if len(found) != 1:
                yield f"{statement.name} takes effect at {len(found)} steps"
                continue
            (run,) = found
            where = run.where
            if run.repeated and self._updates_in_place(run, statement.write.tensor):
                yield f"{where}: {statement.name} updates {statement.write.tensor} again in each tile"
            domain, reached = self.isl.set(statement.domain), self._reached(run)
            if not (missed := self._missed(statement, reached)).is_empty():
                yield f"{where}: {_instance(statement, coordinates(missed))} never runs"
            if id(run.when) in seen:
                continue
            seen.add(id(run.when))
            twice = run.when.range_product(run.when)
            pairs = twice.range().unwrap()
            alike = pairs
            for variable in run.repeated:
                alike = alike.equate(IN, variable, OUT, variable)
            # To subtract the identity would take isl minutes where a condition has remainders.
            if not (alike := alike.intersect(isl.Map.lex_lt(pairs.get_space().domain()))).is_empty():
                repeated = coordinates(twice.intersect_range(alike.wrap()).domain())
                yield f"{where}: {_instance(statement, repeated)} runs twice"
            if not (extra := reached.subtract(domain)).is_empty():
                yield f"{where}: {_instance(statement, coordinates(extra))} runs, and the source has no such iteration"

    def reached(self, name: str) -> isl.Set:
        """Return the instances of a statement that the program runs."""
        return self._reached(self.executions[name][0])

    def _reached(self, run: _Execution) -> isl.Set:
        if id(run.when) not in self._domains:
            self._domains[id(run.when)] = run.when.domain()
        return self._domains[id(run.when)]

    def _missed(self, statement: Statement, reached: isl.Set) -> isl.Set:
        """Return the instances that do not run, but for terms that change nothing and values that nothing reads."""
        missed, name = self.isl.set(statement.support or statement.domain).subtract(reached), statement.write.tensor
        if missed.is_empty() or self.kernel.tensors[name].role != "temporary":
            return missed
        writes = self.isl.map(relation_text(len(statement.loops), statement.write.subscripts))
        needed = isl.Set.empty(missed.get_space())
        for reader in self.kernel.statements:
            own = reader.write if reader is statement else None
            for access in (a for a in reader.accesses if a.reads and a.tensor == name and a is not own):
                instances = self.isl.set(access.domain)
                for run in self.executions[reader.name][:1]:
                    instances = instances.intersect(self._reached(run))
                elements = instances.apply(self.isl.map(relation_text(len(reader.loops), access.subscripts)))
                needed = needed.union(elements.apply(writes.reverse()))
        return missed.intersect(needed)

    def _updates_in_place(self, run: _Execution, tensor: str) -> bool:
        """Whether the band reads the tensor before it writes it, so that a second run would see the first's result."""
        members = run.band.members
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
            combined = a.band is b.band and (a.band.number, conflict.first_access.tensor) in self.combined
            if combined and conflict.commutes:
                continue
            if a.band is b.band and (combined or not races) and self._rescaled(conflict, a, b):
                continue
            flows = conflict.first_access.writes and (combined or not conflict.second_access.writes)
            in_order = a.position < b.position
            placed = id(a.when), id(b.when), a.band.number, b.band.number
            key = (races, id(conflict.pairs), placed, in_order, flows, conflict.commutes)
            if key not in self._verdicts:
                wrong = self._wrong(conflict, a, b, races, in_order, flows)
                self._verdicts[key] = None if wrong is None or wrong.is_empty() else wrong
            if wrong := self._verdicts[key]:
                at = coordinates(wrong.wrap().flatten())
                one, other = _instance(conflict.first, at), _instance(conflict.second, at[len(conflict.first.loops) :])
                fault = f"{one} and {other} run on different cores" if races else f"{other} runs before {one}"
                yield f"{b.where}: {fault}, and {conflict.describe()} touch the same element there"

    def _rescaled(self, conflict: Conflict, a: _Execution, b: _Execution) -> bool:
        """Whether a running maximum is read early, in a band that then rescales. The simulator shows that it does."""
        return b.member.reads_early == conflict.first.name and conflict.first.running and a.position < b.position

    def _wrong(
        self, conflict: Conflict, a: _Execution, b: _Execution, races: bool, in_order: bool, flows: bool
    ) -> isl.Map | None:
        """The pairs of instances that break the rule."""
        nests = conflict.first.nest[: a.band.source_depth], conflict.second.nest[: b.band.source_depth]
        outer = sum(x == y for x, y in zip(*nests, strict=False))
        pairs = conflict.pairs
        for k in range(outer):  # these run in the source's order, with all cores meeting in between
            pairs = pairs.equate(IN, k, OUT, k)
        if a.band is not b.band:
            return pairs if a.band.number > b.band.number and not races else None

        wave, outer = outer, len(a.band.outer)
        loops = enumerate(zip(a.around, b.around, strict=False), outer + 1)
        common = [dimension for dimension, (loop, other) in loops if loop is other]
        # A value that every tile computes anew is read by that same tile, so only pairs within one tile count.
        local = [v for v in common if v in a.repeated and (v in b.repeated or flows or conflict.commutes)]
        left, right = [f"i{v}" for v in common], [f"o{v}" for v in common]
        jobs = next((common[: n + 1] for n, loop in enumerate(a.around) if loop.deals), [])
        apart = " or ".join(f"i{v} != o{v}" for v in (outer, *jobs))
        bad = apart if races else earlier(right, left, not in_order)
        if wave < outer:  # all cores meet between two wavefronts
            bad = f"(i{wave} = o{wave} and ({bad}))" + f" or o{wave} < i{wave}" * (not races)
        ends = f"{space(outer + 1 + len(a.around))} -> {space(outer + 1 + len(b.around), 'o')}"
        times = self.isl.map(f"{{ {ends} : {' and '.join([f'({bad})', *(f'i{v} = o{v}' for v in local)])} }}")
        return a.when.apply_range(times).apply_range(b.when.reverse()).intersect(pairs)
