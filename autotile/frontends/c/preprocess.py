"""Runs pcpp. A header in <> that is not found is left out, since pycparser cannot read those of a system."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pcpp

from autotile.errors import InputError, Position
from autotile.files import read_text
from autotile.ir.size import Size

_MOST_TOKENS = 400_000  # that pass through the expansion of macros
_MOST_HEADERS = 200

# What the standard headers and GCC would have defined.
_MACROS = {
    **dict.fromkeys(("__attribute__(x)", "__extension__", "__restrict", "__restrict__", "__inline", "__inline__"), ""),
    "bool": "_Bool",
    "true": "1",
    "false": "0",
    "NULL": "0",
    "assert(x)": "",
    "_Pragma(x)": "",
    "INFINITY": "(1.0f / 0.0f)",
    "HUGE_VALF": "(1.0f / 0.0f)",
    "HUGE_VAL": "(1.0 / 0.0)",
    "FLT_MAX": "3.40282347e38f",
    "FLT_MIN": "1.17549435e-38f",
    "FLT_EPSILON": "1.19209290e-7f",
    "DBL_MAX": "1.7976931348623157e308",
    "DBL_MIN": "2.2250738585072014e-308",
    "DBL_EPSILON": "0x1p-52",
    "NAN": "(0.0f / 0.0f)",
    "__STDC__": "1",
    "__STDC_VERSION__": "199901L",
    "CHAR_BIT": "8",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "(M_PI / 2)",
    "M_PI_4": "(M_PI / 4)",
    "M_E": "2.7182818284590452354",
    "M_LN2": "0.69314718055994530942",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
}
for _bits, _name in {8: "CHAR", 16: "SHRT", 32: "INT", 64: "LONG"}.items():
    for _each in (_name, f"INT{_bits}"):
        _MACROS |= {f"{_each}_MAX": str(2 ** (_bits - 1) - 1), f"{_each}_MIN": f"(-{_each}_MAX - 1)"}
        _MACROS[f"U{_each}_MAX"] = str(2**_bits - 1) + "u" * (_bits >= 32)
_MACROS |= {"SIZE_MAX": "ULONG_MAX", "SCHAR_MAX": "CHAR_MAX", "SCHAR_MIN": "CHAR_MIN"}


class Preprocessed(NamedTuple):
    text: str  # with #line directives
    sizes: dict[
        str, int
    ]  # the macros that the file itself defines as whole numbers, and the given numbers that are macros
    missing: list[str]  # headers
    words: set[str]  # of all the files that were read


def preprocess(text: str, file: str, macros: Mapping[str, int | str], include: Sequence[str]) -> Preprocessed:
    """A given macro replaces the file's own. A number stays a name unless a directive defines or tests it."""
    run = _Preprocessor(file, macros)
    for folder in include:
        if not os.path.isdir(folder):
            raise InputError("no such folder", f"-I {folder}")
        run.add_path(folder)
    run.rewrite_paths = []
    for name, value in {**_MACROS, **macros}.items():
        if isinstance(value, str):
            run.define(f"{name} {value}")
    output = io.StringIO()
    try:
        run.parse(run.counted(text), file)
        run.write(output)
    except RecursionError:
        raise InputError("its macros are nested too deeply", run.place) from None
    except (AssertionError, AttributeError, IndexError, TypeError):  # how pcpp meets a directive that is cut short
        raise InputError("this directive or macro is malformed", run.place) from None
    return Preprocessed(output.getvalue(), run.sizes, run.missing, run.words)


class _Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    def __init__(self, file: str, given: Mapping[str, object]) -> None:
        self.tokens = self.headers = 0
        super().__init__()
        self.file, self.given, self.place = file, given, Position(file, 1, 1)
        self.sizes: dict[str, Any] = {}
        self.missing: list[str] = []
        self.words: set[str] = set()
        self.defined: set[str] = set()

    def counted(self, text: str) -> str:
        self.words.update(re.findall(r"\w+", text))
        return text.replace("\xa0", " ")  # as pasted from a web page

    def expand_macros(self, tokens: list[Any], expanding_from: Sequence[str] = ()) -> Any:
        self.tokens += len(tokens)
        if self.tokens > _MOST_TOKENS:
            raise InputError(f"its macros expand to over the limit of {_MOST_TOKENS:,} tokens", self.place)
        return super().expand_macros(tokens, list(expanding_from))

    def on_error(self, file: str, line: int, message: str) -> None:
        raise InputError(" ".join(message.split()), Position(file, line, 1))

    def on_file_open(self, is_system_include: bool, path: str) -> io.StringIO:
        if not os.path.isfile(path):
            raise FileNotFoundError(path)
        self.headers += 1
        if self.headers > _MOST_HEADERS:
            raise InputError(f"it includes over the limit of {_MOST_HEADERS} headers", self.place)
        return io.StringIO(self.counted(read_text(Path(path))))

    def on_include_not_found(self, is_malformed: bool, is_system_include: bool, folder: str, name: str) -> None:
        if not is_system_include:
            raise InputError(f"the header {name} is not found; name its folder with -I", self.place)
        self.missing.append(name)
        raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)

    def on_directive_handle(self, directive: Any, tokens: list[Any], *rest: Any) -> Any:
        self.place = Position(directive.source, directive.lineno, 1)
        self._define_given(tokens if "if" in directive.value else tokens[:1], set())
        if directive.value in ("define", "undef") and tokens and tokens[0].value in self.given:
            raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)
        return super().on_directive_handle(directive, tokens, *rest)

    def define(self, tokens: Any) -> None:
        """A number is a size only if it is the macro's one definition: a plan gives its sizes back as with -D."""
        if isinstance(tokens, list) and tokens:
            name, text = tokens[0].value, "".join(token.value for token in tokens[1:])
            self.sizes.pop(name, None)
            mine = os.path.abspath(self.place.file) == os.path.abspath(self.file)
            if mine and name not in self.defined and re.fullmatch(r"\s+[1-9][0-9]{0,17}\s*", text):
                self.sizes[name] = int(text)
            self.defined.add(name)
        super().define(tokens)

    def _define_given(self, tokens: Sequence[Any], seen: set[str]) -> None:
        for name in {token.value for token in tokens} - seen:
            seen.add(name)
            if isinstance(value := self.given.get(name), int | Size):
                self.sizes[name] = value
                if not isinstance(value, Size):
                    self.define(f"{name} {value}")
            elif name in self.macros:
                self._define_given(self.macros[name].value, seen)

    def on_directive_unknown(self, directive: Any, tokens: list[Any], *rest: Any) -> bool | None:
        words = "".join(token.value for token in tokens).strip()
        if directive.value == "error":
            raise InputError(f"#error {words}", self.place)
        return None if directive.value == "pragma" and words in ("scop", "endscop") else True  # None keeps the line
