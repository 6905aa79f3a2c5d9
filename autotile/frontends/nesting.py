"""The loops and conditions around a statement, as every reader of imperative code keeps them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, structs

from autotile.errors import InputError
from autotile.frontends.open_builder import OpenBuilder
from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.builder import MAX_LOOPS, KernelBuilder, reads_data, unique
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Op, apply, constraint
from autotile.ir.isl import set_text
from autotile.ir.kernel import Role, Tensor, relation_text
from autotile.ir.ragged import Ragged
from autotile.ir.size import length, pick


class Context(Struct, frozen=True):
    loops: tuple[str, ...] = ()
    nest: tuple[int, ...] = ()
    constraints: tuple[str, ...] = ()
    guard: Expr | None = None
    ragged: tuple[Ragged, ...] = ()

    @property
    def domain(self) -> str:
        return set_text(len(self.loops), self.constraints)

    def under(self, condition: Expr) -> Context:
        if text := constraint(condition):
            return structs.replace(self, constraints=(*self.constraints, text))
        if isinstance(condition, Op) and condition.op == "and":
            first, second = condition.args
            return self.under(first).under(second)
        if not reads_data(condition):
            raise InputError("the condition is not affine in the loops")
        return structs.replace(self, guard=apply("and", self.guard, condition) if self.guard else condition)

    def inside(self, name: str, loop_id: int, limits: str, ragged: Sequence[Ragged] = ()) -> Context:
        """Return the context of one more loop's body. `limits` are its constraints, in isl's syntax."""
        if len(self.loops) == MAX_LOOPS:
            raise InputError(f"loops are nested over the limit of {MAX_LOOPS}")
        loops, nest = (*self.loops, unique(name, set(self.loops))), (*self.nest, loop_id)
        return Context(loops, nest, (*self.constraints, limits), self.guard, (*self.ragged, *ragged))


class Variable(Struct, frozen=True):
    tensor: Tensor
    private: tuple[Affine, ...] = ()  # leading subscripts that the source does not write

    @property
    def shape(self) -> tuple[int, ...]:
        """As it was declared."""
        return self.tensor.shape[len(self.private) :]


def declare(
    builder: KernelBuilder, name: str, dtype: DType, shape: Sequence[int], role: Role, context: Context
) -> Variable:
    """Declare a tensor. It gets one more dimension per enclosing loop, to be private to the iteration."""
    box = builder.box(context.domain)
    ranges = box[0] if box else [range(1)] * len(context.loops)
    implied = {ragged.consecutive for ragged in context.ragged}  # a row belongs to one group
    private = tuple(iterator(k) - r.start for k, r in enumerate(ranges) if k not in implied)
    extents = tuple(length(r) for k, r in enumerate(ranges) if k not in implied)
    builder.declare(tensor := Tensor(unique(name, builder.tensors), dtype, (*extents, *shape), role))
    return Variable(tensor, private)


def affine_loop(builder: KernelBuilder, context: Context, start: Affine, stop: Affine, step: int) -> tuple[Affine, str]:
    """Return the value of the variable of one more loop, and the loop's constraints in isl's syntax."""
    counter = iterator(len(context.loops))
    # With any other step the iterator counts iterations, so that every loop ascends by 1.
    first, index = (start, counter) if step == 1 else (constant(0), start + counter * step)
    limits = f"{counter.text()} >= {first.text()} and {index.text()} {'<' if step > 0 else '>'} {stop.text()}"
    if isinstance(builder, OpenBuilder) and not builder.counting and step != 1:
        index, side = counter, 1 if step > 0 else -1
        limits = f"{((index - start) * side).text()} >= 0 > {((index - stop) * side).text()}"
        limits += f" and ({(index - start).text()}) mod {abs(step)} = 0"
    return index, limits


def always(builder: KernelBuilder, context: Context, condition: str) -> bool:
    """Whether a condition in isl's syntax holds in every iteration."""
    return builder.isl.set(context.domain).is_subset(builder.isl.set(set_text(len(context.loops), [condition])))


def is_natural(builder: KernelBuilder, context: Context, value: Expr) -> bool:
    return isinstance(value, Affine) and always(builder, context, f"{value.text()} >= 0")


def mark_outputs(builder: KernelBuilder, written: Collection[str], function: str) -> None:
    """Make an output of each parameter that is written."""
    tensors = builder.tensors
    tensors |= {
        name: structs.replace(tensors[name], role="output") for name in written if tensors[name].role == "input"
    }
    if builder.statements and not any(tensor.role == "output" for tensor in tensors.values()):
        raise InputError(f"{function} writes none of its parameters, so it has no result")


def size_named(builder: KernelBuilder, sizes: Mapping[str, int], name: str) -> int:
    if name not in sizes and not isinstance(builder, OpenBuilder):
        raise InputError(f"{name} has no value; if it is a size, pass -D {name}=...")
    return sizes[name] if name in sizes or not isinstance(builder, OpenBuilder) else builder.symbol(name)


def fit_to_accesses(builder: KernelBuilder, name: str, dimensions: Collection[int]) -> None:
    """Cut these dimensions of a tensor, of which the source gives no length, down to what the statements touch."""
    isl, tensor, ends = builder.isl, builder.tensors[name], {k: [0] for k in dimensions}
    for statement in builder.statements:
        for k, access in ((k, access) for access in statement.accesses if access.tensor == name for k in dimensions):
            if not isinstance(access.subscripts[k], Affine):
                raise InputError(f"{name} is indexed by data, so it needs a known length", statement.position)
            subscript = isl.map(relation_text(len(statement.loops), [access.subscripts[k]]))
            ends[k].append(isl.ranges(isl.set(access.domain).apply(subscript))[0].stop)
    shape = tuple(pick("max", ends.get(k, [size])) for k, size in enumerate(tensor.shape))
    builder.tensors[name] = structs.replace(tensor, shape=shape)
