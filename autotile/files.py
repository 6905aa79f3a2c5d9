"""Reading users' files, writing results, and finding the data that ships with autotile."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO

from autotile.errors import InputError, Position

MAX_BYTES = 64 << 20
_JSON_START = re.compile(r"\s*(?:[{\[]|//|/\*)")
_FENCE = re.compile(r"\s*+(```[\w+-]*)[ \t]*\n")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN_NUMBER = re.compile(r"[+-]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def shipped(folder: str, suffix: str) -> dict[str, Path]:
    """Return the shipped files by name. They lie inside the package in a wheel, and beside it in a checkout."""
    return dict(_listed(folder, suffix))


@cache
def _listed(folder: str, suffix: str) -> dict[str, Path]:
    package = Path(__file__).parent
    root = package if (package / folder).is_dir() else package.parent
    return {path.stem: path for path in sorted((root / folder).glob(f"*{suffix}"))}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path))
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", str(path)) from None
    except UnicodeEncodeError:
        raise InputError("cannot read it: this locale cannot spell its name", str(path)) from None


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("it is closed", "standard input")
    return sys.stdin.buffer


def read_stream(stream: IO[bytes], name: str) -> str:
    """Return the text, from UTF-8, -16 or -32, with plain newlines. A Markdown fence around it becomes blank lines."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"the file is over the limit of {MAX_BYTES >> 20} MiB", name)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace").removeprefix("\ufeff")
        place = Position(name, before.count("\n") + 1, len(before) - before.rfind("\n"))
        raise InputError("this is not UTF-8 text; save the file as UTF-8", place) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if fence := _FENCE.match(text):
        inside, _, last = text[fence.end(1) :].rstrip().rpartition("\n")
        if last.strip() == "```":
            return f"{text[: fence.start(1)]}{inside}\n"
    return text


def bare(word: str) -> str:
    """Return a keyword or a number with surrounding spaces stripped and full-width characters turned into ASCII."""
    return (word if word.isascii() else word.translate(_FULL_WIDTH)).strip()


def is_json(text: str) -> bool:
    """Return whether the text starts like JSON, valid or not."""
    return bool(_JSON_START.match(text))


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {json_fault(error)}", Position(name, error.lineno, error.colno)) from None
    except ValueError:
        raise InputError("a number is over the limit of 4,300 digits", name) from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply", name) from None


def json_fault(error: json.JSONDecodeError) -> str:
    """Return the cause of a JSON error, in plain words for the common mistakes of editing by hand."""
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        return "JSON has no comments; delete this one"
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "delete the comma before this bracket"
    return error.msg


def csv_text(cell: str) -> str:
    """A cell that a spreadsheet will not run as a formula. Applying this twice changes nothing more."""
    risky = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not _PLAIN_NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def write_bytes(path: Path, data: bytes) -> None:
    """Write the whole file or leave it as it was."""
    write_together({path: data})


def write_together(files: Mapping[Path, bytes]) -> None:
    """Write several files, replacing none of them until all have been written."""
    drafts: dict[Path, Path] = {}
    try:
        for path, data in files.items():
            if path.exists() and not path.is_file():
                path.write_bytes(data)  # a pipe or a device must not be replaced
            else:
                drafts[path] = path.resolve().with_name(f".{path.resolve().name}.{threading.get_native_id()}")
                drafts[path].write_bytes(data)
        for path, draft in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise InputError(f"cannot write it: {error.strerror}", str(path)) from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
