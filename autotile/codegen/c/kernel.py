"""A whole kernel in C: its memories, its function, and the loops of each band."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from autotile.codegen.c import runtime
from autotile.codegen.c.instructions import Instructions, Movement, by_value, transfer_function
from autotile.codegen.c.lines import Block, Line, Setting, pruned, words, wrapped, written
from autotile.codegen.c.names import Names, comment
from autotile.codegen.c.values import CALLED, IN_COMPLEX_H, Values
from autotile.codegen.text import PHASES, band_title
from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Const
from autotile.ir.tile_program import (
    Band,
    Barrier,
    Buffer,
    For,
    If,
    Instruction,
    Let,
    Node,
    Pipe,
    Signal,
    TileProgram,
    Wait,
    nodes,
)
from autotile.targets.schema import DDR

_FLAGS = """\
/* The pipes of a core run side by side, and only these flags order them. Here every step ends before the next begins,
   so they do nothing. Where transfers are asynchronous, `to` must start nothing more until `from` has set the flag. */
static inline void set_flag(int from, int to, int64_t event) { (void)from, (void)to, (void)event; }
static inline void wait_flag(int from, int to, int64_t event) { (void)from, (void)to, (void)event; }"""


class CKernel:
    def __init__(self, program: TileProgram) -> None:
        self.program = program
        self.names = Names([*runtime.DEFINITIONS, *CALLED, "transfer", "set_flag", "wait_flag"])
        self.name = self.names.of("kernel", program.kernel.name, external=True)
        self.parameters = [name for name in program.tensors if name not in program.workspace]
        for name in program.tensors:  # they keep their names, whatever else must give way
            self.names.of("tensor", name)
        self.workspace = self.names.of("local", "workspace")
        self.movements: dict[Movement, str] = {}
        self.pipes: dict[str, int] = {}  # and how many vector cores have each

    def prototype(self) -> str:
        parameters = []
        for name in self.parameters:
            tensor = self.program.tensors[name]
            kind, variable = runtime.stored_type(tensor.dtype), self.names.of("tensor", name)
            pointer = f"{'const ' if tensor.role == 'input' else ''}{kind} *{variable}"
            parameters.append(f"{kind} {variable}" if by_value(self.program, name) else pointer)
        if self.program.workspace_bytes:
            parameters.append(f"void *{self.workspace}")
        return f"void {self.name}({', '.join(parameters)})"

    def source(self) -> str:
        program, names = self.program, self.names
        size = names.of("macro", f"{self.name.upper()}_WORKSPACE_BYTES")
        temporaries = [
            Setting(name, f"unsigned char *const {name} = (unsigned char *){self.workspace} + {offset};")
            for name, offset in ((names.of("tensor", tensor), offset) for tensor, offset in program.workspace.items())
        ]
        body, read = pruned([*temporaries, *_Body(self, None).lines(program.body, set())])
        unused = [name for name in (names.of("tensor", tensor) for tensor in self.parameters) if name not in read]
        function = written([Block(self.prototype(), [*(f"(void){name};" for name in unused), *body])], "")
        transfer = transfer_function(self.movements) if self.movements else ""
        headers = ["complex.h"] if IN_COMPLEX_H & (read | words(transfer)) else []
        sections = [
            self._description(size),
            "\n".join(f"#include <{header}>" for header in (*headers, "math.h", "stdint.h", "string.h")),
            f"#define {size} {program.workspace_bytes}" if program.workspace_bytes else "",
            self._memories(read),
            re.sub(r"^}$", "}\n", "\n".join(runtime.needed(read | words(transfer))), flags=re.MULTILINE).rstrip(),
            transfer,
            self._flags(),
            "\n".join(function),
        ]
        return "\n\n".join(filter(None, sections))

    def _description(self, size: str) -> str:
        program = self.program
        lines = [f"{comment(program.kernel.name)}, as autotile tiled it for {comment(program.target)}.", ""]
        for name in self.parameters:
            tensor = program.tensors[name]
            shape = f"[{', '.join(map(str, tensor.declared or tensor.shape))}]" if tensor.shape else ""
            layout = ", in FRACTAL_NZ blocks" if tensor.fractal else ""
            lines.append(f"  {self.names.of('tensor', name)}: {tensor.dtype}{shape}, {tensor.role}{layout}")
        if program.workspace_bytes:
            lines.append(f"  {self.workspace}: {size} bytes, with any contents")
        lines += [
            "",
            "Tensors are row-major. Narrow floats go as their bits, and 4-bit types two to a byte, low half first.",
            "The cores of a band run one after another here. They share the static memories below, so only one",
            "thread at a time may call the function.",
            *program.promises.sentences(comment),
        ]
        return "/* " + textwrap.indent("\n".join(lines), "   ").lstrip() + " */"

    def _memories(self, read: set[str]) -> str:
        """Each is as long as the plan fills it."""
        heights: Counter[str] = Counter()
        for band in self.program.bands:
            for buffer in band.buffers.values():
                heights[buffer.memory] = max(heights[buffer.memory], buffer.offset + buffer.bytes * buffer.copies)
        sides = {buffer.memory: count for band in self.program.bands for buffer, count in _private(band)}
        return "\n".join(
            f"static unsigned char {name}{f'[{sides[memory]}]' if memory in sides else ''}[{heights[memory]}];"
            f"  /* of {capacity} bytes{', in each vector core' if memory in sides else ''} */"
            for memory, capacity in self.program.memories.items()
            if (name := self.names.of("memory", memory, external=True)) in read
        )

    def _flags(self) -> str:
        if not self.pipes:
            return ""
        numbers, first = [], 0
        for name, count in self.pipes.items():
            numbers.append(f"{name} = {first}")
            first += count
        return "\n".join([*wrapped(f"enum {{ {', '.join(numbers)} }};", ""), "", _FLAGS])


def _private(band: Band) -> Iterator[tuple[Buffer, int]]:
    """Yield the buffers of which each vector core has one, with the number of those cores."""
    names = {view.buffer for node, _ in band.instructions() for view in node.views if view.vector_core}
    return ((band.buffers[name], band.vector_cores) for name in names if band.vector_cores > 1)


class _Body:
    """The statements of one band, or those around the bands."""

    def __init__(self, kernel: CKernel, band: Band | None) -> None:
        self.kernel, self.band, self.names = kernel, band, kernel.names
        program = kernel.program
        self.instructions = band and Instructions(program, band, self.names, kernel.movements)
        around = Values(lambda k: self.names.of("variable", program.variables[k]), str)
        self.values = self.instructions.values if self.instructions else around
        self.settings = [node for node, _ in nodes(band.body if band else ()) if isinstance(node, Let | For)]

    def lines(self, body: Sequence[Node], declared: set[int]) -> Iterator[Line]:
        for node in body:
            match node:
                case Band():
                    yield from _Body(self.kernel, node).whole_band()
                case For() if node.stop == node.start + 1:
                    yield from self.lines([Let(variable=node.variable, value=node.start), *node.body], declared)
                case For():
                    name, start, stop = (
                        self.values.names(node.variable),
                        *map(self.values.affine, (node.start, node.stop)),
                    )
                    inner = list(self.lines(node.body, {*declared, node.variable}))
                    yield Block(f"for (int64_t {name} = {start}; {name} < {stop}; {name}++)", inner)
                case If():
                    yield from [f"/* {PHASES[node.phase].capitalize()}. */"] if node.phase else ()
                    if node.phase and isinstance(node.condition, Const):
                        yield from self.lines(node.body, declared)
                    else:
                        inner = list(self.lines(node.body, set(declared)))
                        yield Block(f"if ({self.values.text(node.condition)})", inner)
                case Let() if node.value == iterator(node.variable) + 1:
                    yield Setting(name := self.values.names(node.variable), f"{name}++;", False)
                case Let():
                    name, new = self.values.names(node.variable), node.variable not in declared
                    declared.add(node.variable)
                    yield Setting(name, f"{'int64_t ' if new else ''}{name} = {self.values.text(node.value)};", new)
                case Signal() | Wait():
                    ends = f"{self._pipe(node.source)}, {self._pipe(node.to)}, {self.values.affine(node.event)}"
                    yield f"{'set' if isinstance(node, Signal) else 'wait'}_flag({ends});"
                case Barrier(local=True):
                    yield from ("/* Each core waits for its own pipes here, and not for other cores. */", "")
                case Barrier():
                    yield from ("/* All cores meet here. */", "")
                case Instruction():
                    assert self.instructions
                    yield from self.instructions.written(node)

    def _pipe(self, pipe: Pipe) -> str:
        """The vector cores' pipes of one kind have consecutive numbers."""
        assert self.band
        name = self.names.of("pipe", f"PIPE_{pipe.name}{'_OF_VECTOR' if pipe.vector_core else ''}".upper())
        self.kernel.pipes[name] = self.band.vector_cores if pipe.vector_core else 1
        return f"{name} + {self.values.affine(pipe.vector_core)}".removesuffix(" + 0") if pipe.vector_core else name

    def whole_band(self) -> Iterator[Line]:
        band = self.band
        assert band
        self._find_natural(band)
        core = self.values.names(band.core)
        body = [*self._tiles(band), *self._buffers(band), *self.lines(band.body, set())]
        tiles = ", ".join(f"{loop.name}={':'.join(map(str, loop.tiles))}" for loop in band.loops)
        yield f"/* {comment(band_title(band) + (f', in tiles of {tiles}' if tiles else ''))}. */"
        yield Block(f"for (int64_t {core} = 0; {core} < {band.cores}; {core}++)", body)

    def _find_natural(self, band: Band) -> None:
        """A variable is never negative if no setting can make it so. Its divisions are then C's own."""
        firsts = [(node.variable, node.value if isinstance(node, Let) else node.start) for node in self.settings]
        loops = enumerate((*band.loops, *band.outer))
        axes = [axis for node, _ in band.instructions() for axis in getattr(node, "axes", ())]
        firsts += [(axis.variable, axis.start) for axis in axes]
        natural = self.values.natural
        natural |= {band.core, *(variable for variable, _ in firsts), *(k for k, loop in loops if loop.start >= 0)}
        while doubtful := natural & {
            variable for variable, value in firsts if not (isinstance(value, Affine) and self.values.is_natural(value))
        }:
            natural -= doubtful
        # A counter of turns starts at -1, and is read only once it has counted.
        natural.update(*(view.turn.iterators for node, _ in band.instructions() for view in node.views))

    def _tiles(self, band: Band) -> Iterator[Line]:
        """Yield a constant for each tile, and tell `values` where it stands for a number."""
        constants = {}
        for loop in self.settings:
            if isinstance(loop, For) and loop.tiles and (level := loop.tiles[1]) >= 0:
                k, size = loop.tiles[0], band.loops[loop.tiles[0]].tiles[level]
                name = self.names.of("tile", f"{band.loops[k].name}_{band.levels[level]}".upper())
                constants[name] = size
                lets = (let for let, _ in nodes(loop.body) if isinstance(let, Let) and isinstance(let.value, Affine))
                starts = [let.variable for let in lets if (loop.variable, size) in getattr(let.value, "terms", ())]
                self.values.sizes |= dict.fromkeys([loop.variable, *starts], (size, name))
        return (Setting(name, f"const int64_t {name} = {size};") for name, size in constants.items())

    def _buffers(self, band: Band) -> Iterator[Line]:
        """Yield a pointer to each buffer: one for each copy, and for each vector core that has the buffer."""
        private = {buffer.name for buffer, _ in _private(band)}
        several = {buffer.memory for other in self.kernel.program.bands for buffer, _ in _private(other)}
        for buffer in band.buffers.values():
            memory = self.names.of("memory", buffer.memory, external=True)
            if buffer.memory == DDR:
                bases = [
                    f"(unsigned char *){self.kernel.workspace} + {band.ring_bytes} * {self.values.names(band.core)}"
                ]
            elif buffer.memory in several:
                bases = [f"{memory}[{side}]" for side in range(band.vector_cores if buffer.name in private else 1)]
            else:
                bases = [memory]
            offsets = [buffer.offset + copy * buffer.bytes for copy in range(buffer.copies)]
            pointers = _listed([_listed([f"{base} + {offset}" for offset in offsets]) for base in bases])
            name, counts = self.names.of("buffer", buffer.name), [n for n in (len(bases), len(offsets)) if n > 1]
            yield Setting(name, f"unsigned char *const {name}{''.join(f'[{n}]' for n in counts)} = {pointers};")


def _listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{{{', '.join(items)}}}"
