"""The small kernels that go with a split reduction: one that clears its result, or one that joins its parts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import DType
from autotile.ir.expr import Const, Expr, Load, Op, apply, cast, identity, substitute
from autotile.ir.formula import round_up
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement, Tensor
from autotile.rewrite.editing import unused_loop_ids

_LOWEST = {"f16": -65504.0, "bf16": -3.38e38, "f32": -3.4e38, "f64": -1.7e308}


class Partial(Struct, frozen=True):
    """A reduction whose parts each leave a result in the workspace."""

    statement: Statement
    parts: int
    continues: bool  # it adds to what its tensor already holds, with no fill before it
    maximum: Load | None = None  # for an online sum, the maximum that weights it, in the statement's iterators
    scale: float | None = 1  # as in `Online`


def clearing(kernel: Kernel, fills: Sequence[Statement]) -> Kernel:
    """Return a kernel of the fills alone, which initialises the results before parts add to them atomically."""
    taken = {statement.name for statement in kernel.statements}
    statements = tuple(structs.replace(fill, name=unique(f"{fill.name}_clear", taken)) for fill in fills)
    return structs.replace(kernel, tensors=_seen_from(kernel, statements, {}), statements=statements)


def workspace_name(kernel: Kernel, tensor: str) -> str:
    return unique(f"{tensor}_parts", kernel.tensors)


def workspace_shape(shape: Sequence[int], dtype: DType, parts: int, block_bytes: int) -> tuple[int, ...]:
    """Return a shape with one slice per part. Rows are padded to whole blocks, so no store reaches another part's."""
    *rows, last = shape or (1,)
    return (parts, *rows, round_up(last, max(block_bytes * 8 // dtype.bits, 1)))


def joining(kernel: Kernel, partials: Sequence[Partial], depth: int, block_bytes: int) -> Kernel:
    """Return the kernel that reduces each result's parts, maxima first. It shares the `depth` outermost loops."""
    builder, workspace = KernelBuilder(kernel.sizes.values()), {}
    for partial in partials:
        tensor = kernel.tensors[partial.statement.write.tensor]
        shape = workspace_shape(tensor.shape, tensor.dtype, partial.parts, block_bytes)
        name = workspace_name(kernel, tensor.name)
        workspace[name] = Tensor(name, tensor.dtype, shape, "input", tensor.fractal)
    builder.tensors = kernel.tensors | workspace
    names = {statement.name for statement in kernel.statements}
    loop_ids = unused_loop_ids(kernel)

    for partial in sorted(partials, key=lambda partial: partial.maximum is not None):
        source, op = partial.statement, partial.statement.reduction or ""
        kept = sorted(source.indexing.union(range(depth)))
        places = [iterator(kept.index(k)) if k in kept else ZERO for k in range(len(source.loops))]
        loops, ranges = [source.loops[k] for k in kept], [source.ranges[k] for k in kept]
        nest = [*source.nest[:depth], *itertools.islice(loop_ids, len(kept) + 1 - depth)]
        ragged = [bound.renumbered(places) for bound in source.ragged if bound.loop in kept]
        result, part = substitute(source.write.element, places), iterator(len(kept))
        if not partial.continues:
            domain, name = box_text(ranges), unique(f"{source.name}_start", names)
            start = Const(identity(op, result.dtype), result.dtype)
            builder.add(loops, nest[:-1], domain, result, start, name=name, ragged=ragged)
        value: Expr = _of_part(kernel, result, part)
        top = partial.maximum and substitute(partial.maximum, places)
        if top and partial.scale is None:
            assert isinstance(source.value, Op)
            otherwise = source.value.args[2]
            holds = apply("eq", _of_part(kernel, top, part), top)
            value = apply("select", holds, value, otherwise)
        elif top and partial.scale:
            fall = apply("sub", _of_part(kernel, top, part), finite(top))
            fall = fall if partial.scale == 1 else apply("mul", fall, Const(partial.scale, top.dtype))
            value = Op("mul", (value, cast(apply("exp", fall), value.dtype)), value.dtype)
        domain = box_text([*ranges, range(partial.parts)])
        name = unique(f"{source.name}_join", names)
        builder.add(
            [*loops, unique("part", set(loops))], nest, domain, result, value, reduction=op, name=name, ragged=ragged
        )
    statements = tuple(builder.statements)
    return structs.replace(kernel, tensors=_seen_from(kernel, statements, workspace), statements=statements)


def finite(maximum: Load | Op) -> Op:
    """Return the maximum clamped to a finite number, so that weights against a maximum of -inf are 0 and not NaN."""
    return Op("max", (maximum, Const(_LOWEST[maximum.dtype.name], maximum.dtype)), maximum.dtype)


def _of_part(kernel: Kernel, element: Load, part: Affine) -> Load:
    return Load(workspace_name(kernel, element.tensor), (part, *(element.subscripts or (ZERO,))), element.dtype)


def _seen_from(kernel: Kernel, statements: Sequence[Statement], workspace: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of a kernel of these statements. What they write is an output, since other bands read it."""
    written = {statement.write.tensor for statement in statements}
    outputs = {name: structs.replace(kernel.tensors[name], role="output") for name in written}
    return {**kernel.tensors, **outputs, **workspace}
