"""The script: tile loops with the producers that share them, then pads and hoists, then the loops within."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from autotile.backends.mlir.padding import pad_values
from autotile.backends.mlir.tiling import Step, Tiling, tilings
from autotile.errors import InputError
from autotile.frontends.mlir.linalg import Structured
from autotile.frontends.mlir.reader import Function
from autotile.frontends.mlir.syntax import leaves
from autotile.ir.builder import unique
from autotile.ir.pins import Pins
from autotile.ir.plan import Plan
from autotile.ir.space import Rules
from autotile.search.planner import Planning

RULES = Rules(Pins(split_reductions=False), as_written=True, deals_runs=True)
_STRAIGHTEN = (
    "  transform.apply_patterns.tensor.merge_consecutive_insert_extract_slice",
    "  transform.apply_patterns.memref.resolve_ranked_shaped_type_result_dims",
    "  transform.apply_patterns.scf.for_loop_canonicalization",
)
_FUSE = """\
  transform.named_sequence @fuse(%producer: !op {transform.consumed}, %loop: !op {transform.readonly},
                                 %function: !op {transform.readonly}) -> !op {
    // A tensor.dim of the result would bring the whole producer into the loop.
    transform.apply_patterns to %function {
      transform.apply_patterns.memref.resolve_ranked_shaped_type_result_dims
    } : !op
    %fused, %same = transform.structured.fuse_into_containing_op %producer into %loop : (!op, !op) -> (!op, !op)
    transform.yield %fused : !op
  }
"""


@dataclass(eq=False)
class _Target:
    """An operation, and how far the script has got with it."""

    op: Structured
    tiling: Tiling
    name: str
    handle: str
    done: int = 0  # how many of the loops around its loads it is in

    @property
    def next(self) -> tuple[Step, int] | None:
        return next(iter(self.tiling.loaded[self.done :]), None)


def check_linalg(function: Function) -> None:
    """Raise unless the function is one that a script can tile."""
    for op in function.source.blocks[0].operations:
        if op.blocks and not op.name.startswith("linalg."):
            raise InputError(f"a transform script tiles linalg operations, and this is {op.name}", op.place)
    if not function.operations:
        raise InputError("a transform script tiles linalg operations, and there is none", function.source.place)


def transform_script(function: Function, planning: Planning, plan: Plan) -> str:
    body = "\n".join(f"    {line}".rstrip() for line in _Script(function, planning, plan).lines)
    return f"""\
// Tiles @"{function.source.name}" as autotile planned it for {plan.target!r}.
!op = !transform.any_op
module attributes {{transform.with_named_sequence}} {{
{_FUSE * ("@fuse " in body)}\
  transform.named_sequence @__transform_main(%root: !op {{transform.readonly}}) {{
{body}
    transform.yield
  }}
}}"""


class _Script:
    def __init__(self, function: Function, planning: Planning, plan: Plan) -> None:
        self.lines: list[str] = []
        self.names, self.kernel = {"root"}, function.kernel
        self.uses, live = Counter[str](), set[int]()  # MLIR erases an operation whose results are not used
        for op in reversed(function.source.blocks[0].operations):
            if op.name != "tensor.dim" and (not op.results or any(map(self.uses.get, op.results))):
                self.uses.update(name for inner in op.within() for name in (*inner.operands, *inner.outs))
                live.add(id(op))
        self.computed = {name for op in function.operations for name in op.operation.results}

        named = f'ops{{["func.func"]}} attributes{{sym_name = "{function.source.name}"}}'
        (self.function,) = self.apply(f"structured.match {named} in %root", "function")
        (found,) = self.apply(f"structured.match interface{{LinalgOp}} in {self.function}", "all")
        names = [op.operation.name.removeprefix("linalg.") for op in function.operations]
        parts = function.operations, tilings(function.operations, planning, plan), names
        targets = list(map(_Target, *parts, self.apply(f"split_handle {found}", *names)))
        targets = [target for target in targets if id(target.op.operation) in live]
        self.nest(targets)

        self.lines += [
            "",
            "// A pad is hoisted only if its slice is cut straight from the whole tensor, by indices alone.",
        ]
        self.lines += [f"transform.apply_patterns to {self.function} {{", *_STRAIGHTEN, "} : !op"]
        for target in targets:
            self.pad(target)
        for target in targets:
            for step in target.tiling.inner:
                self.tile(target, *step)

    def apply(self, text: str, *results: str, operands: int = 1) -> list[str]:
        handles = []
        for name in results:
            self.names.add(fresh := unique(name.encode("ascii", "ignore").decode().replace(" ", "_"), self.names))
            handles.append(f"%{fresh}")
        given, made = (", ".join(["!op"] * count) for count in (operands, len(handles)))
        self.lines.append(f"{', '.join(handles)} = transform.{text} : ({given}) -> ({made})")
        return handles

    def tile(self, target: _Target, step: Step, dimension: int) -> str:
        sizes = [step.size * (k == dimension) for k in range(len(target.op.extents))]
        text = f"structured.tile_using_for {target.handle} tile_sizes {sizes}"
        target.handle, loop = self.apply(text, target.name, f"for_{step.name}")
        return loop

    def nest(self, targets: Sequence[_Target]) -> None:
        """Make the last one's next loop, and take into it all that only that loop reads. Do so inside and out."""
        left = list(targets)
        while left:
            root = left.pop()
            if not (first := root.next):
                continue
            loop, inside = self.tile(root, *first), {root: first[1]}
            for producer in left[::-1]:
                if (step := producer.next) and step[0] == first[0] and self._fuses(producer.op, step[1], inside):
                    text = f"include @fuse failures(propagate) ({producer.handle}, {loop}, {self.function})"
                    (producer.handle,) = self.apply(text, producer.name, operands=3)
                    inside[producer] = step[1]
                    left.remove(producer)
            for target in inside:
                target.done += 1
            self.nest(list(inside)[::-1])

    def _fuses(self, producer: Structured, dimension: int, inside: dict[_Target, int]) -> bool:
        """Whether its one use is inside the loop, and takes in each iteration just the tile that it would make."""
        source, place = producer.operation, _place(producer, -1, dimension)
        if len(source.results) != 1 or self.uses[source.results[0]] != 1 or place is None:
            return False
        # MLIR cannot fuse what a loop starts from. A producer with the same start would get the running result.
        root, tiled = next(iter(inside.items()))
        for k, start in enumerate(root.op.operation.outs, len(root.op.operation.operands)):
            may_be_same = start == source.outs[0] or not self.computed & {start, source.outs[0]}
            crosses = root.op.operation.types[k] == source.types[-1] and _place(root.op, k, tiled) != place
            if start == source.results[0] or (may_be_same and crosses):
                return False
        return any(
            name == source.results[0] and _place(user.op, k, tiled) == place
            for user, tiled in inside.items()
            for k, name in enumerate([*user.op.operation.operands, *user.op.operation.outs])
        )

    def pad(self, target: _Target) -> None:
        op, (steps, _, hoists) = target.op, target.tiling
        lengths, uneven = list(op.extents), set(op.dynamic)
        for step, k in steps:
            uneven |= {k} if lengths[k] % step.size else set()
            lengths[k] = step.size
        if not steps or not op.dynamic <= {k for _, k in steps} or not (values := pad_values(op, self.kernel, uneven)):
            return
        tiled = {f"#{k}" for _, k in steps}
        copied = [
            k < len(op.operation.operands) and tensor in hoists and any(tiled & {*leaves(x)} for x in each.results)
            for k, (tensor, each) in enumerate(zip(op.tensors, op.maps, strict=True))
        ]
        if not uneven and not any(copied):
            return
        settings = f"padding_values = [{', '.join(values)}], padding_dimensions = {list(range(len(lengths)))}, "
        settings += f'nofold_flags = {list(map(int, copied))}, copy_back_op = "none"'
        target.handle, *_ = self.apply(f"structured.pad {target.handle} {{{settings}}}", target.name, "pads", "back")
        for k, tensor in enumerate(op.tensors):
            if copied[k] and tensor and hoists[tensor]:
                (pad,) = self.apply(f"get_producer_of_operand {target.handle}[{k}]", f"pad_{tensor}")
                self.apply(f"structured.hoist_pad {pad} by {hoists[tensor]} loops", f"packed_{tensor}")


def _place(op: Structured, operand: int, dimension: int) -> int | None:
    """Return which of an operand's subscripts is this loop alone, if just one is."""
    found = [k for k, tree in enumerate(op.maps[operand].results) if f"#{dimension}" in leaves(tree)]
    return found[0] if len(found) == 1 and op.maps[operand].results[found[0]] == f"#{dimension}" else None
