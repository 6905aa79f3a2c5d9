"""Python's parser, wrapped for users' text: it emits no warnings, and is never given text that is over the limits."""

from __future__ import annotations

import ast
import bisect
import contextlib
import io
import keyword
import re
import tokenize

from autotile.errors import InputError, Position
from autotile.ir.builder import MAX_LOOPS, MAX_STATEMENTS
from autotile.ir.expr import MAX_CONSTANT_BITS, MAX_DEPTH

_TOO_DEEP = f"an expression is nested over the limit of {MAX_DEPTH}"
_CAUSES = {
    "too many nested parentheses": _TOO_DEEP,
    "too many levels of indentation": f"this is nested too deeply; loops have a limit of {MAX_LOOPS}",
}
_ESCAPE = re.compile(r"\\N\{[\w -]*\}|\\.")
_KEPT_ESCAPES = ("\\\\", "\\'", '\\"', "\\n", "\\t")
_KEYWORD = "(?=and|else|for|i[fns]|not|or)"
_BEFORE_KEYWORD = rf"(?:(?<!\w)|(?=\.))(?>{tokenize.Number}){_KEYWORD}"  # slow to compile, and seldom needed
_PERHAPS_BEFORE_KEYWORD = re.compile(rf"[0-9](?=[a-zA-Z_.])[a-fA-F_.xXjJ]*{_KEYWORD}")  # far quicker to look for
_FIRST_CODE = re.compile(r"^([ \t]*)[^\s#]", re.M)
_MAX_DIGITS = 3000  # Python cannot print a much longer number, even in a message
_LONG_NUMBER = re.compile(rf"(?<!\w)[0-9]\w{{{_MAX_DIGITS}}}")
_ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>")
_ASSIGNMENTS = ("=", *(f"{operator}=" for operator in _ARITHMETIC))


def parse_nest(text: str, file: str, function: str | None = None) -> list[ast.stmt]:
    """Return the statements of a file, which may be indented as a whole. Only `function` is held to the limits."""
    first = _FIRST_CODE.search(text)
    indented = bool(first and first[1])
    source, spaces = _quiet(text)
    # Under an `if`, indented text parses with its columns unchanged.
    source = f"if 1:\n{source}" if indented else source
    try:
        if sum(map(source.count, "=+-*/%&|^<>")) > MAX_STATEMENTS or _LONG_NUMBER.search(source):
            with contextlib.suppress(tokenize.TokenError, IndentationError):  # the parser gives a better message
                _check_limits(source, function)
        body = _parse(source).body
    except SyntaxError as error:
        line, column = max((error.lineno or 1) - indented, 1), max(error.offset or 1, 1)
        column -= bisect.bisect_left([at for at, _ in spaces.get(line, ())], column - 1)
        raise InputError(_CAUSES.get(error.msg, error.msg), Position(file, line, column)) from None
    except ValueError as error:
        raise InputError(str(error), file) from None
    except (RecursionError, MemoryError):
        raise InputError(_TOO_DEEP, file) from None
    if indented and isinstance(body[0], ast.If):
        body = [ast.increment_lineno(node, -1) for node in body[0].body + body[1:]]
    for node in (part for top in body for part in ast.walk(top)) if spaces else ():
        if isinstance(node, ast.stmt | ast.expr | ast.arg):
            node.col_offset -= bisect.bisect_left(spaces.get(node.lineno, ()), node.col_offset, key=lambda at: at[1])
    return body


def parse_type(text: str) -> ast.expr:
    """Parse an annotation that was written in quotes."""
    with contextlib.suppress(InputError):
        match parse_nest(text.strip(), ""):
            case [ast.Expr(value)]:
                return value
    raise InputError(f"{text!r:.80} is not a type")


def plain_spaces(text: str) -> str:
    """Replace no-break spaces, which come from web pages, and the wide spaces that a Chinese keyboard types."""
    return text.replace("\xa0", " ").replace("\u3000", " ")


def _quiet(text: str) -> tuple[str, dict[int, list[tuple[int, int]]]]:
    """Return the text without what Python warns of, and the spaces inserted: by line, in characters and in bytes.

    Unknown escapes are masked, and `1if` gets a space. Filtering the warnings instead would affect every thread.
    """
    text = _ESCAPE.sub(lambda found: found[0] if found[0] in _KEPT_ESCAPES else _masked(found[0]), text)
    if not _PERHAPS_BEFORE_KEYWORD.search(text):
        return text, {}
    lines = text.split("\n")
    spaces: dict[int, list[tuple[int, int]]] = {}
    for number, line in enumerate(lines, 1):
        if not _PERHAPS_BEFORE_KEYWORD.search(line):
            continue
        ends = [found.end() for found in re.finditer(_BEFORE_KEYWORD, line)]
        pieces = [line[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        size = -1
        for count, (end, piece) in enumerate(zip(ends, pieces, strict=False)):
            size += len(piece.encode(errors="replace")) + 1
            spaces.setdefault(number, []).append((end + count, size))
        lines[number - 1] = " ".join(pieces)
    return "\n".join(lines), spaces


def _masked(escape: str) -> str:
    """Return a harmless replacement of the same length, which is still an error outside a string."""
    return re.sub(r"[\\{}]", "?", escape) if len(escape) > 2 else f"?{escape[1]}"


def _parse(source: str) -> ast.Module:
    # Before 3.11.8 the parser's count of its depth is shared by all threads, and it fails if another one changed it.
    for _ in range(10):
        with contextlib.suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)


def _check_limits(source: str, function: str | None) -> None:
    """A syntax tree takes hundreds of times the memory of its text, so a large file is first read token by token."""
    statements = indent = 0
    function_indent: int | None = None  # of the function whose statements are being counted
    operators = [0]  # in a row, for each open bracket
    previous, assigned = "", False
    for kind, word, (line, column), _, _ in tokenize.generate_tokens(io.StringIO(source).readline):
        if kind == tokenize.INDENT:
            indent += 1
        elif kind == tokenize.DEDENT:
            indent -= 1
            function_indent = None if indent == function_indent else function_indent
        elif previous == "def" and function in (None, word):
            statements, function_indent = 0, indent
        elif word in ("(", "[", "{"):
            operators.append(0)
        elif word in (")", "]", "}"):
            operators = operators[:-1] or [0]
        elif word in _ARITHMETIC:
            operators[-1] += 1
        elif kind in (tokenize.OP, tokenize.NEWLINE) or keyword.iskeyword(word):
            operators[-1] = 0
            if word in _ASSIGNMENTS and len(operators) == 1 and function_indent is not None and not assigned:
                statements, assigned = statements + 1, True
            assigned = assigned and kind != tokenize.NEWLINE and word != ";"
        previous = word
        if statements > MAX_STATEMENTS:
            cause = f"the kernel is over the limit of {MAX_STATEMENTS:,} statements"
        elif operators[-1] > MAX_DEPTH**2 or len(operators) > MAX_DEPTH + 1:
            cause = _TOO_DEEP
        elif kind == tokenize.NUMBER and len(word) > _MAX_DIGITS and "." not in word:
            cause = f"a constant is over the limit of {MAX_CONSTANT_BITS} bits"
        else:
            continue
        raise SyntaxError(cause, (None, line, column + 1, None))
