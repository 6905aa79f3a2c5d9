"""The dynamic sizes of a function's arguments. Those that one loop of a linalg operation runs over are one size."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from autotile.errors import InputError
from autotile.frontends.mlir.named_ops import indexing_maps, is_linalg
from autotile.frontends.mlir.parser import ALLOCATIONS, Operation
from autotile.frontends.mlir.syntax import Type
from autotile.ir.graphs import Partition

Dimension = tuple[str, int]  # of a value


def plain_name(value: str) -> str:
    """Return `A` for `%A`, and `t3` for `%3`."""
    name = "".join(letter if letter.isalnum() else "_" for letter in value[1:])
    return f"t{name}" if name[0].isdigit() else name


class Shapes:
    def __init__(self, function: Operation, given: Mapping[str, int], size: Callable[[str], int]) -> None:
        """`size` returns the value of a size that must have one."""
        self.given, self.size, self.alike = given, size, Partition[object]()
        self.arguments = {name: each for name, each in function.blocks[0].arguments.items() if each and each.kind}
        self.needed: list[object] = []
        self.fixed: list[tuple[Dimension, int]] = []
        constants = {
            op.results[0]: op.attributes["value"] for op in function.within() if "value" in op.attributes and op.results
        }
        for op in function.within():
            if op.name in ("memref.dim", "tensor.dim") and len(op.operands) == 2 and op.results:
                self.alike.join(op.results[0], (op.operands[0], str(constants.get(op.operands[1]))))
                self.needed.append(op.results[0])
            elif op.name in ALLOCATIONS and op.types and op.results:
                dynamic = (k for k, size in enumerate(op.types[0].shape) if size is None)
                for k, operand in zip(dynamic, op.operands, strict=False):
                    self.alike.join((op.results[0], str(k)), operand)
            elif is_linalg(op.name) and op is not function:
                self._join(op)

    def _join(self, op: Operation) -> None:
        try:
            maps = indexing_maps(op.name, op.attributes, [len(each.shape) for each in op.types])
        except InputError as error:
            raise error.placed(op.place) from None
        for name, shaped, each in zip([*op.operands, *op.outs], op.types, maps, strict=False):
            for k, (size, tree) in enumerate(zip(shaped.shape, each.results, strict=True)):
                if isinstance(tree, str):
                    self.alike.join((id(op), tree), (name, str(k)))
                    self.needed.append((name, str(k)))
                    self.fixed += [((name, k), size)] if size is not None else []
                for result in (result for result, out in zip(op.results, op.outs, strict=False) if out == name):
                    self.alike.join((result, str(k)), (name, str(k)))

    def of(self, name: str, shaped: Type) -> list[int | None]:
        """Return an argument's shape. A dimension is None if only the subscripts tell how long it must be."""
        return [self._dynamic(name, k) if size is None else size for k, size in enumerate(shaped.shape)]

    def _dynamic(self, name: str, k: int) -> int | None:
        def same(other: object) -> bool:
            return self.alike.find(other) == self.alike.find((name, str(k)))

        open_ = (
            (each, n) for each, shaped in self.arguments.items() for n, size in enumerate(shaped.shape) if size is None
        )
        names = [f"{plain_name(each)}_{n}" for each, n in open_ if same((each, str(n)))]
        if given := [each for each in names if each in self.given]:
            return self.size(mine if (mine := f"{plain_name(name)}_{k}") in given else given[0])
        known = next((size for (each, n), size in self.fixed if same((each, str(n)))), None)
        return self.size(names[0]) if known is None and any(map(same, self.needed)) else known
