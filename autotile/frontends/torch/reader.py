"""Goes through an exported program's operators, and makes a Kernel of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import structs

from autotile.errors import InputError
from autotile.files import parse_json
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.te import expressions as te
from autotile.frontends.te.reader import needed, read_tensors
from autotile.frontends.torch.archive import TYPES, Node, Program, Tagged
from autotile.frontends.torch.call import Call
from autotile.frontends.torch.pointwise import MAYBE_VIEWS, POINTWISE
from autotile.frontends.torch.products import PRODUCTS
from autotile.frontends.torch.sizes import Sizes
from autotile.frontends.torch.values import Graph, Value
from autotile.frontends.torch.views import COPIES, VIEWS
from autotile.ir.dtypes import DTYPES, DType
from autotile.ir.kernel import Kernel

OPERATORS = VIEWS | MAYBE_VIEWS | COPIES | POINTWISE | PRODUCTS
_MOST_WORK = 40  # operations in one statement


def read_exported(text: str, file: str, sizes: Mapping[str, int], builder: OpenBuilder | None = None) -> Kernel:
    description = parse_json(text, file)
    with _blaming(file):
        reader = _Reader(msgspec.convert(description, Program))
        live = set(needed(parameters := reader.parameters()))
        order = [tensor for tensor in reader.graph.tensors if tensor in live]
        known = {n: v for n, v in reader.sizes.values(sizes).items() if not builder or n not in builder.unknown}
        kernel = read_tensors(parameters, known, builder, order=order)
    return structs.replace(kernel, name=reader.name, modules=reader.graph.modules)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    """The arguments of an operator are whatever the file says, so Python's own errors are the file's."""
    try:
        yield
    except InputError as error:
        raise type(error)(str(error), place) from None
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
        raise InputError(f"this is not as torch.export writes it: {str(error).rpartition('() ')[2]}", place) from None


class _Reader:
    def __init__(self, program: Program) -> None:
        self.module, self.sizes = program.graph_module, Sizes(program.range_constraints)
        self.graph, self.values = Graph(self.sizes), dict[str, Value]()
        self.name = next((stack[0][1] for stack in map(_modules, self.module.graph.nodes) if stack), "model")
        self._memory: dict[str, str] = {}  # by value, the one whose memory it shares
        self._inputs: dict[str, te.Tensor] = {}

    def parameters(self) -> list[te.Tensor]:
        """Return the inputs that are read, in the program's order, and then the outputs."""
        for spec in (fields for each in self.module.signature.input_specs for fields in each.values()):
            for name in _tensors(spec.get("arg")):
                self._input(name, next((v for key, v in spec.items() if key.endswith("_name") and v), name))
        results: list[str] = []
        for kind, spec in (pair for each in self.module.signature.output_specs for pair in each.items()):
            if kind != "user_output":
                raise InputError(f"it has a {kind.replace('_', ' ')}; only programs that return their results are read")
            results += _tensors(spec["arg"])
        nodes = self._live(results)
        unknown = Counter(node.target.removeprefix("torch.ops.") for node in nodes if not _operator(node))
        if unknown:
            listed = ", ".join(f"{name}{f' ({count} times)' * (count > 1)}" for name, count in sorted(unknown.items()))
            raise InputError(f"autotile does not know these operators: {listed}")
        readers = Counter([*results, *(name for node in nodes for name in set(_operands(node)))])
        for node in nodes:
            with _blaming(f"{node.target.removeprefix('torch.ops.')} in {_module(node) or 'the top module'}"):
                self._apply(node, readers)
        outputs = [self.graph.parameter("output", *self._described(name), self._value(name))[0] for name in results]
        if not outputs:
            raise InputError("it returns no tensor")
        read = set(needed(outputs))
        return [*(tensor for tensor in self._inputs.values() if tensor in read), *outputs]

    def _input(self, name: str, given: str) -> None:
        for axis, size in enumerate(self.module.graph.tensor_values[name].sizes):
            self.sizes.name(size, re.sub(r"\W", "_", f"{name}_dim{axis}", flags=re.ASCII))
        self._inputs[name], self.values[name] = self.graph.parameter(given, *self._described(name))

    def _described(self, name: str) -> tuple[tuple[int, ...], DType]:
        meta = self.module.graph.tensor_values[name]
        if meta.dtype not in TYPES:
            raise InputError(f"{name} has a type that no target has")
        return tuple(map(self.sizes, meta.sizes)), DTYPES[TYPES[meta.dtype]]

    def _live(self, results: list[str]) -> list[Node]:
        """Return the nodes that results need, and those that write in place. Sizes are read from the shapes."""
        wanted, found = set(results), []
        for node in reversed(self.module.graph.nodes):
            if not wanted.isdisjoint(made := list(_tensors(node.outputs))) or (made and _in_place(node)):
                wanted.update(_operands(node))
                found.append(node)
        return found[::-1]

    def _value(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if name in self._memory:
            raise InputError(f"{name} was changed in place through another view; call run_decompositions() first")
        raise InputError(f"{name} is an output of an operator that is not read, such as the indices of a maximum")

    def _argument(self, tagged: Tagged) -> Any:
        ((tag, held),) = tagged.items()
        if tag in ("as_tensor", "as_tensors"):
            return self._value(held["name"]) if tag == "as_tensor" else [self._value(each["name"]) for each in held]
        if tag in ("as_sym_ints", "as_list"):
            return list(map(self._argument, held))
        if tag in ("as_sym_int", "as_sym_float", "as_optional_tensor"):
            return self._argument(held)
        if tag == "as_name":
            if held not in self.module.graph.sym_int_values:
                raise InputError(f"{held} is a real number that depends on a dynamic size; export that size as fixed")
            return self.sizes(self.module.graph.sym_int_values[held])
        return None if tag == "as_none" else float(held) if tag == "as_float" else held

    def _apply(self, node: Node, readers: Mapping[str, int]) -> None:
        outputs = [each for tagged in node.outputs for each in list(_tensors(tagged)) or [""]]
        first, short = next(filter(None, outputs)), _operator(node)
        module = _module(node)
        self.graph.stem = "_".join(module.split(".")[-1:] + [short.strip("_")][: 1 - bool(module)]), module
        arguments = {argument.name: self._argument(argument.arg) for argument in node.inputs}
        subject = [arguments.pop(name) for name in ("self", "input") if name in arguments]
        found = OPERATORS[short](Call(self.graph, *self._described(first)), *subject, **arguments)
        source = next(iter(_operands(node)), "")
        memory = self._memory.get(source, source)
        if _in_place(node):
            if memory in self._inputs:
                raise InputError(f"it changes the input {memory} in place")
            for name in [name for name in self.values if self._memory.get(name, name) == memory]:
                del self.values[name]
        for name, value in zip(outputs, found if isinstance(found, list) else [found], strict=False):
            if name in readers:
                if value.shape != self._described(name)[0]:
                    raise InputError(f"the shape of {name} does not follow from the operands")
                shares = _in_place(node) or short in VIEWS or (subject and value is subject[0] and short in MAYBE_VIEWS)
                self._memory[name] = memory if shares else name
                self.values[name] = self.graph.stored(value) if readers[name] > 1 or value.work > _MOST_WORK else value


def _in_place(node: Node) -> bool:
    return bool(re.fullmatch(r"torch\.ops\.aten\.[a-z]\w*_\.\w+", node.target))


def _operator(node: Node) -> str:
    """Return its key in `OPERATORS`, or nothing."""
    match = re.fullmatch(r"torch\.ops\.aten\.(\w+)\.(\w+)", node.target)
    name = match[1].removesuffix("_" * _in_place(node)) if match else ""
    return name if name in OPERATORS and match and match.groups() != ("view", "dtype") else ""


def _tensors(tagged: Any) -> Iterator[str]:
    """Yield the names of the tensors in an argument."""
    if isinstance(tagged, dict) and isinstance(tagged.get("name"), str):
        yield tagged["name"]
    elif isinstance(tagged, dict | list):
        for part in tagged.values() if isinstance(tagged, dict) else tagged:
            yield from _tensors(part)


def _operands(node: Node) -> Iterator[str]:
    return _tensors([argument.arg for argument in node.inputs])


def _modules(node: Node) -> list[tuple[str, str]]:
    """Return the path and the class of each module that it lies in, outermost first."""
    entries = (entry.split(",") for entry in node.metadata.get("nn_module_stack", "").split(";"))
    named = [(entry[-2], entry[-1].rpartition(".")[2]) for entry in entries if len(entry) > 2]
    return [(path, kind) for path, kind in named if kind.isidentifier() and not kind.startswith("_empty")]


def _module(node: Node) -> str:
    return "".join(filter(str.isprintable, _modules(node)[-1][0])) if _modules(node) else ""
