"""The graph of an exported program, in the JSON that a .pt2 file holds. Its weights and pickles are never opened."""

from __future__ import annotations

import json
import operator
import zipfile
import zlib
from typing import Any

from msgspec import Struct

from autotile.errors import InputError
from autotile.files import read_stream

# The numbers of `ScalarType` in torch/_export/serde/schema.py.
TYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1))
TYPES |= {10: "complex64", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2"}
TYPES |= {33: "float8_e8m0fnu", 34: "uint32", 35: "uint64"}
_MEMBERS = ("/models/model.json", "serialized_exported_program.json")  # since PyTorch 2.8, and before

Tagged = dict[str, Any]  # one key, such as `as_int`, with its value


class Argument(Struct):
    name: str
    arg: Tagged


class Node(Struct):
    target: str
    inputs: list[Argument]
    outputs: list[Tagged]
    metadata: dict[str, str] = {}


class TensorMeta(Struct):
    dtype: int
    sizes: list[Tagged]


class Graph(Struct):
    nodes: list[Node]
    tensor_values: dict[str, TensorMeta]
    sym_int_values: dict[str, Tagged] = {}


class Signature(Struct):
    input_specs: list[dict[str, Tagged]]
    output_specs: list[dict[str, Tagged]]


class GraphModule(Struct):
    graph: Graph
    signature: Signature


class Limits(Struct):
    min_val: int | None = None
    max_val: int | None = None


class Program(Struct):
    graph_module: GraphModule
    range_constraints: dict[str, Limits] = {}


def graph_in_file(path: str) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            if not (names := [name for name in archive.namelist() if name.endswith(_MEMBERS)]):
                raise InputError("it holds no exported program; write it with torch.export.save", path)
            with archive.open(names[0]) as stream:
                return read_stream(stream, path)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror or error}", path) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InputError(f"it is no archive of torch.export.save, or a damaged one: {error}", path) from None


def graph_of_program(program: Any) -> str:
    """Return that JSON for an `ExportedProgram`. PyTorch's own writer would copy every weight."""
    tensors, numbers, nodes = dict[str, object](), dict[str, object](), []

    def tagged(value: Any) -> Tagged:
        if isinstance(value, list | tuple):
            return {"as_list": list(map(tagged, value))}
        if hasattr(value, "meta"):
            held = value.meta.get("val")
            if hasattr(held, "shape"):
                tensors[value.name] = {"dtype": _type_number(held.dtype), "sizes": list(map(_size, held.shape))}
                return {"as_tensor": {"name": value.name}}
            if isinstance(held, int) or type(held).__name__ == "SymInt":
                numbers[value.name] = _size(held)
            return {"as_name": value.name}
        if type(value).__name__ == "dtype":
            return {"as_scalar_type": _type_number(value)}
        return (
            {"as_none": True}
            if value is None
            else {"as_value": value if isinstance(value, int | float) else str(value)}
        )

    by_name = {node.name: node for node in program.graph.nodes}
    for node in (n for n in by_name.values() if n.op == "call_function" and n.target is not operator.getitem):
        schema = getattr(node.target, "_schema", None)
        given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) if schema else {}
        parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        several = isinstance(held := node.meta.get("val"), list | tuple)
        stack = ";".join(f"{key},{path},{kind}" for key, (path, kind) in node.meta.get("nn_module_stack", {}).items())
        nodes.append(
            {
                "target": f"torch.ops.{node.target}" if schema else str(getattr(node.target, "__name__", node.target)),
                "inputs": [{"name": name, "arg": tagged(value)} for name, value in (given | node.kwargs).items()],
                "outputs": [tagged(parts.get(k)) for k in range(len(held))] if several else [tagged(node)],
                "metadata": {"nn_module_stack": stack},
            }
        )

    def spec(each: Any) -> dict[str, object]:
        argument = tagged(by_name.get(getattr(each.arg, "name", "")))
        return {each.kind.name.lower(): {"arg": argument, "given_name": each.target}}

    signature = program.graph_signature
    specs = {kind: list(map(spec, getattr(signature, kind))) for kind in ("input_specs", "output_specs")}
    limits = {
        str(symbol): {"min_val": _finite(values.lower), "max_val": _finite(values.upper)}
        for symbol, values in program.range_constraints.items()
    }
    graph = {"nodes": nodes, "tensor_values": tensors, "sym_int_values": numbers}
    return json.dumps({"graph_module": {"graph": graph, "signature": specs}, "range_constraints": limits})


def _type_number(dtype: object) -> int:
    return next((number for number, name in TYPES.items() if str(dtype) == f"torch.{name}"), 0)


def _size(size: Any) -> Tagged:
    from sympy import srepr

    if isinstance(size, int):
        return {"as_int": size}
    return {"as_expr": {"expr_str": srepr(size.node.expr), "hint": {"as_int": size.node.hint}}}


def _finite(limit: Any) -> int | None:
    return int(limit) if limit.is_Integer else None
