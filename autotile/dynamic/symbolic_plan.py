"""Each key's plan in SymPy, in the terms of CANN's Autofuse. docs/guides/run-time-shapes.md describes the fields."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import sympy

from autotile.dynamic.band import SymbolicBand
from autotile.dynamic.expressions import Expressions, definitions
from autotile.dynamic.training import Tables
from autotile.ir.formula import Formula, Number, evaluate, smaller
from autotile.model.algebra import Poly
from autotile.program.hoisting import loads
from autotile.program.program import Buffer, Move


def symbolic_keys(tables: Tables) -> list[dict[str, Any]]:
    bands = [BandPlan(recipe.band).fields() for recipe in tables.recipes]
    inputs = Expressions(tables.launch.inputs, {})
    return [
        {"key": key, "workspace_bytes": inputs(tables.workspace(key)), "bands": [bands[n] for n in numbers]}
        for key, numbers in enumerate(tables.keys)
    ]


class BandPlan:
    def __init__(self, band: SymbolicBand) -> None:
        self.band, self.program = band, band.program
        self.names = [loop.name for loop in band.loops]
        names: dict[Number, str] = {band.waves: "b", band.jobs: "jobs"}
        for k, name in enumerate(self.names):
            names[self.program.trips((k, 0)).value(band.point)] = f"{name}T_part"
            for level, memory in enumerate(self.program.levels):
                names[self.program.tiles(k, level).value(band.point)] = f"{name}T" + f"_{memory}" * (level > 0)
        for buffer, shape, copies in reversed(list(zip(self.program.buffers, band.shapes, band.copies, strict=True))):
            padded = zip(buffer.dims, shape[len(buffer.packed) :], strict=True)
            names |= {width: "_".join(["P", *(self.names[k] for k in dim.span.loops)]) for dim, width in padded}
            names[copies] = f"c_{buffer.name.replace('_local', '')}"
        formulas = ((value, name) for value, name in names.items() if isinstance(value, Formula))
        kept: dict[Number, str] = {value: name for value, name in formulas if value.args or name[0] == "c"}
        self.of = Expressions(band.launch.inputs, kept)

    def fields(self) -> dict[str, Any]:
        found, (offsets, heights) = self.schedule(), self.band.placement
        if self.copies(True):
            self.of.share([*offsets, *heights.values()])
        for buffer, offset in zip(found["buffers"], offsets, strict=True):
            buffer["offset"] = self.of(offset)
        return found | self.limits({}) | self.cycles({}) | {"where": self.of.where}

    def schedule(self) -> dict[str, Any]:
        band, of = self.band, self.of
        return {
            "statements": list(band.form.mapping.statements),
            "only_for": band.only_for,
            "serves": of(band.serves),
            "rewrites": list(band.form.spelling),
            "strip": list(self.program.band.named(self.program.tied)),
            "edges": band.edges,
            "wavefronts": band.wavefronts,
            "outer": [loop.name for loop in self.program.band.outer],
            "order": list(band.form.mapping.order),
            "levels": list(self.program.levels),
            "loops": {self.names[k]: self._loop(k) for k in self.program.band.order},
            "merged": [self.names[k] for k, _ in self.program.jobs],
            "jobs": of(band.jobs),
            "tiles_per_core": of(band.waves),
            "block_dim": of(band.working_cores),
            "steps": [{"does": step.label, "unit": step.pipe} for step in self.program.steps],
            "buffers": list(self._buffers()),
            "workspace": {name: of(each.bytes) for name, each in band.temporaries.items()},
            "ring_bytes": of(band.ring_bytes),
        }

    def _loop(self, k: int) -> dict[str, Any]:
        band, loop = self.band, self.band.loops[k]
        dealt = [pair for pair in self.program.jobs if pair[0] == k]
        return {
            "kind": loop.kind,
            "extent": self.of(loop.extent),
            "tiles": list(map(self.of, band.point[k])),
            "trips": self.of(self.program.tiles(k).value(band.point)),
            "split": self.of(self.program.trips(dealt[0]).value(band.point) if dealt else 1),
        }

    def _buffers(self) -> Iterator[dict[str, Any]]:
        band, of = self.band, self.of
        hoists = {move.buffers[0]: move.hoisted for move in loads(self.program).values()}
        for n, buffer in enumerate(self.program.buffers):
            shape, role = band.shapes[n], self._role(buffer)
            axes = [f"{self.names[k]}T" for k, _ in buffer.packed]
            axes += ["+".join(f"{self.names[k]}t" for k in dim.span.loops) or "-" for dim in buffer.dims]
            yield {
                "name": buffer.name,
                "memory": buffer.memory,
                "dtype": buffer.dtype.name,
                "role": role,
                "axes": axes,
                "shape": list(map(of, shape)),
                "strides": [of(math.prod(shape[place + 1 :])) for place in range(len(shape))],
                "bytes": of(band.sizes[n]),
                "copies": of(band.copies[n]),
                "depth": of(0 if role == "scratch" else band.copies[n]),
                "hoisted_above": list(dict.fromkeys(self.names[k] for k, _ in hoists.get(buffer.name, ()))),
            }

    def _role(self, buffer: Buffer) -> str:
        """Return the buffer's role in Autofuse, where a queue hands a buffer from one unit to another."""
        moves = [step for step in self.program.steps if isinstance(step, Move) and buffer.name in step.buffers]
        if moves and buffer.memory != self.band.launch.target.vector.memory:
            return "queue"
        roles = {"VECOUT" if move.stores and move.buffers[0] == buffer.name else "VECIN" for move in moves}
        return "+".join(sorted(roles)) or "scratch"

    def copies(self, most: bool) -> dict[Formula, int]:
        """Return the most, or else 1, for each variable that is a number of copies."""
        copies: list[Any] = self.band.copies
        return {count: count.high if most else 1 for count in copies if isinstance(count, Formula)}

    def limits(self, given: Mapping[Formula, int]) -> dict[str, Any]:
        band, of, count = self.band, self.of, len(self.band.placement[1])
        amounts = evaluate([need.amount for need in band.needs], given)
        of.share(amounts[count:])  # the memories come first, and are written out
        limits: dict[str, Any] = {}
        for place, (need, amount) in enumerate(zip(band.needs, amounts, strict=True)):
            if place < count or isinstance(evaluate([need.amount <= need.room], given)[0], Formula):
                name = need.name + "'" * sum(taken.rstrip("'") == need.name for taken in limits)
                total = sympy.Max(*of.sums(amount), evaluate=False) if place < count else of(amount)
                limits[name] = sympy.Le(total, of(need.room), evaluate=False)
        memories = {name: limits[name] for name in band.placement[1]}
        every = (tile for levels in band.point[: len(self.names)] for tile in levels)
        tiles = dict.fromkeys(tile for tile in every if tile in band.variables)
        largest = {of(tile): bound for tile in tiles if (bound := self._largest(tile, memories)) is not None}
        return {"peak": {name: limit.lhs for name, limit in memories.items()}, "limits": limits, "largest": largest}

    def _largest(self, variable: Formula, memories: Mapping[str, Any]) -> Any:
        """The bound that the memories set to a tile, given the others, if they are linear in it."""
        tile, bounds = self.of(variable), [self.of(variable.high if variable.within is None else variable.within)]
        for limit in memories.values():
            if any(value.has(tile) for value in definitions(self.of.where, [limit]).values()):
                return None
            for amount in limit.lhs.args if isinstance(limit.lhs, sympy.Max) else [limit.lhs]:
                rest, growing = amount.as_independent(tile, as_Add=True)
                if (slope := sympy.Add(*(term / tile for term in sympy.Add.make_args(growing)))).has(tile):
                    return None
                bounds += [sympy.floor((limit.rhs - rest) / slope, evaluate=False)] if slope != 0 else []
        return sympy.Min(*bounds, evaluate=False)

    def cycles(self, given: Mapping[Formula, int]) -> dict[str, Any]:
        band, model, of = self.band, self.band.model, self.of
        lanes = [*model.cost.lanes, model.cost.common]
        polys = [poly for lane in lanes for poly in (lane.per_wave, lane.fixed)]
        of.share(evaluate([product for poly in polys for product in band.terms(poly)], given))

        def total(poly: Poly, times: Any) -> Any:
            terms = band.terms(poly)
            pairs = zip(evaluate(list(terms), given), terms.values(), strict=True)
            return sympy.Add(*(sympy.Rational(factor) * times * of(product) for product, factor in pairs))

        *each, common = (total(lane.per_wave, of(band.waves)) + total(lane.fixed, 1) for lane in lanes)
        common += round(model.target.core_start) * of(smaller(band.jobs, band.cores))
        found = {
            lane.name: cycles
            for lane, cycles in zip(lanes, each, strict=False)
            if any(total(condition, 1) != 0 for condition in lane.conditions)
        }
        waiting = of(model.waits) * round(model.target.barrier)
        cycles = of(model.runs) * (sympy.Max(*found.values(), evaluate=False) + common) + waiting
        return {"lanes": found, "common": common, "cycles": cycles}
