"""Promises about tensors' contents (`distinct`, `finite`) and what they imply for scatters. `run` checks them."""

from __future__ import annotations

import itertools
import math

from msgspec import Struct, structs

from autotile.errors import InputError, unknown
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind, limits
from autotile.ir.expr import Const, Expr, Load, Op, iterators, loads
from autotile.ir.kernel import Access, Kernel, Promises, Statement
from autotile.ir.size import length

OPERAND = "_operand"  # the suffix of a temporary that holds a cube operand computed from the named tensor


def with_promises(kernel: Kernel, promises: Promises) -> Kernel:
    """Return the kernel with these promises added. Raise if one does not apply to its tensor."""
    for name in promises.distinct:
        _check_distinct(kernel, name)
    for name in promises.finite:
        _check_finite(kernel, name)
    return structs.replace(kernel, promises=kernel.promises | promises)


def _check_distinct(kernel: Kernel, name: str) -> None:
    if not (tensor := kernel.tensors.get(name)):
        raise InputError(f"distinct({name}): {unknown('tensor', name, kernel.tensors)}")
    if tensor.dtype.kind is not Kind.INT:
        raise InputError(f"distinct({name}): it holds {tensor.dtype}, and only integer indices can be distinct")
    if tensor.role != "input":
        role = "an output" if tensor.role == "output" else "a temporary"
        raise InputError(f"distinct({name}): it is {role}, and only an input can be promised distinct")


def _check_finite(kernel: Kernel, name: str) -> None:
    if name not in kernel.tensors and name.removesuffix(OPERAND) not in kernel.tensors:
        raise InputError(f"finite({name}): {unknown('tensor', name, kernel.tensors)}")
    if name in kernel.tensors and kernel.tensors[name].role == "output":
        others = (statement for statement in kernel.statements if statement.write.tensor != name)
        if not any(name in statement.inputs for statement in others):
            raise InputError(f"finite({name}): it is an output that nothing else is computed from; name an operand")


def all_finite(kernel: Kernel) -> tuple[str, ...]:
    """Every name that `finite` could take, to learn which of them a plan would rely on."""
    return tuple(name + suffix for name in kernel.tensors for suffix in ("", OPERAND))


def relied_on(kernel: Kernel) -> Promises:
    """The promises without which a rewritten kernel would not give its source's results."""
    distinct = {statement.distinct.tensor for statement in kernel.statements if statement.distinct}
    return Promises.of(distinct, kernel.assumed_finite)


class Scatter(Struct, frozen=True):
    index: Load
    axes: tuple[int, ...]  # the axes of the index tensor along which two equal indices would write one element
    count: int  # how many indices along those axes the statement may use
    room: int  # how many different indices both the index type and the written tensor allow


def _sole_index(access: Access) -> Load | None:
    """Return `I[t]` for `X[I[t]]` or `X[I[t] // c, I[t] % c]`, in which different indices reach different elements."""
    match [sub for sub in access.subscripts if not isinstance(sub, Affine)]:
        case [index]:
            pass
        case [Op("floordiv", (index, Const(step)) as args), Op("mod", same)] if same == args and step > 0:
            pass
        case _:
            return None
    while isinstance(index, Op) and index.op == "cast" and Kind.INT is index.dtype.kind is index.args[0].dtype.kind:
        if index.dtype.bits <= index.args[0].dtype.bits:
            return None
        index = index.args[0]
    return index if isinstance(index, Load) else None


def scatter(statement: Statement, kernel: Kernel, access: Access | None = None) -> Scatter | None:
    """Describe an access through an index, by default the write. Return None if no two indices can collide."""
    access = access or statement.write
    if not (index := _sole_index(access)) or kernel.tensors[index.tensor].role != "input":
        return None
    sizes = zip(access.subscripts, kernel.tensors[access.tensor].shape, strict=True)
    room = math.prod(size for sub, size in sizes if not isinstance(sub, Affine))
    if not all(isinstance(sub, Affine) and (sub.plain is not None or not sub.terms) for sub in index.subscripts):
        return None
    apart = {sub.plain for sub in access.subscripts if isinstance(sub, Affine)}
    axes = tuple(dim for dim, sub in enumerate(index.subscripts) if iterators(sub) - apart)
    count = math.prod(length(statement.ranges[k]) for k in iterators(index) - apart)
    values = limits(index.dtype)[1] + 1
    return Scatter(index, axes, count, min(room, values)) if count > 1 else None


def check_room(kernel: Kernel) -> None:
    """Refuse a `distinct` promise that cannot hold, because a scatter has more indices than places to write."""
    for statement in kernel.statements if kernel.promises.distinct else ():
        found = scatter(statement, kernel)
        always = statement.rectangular and not statement.guard and not statement.ragged
        if found and always and found.count > found.room and found.index.tensor in kernel.promises.distinct:
            cause = f"its {found.count} indices can reach only {found.room} places of {statement.write.tensor}"
            raise InputError(f"distinct({found.index.tensor}) cannot hold: {cause}", statement.position)


def with_distinct_indices(kernel: Kernel) -> Kernel:
    """Return the kernel with `distinct` set wherever a scattered tensor is reached through promised indices."""
    if not kernel.promises.distinct:
        return kernel

    def promised_index(statement: Statement, access: Access) -> Load | None:
        found = None if access.element.is_affine else scatter(statement, kernel, access)
        return found.index if found and found.index.tensor in kernel.promises.distinct else None

    scattered = {(s.write.tensor, promised_index(s, s.write)) for s in kernel.statements}

    def marked(statement: Statement) -> Statement:
        found = ((access.tensor, promised_index(statement, access)) for access in reversed(statement.accesses))
        index = next((index for name, index in found if index and (name, index) in scattered), None)
        return structs.replace(statement, distinct=index) if index else statement

    return structs.replace(kernel, statements=tuple(map(marked, kernel.statements)))


def slot(statement: Statement, access: Access) -> tuple[Expr | None, ...] | None:
    """Return the subscripts that move with a statement's distinct index, if the access goes through that."""
    index = statement.distinct
    if not index or index != _sole_index(access):
        return None
    return tuple(each if loads(each) or iterators(each) & iterators(index) else None for each in access.subscripts)


def promised(first: Statement, a: Access, second: Statement, b: Access) -> str:
    """Return the isl constraint that promises put on instances `i` and `o` whose accesses touch one element."""
    found = []
    for bound, other in itertools.product(first.ragged, second.ragged):
        if bound.limits != other.limits or bound.consecutive is None:
            continue
        others = sorted(bound.groups - {bound.consecutive})
        differing = [f"i{bound.loop} != o{other.loop}", *(f"i{k} != o{k}" for k in others)]
        found.append(f"({' or '.join(differing)} or i{bound.consecutive} = o{bound.consecutive})")
    if first.distinct and (through := slot(first, a)) and through == slot(second, b):
        found += [f"i{k} = o{k}" for k in sorted(iterators(first.distinct))]
    return " and ".join(found) or "true"
