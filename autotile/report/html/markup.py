"""HTML in which everything is text unless it was made here, so that no user's name can become markup."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Mapping, Sequence

from autotile.report.html.style import CSS, PAPER, SCOPE

# Controls, lone surrogates, and the marks that would reverse the text after them.
_UNSHOWN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Html(str):
    """Markup, which is not escaped again."""


def visible(text: str) -> str:
    return _UNSHOWN.sub(lambda found: ascii(found[0])[1:-1], text)


def join(*parts: object) -> Html:
    texts = (f"{part:,}" if isinstance(part, int) else part for part in parts)
    return Html("".join(text if isinstance(text, Html) else html.escape(visible(str(text))) for text in texts))


def tag(name: str, *children: object, kind: str = "", **attributes: str) -> Html:
    """`kind` is its class."""
    given = "".join(f' {key}="{join(value)}"' for key, value in {"class": kind, **attributes}.items() if value)
    return Html(f"<{name}{given}>{join(*children)}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    """A heading that starts with > is set flush right. Without rows there is no table."""
    kinds = ["at-right" if heading.startswith(">") else "" for heading in headings]

    def line(cell: str, values: Iterable[object]) -> Html:
        return tag("tr", *(tag(cell, value, kind=align) for value, align in zip(values, kinds, strict=True)))

    body = [join(line("td", values), "\n") for values in rows]
    head = tag("thead", line("th", (heading.removeprefix(">") for heading in headings)))
    return tag("table", head, tag("tbody", *body), kind=kind) if body else Html()


def row(*cards: Html) -> Html:
    return join(tag("div", *cards, kind="at-row"), "\n")


def card(title: str, *body: object, about: str = "", broad: bool = False) -> Html:
    return tag("div", heading(3, title, about), *body, kind="at-card at-broad" if broad else "at-card")


def heading(level: int, title: str, about: str, anchor: str = "") -> Html:
    return tag(f"h{level}", tag("bdi", title), " ", tag("small", about) if about else "", id=anchor)


def figure(label: str, value: object, note: str) -> Html:
    return tag("div", label, tag("b", value), note, kind="at-card at-figure")


def folded(title: str, *body: object) -> Html:
    return tag("details", tag("summary", title), *body)


def bar(*segments: tuple[float, str]) -> Html:
    """Return a bar of segments, each given as its share of the length and its colour."""
    spans = (tag("span", style=f"width:{max(share, 0):.2%};background:{colour}") for share, colour in segments)
    return tag("div", *spans, kind="at-bar")


def legend(colours: Mapping[str, str], note: str = "") -> Html:
    """Return a legend. `colours` is keyed by what each one means."""
    keys = [
        join(tag("span", kind="at-key", style=f"background:{colour}"), tag("bdi", meaning), "\N{EM SPACE} ")
        for meaning, colour in colours.items()
    ]
    return tag("p", *keys, note) if keys else Html()


def size(count: float) -> str:
    """Bytes, rounded for reading.

    >>> size(32), size(180224), size(27262976), size(1023.9 * 1024)
    ('32 B', '176 KiB', '26 MiB', '1,024 KiB')
    """
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = sum(count >= 1024**n for n in range(1, len(units)))
    value = count / 1024**power
    return f"{value:{',.0f' if value >= 100 else '.3g'}} {units[power]}"


def fragment(*body: object) -> Html:
    """The other two classes keep a notebook from typesetting `$x$`."""
    return tag("div", tag("style", Html(CSS)), *body, kind=f"{SCOPE} tex2jax_ignore mathjax_ignore")


def page(title: str, *body: object) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'{tag("title", title)}</head>\n<body style="margin:0;background:{PAPER}">{fragment(*body)}</body></html>\n'
    )
