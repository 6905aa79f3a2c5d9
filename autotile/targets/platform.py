"""Reads the file in which a CANN installation describes a chip. docs/guides/new-target.md says which keys count."""

from __future__ import annotations

import configparser
import math
import os
import re
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from autotile.errors import InputError, Position
from autotile.files import bare, read_text, shipped
from autotile.targets.schema import DDR

Table = dict[str, Any]

_GRANULES = {"f16": "Default", "bf16": "Default", "i8": "DT_INT8", "u8": "DT_UINT8", "i4": "DT_INT4", "f32": "DT_FLOAT"}


def installed(name: str) -> Path | None:
    """Return the platform file of this name in the CANN installation that set_env.sh has set up, or None."""
    homes = filter(None, map(os.environ.get, ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")))
    files = (path for home in homes for path in sorted(Path(home).glob("*/data/platform_config/*.ini")))
    return next((path for path in files if path.name.lower() == name.lower()), None)


class _Platform:
    def __init__(self, text: str, place: str) -> None:
        parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
        try:  # configparser would join an indented line to the one before it
            parser.read_string("\n".join(line.strip() for line in text.split("\n")))
        except configparser.Error as error:
            line = getattr(error, "lineno", None) or getattr(error, "errors", [(1,)])[0][0]
            twice = isinstance(error, configparser.DuplicateOptionError | configparser.DuplicateSectionError)
            raise InputError(
                "this is given twice" if twice else "expected [section] or key=value", Position(place, line, 1)
            ) from None
        self.place, self.sections = place, {name.strip().lower(): dict(parser[name]) for name in parser.sections()}

    def text(self, section: str, key: str) -> str:
        return bare(self.sections.get(section.lower(), {}).get(key.lower(), "")).strip("\"'")

    def number(self, section: str, key: str, default: int | None = None) -> int:
        """Return a key's number. The files leave empty, or give as 0, what a chip lacks, so that means `default`."""
        text = self.text(section, key)
        if text and not re.fullmatch(r"[0-9]{1,15}", text):
            raise InputError(f"{key} in [{section}] is {text[:40]!r}, not a whole number", self.place)
        if (number := int(text or 0) or default) is not None:
            return number
        if section.lower() not in self.sections:
            raise InputError(f"there is no [{section}], as a CANN platform file has", self.place)
        if key not in self.sections[section.lower()]:
            close = get_close_matches(key, self.sections[section.lower()], 1, 0.88)
            raise InputError(f"[{section}] has no {key}" + "".join(f"; the nearest is {n}" for n in close), self.place)
        raise InputError(f"{key} in [{section}] is {text or 'empty'}; such a chip needs a target in TOML", self.place)

    def granule(self, key: str) -> list[int] | None:
        if (text := self.text("DtypeMKN", key)) and not re.fullmatch(r"\d{1,6}(\s*,\s*\d{1,6}){2}", text):
            raise InputError(f"{key} in [DtypeMKN] is {text[:40]!r}, not M,K,N", self.place)
        return list(map(int, text.split(","))) if text else None

    def family(self) -> Table:
        file = shipped("constraints/platforms", ".toml")["families"]
        families: list[Table] = tomllib.loads(read_text(file))["family"]
        fixpipe = bool(self.number("AICoreSpec", "support_fixpipe", 0)) or self.split
        to_vector = not fixpipe or "l0c2ub" in " ".join(self.sections.get("aicoreintrinsicdtypemap", {}).values())
        known = [family for family in families if self.number("version", "NpuArch", 0) in family["arch"]]
        alike = (family for family in families if (family["fixpipe"], family["to_vector"]) == (fixpipe, to_vector))
        return known[0] if known else next(alike)

    @property
    def split(self) -> bool:
        text = self.text("SoCInfo", "cube_vector_combine")
        if not (modes := set(text.lower().replace(",", " ").split())) <= {"fuse", "split"}:
            raise InputError(f"cube_vector_combine in [SoCInfo] is {text[:40]!r}, not split or fuse", self.place)
        return modes == {"split"}


def read_platform(text: str, place: str, table_of: Callable[[str], Table]) -> Table:
    """Return the chip as the table of a target file. `table_of` gives the table of a shipped target."""
    chip = _Platform(text, place)
    family, name = chip.family(), chip.text("version", "SoC_version")
    table = table_of(name.lower() if name.lower() in family.get("variants", ()) else family["base"])
    cube, vector, memory = table["cube"], table["vector"], table["memory"]

    cube["cores"] = chip.number("SoCInfo", "cube_core_cnt", 0) or chip.number("SoCInfo", "ai_core_cnt")
    vector["cores"] = chip.number("SoCInfo", "vector_core_cnt") if chip.split else cube["cores"]
    cube["vector_cores"] = min(max(vector["cores"] // cube["cores"], 1), 2) if chip.split else 0
    clock = chip.number("AICoreSpec", "cube_freq")
    table |= {"clock_mhz": clock, "barrier": round(table["barrier"] * clock / table["clock_mhz"])}
    table["description"] = f"{name or 'A chip'}, from its CANN platform file"

    for role, key in {"staging": "l1", "left": "l0_a", "right": "l0_b", "accumulator": "l0_c"}.items():
        memory[cube[role]]["bytes"] = chip.number("AICoreSpec", f"{key}_size")
    if "cache" in table:
        table["cache"]["bytes"] = chip.number("SoCInfo", "l2_size", 0) or table["cache"]["bytes"]
    if "bias" in cube:
        memory[cube["bias"]]["bytes"] = chip.number("AICoreSpec", "bt_size", memory[cube["bias"]]["bytes"])
    vector_memory = memory[vector["memory"]]
    vector_memory["bytes"] = chip.number("VectorCoreSpec", "ub_size", 0) * chip.split or chip.number(
        "AICoreSpec", "ub_size"
    )
    vector_memory["align"] = chip.number("AICoreSpec", "ubblock_size", vector_memory["align"])
    vector["repeat_bytes"] = 2 * chip.number("AICoreSpec", "vec_calc_size", vector["repeat_bytes"] // 2)

    if not chip.split:  # f32 has no granule even where the cube takes it, so its absence says nothing
        cube["types"].pop("f32", None)
    if not chip.number("SoCInfo", "support_bf16", int(chip.split)):
        cube["types"].pop("bf16", None)
    for dtype, rule in cube["types"].items():
        if dtype in _GRANULES and (granule := chip.granule(_GRANULES[dtype])):
            rule |= {"granule": granule, "macs": rule["macs"] * math.prod(granule) / math.prod(rule["granule"])}
    m, k, n = cube["types"]["f16"]["granule"]  # operands start at whole blocks, and a smaller cube has smaller ones
    for role, block in {"left": 2 * m * k, "right": 2 * k * n, "accumulator": 4 * m * n}.items():
        memory[cube[role]]["address_align"] = math.gcd(memory[cube[role]]["address_align"], block)
    if not family["fitted"]:
        _rates(chip, table)
    return table


def _rates(chip: _Platform, table: Table) -> None:
    cube, ub, paths = table["cube"], table["vector"]["memory"], table["path"]
    keys = {(DDR, cube[role]): "l2_read_rate" for role in ("staging", "left", "right")}
    keys |= {(cube["staging"], cube["left"]): "l1_to_l0_a_rate", (cube["staging"], cube["right"]): "l1_to_l0_b_rate"}
    keys |= {(DDR, ub): "l2_read_rate", (ub, DDR): "ub_to_l2_rate", (cube["accumulator"], ub): "l0_c_to_ub_rate"}
    for ends, key in (keys | {(cube["accumulator"], DDR): "l2_write_rate"}).items():
        if path := paths.get("->".join(ends)):
            path["rate"] = chip.number("AICoreMemoryRates", key, 0) or path["rate"]
    buses = {DDR: "ddr_rate"} | ({} if chip.split else {"vector": "ddr_rate", "cube": "l2_read_rate"})
    for bus, key in buses.items():  # estimates: a core's rate, on all cores
        if rate := chip.number("AICoreMemoryRates", key, 0):
            table["bus_gbps"][bus] = rate * cube["cores"] * table["clock_mhz"] / 1000
