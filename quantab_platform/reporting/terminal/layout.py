"""Plain text laid out for a terminal or a pipe. Control characters in the text are spelled out."""

import re
import textwrap
import unicodedata
from collections.abc import Container, Iterable, Sequence
from typing import Self

from quantab_platform.domain.text import printable

WIDTH = 80
INDENT = "  "

_COMMAND = re.compile(r"(?<!\w)`\S.*?`(?!\w)")
# Stand-ins that no printable text holds: for a command's ends, and for what a line may break at.
_BOUND = re.compile("\x02(.*?)\x03", re.DOTALL)
_CUT = re.compile("\n *")
_BREAKS, _STAND_INS = " -", "\x00\x01"


class Line(str):
    """Laid-out text that remembers its `cells`, from which a notebook makes a table's row."""

    cells: Sequence[str]
    right: Container[int]
    heading: bool

    @classmethod
    def of(cls, text: str, cells: Sequence[str], right: Container[int] = (), heading: bool = False) -> Self:
        line = cls(text)
        line.cells, line.right, line.heading = cells, right, heading
        return line


class Text(str):
    """Paragraphs that remember their `blocks` of lines."""

    blocks: Sequence[Sequence[Line]]


def _line(text: str) -> Line:
    """Text that was not laid out here is a line of one cell."""
    if isinstance(text, Line):
        return text
    safe = "\n".join(map(printable, text.split("\n")))
    return Line.of(safe, [safe.strip()])


def bind_commands(text: str) -> str:
    """Make each command in backticks one word of the same length, until `release_commands`."""
    hide = str.maketrans(_BREAKS, _STAND_INS)
    return _COMMAND.sub(lambda found: f"\x02{found[0][1:-1].translate(hide)}\x03", text)


def release_commands(filled: str) -> str:
    """Give the commands back, each on one line even if it was cut as a word that is too long."""
    show = str.maketrans(_STAND_INS, _BREAKS)
    return _BOUND.sub(lambda found: f"`{_CUT.sub('', found[1]).translate(show)}`", filled)


def wrap(text: str, indent: str = "", label: str = "") -> str:
    """Fill a paragraph, hanging it under its label. No word or command is ever split."""
    text = printable(text)
    filled = textwrap.fill(
        bind_commands(text),
        WIDTH,
        initial_indent=indent + label,
        subsequent_indent=indent + " " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return Line.of(release_commands(filled), [label.strip(), text] if label else [text])


def fields(pairs: Iterable[tuple[str, str]], indent: str = INDENT) -> list[str]:
    """Wrapped paragraphs under aligned labels, which must be our own words."""
    pairs = list(pairs)
    width = max((len(label) for label, _ in pairs), default=0) + 2
    return [wrap(text, indent, label.ljust(width)) for label, text in pairs]


def columns(rows: Iterable[Sequence[str]], right: Container[int] = (), indent: str = "") -> list[str]:
    """Align cells, to the right in the columns that `right` numbers. No cell is cut short or wrapped."""
    shown = [list(map(printable, row)) for row in rows]
    aligned = [_aligned(cells, place in right) for place, cells in enumerate(zip(*shown, strict=True))]
    return [
        Line.of(indent + "  ".join(padded).rstrip(), cells, right)
        for cells, *padded in zip(shown, *aligned, strict=True)
    ]


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "None.") -> list[str]:
    """Columns of any values under their headers, or `empty` if there are no rows. Numbers align right."""
    body = list(rows)
    if not body:
        return [empty]
    numeric = {place for row in body for place, cell in enumerate(row) if type(cell) in (int, float)}
    heading, *lines = columns([headers, *(list(map(cell_text, row)) for row in body)], right=numeric)
    return [Line.of(heading, list(map(printable, headers)), numeric, heading=True), *lines]


def cell_text(value: object) -> str:
    """None shows as a dash, and numbers get thousands separators."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}".removesuffix(".0")
    return "-" if value is None or value == "" else printable(value)


def paragraphs(*blocks: Sequence[str]) -> Text:
    """Join blocks of lines with blank lines, leaving out the empty ones."""
    kept = [list(map(_line, block)) for block in blocks if block]
    text = Text("\n\n".join(map("\n".join, kept)))
    text.blocks = kept
    return text


def _aligned(cells: Sequence[str], right: bool) -> list[str]:
    widths = list(map(_display_width, cells))
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [gap + cell if right else cell + gap for cell, gap in zip(cells, gaps, strict=True)]


def _display_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
