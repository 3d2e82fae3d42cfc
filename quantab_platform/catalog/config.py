"""Reading a TOML file of definitions. Messages name keys and never repeat a value that may be a secret."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from quantab_platform.catalog.options import check_known, read_fields
from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.source import EventTable, ExposureTable, Source
from quantab_platform.domain.times import parse_duration
from quantab_platform.errors import InputError, QuantabError

MAX_BYTES = 1_000_000

T = TypeVar("T")
Table = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class DefinitionFile:
    """Metrics and experiments hold only the fields that the file gives. A destination of None is removed."""

    settings: Settings | None
    metrics: Mapping[str, Table]
    destinations: Mapping[str, Destination | None]
    sources: Mapping[str, Source]
    experiments: Mapping[str, Table]


class _Shape(NamedTuple):
    words: str
    fits: Callable[[Any], bool]


def _list_of(item: type, words: str) -> _Shape:
    return _Shape(words, lambda value: isinstance(value, list) and all(type(each) is item for each in value))


def _table_of(item: type, words: str) -> _Shape:
    return _Shape(
        words, lambda value: isinstance(value, dict) and all(type(v) is item for v in value.values())
    )


_TEXT = _Shape("text in quotes", lambda value: isinstance(value, str))
_DURATION = _Shape('a duration in quotes, such as "30m"', _TEXT.fits)
_SHARE = _Shape('a percentage in quotes, such as "5%"', _TEXT.fits)
_TOLERANCE = _Shape('an amount and unit in quotes, such as "5%" or "100ms"', _TEXT.fits)
_NUMBER = _Shape("a number", lambda value: type(value) is float or (type(value) is int and abs(value) < 1e18))
_WHOLE = _Shape("a whole number", lambda value: type(value) is int)
_FLAG = _Shape("true or false", lambda value: isinstance(value, bool))
_TIME = _Shape("a time, such as 2026-03-04T09:30:00Z", lambda value: isinstance(value, str | date))
_TABLE = _Shape("a table", lambda value: isinstance(value, dict))
_NAMES = _list_of(str, 'a list of names, such as ["first", "second"]')
_PAIRS = _table_of(str, 'a table of text, such as { name = "value" }')
_SECTIONS = _table_of(dict, "a set of named tables, each headed like [metrics.NAME]")

_FILE = {"store": _TABLE} | dict.fromkeys(("metrics", "destinations", "sources", "experiments"), _SECTIONS)
_STORE = {"dimensions": _NAMES, "retention": _DURATION}
_METRIC = {"unit": _TEXT, "better": _TEXT, "cap": _NUMBER, "step": _NUMBER, "from": _TEXT, "where": _PAIRS}
_DESTINATION = {"url": _TEXT, "secret": _TEXT, "remove": _FLAG}
_SOURCE = {"url": _TEXT, "events": _TABLE, "exposures": _TABLE}
_GUARDRAIL = {"metric": _TEXT, "tolerance": _TOLERANCE, "on_breach": _TEXT, "notify": _NAMES}
_EXPERIMENT = {
    "description": _TEXT,
    "variants": _list_of(str, 'a list with control first, such as ["control=50", "treatment=50"]'),
    "metrics": _list_of(str, 'a list such as ["page_load:p50", "page_load:p90"]'),
    "guardrails": _list_of(dict, "a list of tables, each headed [[experiments.KEY.guardrails]]"),
    "start": _TIME,
    "end": _TIME,
    "coverage": _SHARE,
    "id": _TEXT,
    "lookback": _DURATION,
    "owner": _TEXT,
    "runbook": _TEXT,
    "notify": _NAMES,
    "live_aa": _FLAG,
    "schedules": _PAIRS,
    "quiet_after": _DURATION,
    "alpha": _NUMBER,
    "planned_events": _WHOLE,
    "variance_reduction": _FLAG,
    "source": _TEXT,
}


def load(path: Path) -> DefinitionFile:
    """Read and check a file, as far as that can be done without a store."""
    with located(str(path)):
        document = _checked(_parse(path), _FILE)
        with located("[store]"):
            settings = _settings(document["store"]) if "store" in document else None
        return DefinitionFile(
            settings=settings,
            metrics=_section(document, "metrics", _metric),
            destinations=_section(document, "destinations", _destination),
            sources=_section(document, "sources", _source),
            experiments=_section(document, "experiments", _experiment),
        )


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place before the message of an expected failure."""
    try:
        yield
    except QuantabError as error:
        raise type(error)(f"{place}: {error}") from None


def _parse(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a TOML file of definitions.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"The file is larger than {MAX_BYTES:,} bytes. Split it, and apply each part.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("The file is not in UTF-8, which TOML requires. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"This is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError("Lists or tables are nested too deeply. Definitions need four levels.") from None


def _checked(table: Table, shapes: Mapping[str, _Shape], *required: str) -> Table:
    check_known("key", table, shapes)
    for key, value in table.items():
        if not shapes[key].fits(value):
            raise InputError(f"`{key}` must be {shapes[key].words}.")
    for key in required:
        if key not in table:
            raise InputError(f"`{key}` is missing. Add it as {shapes[key].words}.")
    return table


def _section(document: Table, section: str, read: Callable[[str, Table], T]) -> dict[str, T]:
    entries = {}
    for name, table in document.get(section, {}).items():
        with located(f"[{section}.{name}]"):
            entries[name] = read(name, table)
    return entries


def _settings(table: Table) -> Settings:
    retention = _checked(table, _STORE).get("retention", "off")
    return Settings(
        dimensions=tuple(table.get("dimensions", ())),
        retention=None if retention == "off" else parse_duration(retention),
    )


def _metric(name: str, table: Table) -> Table:
    given = read_fields({"base" if key == "from" else key: v for key, v in _checked(table, _METRIC).items()})
    Metric(name=name, **given)
    return given


def _destination(name: str, table: Table) -> Destination | None:
    if _checked(table, _DESTINATION).get("remove"):
        return None
    return Destination(name=name, url=_checked(table, _DESTINATION, "url")["url"], secret=table.get("secret"))


def _source(name: str, table: Table) -> Source:
    _checked(table, _SOURCE, *_SOURCE)
    for part, columns in (("events", EventTable), ("exposures", ExposureTable)):
        shapes = {field.name: _PAIRS if field.name == "dimensions" else _TEXT for field in fields(columns)}
        with located(part):
            _checked(table[part], shapes, "table")
    return Source.from_dict({"name": name, **table})


def _experiment(key: str, table: Table) -> Table:
    given = read_fields(_checked(table, _EXPERIMENT, "variants"))
    given["guardrails"] = tuple(map(_guardrail, table.get("guardrails", ())))
    Experiment(key=key, **given)
    return given


def _guardrail(table: Table) -> Guardrail:
    with located("guardrails"):
        options = dict(_checked(table, _GUARDRAIL, "metric", "tolerance"))
        return Guardrail(measure=Measure.parse(options.pop("metric")), **read_fields(options))
