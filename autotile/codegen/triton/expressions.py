"""The values that a band's instructions read: literals, indices, variables and loads, and operations on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from autotile.codegen.triton.accesses import Accesses, Box, loop_order
from autotile.codegen.triton.buffers import Buffers
from autotile.codegen.triton.indices import Indices
from autotile.codegen.triton.statements import names_in
from autotile.codegen.triton.values import Operations, Value, along, converted, literal, triton_type
from autotile.ir.affine import Affine
from autotile.ir.dtypes import INTEGER, DType, bool_, i4, i32, i64
from autotile.ir.expr import Const, Expr, Load, iterators, loads
from autotile.ir.intervals import ends
from autotile.ir.size import Size, least, most
from autotile.ir.tile_program import Compute, Copy, Elementwise, Matmul, TileProgram


class Expressions:
    def __init__(
        self, program: TileProgram, buffers: Buffers, indices: Indices, pointers: Callable[[str], str]
    ) -> None:
        self.tensors, self.buffers, self.indices, self.band = program.kernel.tensors, buffers, indices, indices.band
        self.pointers, self.blocks = pointers, indices.blocks
        self.accesses = Accesses(indices, pointers, self.value)
        nodes = [node for node in buffers.instructions.values() if isinstance(node, Elementwise)]
        sides = (node.sides[0] + node.sides[1] for node in nodes if isinstance(node, Matmul))
        products = [[k for k in loops if k in self.blocks] for loops in sides]
        elements = [node.write for node in nodes if isinstance(node, Copy) and node.write.tensor in self.tensors]
        elements += [load for node in nodes if isinstance(node, Compute) for load in loads(node.value)]
        self.operations = Operations(loop_order(elements, self.blocks, products), self.named)
        self.pairs_up = not products  # beside a product, the compiler fails on tl.split and tl.interleave
        self.node: Elementwise  # the instruction that is being written
        self.held: dict[str, Value] = {}  # by buffer, the value of each variable
        self.depths: dict[str, int] = {}  # by buffer, the frame in which it was loaded or last set
        self.changing: set[str] = set()  # the names that are assigned more than once
        self.streamed: dict[str, str] = {}  # by its name, the tensor of each block that a loop loads
        self.stored = 0  # counts the stores, since a load from before one says nothing after it
        self.before_reading_back: Callable[[], None] = lambda: None

    def placed(self, value: Expr) -> Expr:
        return self.buffers.placed(value, self.node)

    def value(self, value: Expr) -> Value:
        if isinstance(value, Const):
            dtype = value.dtype.settled()
            if isinstance(value.value, Size):
                return converted(self.value(self.indices.sizes.value(value.value)), dtype)
            return literal(value.value, dtype)
        if isinstance(value, Affine):
            return self._index(value)
        if isinstance(value, Load):
            return self._read(value)
        if value.op == "cast" and isinstance(form := value.args[0], Affine) and value.dtype != bool_:
            return self._index(form, value.dtype)
        args = list(map(self.value, value.args))
        if value.op != "cast" and all(isinstance(arg, Affine) for arg in value.args):  # they need no type
            axes = self.operations.axes_of(args)
            args = [Value(self._index_text(arg, axes), i32, axes) for arg in value.args if isinstance(arg, Affine)]
        return self.operations.apply(value.op, args, i32 if value.dtype == INTEGER else value.dtype)

    def _index(self, form: Affine, dtype: DType | None = None) -> Value:
        if not form.terms and not isinstance(form.const, Size):
            number = literal(form.const, i32 if abs(form.const) < 1 << 31 else i64)
            return converted(number, dtype or number.dtype)
        axes = tuple(k for k in self.operations.order if k in form.iterators and k in self._block_variables())
        reach = [end.const for end in ends(form, self.indices.ranges) if not end.terms]
        wide = any(max(-least(end), most(end)) >= 1 << 31 for end in reach)
        index = Value(self._index_text(form, axes, wide), i64 if wide else i32, axes)
        dtype = dtype or index.dtype
        # In the interpreter a scalar index may be a Python int, which has no methods.
        return converted(index, dtype) if axes else Value(f"tl.cast({index.text}, {triton_type(dtype)})", dtype)

    def _index_text(self, form: Affine, axes: Sequence[int], wide: bool = False) -> str:
        moving = form.iterators & self._block_variables()
        texts = {k: along(self.indices.indices(self.indices.axis(k, self.node.tile)), axes) for k in moving}
        if wide:
            texts = {k: f"tl.cast({texts.get(k) or self.indices.variable(k)}, tl.int64)" for k in form.iterators}
        return self.indices.scalar(form, texts)

    def _block_variables(self) -> set[int]:
        """Return the loops that stand for blocks here. Inside a recurrence's own loop, that one is a scalar."""
        return self.blocks.keys() - {k for frame in self.indices.frames for k in frame.variables}

    def box(self, element: Load) -> Box:
        buffer = self.band.buffers.get(element.tensor)
        axes = iterators(element) & self._block_variables()
        tensor = self.tensors[buffer.tensor if buffer else element.tensor]
        return Box(tensor, element.subscripts, {k: self.indices.axis(k, self.node.tile) for k in sorted(axes)})

    def _read(self, element: Load) -> Value:
        name = element.tensor
        if name in self.buffers.variables:
            return self.held.get(name) or literal(0, element.dtype)  # an element that nothing has written is not used
        box = self.box(element)
        if box.tensor.role == "input" and not box.tensor.shape:
            return Value(f"tl.cast({self.pointers(box.tensor.name)}, {triton_type(element.dtype)})", element.dtype)
        depth, epoch = len(self.indices.frames) - 1, None
        if name in self.buffers.in_ddr:
            self.before_reading_back()
            epoch = self.stored, id(self.indices.frames[-1])
        elif name in self.buffers.loaded and all(isinstance(index, Affine) for index in element.subscripts):
            forms = [form for axis in box.axes.values() for form in (axis.start, *axis.stops)]
            forms += [index for index in element.subscripts if isinstance(index, Affine)]
            depth = max(self.depths[name], self.indices.depth(*forms))
        return self.load(box, self.buffers.padding.get(name), depth, (name, epoch))

    def load(self, box: Box, other: float | None, depth: int | None = None, source: object = None) -> Value:
        """Return a box of a tensor under a name, in the frame at that depth. Loads from one `source` are made once."""
        depth = len(self.indices.frames) - 1 if depth is None else depth
        source = source or object()
        key, name = (source, box.subscripts, tuple(box.axes.values())), box.tensor.name.lower()
        name += "_block" if name in self.band.variables else ""
        once = partial(self.indices.once, key, depth, name)
        if box.tensor.dtype == i4:
            pairs = self.load(box.in_bytes(), other and 0, depth, source)
            text = f"tl.interleave({pairs.text} << 4 >> 4, {pairs.text} >> 4)"
            return once(lambda: pairs._replace(text=text, dtype=i4), True)
        if self.pairs_up and (halves := box.in_pairs()):
            both = self.load(halves[0], other, depth, source)
            shape = ", ".join(self.indices.constants[k] for k in both.axes)
            split = both._replace(text=f"tl.split(tl.reshape({both.text}, ({shape}, 2)))")
            names = self.indices.once(split.text, depth, f"{name}_even, {name}_odd", lambda: split).text
            return both._replace(text=names.split(", ")[halves[1]])
        value = once(lambda: self.accesses.load(box, other))
        if value.axes and any(frame.loops for frame in self.indices.frames[: depth + 1]):
            self.streamed[value.text] = box.tensor.name
        return value

    def named(self, value: Value, name: str = "value", temporary: bool = True) -> Value:
        """Return the value under a name that will always hold it. Equal values share one."""
        if value.number is not None or (value.text.isidentifier() and value.text not in self.changing):
            return value
        fresh = self.changing.intersection(names_in(value.text)) or "tl.load" in value.text
        key, depth = object() if fresh else value.text, len(self.indices.frames) - 1
        return self.indices.once(key, depth, name.lower(), lambda: value, temporary)

    def spread(self, value: Value, axes: Sequence[int]) -> Value:
        """Return the value as a block with all these axes."""
        shape = f"({''.join(f'{self.indices.constants[k]}, ' for k in axes)})"
        if value.number == 0 and axes:
            text = f"tl.zeros({shape}, {triton_type(value.dtype)})"
        elif value.number is not None:
            text = f"tl.full({shape}, {value.text}, {triton_type(value.dtype)})"
        else:
            text = (
                along(value, axes)
                if len(value.axes) == len(axes)
                else f"tl.broadcast_to({along(value, axes)}, {shape})"
            )
        return Value(text, value.dtype, tuple(axes), beyond=value.beyond if len(value.axes) == len(axes) else {})
