"""Small tile graphs, written a line to an operation."""

import re

import pytest

import autotile
from autotile.graph.machine import Machine
from autotile.graph.readers.source import load_graph
from autotile.graph.scheduler.building import Builder
from autotile.graph.scheduler.dependences import dependences
from autotile.targets.reader import load_target

TILE = 65536
CAPACITIES = {"UB": 3 * TILE, "L1": 8 * TILE, "L0A": TILE, "L0B": TILE, "L0C": 2 * TILE, "BT": 1024}
_MOVE_PIPES = {"L1": "MTE1", "UB": "MTE3", "L0C": "FIXP"}


def graph(text, capacities=(), **keys):
    """Lines such as `p = add a b @30 core='vector0'`, `q:L1[64,128]f16 = move p`, `v<a+32,0>[32,128] = view a`.

    An operation is named `do_` and its first result. `a = load` and `store a` make their own DDR tensors. A result
    is a 128 x 128 tile of fp32 in UB unless it says otherwise; `<a>` makes it an alias of `a`.
    """
    tensors, ops = {}, []

    def declare(word):
        name, memory, alias, offset, shape, dtype = re.fullmatch(
            r"(\w+)(?::(\w+))?(?:<(\w+)(?:\+([\d,]+))?>)?(?:\[([\d,]+)\])?(\w+)?", word
        ).groups()
        like = tensors.get(alias or name, {"memory": "UB", "shape": [128, 128], "dtype": "fp32"})
        tensor = {"name": name, "memory": memory or like["memory"], "dtype": dtype or like["dtype"]}
        tensor["shape"] = [int(n) for n in shape.split(",")] if shape else like["shape"]
        if alias:
            tensor |= {"alias_of": alias, "offset": [int(n) for n in (offset or "0,0").split(",")]}
        tensors.setdefault(name, tensor)
        return name

    for line in filter(None, map(str.strip, re.split(r"[;\n]", text))):
        left, _, right = line.rpartition(" = ")
        kind, *words = right.split()
        if kind == "buffer":
            declare(words[0])
            continue
        outputs = [declare(word) for word in left.split()]
        inputs = [word for word in words if word.isidentifier()]
        op = {"name": f"do_{outputs[0]}" if outputs else f"store_{inputs[0]}", "kind": kind, "pipe": "VECTOR"}
        while any(other["name"] == op["name"] for other in ops):
            op["name"] += "_"
        if kind in ("load", "store"):
            near = tensors[(outputs if kind == "load" else inputs)[0]]
            far = [declare(f"gm_{op['name']}:DDR[{','.join(map(str, near['shape']))}]{near['dtype']}")]
            inputs, outputs = (inputs or far, outputs) if kind == "load" else (inputs, outputs or far)
            pipe = "MTE2" if kind == "load" else _MOVE_PIPES[near["memory"]]
            op |= {"kind": "copy_in" if kind == "load" else "copy_out", "pipe": pipe}
        elif kind in ("view", "reshape", "assemble"):
            op["pipe"] = None
        elif kind in ("move", "matmul"):
            op["pipe"] = "CUBE" if kind == "matmul" else _MOVE_PIPES[tensors[inputs[0]]["memory"]]
        for word in words:
            if word.startswith("@"):
                op["cycles"] = int(word[1:])
            elif "=" in word:
                key, value = word.split("=")
                op[key] = eval(value)
        ops.append(op | {"inputs": inputs, "outputs": outputs})
    return {"capacities": CAPACITIES | dict(capacities), "tensors": list(tensors.values()), "ops": ops, **keys}


def product(rows, columns, depth, tile="[16,16]"):
    """The tile graph of a matrix product: each operand tile is loaded once, and each result tile is a chain."""
    lines = [f"a{i}_{k}:L1{tile} = load @40" for i in range(rows) for k in range(depth)]
    lines += [f"b{k}_{j}:L1{tile} = load @40" for j in range(columns) for k in range(depth)]
    for i in range(rows):
        for j in range(columns):
            for k in range(depth):
                at = f"{i}_{j}_{k}"
                result, partial = (f"<c{i}_{j}_0>", f"c{i}_{j}_{k - 1}") if k else (f":L0C{tile}", "")
                lines += [f"l{at}:L0A{tile} = move a{i}_{k} @4", f"r{at}:L0B{tile} = move b{k}_{j} @4"]
                lines.append(f"c{at}{result} = matmul l{at} r{at} {partial} @16")
            lines.append(f"store c{i}_{j}_{depth - 1} @30")
    return "\n".join(lines)


def run(text, capacities=(), goal="traffic", effort=3, **keys):
    return autotile.schedule(graph(text, capacities, **keys), goal=goal, effort=effort)


def by_name(rows):
    return {row.name: row for row in reversed(rows)}


def refused(text, capacities=(), **keys):
    with pytest.raises(autotile.Error) as caught:
        run(text, capacities, **keys)
    return caught.value


def problem_of(text, capacities=()):
    loaded = load_graph(graph(text, capacities))
    machine = Machine.of(loaded, load_target(None), "cycles")
    return Builder(loaded, machine, dependences(loaded), False).build({}, {})
