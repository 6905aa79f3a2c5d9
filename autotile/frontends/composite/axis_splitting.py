"""Turns reshapes into a common splitting of axes.

After `y = reshape(x)` from [96, 64] to [6144], `y[d]` is `x[d // 64, d % 64]`, and the two nests share
no loop. Splitting the loop d, and viewing y as [96, 64], gives both the same loops and plain subscripts.
A split of a loop may call for that of a tensor's dimension, and the reverse, so this runs to a fixed point.
Every step is a change of coordinates: the bytes of each tensor stay where they were.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from autotile.frontends.te.reader import Stage
from autotile.ir.affine import Affine, Atom, Floor, iterator
from autotile.ir.builder import MAX_LOOPS
from autotile.ir.expr import Expr, Load, loads, rewrite
from autotile.ir.kernel import Tensor


def split_axes(stages: list[Stage], tensors: dict[str, Tensor], frozen: Callable[[Stage], bool]) -> None:
    """Split loops and dimensions, changing `stages` and `tensors` in place. `frozen` stages keep their loops."""
    users: dict[str, list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for name in dict.fromkeys(load.tensor for load in _loads(stage)):
            users[name].append(index)
    fixed = {name for name in users if tensors[name].fractal or any(frozen(stages[i]) for i in users[name])}

    pending = deque(range(len(stages)))
    while pending:
        index = pending.popleft()
        if frozen(stages[index]):
            continue
        stages[index] = _split_loops(stages[index])
        for name, dim, stride in _strides(stages[index], tensors):
            if name not in fixed and all(_separates(stages[i], name, dim, stride) for i in users[name]):
                shape = tensors[name].shape
                shape = (*shape[:dim], shape[dim] // stride, stride, *shape[dim + 1 :])
                tensors[name] = structs.replace(tensors[name], shape=shape)
                for i in users[name]:
                    stages[i] = _split_dimension(stages[i], name, dim, stride)
                pending.extend(users[name])
                break


def _loads(stage: Stage) -> list[Load]:
    return [*loads(stage.write), *loads(stage.value)]


def _rewritten(stage: Stage, rule: Callable[[Expr], Expr]) -> Stage:
    return structs.replace(stage, write=rewrite(stage.write, rule), value=rewrite(stage.value, rule))


def _floors(stage: Stage) -> list[Floor]:
    subscripts = (s for load in _loads(stage) for s in load.subscripts if isinstance(s, Affine))
    return [atom for s in subscripts for atom, _ in s.terms if isinstance(atom, Floor)]


def _split_loops(stage: Stage) -> Stage:
    """Split loops until no division can be removed that way."""
    while _floors(stage):
        extents = stage.extents
        stage = _rewritten(stage, lambda e: _simplified(e, extents) if isinstance(e, Affine) else e)  # noqa: B023
        cuts = (cut for f in _floors(stage) for cut in _cuts(f.dividend, f.divisor, stage.extents) or ())
        loop, inner = next(cuts, (0, 0))
        if not inner or len(extents) == MAX_LOOPS:
            break
        indices = [iterator(k + (k > loop)) for k in range(len(extents))]
        indices[loop] = iterator(loop) * inner + iterator(loop + 1)
        stage = structs.replace(
            _rewritten(stage, lambda e: e.substitute(indices) if isinstance(e, Affine) else e),  # noqa: B023
            loops=(*stage.loops[: loop + 1], *stage.loops[loop:]),
            extents=(*extents[:loop], extents[loop] // inner, inner, *extents[loop + 1 :]),
        )
    return stage


def _simplified(index: Affine, extents: Sequence[int]) -> Affine:
    """Return the index without the divisions that are 0 over the whole nest."""
    terms: list[tuple[Atom, int]] = []
    const = index.const
    for atom, c in index.terms:
        part = Affine(((atom, 1),))
        if isinstance(atom, Floor):
            part = _simplified(atom.dividend, extents) // atom.divisor
        const += part.const * c
        for inner, factor in part.terms:
            if not isinstance(inner, Floor) or _cuts(inner.dividend, inner.divisor, extents) != []:
                terms.append((inner, factor * c))
    return Affine.of(terms, const)


def _cuts(index: Affine, divisor: int, extents: Sequence[int]) -> list[tuple[int, int]] | None:
    """Return the splits (loop, inner extent) that make `index // divisor` linear, or None if no splits do."""
    cuts, remainder = [], index.const % divisor
    for loop, c in index.terms:
        if not isinstance(loop, int) or c < 0:
            return None
        if c % divisor == 0:
            continue
        extent = extents[loop]
        if c * (extent - 1) >= divisor:
            if divisor % c or extent % (divisor // c):
                return None
            extent = divisor // c
            cuts.append((loop, extent))
        remainder += c * (extent - 1)
    return cuts if remainder < divisor else None


def _strides(stage: Stage, tensors: dict[str, Tensor]) -> Iterator[tuple[str, int, int]]:
    """Each (tensor, dimension, stride) at which a subscript joins two loops."""
    for load in _loads(stage):
        for dim, (index, size) in enumerate(zip(load.subscripts, tensors[load.tensor].shape, strict=True)):
            if isinstance(index, Affine) and len(index.terms) > 1:
                yield from ((load.tensor, dim, c) for _, c in index.terms if 1 < c < size and size % c == 0)


def _separates(stage: Stage, name: str, dim: int, stride: int) -> bool:
    indices = (load.subscripts[dim] for load in _loads(stage) if load.tensor == name)
    return all(isinstance(i, Affine) and _cuts(i, stride, stage.extents) is not None for i in indices)


def _split_dimension(stage: Stage, name: str, dim: int, stride: int) -> Stage:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor == name and isinstance(index := node.subscripts[dim], Affine):
            parts = (*node.subscripts[:dim], index // stride, index % stride, *node.subscripts[dim + 1 :])
            return Load(name, parts, node.dtype)
        return node

    return _split_loops(_rewritten(stage, rule))
