"""A kernel's statements as a tree, so that it can be tidied before it is written as Python."""

from __future__ import annotations

import ast
import keyword
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from autotile.codegen.c.names import identifier

WIDTH = 120
_INLINE_WIDTH = 96  # of an expression that takes in a temporary
_NAME = re.compile(r"(?<![\w.'\"])(?<!['\"]-)[A-Za-z_]\w*\b(?!=[^=])")
# Triton turns a kernel's parameters into keywords of its launch.
_RESERVED = """tl triton os torch range float len tuple ValueError workspace WORKSPACE shapes expected self grid warmup
stream debug multibuffer num_warps num_stages num_ctas maxnreg device options kwargs excess_kwargs
interpreter_builder"""


@dataclass(eq=False)
class Assign:
    name: str  # or two, with a comma
    text: str
    temporary: bool = False  # its name says nothing, so it may be written where it is used


@dataclass
class Call:
    text: str


@dataclass
class Block:
    """`for variable in text`, or with no variable, `if text`."""

    variable: str | None
    text: str
    body: list[Statement] = field(default_factory=list)


Statement = Assign | Call | Block


class Names:
    """Gives each thing an identifier of its own, as near to the wanted one as Python and Triton allow."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *_RESERVED.split(), *keyword.kwlist}
        self._given: dict[Hashable, str] = {}

    def of(self, thing: Hashable, wanted: str) -> str:
        if thing not in self._given:
            self._given[thing] = self.fresh(wanted)
        return self._given[thing]

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"^(?=\d|__|$)", "v", identifier(wanted))
        name, count = stem, 1
        while name in self.taken:
            name = f"{stem}_{(count := count + 1)}"
        self.taken.add(name)
        return name


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def everything(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from everything(statement.body) if isinstance(statement, Block) else ()


def tidied(body: list[Statement]) -> list[Statement]:
    """Return the body without what no store needs, and with each temporary that is used once written in its place."""
    for statement in everything(body):
        statement.text = _plain(statement.text)
    needed: set[str] = set()
    while more := {name for kept in everything(_needed(body, needed)) for name in names_in(kept.text)} - needed:
        needed |= more
    body = _needed(body, needed)
    uses = Counter(name for statement in everything(body) for name in names_in(statement.text))
    settings = Counter(statement.name for statement in everything(body) if isinstance(statement, Assign))
    _inline(body, {name for name in settings if settings[name] == uses[name] == 1})
    return body


def _needed(body: Sequence[Statement], names: set[str]) -> list[Statement]:
    body = [s for place, s in enumerate(body) if not _is_overwritten(s, body[place + 1 :])]
    kept = (Block(s.variable, s.text, _needed(s.body, names)) if isinstance(s, Block) else s for s in body)
    return [
        s
        for s in kept
        if (names.intersection(names_in(s.name)) if isinstance(s, Assign) else isinstance(s, Call) or s.body)
    ]


def _is_overwritten(value: Statement, later: Sequence[Statement]) -> bool:
    """Whether the next statement that has the name sets it anew. Triton needs a value before a loop that sets it."""
    if not isinstance(value, Assign) or not value.name.isidentifier():
        return False
    for statement in later:
        inner = list(everything([statement]))
        if any(value.name in names_in(each.text) for each in inner):
            return False
        if any(isinstance(each, Assign) and each.name == value.name for each in inner):
            return isinstance(statement, Assign)
    return False


def _inline(body: list[Statement], once: set[str]) -> None:
    for statement in list(body):
        if isinstance(statement, Block):
            _inline(statement.body, once)
        elif isinstance(statement, Assign) and statement.name in once:
            place = next((n for n, other in enumerate(body) if other is statement), len(body))
            if user := _movable_to(statement, body[place + 1 :]):
                _merge(statement, user, body, place, once)
        elif isinstance(statement, Assign):
            _join_updates(statement, body)


def _join_updates(first: Assign, body: list[Statement]) -> None:
    """Write `x = x * a` and a later `x = x + b` as one statement."""
    user = _movable_to(first, body[body.index(first) + 1 :]) if first in body else None
    if isinstance(user, Assign) and user.name == first.name and names_in(user.text).count(first.name) == 1:
        text = _plain(_replaced(user.text, first.name, f"({first.text})"))
        if len(text) <= _INLINE_WIDTH and first.name in names_in(first.text):
            user.text = text
            body.remove(first)


def _merge(value: Assign, user: Statement, body: list[Statement], place: int, once: set[str]) -> None:
    converts = isinstance(user, Assign) and re.fullmatch(rf"{value.name}\.to\([\w.]+\)", user.text)
    if isinstance(user, Assign) and (user.name, user.text) == (f"{value.name}_2", value.name):
        alias = user.name
        for later in everything(body[place:]):  # a variable that starts as a loaded value takes its name
            later.text = _replaced(later.text, alias, value.name)
            if isinstance(later, Assign) and later.name == alias:
                later.name = value.name
        body.remove(user)
        once.remove(value.name)
        return
    text = _plain(_replaced(user.text, value.name, f"({value.text})"))
    if converts and isinstance(user, Assign) and not value.temporary and _says_no_more(user, value):
        for later in everything(body):  # the converted value takes the name of the one that it came from
            later.text = _replaced(later.text, user.name, value.name)
        if user.name not in once:
            once.remove(value.name)
        user.name, user.temporary = value.name, False
    elif not (value.temporary and (converts or len(text) <= _INLINE_WIDTH or value.text.isidentifier())):
        return
    user.text = text
    del body[place]


def _says_no_more(user: Assign, value: Assign) -> bool:
    return user.temporary or user.name == f"{value.name}_2"


def _movable_to(value: Assign, later: Sequence[Statement]) -> Statement | None:
    """Return the statement that uses the value, unless one before it changes what the value reads."""
    read = set(names_in(value.text))
    for statement in later:
        if value.name in names_in(statement.text):
            return statement
        for inner in everything([statement]):
            if inner.name in read if isinstance(inner, Assign) else isinstance(inner, Call) and "tl.load" in value.text:
                return None
    return None


def _replaced(text: str, name: str, new: str) -> str:
    return _NAME.sub(lambda found: new if found[0] == name else found[0], text)


def _plain(text: str) -> str:
    """Return an expression with only the parentheses that it needs, and those that set off a comparison."""
    return ast.unparse(ast.parse(text, mode="eval")).replace("'", '"')


def written(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, Block):
            head = f"for {statement.variable} in" if statement.variable else "if"
            yield from wrapped(f"{head} {statement.text}:", indent)
            yield from written(statement.body, indent + "    ")
        elif isinstance(statement, Assign):
            yield from wrapped(f"{statement.name} = {statement.text}", indent)
        else:
            yield from wrapped(statement.text, indent)


def wrapped(line: str, indent: str) -> list[str]:
    """Return a line that is too long with the arguments of its longest call on lines of their own."""
    calls: list[list[int]] = []  # the places of each outermost pair of parentheses, and of the commas between
    depth = 0
    for place, character in enumerate(line if len(indent + line) > WIDTH else ""):
        depth += character in "(["
        if depth == 1 and character == "(":
            calls.append([place])
        elif depth == 1 and character in ",)" and calls and line[calls[-1][-1]] != ")":
            calls[-1].append(place)
        depth -= character in ")]"
    if not calls:
        return [indent + line]
    marks, inner = max(calls, key=lambda marks: marks[-1] - marks[0]), indent + "    "
    parts = [line[marks[0] + 1 : marks[-1]]]
    if len(inner + parts[0]) > WIDTH and len(marks) > 2:
        parts = [f"{line[a + 1 : b].strip()}," for a, b in pairwise(marks)]
    inside = (each for part in parts for each in wrapped(part, inner))
    return [indent + line[: marks[0] + 1], *inside, indent + line[marks[-1] :]]
