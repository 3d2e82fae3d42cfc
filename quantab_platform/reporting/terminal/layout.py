"""Plain text laid out for a terminal or a pipe. Control characters in the text are spelled out."""

import textwrap
import unicodedata
from collections.abc import Container, Iterable, Sequence

from quantab_platform.domain.text import printable

WIDTH = 80
INDENT = "  "


def wrap(text: str, indent: str = "", label: str = "") -> str:
    """Fill a paragraph, hanging it under its label. Names and commands are never split inside a word."""
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=indent + label,
        subsequent_indent=indent + " " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def fields(pairs: Iterable[tuple[str, str]], indent: str = INDENT) -> list[str]:
    """Wrapped paragraphs under aligned labels, which must be our own words."""
    pairs = list(pairs)
    width = max((len(label) for label, _ in pairs), default=0) + 2
    return [wrap(text, indent, label.ljust(width)) for label, text in pairs]


def columns(rows: Iterable[Sequence[str]], right: Container[int] = (), indent: str = "") -> list[str]:
    """Align cells, to the right in the columns that `right` numbers. No cell is cut short or wrapped."""
    table = zip(*rows, strict=True)
    aligned = [_aligned(list(map(printable, cells)), place in right) for place, cells in enumerate(table)]
    return [indent + "  ".join(cells).rstrip() for cells in zip(*aligned, strict=True)]


def paragraphs(*blocks: Sequence[str]) -> str:
    """Join blocks of lines with blank lines, leaving out the empty ones."""
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _aligned(cells: list[str], right: bool) -> list[str]:
    widths = list(map(_display_width, cells))
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [gap + cell if right else cell + gap for cell, gap in zip(cells, gaps, strict=True)]


def _display_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
