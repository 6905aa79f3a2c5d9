"""A tiling function in C99, with its header. It needs no heap."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources

from autotile.codegen.c.names import Names, comment, identifier
from autotile.dynamic.launch import CLOSE, KEEP, ROUNDS
from autotile.dynamic.statements import code, description, places_of, routines
from autotile.dynamic.training import Tables
from autotile.ir.formula import CAP, Formula, Number, high, low

MARK = "/* Written by autotile"

# Only those that are used are written, or compilers would warn.
_HELPERS = {
    "add_capped": "return a + b < CAP ? a + b : CAP;",
    "mul_capped": "/* The doubles only rule out overflow: the result is exact. */\n"
    "    return (double)a * (double)b > 2.0 * (double)CAP || a * b > CAP ? CAP : a * b;",
    "floor_div": "return a / b - (a % b < 0);",
    "ceil_div": "return a / b + (a % b > 0);",
    "modulo": "return a % b;",
    "floor_div32": "return (uint32_t)a / (uint32_t)b;",
    "ceil_div32": "return (int64_t)((uint32_t)a / (uint32_t)b) + ((uint32_t)a % (uint32_t)b > 0);",
    "modulo32": "return (uint32_t)a % (uint32_t)b;",
    "smaller": "return a < b ? a : b;",
    "larger": "return a > b ? a : b;",
    "at_most": "return a <= b;",
    "equal": "return a == b;",
    "gcd": "while (b) { const int64_t rest = a % b; a = b; b = rest; }\n    return a;",
    "pick": "return condition ? a : b;",
    "floor_sum": "/* The sum of (a * x + b) / c for x from 0 to n - 1, by Euclid's algorithm. */\n"
    "    const int64_t top = n ? a % c * n + b % c : 0;\n"
    "    return n ? n * (n - 1) / 2 * (a / c) + n * (b / c) + floor_sum(c, top % c, a % c, top / c) : 0;",
}
_OPERANDS = {"pick": ("condition", "a", "b"), "floor_sum": ("a", "b", "c", "n")}  # the others have a and b
_CALLS = {"div": "floor_div", "ceil": "ceil_div", "mod": "modulo", "min": "smaller", "max": "larger", "where": "pick"}


def _spell(node: Formula) -> str:
    if node.op in ("add", "mul"):
        return f"{node.op}_capped({{}}, {{}})" if node.capped else "{} + {}" if node.op == "add" else "{} * {}"
    narrow = node.op in ("div", "ceil", "mod") and all(low(arg) >= 0 and high(arg) < 1 << 32 for arg in node.args)
    return f"{_CALLS.get(node.op, node.op)}{'32' * narrow}({', '.join(['{}'] * len(node.args))})"


def _table(declaration: str, rows: Iterable[int | Sequence[int]]) -> str:
    items = (str(row) if isinstance(row, int) else f"{{{','.join(map(str, row))}}}" for row in rows)
    body = textwrap.fill(", ".join(items), 120, initial_indent="    ", subsequent_indent="    ", break_long_words=False)
    return f"static const {declaration} = {{\n{body}\n}};"


class CSource:
    def __init__(self, tables: Tables) -> None:
        self.tables, self.launch = tables, tables.launch
        self.bands = [description(recipe.band) for recipe in tables.recipes]
        self.name = f"{identifier(self.launch.ranges.kernel.name)}_tiling"
        self.macro = self.name.upper()
        names = Names(())
        self.sizes = {name: names.of("size", f"size_{name}") for name in self.launch.ranges.names}
        loops = (name for band in self.bands for name in band["tiles"])
        self.loops = {name: f"{self.macro}_{names.of('loop', f'LOOP_{name}')}" for name in loops}
        buffers = (buffer["name"] for band in self.bands for buffer in (*band["buffers"], *band["rings"]))
        self.buffers = {name: f"{self.macro}_{names.of('buffer', f'BUFFER_{name}')}" for name in buffers}
        stored = (name for key in range(len(tables.keys)) for name in tables.temporaries(key))
        self.temporaries = {name: f"{self.macro}_{names.of('temporary', f'TEMPORARY_{name}')}" for name in stored}
        self.title = f"{MARK}: the tiling function of {comment(self.launch.title)}. */"
        self.title += "".join(f"\n/* {text} */" for text in self.launch.ranges.kernel.promises.sentences(comment))
        sizes = "".join(f"int64_t {size}, " for size in self.sizes.values())
        self.prototype = f"int {self.name}({sizes}int64_t cores, int64_t ub_bytes, {self.name}_t *out)"

    def _keys(self) -> Iterator[str]:
        for key, numbers in enumerate(self.tables.keys):
            for place, band in enumerate(self.tables.recipes[number].band for number in numbers):
                yield f"   {f'key {key}' if not place else '':7}{comment(band.summary())}"

    def header(self) -> str:
        macro, launch, nl = self.macro, self.launch, "\n"
        ranges = ", ".join(f"{self.sizes[name]} {r[0]} to {r[-1]}" for name, r in launch.ranges.ranges.items())
        return f"""{self.title}
#ifndef {macro}_H
#define {macro}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The variants of the kernel, with a line for each band:
{nl.join(self._keys())} */
#define {macro}_KEYS {len(self.tables.keys)}
#define {macro}_LEAST_UB_BYTES {self.tables.least_ub_bytes} /* with so many, every size has a tiling */

enum {{ {macro}_OK, {macro}_OUT_OF_RANGE, {macro}_NO_FIT }};
enum {{{"".join(f"{nl}    {loop}," for loop in self.loops.values())}
    {macro}_LOOPS
}};
enum {{{"".join(f"{nl}    {buffer}," for buffer in self.buffers.values())}
    {macro}_BUFFERS
}};
enum {{{"".join(f"{nl}    {temporary}," for temporary in self.temporaries.values())}
    {macro}_TEMPORARIES
}};

/* The entries of a loop or buffer that the band does not have are 0. */
typedef struct {{
    int64_t cores, tiles_per_core, tiles_on_last_core;
    int64_t ring_bytes; /* of each core, from the start of the workspace. A ring's offset is within those */
    struct {{
        int64_t tiles[{max(len(band["levels"]) for band in self.bands)}]; /* from the outermost level in */
        int64_t tail;     /* the length of the last outermost tile */
        int64_t split;    /* in how many parts it is dealt to the cores */
    }} loops[{max(len(self.loops), 1)}];
    struct {{
        int64_t offset, bytes, copies; /* bytes are of one copy */
    }} buffers[{len(self.buffers)}];
}} {self.name}_band_t;

typedef struct {{
    int64_t key, block_dim, workspace_bytes, band_count;
    {self.name}_band_t bands[{max(map(len, self.tables.keys))}];
    struct {{
        int64_t offset, bytes; /* both 0 if the key does not have it */
    }} workspace[{max(len(self.temporaries), 1)}];
}} {self.name}_t;

/* Takes {ranges}. Where sizes of 0 leave nothing to run, it gives one core and no band.
   Pass 0 for cores or ub_bytes to use all: {launch.cores.high} and {launch.ub_bytes.high}.
   On an error, *out is all 0. */
{self.prototype};

#ifdef __cplusplus
}}
#endif
#endif
"""

    def source(self, header: str | None = None) -> str:
        """Return the C file. It includes `header` if that is given, and otherwise holds the header's text."""
        tables = self.tables
        fields = [len(recipe.fields) for recipe in tables.recipes]
        states = [len(places_of(recipe)) for recipe in tables.recipes]
        constants = {
            "INPUTS": len(self.launch.inputs),
            "TEMPORARIES": max(len(self.temporaries), 1),
            "STATE": max(states),
            "FIELDS": max(*fields, 1),
            "KEEP": KEEP,
            "CORES": self.launch.cores.high,
            "CLOSE": CLOSE,
            "BANDS": len(tables.recipes),
            "KEYS": len(tables.keys),
            "ROUNDS": ROUNDS,
        }
        functions = [function for number in range(len(tables.recipes)) for function in self._band(number)]
        functions.append(self._workspace())
        bands = "".join(
            f"\n    {{{fields[n]}, {states[n]}, {{{first}, {last}}}, propose{n}, squeeze{n}, price{n}, describe{n}}},"
            for n, (first, last) in enumerate(tables.moves)
        )
        parts = [
            f'{self.title}\n#include "{header}"' if header else self.header().rstrip(),
            f"#define CAP INT64_C({CAP}) /* sums and products stop here */\n"
            f"enum {{ {', '.join(f'{name} = {value}' for name, value in constants.items())} }};\n"
            f"typedef {self.name}_t result_t;\ntypedef {self.name}_band_t described_t;",
            *helpers(functions),
            *functions,
            "typedef struct {\n    int fields, state, moves[2];\n"
            "    int64_t (*propose)(int64_t *), (*squeeze)(int64_t *), (*price)(int64_t *);\n"
            "    void (*describe)(const int64_t *, described_t *);\n} band_t;\n"
            f"static const band_t bands[] = {{{bands}\n}};",
            "/* How many bands, then those. */\n"
            + _table(f"int keys[][{1 + max(map(len, tables.keys))}]", ([len(key), *key] for key in tables.keys)),
            "/* Two halves along an axis; or with an axis of -1, a run of picks: `threshold` seeds, then moves. */\n"
            "typedef struct {\n    int axis;\n    uint32_t threshold;\n    int first, last;\n} cell_t;\n"
            + _table("cell_t cells[]", tables.cells),
            "/* By which sizes are 0: the first cell, or -1 if nothing runs; and the seeds that are last resorts. */\n"
            + _table("int cases[][3]", tables.cases),
            _table("uint32_t picks[]", tables.picks),
            "/* A band, then its fields. */\n" + _table("int32_t seeds[][1 + FIELDS]", tables.seeds),
            resources.files(__package__).joinpath("launch.c").read_text("utf-8").rstrip(),
            self._entry(),
        ]
        return "\n\n".join(parts) + "\n"

    def _workspace(self) -> str:
        stores = {
            f"out[{key}][{self.temporaries[name]}][{field}]": value
            for key in range(len(self.tables.keys))
            for name, place in self.tables.temporaries(key).items()
            for field, value in enumerate(place)
        }
        head = "void workspace(const int64_t *x, int64_t out[KEYS][TEMPORARIES][2])"
        inputs = {variable: place for place, variable in enumerate(self.launch.inputs)}
        return c_function(head, stores or {"out[0][0][0]": 0}, inputs)

    def _band(self, number: int) -> Iterator[str]:
        recipe, band = self.tables.recipes[number], self.bands[number]
        places = places_of(recipe)
        for name, (result, stores) in routines(recipe).items():
            stored = {f"x[{places[variable]}]": value for variable, value in stores.items()}
            yield c_function(f"int64_t {name}{number}(int64_t *x)", stored, places, result)
        out = {f"out->{name}": band[name] for name in ("cores", "tiles_per_core", "tiles_on_last_core", "ring_bytes")}
        for loop, tiles in band["tiles"].items():
            fields = {f"tiles[{level}]": tile for level, tile in enumerate(tiles)}
            fields |= {"tail": band["tails"][loop], "split": band["split"].get(loop, 1)}
            out |= {f"out->loops[{self.loops[loop]}].{field}": value for field, value in fields.items()}
        for buffer in (*band["buffers"], *band["rings"]):
            entry = f"out->buffers[{self.buffers[buffer['name']]}]"
            out |= {f"{entry}.{field}": buffer[field] for field in ("offset", "bytes", "copies")}
        yield c_function(f"void describe{number}(const int64_t *x, described_t *out)", out, places)

    def _entry(self) -> str:
        launch, macro = self.launch, self.macro
        lines = ["static result_t none; /* never written */", "int64_t x[STATE] = {0};", "*out = none;"]
        for size, values in zip(self.sizes.values(), launch.ranges.ranges.values(), strict=True):
            lines.append(f"if ({size} < {values[0]} || {size} > {values[-1]}) return {macro}_OUT_OF_RANGE;")
        lines.append(f"if (cores < 0 || ub_bytes < 0) return {macro}_OUT_OF_RANGE;")
        inputs = [*self.sizes.values()]
        inputs += [f"{x.name} && {x.name} < {x.high} ? {x.name} : {x.high}" for x in (launch.cores, launch.ub_bytes)]
        lines += [f"x[{place}] = {value};" for place, value in enumerate(inputs)]
        lines.append(f"return search(x, out) ? {macro}_OK : {macro}_NO_FIT;")
        return "\n    ".join([f"{self.prototype}\n{{", *lines]) + "\n}"


def c_function(
    head: str, stores: Mapping[str, Number], places: Mapping[Formula, int], result: Number | None = None
) -> str:
    definitions, texts = code([*stores.values(), *([] if result is None else [result])], places, _spell)
    lines = [f"const int64_t {name} = {text};" for name, text in definitions]
    lines += [f"{place} = {texts[value]};" for place, value in stores.items()]
    lines += [] if result is None else [f"return {texts[result]};"]
    lines = lines if any("x[" in line for line in lines) else ["(void)x;", *lines]
    return "\n    ".join([f"static {head}\n{{", *lines]) + "\n}"


def helpers(functions: Iterable[str]) -> list[str]:
    called = set(re.findall(r"(\w+)\(", "".join(functions)))
    return [
        f"static inline int64_t {name}({', '.join(f'int64_t {x}' for x in _OPERANDS.get(name, 'ab'))})\n"
        f"{{\n    {body}\n}}"
        for name, body in _HELPERS.items()
        if name in called
    ]
