"""A whole module: a function for each band, and the launcher that calls them in order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autotile.codegen.c.names import comment
from autotile.codegen.text import band_title, expression_text
from autotile.codegen.triton.helpers import HELPERS
from autotile.codegen.triton.kernel import BandWriter, Function
from autotile.codegen.triton.statements import Names, names_in, wrapped, written
from autotile.codegen.triton.values import type_name
from autotile.codegen.triton.variants import Choice, Launch, Tree, Variant, variants
from autotile.ir.affine import iterator
from autotile.ir.dtypes import DType, i4
from autotile.ir.kernel import Promises, Tensor
from autotile.ir.tile_program import Band, Body, For, If

_OPTIONS = '''\
def compiler_options(multibuffer):
    """Triton's interpreter refuses the options of Huawei's compiler."""
    return {} if os.environ.get("TRITON_INTERPRET") == "1" else {"multibuffer": multibuffer}'''


class Call(NamedTuple):
    """One line of the launcher."""

    variant: Variant
    band: Band
    name: str
    function: Function
    temporaries: dict[str, Tensor]  # by their keys in the workspace

    @property
    def launch(self) -> Launch:
        return self.variant.launches[self.band.number]


class Module:
    """Raises Inexpressible if a band cannot be written. `ranges` has the sizes that the launcher reads."""

    def __init__(self, tree: Tree, ranges: Mapping[str, range] = {}) -> None:
        self.tree, self.ranges = tree, ranges
        self.program, _, self.sizes = variants(tree)[-1]
        self.names = Names([*HELPERS, "compiler_options", *self.sizes.names.values()])
        self.launcher = self.names.fresh(self.program.kernel.name)
        self._globals = sorted(self.names.taken)
        self.parameters = {n: t for n, t in self.program.tensors.items() if n not in self.program.workspace}
        self.arguments = {name: self.names.fresh(name) for name in self.parameters}
        self.sources = self.sizes.sources(ranges, {name: stored_shape(t) for name, t in self.parameters.items()})
        self.workspace: dict[str, tuple[DType, tuple[int, ...]]] = {}  # the largest that any variant needs
        self.calls: list[Call] = []
        self._functions: dict[tuple[str, ...], str] = {}  # by its parameters and body, the name of each
        self._definitions: list[str] = []
        self._launches = list(self._chosen(tree))

    def _chosen(self, tree: Tree, keyword: str = "if") -> Iterator[str]:
        if not isinstance(tree, Choice):
            yield from self._variant(tree) if tree else ["return"]
            return
        yield f"{keyword} {self.sizes.names[tree.size]} {'<=' if tree.threshold else '=='} {tree.threshold}:"
        yield from _indented(self._chosen(tree.low))
        if not tree.low and keyword == "if":
            yield from self._chosen(tree.high)
        elif isinstance(tree.high, Choice):
            yield from self._chosen(tree.high, "elif")
        else:
            yield from ("else:", *_indented(self._chosen(tree.high)))

    def _variant(self, variant: Variant) -> Iterator[str]:
        earlier, launches = len(self.calls), list(self._body(variant, variant.nest.body))
        if temporaries := {key: t for call in self.calls[earlier:] for key, t in call.temporaries.items()}:
            like = next(self.arguments[name] for name, tensor in self.parameters.items() if tensor.role == "output")
            yield from ("if workspace is None:", "    import torch", "", "    workspace = {")
            for key, tensor in temporaries.items():
                shape, dtype = _tuple(list(map(variant.sizes.text, tensor.shape))), type_name(tensor.dtype)
                yield f'        "{key}": torch.empty({shape}, dtype=torch.{dtype}, device={like}.device),'
            yield "    }"
        yield from launches

    def _body(self, variant: Variant, body: Body) -> Iterator[str]:
        outer = [self.names.of(("loop", name), name) for name in variant.nest.variables]
        for node in body:
            if isinstance(node, Band):
                yield self._launch(variant, node)
            elif isinstance(node, For):
                start, stop = (variant.sizes.text(end.const) for end in (node.start, node.stop))
                yield f"for {outer[node.variable]} in range({start}, {stop}):"
            elif isinstance(node, If):
                yield f"if {expression_text(node.condition, outer)}:"
            if isinstance(node, For | If):
                yield from _indented(self._body(variant, node.body))

    def _launch(self, variant: Variant, band: Band) -> str:
        launch, arguments, temporaries = variant.launches[band.number], [], {}
        function = BandWriter(variant, band, self._globals).function()
        for name in function.tensors:
            type_name(variant.nest.kernel.tensors[name].dtype)  # which refuses one that Triton lacks
            if name not in self.parameters:
                key = self._reserved(tensor := variant.nest.kernel.tensors[name], variant)
                temporaries[key] = tensor
            arguments.append(self.arguments.get(name) or f'workspace["{key}"]')
        arguments += [*function.sizes, *(self.names.of(("loop", name), name) for name in function.outer)]
        arguments += [f"{name}={value}" for name, value in function.constants.items()]
        arguments.append(f"**compiler_options(multibuffer={launch.multibuffer})")
        name = self._defined(function, band, len(variant.nest.bands) > 1)
        self.calls.append(Call(variant, band, name, function, temporaries))
        return f"{name}[({launch.programs},)]({', '.join(arguments)})"

    def _reserved(self, tensor: Tensor, variant: Variant) -> str:
        """Make room for a temporary in the workspace, and return its key."""
        key, shape = comment(tensor.name), tuple(map(variant.sizes.most, tensor.shape))
        if key in self.workspace and self.workspace[key][0] != tensor.dtype:
            key += f"_{tensor.dtype}"
        self.workspace[key] = tensor.dtype, max(shape, self.workspace.get(key, (None, shape))[1], key=math.prod)
        return key

    def _defined(self, function: Function, band: Band, several: bool) -> str:
        parameters = ", ".join([*function.parameters, *(f"{name}: tl.constexpr" for name in function.constants)])
        body = list(written(function.body, "    ")) or ["    pass"]
        if (key := (parameters, *body)) not in self._functions:
            name = self.names.fresh(f"{self.launcher}_band{band.number}" if several else f"{self.launcher}_kernel")
            # Triton would compile again for each value that is 1 or a multiple of 16.
            varying = ", ".join(f'"{scalar}"' for scalar in function.parameters[len(function.tensors) :])
            decorator = f"@triton.jit(do_not_specialize=[{varying}])" if varying else "@triton.jit"
            head = [f"# {comment(band_title(band))}.", decorator, *wrapped(f"def {name}({parameters}):", "")]
            self._definitions.append("\n".join([*head, *body]))
            self._functions[key] = name
        return self._functions[key]

    def source(self) -> str:
        used, helpers = {name for text in self._definitions for name in names_in(text)}, list[str]()
        for name, text in reversed(HELPERS.items()):
            if name in used:
                helpers.insert(0, text)
                used.update(names_in(text))
        entries = "".join(f'    "{key}": ("{dtype}", {shape}),\n' for key, (dtype, shape) in self.workspace.items())
        table = f"WORKSPACE = {{\n{entries}}}" if entries else "WORKSPACE = {}"
        head = f"{self._description()}\n\nimport os\n\nimport triton\nimport triton.language as tl\n\n{table}"
        return "\n\n\n".join([head, *helpers, *self._definitions, _OPTIONS, self._launcher()]) + "\n"

    def _description(self) -> str:
        program, promises = self.program, Promises()
        for variant in variants(self.tree):
            promises |= variant.nest.promises
        sizes = {name: f"{name} = {self.sizes.text(size)}" for name, size in program.kernel.sizes.items()}
        sizes |= {name: f"{name} from {values[0]} to {values[-1]}" for name, values in self.ranges.items()}
        title = ", ".join([f"{program.kernel.name}, as autotile tiled it for {program.target}", *sizes.values()])
        lines = ["The bounds and masks are for the blocks below. For other blocks, emit it again with --fix."]
        return '"""' + "\n".join([f"{comment(title)}.", "", *lines, *promises.sentences(comment)]) + '\n"""'

    def _launcher(self) -> str:
        lines = ['"""Tensors are contiguous, and outputs are written in place.', ""]
        lines += [f"{self.arguments[name]}: {self._described(tensor)}" for name, tensor in self.parameters.items()]
        lines += ['"""', *self._checks(), *self._launches]
        head = wrapped(f"def {self.launcher}({', '.join([*self.arguments.values(), 'workspace=None'])}):", "")
        indents = ("    " + line[: len(line) - len(line.lstrip())] for line in lines)
        body = (part for line, indent in zip(lines, indents, strict=True) for part in wrapped(line.lstrip(), indent))
        return "\n".join([*head, *map(str.rstrip, body)])

    def _checks(self) -> Iterator[str]:
        """Yield the lines that read the sizes, and refuse any tensor that the kernels would overrun."""
        for name, (tensor, dim, times, more) in self.sources.items():
            size, values, length = self.sizes.names[name], self.ranges[name], f"{self.arguments[tensor]}.shape[{dim}]"
            yield f"{size} = {expression_text((iterator(0) - more) // times, [length])}"
            yield f"if not {values[0]} <= {size} <= {values[-1]}:"
            yield f'    raise ValueError(f"{size} is {{{size}}}, and this kernel takes {values[0]} to {values[-1]}")'
        shaped = {self.arguments[name]: stored_shape(t) for name, t in self.parameters.items() if t.shape}
        if shaped:
            yield f"shapes = {_tuple([f'tuple({name}.shape)' for name in shaped])}"
            yield f"expected = {_tuple([_tuple(list(map(self.sizes.text, shape))) for shape in shaped.values()])}"
            yield "if shapes != expected:"
            yield '    raise ValueError(f"the shapes are {shapes}, and this kernel takes {expected}")'

    def _described(self, tensor: Tensor) -> str:
        if is_number(tensor):
            return f"{tensor.dtype}, as a number"
        text = f"{tensor.dtype}[{', '.join(map(self.sizes.text, tensor.declared or tensor.shape))}], {tensor.role}"
        return f"{text}, as int8 with two in a byte, low half first" if tensor.dtype == i4 else text


def is_number(tensor: Tensor) -> bool:
    """Whether the launcher takes it by value."""
    return tensor.role == "input" and not tensor.shape


def stored_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape that the caller's tensor has. Two of i4 lie in one byte."""
    shape = tensor.declared or tensor.shape
    return (*shape[:-1], -(-shape[-1] // 2)) if tensor.dtype == i4 else shape


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
