"""What each field may hold. Files and requests both come through these rules.

A rule reads one cell, and raises `UnreadableError` with the end of a sentence that starts with the field's
name. Beside it stands a quick way with a whole column of usual cells, without a Python call for each.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from quantab_platform.domain.batch import SLOT_MARK
from quantab_platform.domain.ids import LARGEST_EXACT, NOBODY, NULL_WORDS, without_float
from quantab_platform.domain.text import MAX_NAME_LENGTH, printable
from quantab_platform.domain.times import duration_us, parse_time, to_us
from quantab_platform.errors import InputError

MAX_ID_LENGTH = 200
MAX_LABEL_LENGTH = 1_000
# Variances square the values, and must stay finite.
MAX_VALUE = 1e100
# Earlier times are unset clocks and zero values, or a column that holds something else.
EARLIEST_US = to_us(datetime(1980, 1, 1, tzinfo=UTC))
# A local time that lost its zone is up to 14 hours ahead.
MAX_AHEAD_US = duration_us(timedelta(hours=24))
# From here on, an epoch number is in nanoseconds.
LARGEST_US = 10**17
# An epoch number below the bound has that many microseconds to its unit.
EPOCH_UNITS = ((10**11, 10**6), (10**14, 10**3), (LARGEST_US, 1))
SPACES = " \t\r\n\u00a0"
# What a file's reader gives for a cell that has no text. No real cell can be it, since NUL is rejected.
NOT_TEXT = "\0not text"
# An epoch number in scientific notation that has too few digits to tell the second.
ROUNDED_TIME = re.compile(r"\d([.,]\d{1,8})?[eE]\+?(0?9|1\d)")

_BOOLEANS = {"true": 1.0, "false": 0.0}
_NOT_STORABLE = re.compile("[\x00\ud800-\udfff]")
_DECIMAL = re.compile(r"\d{1,20}(\.\d*)?([eE]\+?\d{1,2})?", re.ASCII)
# Within ids joined by bars: the end of one that a float may have printed.
_FLOAT_END = re.compile(r"[.,]\d*(?:0|[eE]\d+)(?:\||$)|\+\d+(?:\||$)", re.ASCII)
_QUERY = re.compile("[?#]")
_QUOTED_LENGTH = 40


class UnreadableError(Exception):
    """A cell breaks its field's rule."""


@dataclass(frozen=True)
class Rule:
    """A field's rule: how to read one cell, and a whole column, which is None unless every cell is usual."""

    read: Callable[[Any], Any]
    read_usual: Callable[[list[Any]], list[Any] | None]


def quoted(cell: object) -> str:
    """A cell for a message. Lists and objects are not shown: they may hold anything."""
    if isinstance(cell, list | dict) or cell == NOT_TEXT:
        return "(nested data)"
    text = "(a huge number)" if isinstance(cell, int) and abs(cell) > MAX_VALUE else str(cell)
    return f"'{printable(text[:_QUOTED_LENGTH])}{'…' if len(text) > _QUOTED_LENGTH else ''}'"


def id_text(cell: object) -> str | None:
    """A cell as an id: the number 7 is the id `7`. A number that may have lost digits is no id."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        raise UnreadableError("is not text")
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if not abs(cell) < (MAX_VALUE if isinstance(cell, int) else LARGEST_EXACT):
        raise UnreadableError("is a number that cannot be kept exactly. Write it as text")
    return str(int(cell)) if cell == int(cell) else repr(cell)


def label_text(cell: object) -> str | None:
    return str(cell).lower() if isinstance(cell, bool) else id_text(cell)


def without_query(page: str) -> str:
    return _QUERY.split(page, maxsplit=1)[0]


def _read_text(limit: int, cell: object) -> str | None:
    text = (id_text(cell) or "").strip(SPACES)
    if len(text) > limit:
        raise UnreadableError(f"is longer than {limit:,} characters")
    if not text.isprintable() and _NOT_STORABLE.search(text):
        if text == NOT_TEXT:
            raise UnreadableError("is nested data, a boolean or an inexact number. Write it as text")
        raise UnreadableError("is not plain text in the expected encoding")
    return text or None


def _usual_texts(
    limit: int, is_odd: Callable[[list[str], str], object] | None, cells: list[Any]
) -> list[Any] | None:
    """The cells, if each is None or needs no change. `is_odd` is given the texts, and them joined by bars."""
    texts = cells
    try:
        joined = "|".join(texts)
    except TypeError:
        texts = [cell for cell in cells if cell is not None]
        if set(map(type, texts)) - {str}:
            return None
        joined = "|".join(texts)
    if not joined.isprintable() or (is_odd and is_odd(texts, joined)):
        return None
    # The space is the only printable one of SPACES.
    if " " in joined and (" |" in joined or "| " in joined or joined[0] == " " or joined[-1] == " "):
        return None
    return cells if all(texts) and (len(joined) <= limit or max(map(len, texts)) <= limit) else None


def _read_id(blanks: frozenset[str], cell: object) -> str | None:
    text = _read_text(MAX_ID_LENGTH, cell)
    if text is None or text in blanks:
        return None
    if "." not in text and "," not in text and "+" not in text:
        return text
    if exact := without_float(text):
        return exact
    raise UnreadableError(
        f"{quoted(text)} was rounded by a spreadsheet or a float. Export that column as text"
    )


def _read_event_id(cell: object) -> str | None:
    text = _read_id(NULL_WORDS, cell)
    if text and SLOT_MARK in text:
        raise UnreadableError("holds a control character")
    return text


def _has_odd_id(blanks: frozenset[str], texts: list[str], joined: str) -> object:
    may_be_float = "." in joined or "," in joined or "+" in joined
    return not blanks.isdisjoint(texts) or (may_be_float and _FLOAT_END.search(joined))


def _read_name(cell: object) -> str | None:
    name = _read_text(MAX_NAME_LENGTH, cell)
    if name is not None and printable(name) != name:
        raise UnreadableError("holds a control character")
    return name


def _read_variant(cell: object) -> str | None:
    return _read_name(label_text(cell))


def _read_label(cell: object) -> str | None:
    return _read_text(MAX_LABEL_LENGTH, label_text(cell))


def _read_page(cell: object) -> str | None:
    return _read_label(without_query(cell) if isinstance(cell, str) else cell)


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip(SPACES))


def _read_value(cell: Any) -> float:
    if is_blank(cell):
        raise UnreadableError("is missing")
    try:
        value = float(_BOOLEANS.get(cell.strip(SPACES).lower(), cell) if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        value = math.nan
    except OverflowError:
        value = math.inf
    if math.isnan(value):
        raise UnreadableError(f"{quoted(cell)} is not a number")
    if abs(value) > MAX_VALUE:
        raise UnreadableError(f"{quoted(cell)} is infinite or too large")
    return value


def _usual_values(cells: list[Any]) -> list[Any] | None:
    if (types := set(map(type, cells))) == {float}:
        # A NaN or an infinity anywhere spoils the sum.
        return cells if sum(map(abs, cells)) <= MAX_VALUE else None
    # JSON has one kind of number, so a whole value comes as an integer.
    if types <= {int, float} and all(abs(cell) <= MAX_VALUE for cell in cells):
        return list(map(float, cells))
    return None


def epoch_us(number: float) -> int:
    """An epoch number in microseconds. Its own unit, from seconds to nanoseconds, is told by its size."""
    for bound, unit_us in EPOCH_UNITS:
        if number < bound:
            return round(number * unit_us)
    return int(number) // 1_000


def standard_time_us(cell: object) -> int | None:
    """Read ISO 8601 text or an epoch number; None for anything else."""
    if isinstance(cell, str):
        text = cell.strip(SPACES)
        if not _DECIMAL.fullmatch(text):
            try:
                return to_us(parse_time(text))
            except (InputError, OverflowError):
                return None
        cell = int(text) if text.isdigit() else float(text)
    if isinstance(cell, bool) or not isinstance(cell, int | float) or not 0 <= cell < MAX_VALUE:
        return None
    return epoch_us(cell)


def _read_time(earliest_us: int, latest_us: int, cell: object) -> int:
    if isinstance(cell, str) and ROUNDED_TIME.fullmatch(cell):
        raise UnreadableError(f"{quoted(cell)} was rounded, as by a spreadsheet. Export all of its digits")
    time_us = standard_time_us(cell)
    if time_us is None:
        raise UnreadableError(
            "is missing" if is_blank(cell) else f"{quoted(cell)} is not a time like 2026-03-04T09:30:00Z"
        )
    if time_us < earliest_us:
        raise UnreadableError(f"{quoted(cell)} is before 1980")
    if time_us > latest_us:
        raise UnreadableError("is more than 24 hours in the future")
    return time_us


def _usual_times(earliest_us: int, latest_us: int, cells: list[Any]) -> list[Any] | None:
    """The times, if all are epoch integers or all are ISO 8601 with a zone."""
    if (types := set(map(type, cells))) == {int}:
        if earliest_us <= min(cells) and max(cells) <= latest_us:
            return cells
        times = list(map(epoch_us, cells))
    elif types == {str}:
        try:
            # Without a T, the text may be a number in scientific notation.
            times = [to_us(datetime.fromisoformat(cell)) for cell in cells if "T" in cell]
        except (TypeError, ValueError):
            return None
    else:
        return None
    is_usual = len(times) == len(cells) and earliest_us <= min(times) and max(times) <= latest_us
    return times if is_usual else None


def time_rule(now_us: int, skew_us: int) -> Rule:
    """The rule for times on a clock that is `skew_us` behind ours."""
    bounds = max(EARLIEST_US, EARLIEST_US - skew_us), now_us + MAX_AHEAD_US - skew_us
    return Rule(partial(_read_time, *bounds), partial(_usual_times, *bounds))


def dimension_rule(name: str) -> Rule:
    return _PAGE if name == "page" else _LABEL


def _id_rule(read: Callable[[object], str | None], blanks: frozenset[str]) -> Rule:
    return Rule(read, partial(_usual_texts, MAX_ID_LENGTH, partial(_has_odd_id, blanks)))


ID = _id_rule(partial(_read_id, NOBODY), NOBODY)
EVENT_ID = _id_rule(_read_event_id, NULL_WORDS)
NAME = Rule(_read_name, partial(_usual_texts, MAX_NAME_LENGTH, None))
VARIANT = Rule(_read_variant, NAME.read_usual)
VALUE = Rule(_read_value, _usual_values)
_LABEL = Rule(_read_label, partial(_usual_texts, MAX_LABEL_LENGTH, None))
_PAGE = Rule(_read_page, partial(_usual_texts, MAX_LABEL_LENGTH, lambda _, text: "?" in text or "#" in text))
