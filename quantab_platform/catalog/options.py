"""Options as people give them, by CLI, Python or config file, read into the fields of a definition."""

from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta
from typing import Any, TypedDict

from quantab_platform.domain.experiment import Variant
from quantab_platform.domain.guardrail import Tolerance
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.schedule import Schedule
from quantab_platform.domain.text import suggestion
from quantab_platform.domain.times import optional_time, parse_duration
from quantab_platform.domain.units import parse_share
from quantab_platform.errors import InputError

Variants = Mapping[str, float | None] | Iterable[str | Variant]


class MetricOptions(TypedDict, total=False):
    unit: str
    better: str
    cap: float | None
    step: float | None
    base: str | None
    where: Mapping[str, str]


class GuardrailOptions(TypedDict, total=False):
    on_breach: str
    notify: Iterable[str]


class ExperimentOptions(TypedDict, total=False):
    description: str | None
    start: str | date | None
    end: str | date | None
    coverage: str | float
    id: str
    lookback: str | timedelta
    owner: str | None
    runbook: str | None
    notify: Iterable[str]
    live_aa: bool
    schedules: Mapping[str, str | timedelta | Schedule]
    quiet_after: str | timedelta
    alpha: float
    planned_events: int
    variance_reduction: bool
    source: str | None


def read_variants(variants: Variants) -> tuple[Variant, ...]:
    if isinstance(variants, Mapping):
        return tuple(Variant(name, weight) for name, weight in variants.items())
    return tuple(map(Variant.parse, _several(variants)))


def _several(values: Iterable[Any]) -> tuple[Any, ...]:
    """A lone string is one value, not a sequence of letters."""
    return (values,) if isinstance(values, str) else tuple(values)


def _optional_float(value: float | None) -> float | None:
    return None if value is None else float(value)


_FIELD_NAMES = {"id": "id_column", "metrics": "measures"}
_READERS: dict[str, Callable[[Any], Any]] = {
    "variants": read_variants,
    "metrics": lambda texts: tuple(map(Measure.parse, _several(texts))),
    "start": optional_time,
    "end": optional_time,
    "coverage": lambda text: parse_share("coverage", text),
    "lookback": parse_duration,
    "quiet_after": parse_duration,
    "notify": _several,
    "schedules": lambda texts: {job: Schedule.parse(text) for job, text in texts.items()},
    "tolerance": Tolerance.parse,
    "unit": str.strip,
    "cap": _optional_float,
    "step": _optional_float,
    "where": lambda filters: {dimension.lower(): str(value) for dimension, value in filters.items()},
}


def read_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a definition that these options stand for."""
    return {
        _FIELD_NAMES.get(name, name): _READERS[name](value) if name in _READERS else value
        for name, value in options.items()
    }


def check_known(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            advice = suggestion(name, names) or f" Use one of: {', '.join(names)}."
            raise InputError(f"Unknown {what} {name!r}.{advice}")
