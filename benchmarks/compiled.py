"""Runs a tiling function's C under the sanitizers, and lays Python's answers out in the same way."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from pathlib import Path

from autotile.dynamic.c import CSource
from autotile.dynamic.function import TilingFunction
from autotile.errors import Infeasible, InputError

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
_SANITIZED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def in_c(function: TilingFunction, calls: Sequence[Sequence[int]], folder: Path) -> list[list[int]]:
    """A call has the sizes, the cores and the bytes of UB. Its answer is the status, then all of the struct."""
    name, count = CSource(function._tables).name, len(function.ranges) + 2
    (folder / "tiling.h").write_text(function.c_header)
    (folder / "tiling.c").write_text(function.c_source("tiling.h"))
    (folder / "main.c").write_text(f"""
        #include <stdio.h>
        #include <string.h>
        #include "tiling.h"
        int main(void) {{
            long long x[{count}];
            int64_t words[sizeof({name}_t) / 8];
            {name}_t out;
            for (;;) {{
                for (int i = 0; i < {count}; i++) if (scanf("%lld", &x[i]) != 1) return 0;
                memset(&out, 0x55, sizeof out);
                printf("%d", {name}({", ".join(f"x[{i}]" for i in range(count))}, &out));
                memcpy(words, &out, sizeof out);
                for (size_t i = 0; i < sizeof out / 8; i++) printf(" %lld", (long long)words[i]);
                puts("");
            }}
        }}
    """)
    subprocess.run(["cc", *STRICT, *_SANITIZED, "main.c", "tiling.c", "-o", "main"], cwd=folder, check=True)
    given = "\n".join(" ".join(map(str, call)) for call in calls)
    printed = subprocess.run([folder / "main"], input=given, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [list(map(int, line.split())) for line in printed.splitlines()]


def in_python(function: TilingFunction, calls: Sequence[Sequence[int]]) -> list[list[int]]:
    layout, answers = CSource(function._tables), []
    levels = max(len(band["levels"]) for band in layout.bands)
    band_size = 4 + max(len(layout.loops), 1) * (levels + 2) + 3 * len(layout.buffers)
    end_of_bands = 5 + band_size * max(map(len, function._tables.keys))
    size = end_of_bands + 2 * max(len(layout.temporaries), 1)
    for *sizes, cores, room in calls:
        try:
            found = function(
                **dict(zip(function.ranges, sizes, strict=True)), cores=cores or None, ub_bytes=room or None
            )
        except (InputError, Infeasible) as error:
            answers.append([1 if isinstance(error, InputError) else 2] + [0] * (size - 1))
            continue
        words = [0, found.key, found.block_dim, found.workspace_bytes, len(found.bands)]
        for band in found.bands:
            words += [band.cores, band.tiles_per_core, band.tiles_on_last_core, band.ring_bytes]
            for loop in layout.loops or [""]:
                words += [*band.tiles.get(loop, ()), *[0] * levels][:levels]
                words += [band.tails[loop], band.split.get(loop, 1)] if loop in band.tiles else [0, 0]
            placed = {b.name: [b.offset, b.bytes, b.copies] for b in (*band.buffers, *band.rings)}
            words += [word for name in layout.buffers for word in placed.get(name, (0, 0, 0))]
        words += [0] * (end_of_bands - len(words))
        places = {name: [place.offset, place.bytes] for name, place in found.workspace.items()}
        words += [word for name in layout.temporaries for word in places.get(name, (0, 0))]
        answers.append(words + [0] * (size - len(words)))
    return answers
