"""One of AKG's bands as a Kernel, so that the planner can choose and price its tiles."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import structs

from autotile.backends.akg.graph import Graph, Op
from autotile.backends.akg.request import Request, tile_pins
from autotile.backends.akg.schedule import Nest
from autotile.errors import Error
from autotile.frontends.composite.reader import read_composite
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.pins import EVERY_BUFFER
from autotile.ir.plan import Plan

_WHOLE = 1 << 40


class Pricer:
    def __init__(self, nest: Nest, request: Request) -> None:
        self.nest, self.kernel = nest, _kernel(nest)
        self.names = {name for statement in self.kernel.statements for name in statement.loops}
        self.places = [place for place in range(len(nest.loops)) if f"loop{place}" in self.names]
        moved = tuple(f"{name}_local" for name, tensor in self.kernel.tensors.items() if tensor.role != "temporary")
        kept = (EVERY_BUFFER, *request.target.memory)
        self.request = request.plain().pinning(
            copies={key: n for key, n in request.pins.copies.items() if key in kept or key.startswith(moved)},
            order=tuple(f"loop{place}" for place in self.places),
            split={f"loop{place}": 1 for place in self.places if not nest.loops[place].parallel},
        )
        self.failure = ""  # why the last call found no plan

    def plans(self, fixed: Mapping[int, int], cores: int, divide: Collection[int] = (), count: int = 1) -> list[Plan]:
        """The best plans with these tiles fixed, by place. There are none if the planner cannot run AKG's band."""
        tiles = {f"loop{place}": [fixed[place]] for place in self.places if place in fixed}
        tiles |= {name: [_WHOLE] for name in sorted(self.names) if name.startswith("inner")}
        dividing = tuple(f"loop{place}" for place in self.places if place in divide and place not in fixed)
        try:
            return self.request.pinning(fix=tile_pins(tiles), cores=cores, divide=dividing).plans(self.kernel, count)
        except Error as error:
            self.failure = str(error).splitlines()[0]
            return []

    def price(self, tiles: Sequence[int], cores: int) -> Plan | None:
        return next(iter(self.plans(dict(enumerate(tiles)), cores)), None)


def tiles_of(plan: Plan) -> dict[int, int]:
    """Return the plan's tiles by place. Of two loops that AKG does not tell apart, the smaller tile counts."""
    tiles: dict[int, int] = {}
    for name, sizes in (item for band in plan.bands for item in band.tiles.items()):
        if match := re.match(r"loop(\d+)", name):
            tiles[int(match[1])] = min(sizes[0], tiles.get(int(match[1]), _WHOLE))
    return tiles


def _kernel(nest: Nest) -> Kernel:
    kernel = read_composite(_description(nest.graph), "<AKG's band>", {})
    ops = {op.result: op for op in nest.graph.ops}

    def named(statement: Statement) -> Statement:
        op = ops.get(statement.write.tensor) or ops[statement.write.tensor.removesuffix("_acc")]
        domain, places = nest.graph.domain(op), nest.places[op.result]
        longer = (
            f"inner{len(domain) - k}" if places[k] is None or not nest.tiled else f"loop{places[k]}"
            for k, n in enumerate(domain)
            if n > 1 and (statement.reduction or not op.reduces or k not in op.axes)
        )
        loops = (next(longer) if len(r) > 1 else f"unit{k}" for k, r in enumerate(statement.ranges))
        return structs.replace(statement, loops=tuple(loops))

    return structs.replace(kernel, statements=tuple(map(named, kernel.statements)))


def _description(graph: Graph) -> dict[str, Any]:
    """Return the graph as a composite. Broadcasts and reshapes are copies, and an irregular op a copy from DDR."""
    made = {op.result for op in graph.ops}
    inputs: dict[str, Any] = {}
    outputs = list(graph.outputs)

    def tensor(name: str, like: str = "") -> dict[str, Any]:
        desc = {"tensor_name": name, "shape": graph.shapes[like or name], "data_type": graph.types[like or name]}
        return desc if name in made else inputs.setdefault(name, desc)

    def entry(op: Op) -> dict[str, Any]:
        name = "Cast" if op.name in ("BroadcastTo", "Reshape") else op.name
        operands = [tensor(x) if isinstance(x, str) else msgspec.to_builtins(x) for x in op.operands]
        if any(graph.subscripts(op, x) is None for x in op.inputs):
            outputs.extend(made.intersection(op.inputs))
            name, operands = "Cast", [tensor(f"{op.result}_source", op.result)]
        elif op.name == "Reshape":
            operands = [operands[0] | {"shape": graph.shapes[op.result]}]
        axes = {"axis": list(op.axes), "perm": list(op.axes)}
        return {"name": name, "input_desc": [operands], "output_desc": [tensor(op.result)], "attr": axes}

    ops = list(map(entry, graph.ops))
    results = [tensor(name) for name in sorted(set(outputs))]
    return {"op_desc": ops, "input_desc": [list(inputs.values())], "output_desc": results}
