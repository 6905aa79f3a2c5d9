"""C statements as a tree, so that what nothing reads can be left out before they are written."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_WIDTH = 120


class Setting(NamedTuple):
    """A statement that only gives `name` a value."""

    name: str
    text: str
    declares: bool = True


class Block(NamedTuple):
    head: str
    body: Sequence[Line]


Line = str | Setting | Block


def words(text: str) -> set[str]:
    """Return the identifiers in some C, outside its comments."""
    return set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)))


def pruned(body: Sequence[Line]) -> tuple[list[Line], set[str]]:
    """Return the body without the variables that it declares and never reads, and the names that it then reads."""
    while True:
        kept: list[Line] = []
        read: set[str] = set()
        for line in body:
            if isinstance(line, Block):
                inner, names = pruned(line.body)
                if inner:
                    kept.append(Block(line.head, inner))
                    read |= names | words(line.head)
            else:
                kept.append(line)
                read |= words(line) if isinstance(line, str) else words(line.text) - {line.name}
        declared = {line.name for line in kept if isinstance(line, Setting) and line.declares}
        if declared <= read:
            return kept, read - declared
        body = _without(kept, declared - read)


def _without(body: Sequence[Line], dead: set[str]) -> list[Line]:
    return [
        Block(line.head, _without(line.body, dead)) if isinstance(line, Block) else line
        for line in body
        if not (isinstance(line, Setting) and line.name in dead)
    ]


def written(body: Sequence[Line], indent: str) -> Iterator[str]:
    for line in body:
        if isinstance(line, Block):
            *head, last = wrapped(line.head, indent)
            yield from (*head, f"{last} {{")
            yield from written(line.body, indent + "    ")
            yield indent + "}"
        else:
            yield from wrapped(line if isinstance(line, str) else line.text, indent)


def wrapped(text: str, indent: str) -> list[str]:
    """Return a statement in lines that fit, broken at its outermost commas and operators."""
    lines, further = [], indent + " " * 8
    while len(indent + text) > _WIDTH and (breaks := _breaks(text, max(_WIDTH - len(indent), 60))):
        cut = min(breaks)[1]
        lines.append(indent + text[:-cut].rstrip())
        text, indent = text[-cut:], further
    return [*lines, (indent + text).rstrip()]


def _breaks(text: str, room: int) -> list[tuple[int, int]]:
    """Return the places within the room at which a line may end: how deep each lies, and how much follows it."""
    found, depth = [], 0
    for place, character in enumerate(text[:room] if len(text) > room else ""):
        depth += (character in "([{") - (character in ")]}")
        if place > room // 4 and re.match(r", |; | (?=[-+*?] |&& |\|\| )", text[place : place + 4]):
            found.append((2 * depth + (character == " "), len(text) - place - (1 if character == " " else 2)))
    return found
