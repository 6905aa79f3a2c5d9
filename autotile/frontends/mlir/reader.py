"""Reads a function of affine loops or of linalg operations, on memrefs or on tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from autotile.errors import InputError, check_known
from autotile.frontends.machine_arithmetic import reduce_extrema
from autotile.frontends.mlir.blocks import Blocks
from autotile.frontends.mlir.linalg import Linalg, Structured
from autotile.frontends.mlir.parser import Operation, parse_function
from autotile.frontends.mlir.shapes import Shapes, plain_name
from autotile.frontends.nesting import Context, declare, fit_to_accesses, mark_outputs, size_named
from autotile.frontends.open_builder import OpenBuilder
from autotile.ir.affine import constant
from autotile.ir.builder import KernelBuilder
from autotile.ir.dtypes import INTEGER, Kind, i64
from autotile.ir.expr import Load, cast
from autotile.ir.kernel import Kernel
from autotile.ir.size import MAX_EXTENT


class Function(NamedTuple):
    kernel: Kernel
    source: Operation
    operations: list[Structured]  # those of linalg, with the statements that each became


def read_mlir(
    text: str, file: str, sizes: Mapping[str, int], name: str | None = None, given: OpenBuilder | None = None
) -> Function:
    if given:
        given.read_again = lambda more, again=None, _=None: read_mlir(text, file, {**sizes, **more}, name, again).kernel
    function, builder, used = parse_function(text, file, name), given or KernelBuilder(), dict[str, int]()
    builder.isl.admit(sizes.values())

    def size(name: str) -> int:
        return used.setdefault(name, size_named(builder, sizes, name))

    blocks, body = Blocks(builder, function), function.blocks[0]
    linalg = blocks.structured = Linalg(blocks, function)
    indices = {each for op in function.within() if op.name == "arith.index_cast" for each in op.operands}
    unsized: dict[str, list[int]] = {}
    try:
        shapes = Shapes(function, sizes, size)
        for argument, kind in (
            (each, kind) for each, kind in body.arguments.items() if kind and each in blocks.last_use
        ):
            plain, dtype = plain_name(argument), kind.dtype if kind.dtype.bits else i64
            if (
                not kind.kind
                and dtype.kind is Kind.INT
                and (kind.dtype == INTEGER or argument in indices or plain in sizes)
            ):
                blocks.values[argument] = cast(constant(size(plain)), kind.dtype)
                continue
            shape = shapes.of(argument, kind)
            variable = declare(
                builder, plain, dtype, [MAX_EXTENT if n is None else n for n in shape], "input", Context()
            )
            unsized[variable.tensor.name] = [k for k, n in enumerate(shape) if n is None]
            blocks.values[argument] = variable if kind.kind else Load(variable.tensor.name, (), dtype)
        blocks.run(body, Context())
        for tensor, dimensions in unsized.items():
            fit_to_accesses(builder, tensor, dimensions)
        reduce_extrema(builder)
        mark_outputs(builder, {statement.write.tensor for statement in builder.statements}, function.name)
        kernel = builder.kernel(function.name, used)
    except InputError as error:
        raise error.placed(function.place) from None
    dynamic = (
        f"{plain_name(each)}_{k}"
        for each, kind in shapes.arguments.items()
        for k, n in enumerate(kind.shape)
        if n is None
    )
    check_known("size", sorted(sizes), list(itertools.chain(used, dynamic)), file)
    return Function(kernel, function, linalg.operations)
