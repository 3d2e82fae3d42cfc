"""How one file spells its numbers and times, settled from all of its rows and never guessed.

These functions read the table `cells`. The SQL that they give for a typed column is NULL for unreadable text.
"""

import re
from collections.abc import Iterator
from typing import Any

from quantab_platform.errors import InputError
from quantab_platform.ingest.fields import EARLIEST_US, EPOCH_UNITS, LARGEST_US, ROUNDED_TIME, quoted
from quantab_platform.ingest.files.dates import names_zone, read_time_us
from quantab_platform.ingest.files.readers.table import FileTable
from quantab_platform.ingest.files.workspace import Chunk, Workspace, literal
from quantab_platform.ingest.metric_names import AMONG_MEASUREMENTS, KnownMetrics

_SPACERS = " '’\u00a0\u202f\u2009"
_GROUPED = rf"[-+]?[1-9]\d{{0,2}}((,\d\d)*,\d{{3}}|([,{_SPACERS}]\d{{3}})+)(\.\d*)?"
_ONE_GROUP = r"'[-+]?[1-9]\d{0,2}[.,]\d{3}'"
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,9})?"
# One of the two decimal marks wins over the other when it has this many times the evidence.
_CLEAR_MAJORITY = 10
_TRUE, _FALSE = "'true', 't', 'yes'", "'false', 'f', 'no'"
_WITHOUT_ZONE = r"(^|[\sT])\d\d?:\d\d(:\d\d([.,]\d+)?)?(\s*[AaPp]\.?[Mm]\.?)?$"
_SCIENTIFIC = r"\d([.,]\d+)?[eE]\+?\d\d?"
# A spreadsheet shows six digits, which leave an epoch number a multiple of 10,000 seconds.
_SIX_DIGITS = r"\d([.,]\d{1,5})?[eE].*"
_SIX_DIGITS_US = 10**10


def _with_point(text: str) -> str:
    bare = f"regexp_replace({text}, {literal(f'[,{_SPACERS}]')}, '', 'g')"
    is_grouped = f"regexp_full_match({text}, {literal(_GROUPED)})"
    return f"try_cast(CASE WHEN {is_grouped} THEN {bare} ELSE {text} END AS DOUBLE)"


_PLAIN = "try_cast(value AS DOUBLE)"
_POINT = f"""coalesce({_PLAIN}, {_with_point("replace(value, '−', '-')")})"""
_COMMA = _with_point("translate(value, '.,−', ',.-')")


def read_booleans(space: Workspace, by_metric: bool, known: KnownMetrics) -> None:
    """Turn booleans into 1 and 0. Among a metric's measurements, `false` is a failure and not a fast 0."""
    is_boolean = f"value >= 'A' AND lower(value) IN ({_TRUE}, {_FALSE})"
    metric = "coalesce(metric, '')" if by_metric else "''"
    names = space.rows(f"SELECT DISTINCT {metric} FROM cells WHERE {is_boolean}")
    if not names:
        return
    measured = f"SELECT {metric} FROM cells WHERE coalesce({_POINT}, {_COMMA}) NOT IN (0, 1, 'nan'::DOUBLE)"
    declared = ", ".join(["NULL", *(literal(name) for (name,) in names if known.is_measurement(name))])
    space.run(
        f"""UPDATE cells SET value = CASE
        WHEN {metric} IN ({measured}) OR {metric} IN ({declared}) THEN value || '{AMONG_MEASUREMENTS}'
        WHEN lower(value) IN ({_TRUE}) THEN '1' ELSE '0' END WHERE {is_boolean}"""
    )


def number_sql(space: Workspace, table: FileTable, decimal: str | None) -> str:
    if table.numeric:
        return _PLAIN
    is_point = (decimal or _decimal_mark(space, table)) == "point"
    return _POINT if is_point else f"coalesce({_COMMA}, {_PLAIN})"


def _decimal_mark(space: Workspace, table: FileTable) -> str:
    has_comma, has_point = space.row(
        "SELECT bool_or(contains(value, ',')), "
        "bool_or(contains(value, '.') AND value NOT LIKE '%.___') FROM cells"
    )
    if has_point and not has_comma:
        return "point"
    doubtful = f"regexp_full_match(value, {_ONE_GROUP})"
    points, commas, example, with_comma, hundreds, padded = space.row(
        f"""SELECT count(*) FILTER (point IS NOT NULL AND comma IS NULL),
            count(*) FILTER (comma IS NOT NULL AND point IS NULL),
            arg_min((line, value), line) FILTER (doubtful), bool_or(doubtful AND contains(value, ',')),
            bool_or(regexp_full_match(value, '[1-9]\\d\\d')), bool_or(doubtful AND ends_with(value, '0'))
        FROM (SELECT line, value, {_POINT} AS point, {_COMMA} AS comma, {doubtful} AS doubtful FROM cells)"""
    )
    if example is None or max(points, commas) > _CLEAR_MAJORITY * min(points, commas):
        return "comma" if commas > points else "point"
    if not points and not commas:
        # A writer of decimals that leaves 987 bare would not have padded 1,230.
        if with_comma and hundreds and padded:
            return "point"
        if not with_comma and not hundreds and table.delimiter != ";":
            return "point"
    line, text = example
    raise InputError(
        f"{table.header.source}, line {line:,}: the value {quoted(text)} could be "
        f"{text.replace(',', '.')} or {re.sub('[.,]', '', text)}, and the other rows do not settle it. "
        "Add --decimal point if the file writes 1,234.5, or --decimal comma if it writes 1.234,5."
    )


def _standard_time() -> str:
    """ISO 8601 and epoch numbers. DuckDB's casts would drop a zone or a PM, so the shape is checked first."""
    whole = " ".join(
        f"WHEN timestamp::BIGINT < {bound} THEN timestamp::BIGINT * {unit}" for bound, unit in EPOCH_UNITS
    )
    return rf"""CASE
        WHEN regexp_full_match(timestamp, '{_ISO}(Z|\+00(:00)?| UTC)?')
            THEN epoch_us(try_cast(timestamp AS TIMESTAMP))
        WHEN regexp_full_match(timestamp, '[1-8](\d{{9}}|\d{{12}}|\d{{15}}|\d{{18}})')
            THEN CASE {whole} ELSE timestamp::BIGINT // 1000 END
        WHEN regexp_full_match(timestamp, '\d{{10}}\.\d{{1,6}}') THEN round(timestamp::DOUBLE * 1e6)::BIGINT
        WHEN regexp_full_match(timestamp, '{_ISO}[+-][01]\d(:?[0-5]\d)?')
            THEN epoch_us(try_cast(timestamp AS TIMESTAMPTZ))
    END"""


def _in_range(time_us: str) -> str:
    """The rules tell units apart by size, so a time beyond the range of microseconds goes as text."""
    return f"{time_us} BETWEEN {EARLIEST_US} AND {LARGEST_US - 1}"


def with_standard_times(rows: str) -> str:
    """A query for the rows with `standard_us`. The text, which is long, stays only if it may be needed."""
    is_settled = f"{_in_range('standard_us')} AND standard_us % {_SIX_DIGITS_US} <> 0"
    return (
        f"SELECT * REPLACE (CASE WHEN {is_settled} THEN NULL ELSE timestamp END AS timestamp) "
        f"FROM (SELECT *, {_standard_time()} AS standard_us FROM ({rows}))"
    )


def in_zone(time: str, label: str) -> str:
    """SQL that adds the zone in a column's name, as in `Time (CET)`, to each time that has none."""
    if not names_zone(label):
        return time
    return f"{time} || if(regexp_matches({time}, '{_WITHOUT_ZONE}'), {literal(f' {label}')}, '')"


def with_times(space: Workspace, source: str, order: str | None) -> str:
    """A query for `cells` with `time_us`. What SQL could not read is read in Python, each text once."""
    _refuse_rounded(space, source)
    # A writer of all digits drops the zeros at the end of 1.7723574E9, so a few short ones are exact.
    # Those that were rounded stay text, for the rules to reject.
    space.run(
        f"""CREATE OR REPLACE TABLE odd_times AS WITH odd AS (
            SELECT timestamp AS text, min(line) AS line, count(*) AS uses,
                regexp_full_match(timestamp, '{ROUNDED_TIME.pattern}') AS is_short
            FROM cells WHERE standard_us IS NULL AND timestamp IS NOT NULL GROUP BY timestamp)
        SELECT text, line FROM odd WHERE NOT is_short OR (text NOT SIMILAR TO '{_SIX_DIGITS}' AND (
            SELECT sum(if(is_short, -uses, uses)) > 0 FROM odd WHERE text SIMILAR TO '{_SCIENTIFIC}'))"""
    )
    time_us, rows = "standard_us", "cells"
    if space.size("odd_times"):
        orders = [order] if order else ["dmy", "mdy"]
        types = {"text": "VARCHAR", "first_line": "BIGINT"} | dict.fromkeys(orders, "BIGINT")
        space.spool("times", _readings(space.chunks("odd_times"), orders), types)
        time_us = f"coalesce(standard_us, {order or _date_order(space, source)})"
        rows = "cells LEFT JOIN times ON timestamp = text"
    return f"SELECT cells.*, CASE WHEN {_in_range(time_us)} THEN {time_us} END AS time_us FROM {rows}"


def _refuse_rounded(space: Workspace, source: str) -> None:
    """Refuse times that lost their digits and were then saved as plain numbers. One or two may be exact."""
    if space.rows(f"SELECT 1 FROM cells WHERE standard_us % {_SIX_DIGITS_US} <> 0 LIMIT 1"):
        return
    different, rows, example = space.row(
        "SELECT count(DISTINCT standard_us), count(*), arg_min(timestamp, line) "
        "FROM cells WHERE standard_us > 0"
    )
    if 2 < different < rows:
        raise InputError(
            f"{source} has times that a spreadsheet rounded to six digits, such as {quoted(example)}, which "
            "moves them by up to 83 minutes. Export the file again, with that column as text."
        )


def _readings(chunks: Iterator[dict[str, Any]], orders: list[str]) -> Iterator[Chunk]:
    def read(text: str, order: str) -> int | None:
        time_us = read_time_us(text, order)
        return time_us if time_us is not None and abs(time_us) < 2**63 else None

    for chunk in chunks:
        texts = chunk["text"].tolist()
        readings = {order: [read(text, order) for text in texts] for order in orders}
        yield {"text": texts, "first_line": chunk["line"].tolist(), **readings}


def _date_order(space: Workspace, source: str) -> str:
    day_first, month_first, example = space.row(
        """SELECT count(*) FILTER (dmy IS NOT NULL AND mdy IS NULL),
            count(*) FILTER (mdy IS NOT NULL AND dmy IS NULL),
            arg_min((first_line, text), first_line) FILTER (dmy <> mdy) FROM times"""
    )
    if example is None:
        return "coalesce(dmy, mdy)"
    if bool(day_first) != bool(month_first):
        return "dmy" if day_first else "mdy"
    line, text = example
    raise InputError(
        f"{source}, line {line:,}: the date {quoted(text)} could have the day or the month "
        "first, and the other rows do not settle it. Add --date-order dmy or --date-order mdy."
    )
