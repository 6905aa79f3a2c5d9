"""Finds the examples in a page of the manual: its blocks, and the code in its sentences. Also its links."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_EXAMPLE = re.compile(
    r"^ *(?P<fence>`{3,}|~{3,})(?P<kind>[^\n]*)\n(?P<block>.*?)^ *(?P=fence)$"
    r"|(?<=\n\n)(?P<indented>(?: {4}|\t)[^\n]+)"
    r"|(?P<unclosed>```|~~~)"
    r"|`(?P<inline>[^`]+)`",
    re.M | re.S,
)


class Example(NamedTuple):
    kind: str  # the language after the fence, or `inline`
    text: str
    line: int
    lead: str  # the paragraph before a block


def examples(page):
    for match in _EXAMPLE.finditer(page):
        before = page[: match.start()]
        kind = match["kind"].strip() if match["fence"] else match.lastgroup
        text = " ".join(match["inline"].split()) if kind == "inline" else textwrap.dedent(match[match.lastgroup])
        yield Example(kind, text, before.count("\n") + 1, before.rstrip().rpartition("\n\n")[2])


def links(page):
    """Where the page's links and pictures lead, leaving out other sites."""
    return re.findall(r"\]\((?!https?://)([^)]+)\)", _EXAMPLE.sub("", page))


def anchors(page):
    """The anchor of each heading, as GitHub spells it."""
    prose = _EXAMPLE.sub(lambda example: example["inline"] or "", page)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose)}


def broken_links(path):
    """The page's links to a file or a heading that does not exist."""
    broken = []
    for link in links(path.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
            broken.append(link)
    return broken


def pipeline(line):
    """The words of each command of a line of shell."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        assert word == "|" or word.strip("<>&;()|"), f"these tests know pipes, and not {word}"
        if word == "|":
            commands.append([])
        else:
            commands[-1].append(word)
    return [words for words in commands if words]


def shows(shown, printed):
    """Whether these lines were printed, in this order. Others may be left out, with or without a line of `...`."""
    lines = map(str.strip, printed.splitlines())
    return all(line in lines for line in map(str.strip, shown.splitlines()) if line not in ("", "..."))
