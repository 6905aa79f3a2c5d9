"""Tells what kind of kernel it was given, and calls the reader for it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from autotile.errors import InputError, unknown
from autotile.files import is_json, parse_json, read_stream, read_text, shipped, standard_input
from autotile.frontends.nest.decorated import KernelFunction
from autotile.frontends.nest.reader import read_nest
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.te import expressions as te
from autotile.frontends.te.reader import read_tensors
from autotile.ir.kernel import Kernel, Promises
from autotile.ir.pins import Names, names_in
from autotile.ir.promises import with_promises

_SOURCE_TEXT = re.compile(r"[\n\r]|^\s*(\{|def\s+\w+\s*\()|\{.*\}")  # several lines, JSON, or a function on one
_LANGUAGES = {".c": "c", ".h": "c", ".i": "c", ".mlir": "mlir"}
_SIGNS = {
    "json": re.compile(r"\A\s*[{\[]"),
    "nest": re.compile(r"^\s*def\s+\w+\s*\(", re.MULTILINE),
    "mlir": re.compile(r"\bfunc(\.func)?\s+(private\s+)?@|\"func\.func\"|\b(affine|linalg)\.\w+\s+(%|ins|\{)"),
    "c": re.compile(r"^\s*#\s*(include\s*[<\"]|pragma\s+scop)|\bfor\s*\([^;()]*;|\bvoid\s+\w+\s*\(", re.MULTILINE),
}


class KernelText(Struct, frozen=True):
    """A kernel's file, read but not parsed."""

    file: str
    text: str
    function: str | None
    shipped: bool
    exported: bool = False  # the text is the graph of a program from `torch.export`
    macros: dict[str, str] = {}  # for C, those that are no whole numbers
    include: tuple[str, ...] = ()  # for C, the folders of its headers

    @property
    def language(self) -> str:
        """By the file's suffix, or else by its text."""
        named = _LANGUAGES.get(os.path.splitext(self.file)[1].lower())
        signs = (language for language, sign in _SIGNS.items() if sign.search(self.text))
        return named or next(signs, "json" if is_json(self.text) else "nest")


class Promised(Struct, frozen=True):
    """A kernel of any kind, with promises that are given beside it."""

    source: object
    promises: Promises


def given_promises(distinct: Names, finite: Names) -> Promises:
    return Promises.of(names_in(distinct, "distinct"), names_in(finite, "finite"))


def promised(source: object, promises: Promises) -> object:
    """Return the kernel with these promises. A file is read now, since standard input cannot be read twice."""
    read = _as_text(source)
    return Promised(read, promises) if promises else read


def with_macros(source: object, macros: Mapping[str, str], include: Sequence[str]) -> object:
    """Return the kernel with what -D and -I give C. Only a whole number is a size of any other kernel."""
    if isinstance(read := _as_text(source), KernelText) and read.language == "c":
        return structs.replace(read, macros=dict(macros), include=tuple(include))
    for name, text in macros.items():
        cause = "write it as NAME=N, NAME=N,N or NAME=LEAST..MOST, with whole numbers; only C has other macros"
        raise InputError(cause, f"-D {name}={text}".removesuffix("="))
    return read


def _as_text(source: object) -> object:
    if type(source).__name__ == "ExportedProgram":
        from autotile.frontends.torch.archive import graph_of_program

        return KernelText("<exported program>", graph_of_program(source), None, False, True)
    return kernel_text(os.fspath(source)) if isinstance(source, str | os.PathLike) else source


def takes_ranges(source: object) -> bool:
    """Whether what `promised` returned may have unknown sizes, as all but composites and built Kernels may."""
    if isinstance(source, Promised):
        return takes_ranges(source.source)
    written = isinstance(source, KernelFunction | te.Tensor | list | tuple)
    return source.exported or source.language != "json" if isinstance(source, KernelText) else written


def shipped_kernels() -> dict[str, Path]:
    return shipped("schedules", ".nest")


def load_kernel(source: object, sizes: Mapping[str, int], builder: OpenBuilder | None = None) -> Kernel:
    """With a `builder`, the sizes of a nest may be unknown."""
    return load_source(source, sizes, builder)[0]


def load_source(source: object, sizes: Mapping[str, int], builder: OpenBuilder | None = None) -> tuple[Kernel, Any]:
    """Return the kernel, and the composite description or the MLIR function that it was read from, if any."""
    match source := _as_text(source):
        case Promised(inner, promises):
            kernel, description = load_source(inner, sizes, builder)
            if builder and (read_again := builder.read_again):
                builder.read_again = lambda *given: with_promises(read_again(*given), promises)
            return with_promises(kernel, promises), description
        case Kernel():
            for name, size in sorted(sizes.items()):
                if source.sizes.get(name) != size:
                    raise InputError(f"a Kernel is built at fixed sizes; pass {name} where it is built")
            return source, None
        case KernelFunction():
            return source.read(sizes, builder), None
        case te.Tensor():
            return read_tensors([source], sizes, builder), None
        case list() | tuple() if source and all(isinstance(item, te.Tensor) for item in source):
            return read_tensors(source, sizes, builder), None
        case dict():
            from autotile.frontends.composite.reader import read_composite

            return read_composite(source, "<composite>", sizes), source
        case KernelText():
            return _read(source, sizes, builder)
    hint = "; put @autotile.kernel above it" if callable(source) else ""
    hint = "; pass torch.export.export(module, example_inputs)" if hasattr(source, "state_dict") else hint
    raise InputError(f"a {type(source).__name__} is not a kernel{hint}")


def kernel_text(name: str) -> KernelText:
    """Return the text of a shipped kernel, a file, standard input, or of source text that is given as it is."""
    if _SOURCE_TEXT.search(name) and not os.path.exists(name):
        text = read_stream(io.BytesIO(name.encode(errors="surrogatepass")), "<source>")
        return KernelText("<source>", text, None, False)
    if not name.strip():
        raise InputError("the kernel is empty; give a name, a path or source text")
    function, is_shipped = None, False
    before, _, after = name.rpartition(":")
    if before and after.isidentifier() and not os.path.exists(name):
        name, function = before, after
    known = shipped_kernels()
    if name == "-":
        name, text = "<stdin>", read_stream(standard_input(), "<stdin>")
    elif (path := known.get(name.lower())) and not os.path.isfile(name):
        name, text, is_shipped = path.name, read_text(path), True
    elif "\0" in name:
        raise InputError("this is no file's name", repr(name))
    elif name.isidentifier() and not os.path.exists(name):
        raise unknown("kernel or file", name, known)
    elif name.lower().endswith(".pt2"):
        from autotile.frontends.torch.archive import graph_in_file

        return KernelText(name, graph_in_file(name), None, False, True)
    else:
        text = read_text(Path(name))
    return KernelText(name, text, function, is_shipped)


def _read(source: KernelText, sizes: Mapping[str, int], builder: OpenBuilder | None) -> tuple[Kernel, Any]:
    name, text, function = source.file, source.text, source.function
    if source.exported:
        from autotile.frontends.torch.reader import read_exported

        return read_exported(text, name, sizes, builder), None
    if source.language == "c":
        from autotile.frontends.c.reader import read_c

        return read_c(text, name, sizes, function, source.macros, source.include, builder), None
    if source.language == "mlir":
        from autotile.frontends.mlir.reader import read_mlir

        found = read_mlir(text, name, sizes, function, builder)
        return found.kernel, found
    if source.language == "nest":
        return read_nest(text, name, sizes, function, builder=builder), None

    from autotile.frontends.composite.reader import read_composite

    if function:
        raise InputError(f"a composite description has no function {function}", name)
    description = parse_json(text, name)
    return read_composite(description, name, sizes), description
