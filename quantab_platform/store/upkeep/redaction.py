"""Taking an erased person's ids out of text that stays: dimensions, results, alerts and others' rejects."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from quantab_platform.store import tables
from quantab_platform.store.events.rejects import ERASED

# The operator wrote these, or they hold no text that came on a row.
_UNTOUCHED = (tables.definitions, tables.keys, tables.imports, tables.sweeps)
_PROSE = (
    *tables.alerts.c["subject", "title", "message", "note"],
    *tables.rejects.c["reason", "content"],
    tables.jobs.c.error,
    tables.job_runs.c.detail,
)
# Under these keys of a result, text is a dimension's value. Elsewhere it may be a variant's name, or a state.
_VALUE_KEYS = frozenset({"value", "values", "segment", "where"})
# Unlike 42, v1 or alice, such an id does not turn up in a path by chance.
_DISTINCTIVE = re.compile(r".{16,}|.*@.*|\d{8,}|(?=.*\d)(?=.*[^\W\d]).{5,}", re.DOTALL)
# A statement with more conditions than this is no quicker than reading every row.
_MOST_PATTERNS = 100


def _whole(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the texts, unless it is part of a longer id, as `u-1` is of `u-12` and `u-1-b`."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
    # The sides are tested only where the text itself could run on.
    return re.compile(rf"(?:(?=\W)|(?<![\w-])(?<!\w\.))(?:{choices})(?:(?<=\W)|(?![\w-]|\.\d))")


def _spellings(ids: Iterable[str]) -> set[str]:
    return {spelling for text in ids for spelling in (text, quote(text, safe=""), json.dumps(text)[1:-1])}


class Redaction:
    """What to take out. A short id such as 42 goes only from the values that the person's own rows had."""

    def __init__(self, ids: Iterable[str], own_values: Iterable[str] = ()) -> None:
        ids = list(ids)
        self.distinctive = _spellings(text for text in ids if _DISTINCTIVE.fullmatch(text))
        self._id, self._distinctive = _whole(_spellings(ids)), _whole(self.distinctive)
        values = {value for value in own_values if self._id.search(self.value(value))}
        self._bare = values.intersection(ids) | self.distinctive
        self.needles = self.distinctive | values
        self._needle = _whole(self.needles - (self._bare - self.distinctive))

    def value(self, text: str) -> str:
        """A dimension's value on someone else's row, which must not change on a mere coincidence."""
        return self._distinctive.sub(ERASED, text)

    def text(self, text: str) -> str:
        return self._needle.sub(lambda match: self._id.sub(ERASED, match[0]), text)

    def document(self, body: Any, *, is_value: bool = False) -> Any:
        if isinstance(body, dict):
            return {
                self.document(key): self.document(item, is_value=is_value or key in _VALUE_KEYS)
                for key, item in body.items()
            }
        if isinstance(body, list):
            return [self.document(item, is_value=is_value) for item in body]
        if not isinstance(body, str):
            return body
        if body in self._bare:
            return ERASED if is_value else body
        return self.text(body)


def holds_any(column: sa.ColumnElement[Any], needles: Iterable[str]) -> sa.ColumnElement[bool]:
    """A first sieve for text or JSON. It may let through more than holds a needle."""
    spellings = {
        spelling
        for needle in needles
        for spelling in (needle, *(json.dumps(needle, ensure_ascii=only)[1:-1] for only in (True, False)))
    }
    if len(spellings) > _MOST_PATTERNS:
        return column.is_not(None)
    text = sa.cast(column, sa.Text)
    return sa.or_(sa.false(), *(text.contains(spelling, autoescape=True) for spelling in spellings))


def redact_records(connection: sa.Connection, redaction: Redaction) -> None:
    """Redact every stored document and message, whichever table it is in."""
    documents = [
        column
        for table in tables.metadata.sorted_tables
        for column in table.c
        if table not in _UNTOUCHED and isinstance(column.type, sa.JSON | tables.VersionedJSON)
    ]
    for column in documents:
        _rewrite(connection, column, redaction, redaction.document)
    for column in _PROSE:
        _rewrite(connection, column, redaction, redaction.text)


def _rewrite(
    connection: sa.Connection, column: sa.Column[Any], redaction: Redaction, redact: Callable[[Any], Any]
) -> None:
    table, key = column.table, list(column.table.primary_key)
    for found in connection.execute(sa.select(*key).where(holds_any(column, redaction.needles))).all():
        this_row = sa.tuple_(*key) == tuple(found)
        old = connection.scalar(sa.select(column).where(this_row))
        if (new := redact(old)) != old:
            connection.execute(table.update().where(this_row).values({column: new}))
