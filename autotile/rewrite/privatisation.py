"""Gives each iteration its own copy of a scratch array that no value passes through from one iteration to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Expr, Load, rewrite
from autotile.ir.kernel import Kernel
from autotile.ir.size import covering, length
from autotile.polyhedral.dependences import Analysis, Conflict, Reference, common_depth, cover
from autotile.rewrite.editing import Rewrite


def with_private_scratch(kernel: Kernel) -> Kernel:
    users: dict[str, list[int]] = defaultdict(list)
    for index, statement in enumerate(kernel.statements):
        for name in statement.tensors:
            users[name] += [index] if kernel.tensors[name].role == "temporary" else []
    analysis = Analysis(kernel)
    private = {name: loops for name, indices in users.items() if indices and (loops := _loops(analysis, name, indices))}
    if not private:
        return kernel

    edit = Rewrite(kernel)
    for name, loops in private.items():
        shape = (*map(length, loops.values()), *kernel.tensors[name].shape)
        edit.builder.tensors[name] = structs.replace(kernel.tensors[name], shape=shape, declared=None)

    def expand(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor not in private:
            return node
        leading = (iterator(k) - values.start for k, values in private[node.tensor].items())
        return Load(node.tensor, (*leading, *node.subscripts), node.dtype)

    for index in {index for name in private for index in users[name]}:
        edit.replaced[index] = edit.mapped(kernel.statements[index], partial(rewrite, rule=expand))
    return edit.finished()


def _loops(analysis: Analysis, name: str, indices: Sequence[int]) -> dict[int, range]:
    """Return the loops, with their values, whose iterations share elements of the tensor and need not."""
    users = [analysis.statements[index] for index in indices]
    if any(user.ragged for user in users):
        return {}
    elements = [access.subscripts for user in users for access in user.accesses if access.tensor == name]
    apart = {s.plain for s, *rest in zip(*elements, strict=True) if isinstance(s, Affine) and set(rest) <= {s}}
    shared: dict[int, range] = {}
    for k in range(common_depth(users[0], users[-1])):
        values = covering([user.ranges[k] for user in users])
        if k not in apart and length(values) > 1:
            if not _written_first(analysis, name, indices, k + 1):
                break
            shared[k] = values
    return shared


def _written_first(analysis: Analysis, name: str, indices: Sequence[int], depth: int) -> bool:
    """Whether, in one iteration of so many outer loops, each element that is read has surely been written."""
    sources: dict[Reference, list[Conflict]] = {
        Reference(index, number): []
        for index in indices
        for number, access in enumerate(analysis.statements[index].accesses)
        if access.tensor == name and access.reads
    }
    for dependence in analysis.dependences(indices, depth, relax=False):
        if dependence.kind == "flow" and dependence.sink in sources and analysis.access(dependence.source).exact:
            sources[dependence.sink].append(dependence.conflict)
    affine = all(analysis.access(read).element.is_affine for read in sources)
    return affine and all(conflicts and cover(conflicts) for conflicts in sources.values())
