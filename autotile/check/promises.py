"""Checks promises against a user's arrays.

Where a promise is about what the kernel does, the reference runs it with probes: statements that record what
they see in tensors of their own.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.arrays import Array, Fault
from autotile.check.reference import Reference
from autotile.check.tensors import allocate, elements, parameters, whole_box
from autotile.errors import InputError
from autotile.ir.affine import Affine, constant
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import DType, bool_, i64
from autotile.ir.expr import Expr, Load, apply, literal, loads
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel, Statement, Tensor
from autotile.ir.promises import OPERAND, relied_on, slot
from autotile.ir.spread import bounding

Arrays = Mapping[str, Any]  # by tensor, in its type and shape


def check_promises(source: Kernel, kernel: Kernel, ddr: Mapping[str, Any]) -> None:
    """Refuses flat arrays that break a promise on which `kernel`, the rewritten source, relies."""
    tensors = parameters(kernel) if relied_on(kernel) else {}
    arrays = {name: elements(ddr[name], tensor, whole_box(tensor)) for name, tensor in tensors.items()}
    check_distinct(kernel, arrays)
    for promise in sorted(kernel.assumed_finite):
        # A tensor's second staged operand has a number after the name.
        covered = re.compile(re.escape(promise) + (r"(_\d+)?" if promise.endswith(OPERAND) else ""))
        for name in filter(covered.fullmatch, kernel.tensors):
            # A rewrite may have dropped the statements that set one of the source's temporaries.
            if cause := _not_finite(source if name in source.tensors else kernel, name, arrays):
                raise InputError(f"the plan relies on finite({promise}), and {cause}")


def check_distinct(kernel: Kernel, arrays: Arrays) -> None:
    """Raise if a promise of distinct indices is broken. A scatter is skipped if an input that it needs is absent."""
    users: dict[tuple[Load, object], list[tuple[Statement, Load]]] = defaultdict(list)
    for statement, access in ((s, access) for s in kernel.statements for access in s.accesses):
        if statement.distinct and (through := slot(statement, access)):
            users[statement.distinct, (access.tensor, through)].append((statement, access.element))
    for (index, _), found in users.items():
        is_written = any(element == statement.write.element for statement, element in found)
        if is_written and (cause := _repeated(kernel, found, index, arrays)):
            raise InputError(f"the plan relies on distinct({index.tensor}), and {cause}")


def _repeated(kernel: Kernel, users: Sequence[tuple[Statement, Load]], index: Load, arrays: Arrays) -> str | None:
    """Describe a repeated index, if there is one: an element whose first and last users have different indices."""
    probes, shape = _Probes(kernel), kernel.tensors[index.tensor].shape
    place, size, written = constant(0), math.prod(shape), users[0][1]
    for subscript, extent in zip(index.subscripts, shape, strict=True):
        assert isinstance(subscript, Affine)
        place = place * extent + subscript
    names = [probes.declare(i64, kernel.tensors[written.tensor].shape) for _ in range(2)]
    for name, count in zip(names, (place + 1, constant(size) - place), strict=True):  # from either end; 0 is none
        for statement, element in users:
            where = next(access.domain for access in statement.accesses if access.element == element)
            probes.before(structs.replace(statement, domain=where), Load(name, element.subscripts, i64), count)
    if not (found := probes.run(arrays)):
        return None
    from_start, from_end = (found[name].ravel() for name in names)
    reached = np.flatnonzero(from_start)
    last, first = from_start[reached] - 1, size - from_end[reached]
    if not (twice := np.flatnonzero(first < last)).size:
        return None
    places = first[twice[0]], last[twice[0]]
    where = " and ".join(str(list(map(int, np.unravel_index(at, shape)))) for at in places)
    value = arrays[index.tensor].flat[places[0]]
    return f"{index.tensor} holds the index {value} twice, at {where}, so two iterations would meet in {written.tensor}"


def _not_finite(kernel: Kernel, name: str, arrays: Arrays) -> str | None:
    """Describe a value of the tensor that is not finite, if it holds one at any time while the kernel runs."""
    values, overwritten = arrays.get(name), False
    if kernel.tensors[name].role != "input":
        probes = _Probes(kernel)
        seen = Load(probes.declare(bool_, ()), (), bool_)
        for statement in kernel.statements:
            if statement.write.tensor == name and not statement.reduction:
                element = statement.write.element
                probes.before(statement, seen, apply("not", apply("lt", apply("abs", element), literal(math.inf))))
        found = probes.run(arrays, [name])
        assert found
        values, overwritten = found[name], bool(found[seen.tensor])
    assert values is not None
    if (wrong := ~np.isfinite(values)).any():
        at = np.unravel_index(int(wrong.argmax()), wrong.shape)
        return f"{name}{list(map(int, at)) if at else ''} is {values[at]}"
    return f"{name} holds an inf or a NaN on the way" if overwritten else None


class _Probes:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.builder = kernel, KernelBuilder()
        self.builder.tensors = dict(kernel.tensors)
        self.ahead: dict[str, list[Statement]] = {}  # by the statement that they precede

    def declare(self, dtype: DType, shape: tuple[int, ...]) -> str:
        name = unique("probe", self.builder.tensors)
        self.builder.declare(Tensor(name, dtype, shape, "temporary"))
        return name

    def before(self, statement: Statement, element: Load, value: Expr) -> None:
        """Each instance of the statement first raises the element to at least the value."""
        where, name = (statement.loops, statement.nest, statement.domain), f"probe {sum(map(len, self.ahead.values()))}"
        self.builder.add(*where, element, value, reduction="max", guard=statement.guard, name=name)
        probe = structs.replace(self.builder.statements.pop(), ragged=statement.ragged)
        self.ahead.setdefault(statement.name, []).append(probe)

    def run(self, arrays: Arrays, wanted: Sequence[str] = ()) -> dict[str, Any] | None:
        """The probes' tensors and those `wanted`, from the statements that they need. None if an input is lacking."""
        tensors = self.builder.tensors
        statements = [s for source in self.kernel.statements for s in (*self.ahead.get(source.name, ()), source)]
        needed, known = (tensors.keys() - self.kernel.tensors.keys()) | set(wanted), 0
        while len(needed) > known:
            known, run = len(needed), [statement for statement in statements if statement.write.tensor in needed]
            needed |= {load.tensor for s in run for load in (*loads(s.value), *(a.element for a in s.accesses))}
            needed |= bounding(run).keys()
        found = {}
        for tensor in (tensors[name] for name in needed):
            if tensor.name in arrays:
                found[tensor.name] = arrays[tensor.name] if tensor.role == "input" else arrays[tensor.name].copy()
            elif tensor.role == "input":
                return None
            else:
                found[tensor.name] = allocate(tensor).reshape(tensor.shape)
        try:
            with np.errstate(all="ignore"):
                plain = {name: Array(data, [0] * data.ndim) for name, data in found.items()}
                Reference(run, Isl(), strict=True).run(plain)
        except Fault as fault:
            raise InputError(str(fault)) from None
        return found
