"""A nest whose sizes may be unknown. It can be asked for its regions and packed shapes, though not planned."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from autotile.errors import Position
from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.builder import KernelBuilder
from autotile.ir.isl import PARAM, SET
from autotile.ir.kernel import Access, Kernel, Tensor

FIRST_SYMBOL = 100  # unknown sizes are the iterators from here on, and parameters to isl


class OpenBuilder(KernelBuilder):
    """A dimension of unknown size is 0 in its tensor's shape."""

    def __init__(self, unknown: Collection[str] = (), counting: bool = False) -> None:
        """Sizes in `unknown` lose their defaults. With `counting`, a loop with a step counts iterations from 0."""
        super().__init__()
        self.unknown, self.counting = unknown, counting
        self.read_again: Callable[..., Kernel] | None = None  # takes values for the unknown sizes, a builder and types
        self.symbols: list[str] = []
        self.dimensions: dict[str, Sequence[Affine | None]] = {}

    def symbol(self, name: str) -> Affine:
        if name not in self.symbols:
            self.isl.parameters.append(f"i{FIRST_SYMBOL + len(self.symbols)}")
            self.symbols.append(name)
        return iterator(FIRST_SYMBOL + self.symbols.index(name))

    def declare_open(self, tensor: Tensor, dimensions: Sequence[Affine | None]) -> None:
        self.tensors[tensor.name], self.dimensions[tensor.name] = tensor, dimensions

    def shape(self, name: str) -> Sequence[Affine | None]:
        return self.dimensions.get(name) or [constant(size) for size in self.tensors[name].shape]

    def box(self, domain: str) -> tuple[tuple[range, ...], bool] | None:
        points = self.isl.set(domain)
        if points.is_empty():
            return None
        if not points.involves_dims(PARAM, 0, points.dim(PARAM)):
            return super().box(domain)
        return (range(0),) * points.dim(SET), False

    def check_bounds(self, access: Access, loops: Sequence[str], place: Position | None) -> None:
        """Unknown sizes are taken to keep accesses in bounds."""
        points = self.isl.set(access.domain)
        used = (k for index in access.subscripts if isinstance(index, Affine) for k in index.iterators)
        symbolic = points.involves_dims(PARAM, 0, points.dim(PARAM)) or any(k >= FIRST_SYMBOL for k in used)
        if not symbolic and all(self.tensors[access.tensor].shape):
            super().check_bounds(access, loops, place)
