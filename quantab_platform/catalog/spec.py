"""The typed model of each definition, which reads its options from TOML, the command line and Python.

A model is built from the fields of the definition's dataclass, so a new field there is a new option on
every path. The field's type says how it may be written, and the dataclass checks what it may be.
"""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields
from datetime import date, datetime, timedelta
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, InstanceOf, StrictInt, StrictStr, ValidationInfo

from quantab_platform.domain.experiment import STEERED_FIELDS, OptOut, Steps, Variant
from quantab_platform.domain.guardrail import Guardrail, Tolerance
from quantab_platform.domain.metric import EventLimit, FailureValue, Filters, Measure, Unit
from quantab_platform.domain.schedule import Schedule
from quantab_platform.domain.settings import Retention
from quantab_platform.domain.text import check_distinct, suggestion
from quantab_platform.domain.times import format_duration, parse_duration, parse_time
from quantab_platform.domain.units import Share, parse_share
from quantab_platform.errors import InputError, QuantabError

Table = Mapping[str, Any]

_NOT_OPTIONS = {
    "key",
    "name",
    "prefix",
    "created_at",
    "revoked_at",
    "event_cap",
    "better_declared",
    *STEERED_FIELDS,
}
_OPTION_NAMES = {"id_column": "id", "measures": "metrics", "measure": "metric", "base": "from"}


class _Form(NamedTuple):
    """How a value may be written: as a type for pydantic, and in words for a message."""

    type: Any
    words: str


def read(kind: Any, options: Table, *, in_file: bool = False) -> dict[str, Any]:
    """The fields of `kind` that these options stand for. A file must give those that have no default."""
    known = _options(kind)
    for name in options:
        if name not in known:
            choices = f" Use one of: {', '.join(known)}." if known else " Leave it out."
            advice = suggestion(name, known) or choices
            raise InputError(f"Unknown {'key' if in_file else 'option'} {name!r}.{advice}")
    try:
        values = model(kind).model_validate(options, context=in_file)
    except pydantic.ValidationError as errors:
        first = errors.errors()[0]
        name = str(first["loc"][0])
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
            raise InputError(f"{name}: {cause}") from None
        field, form = known[name]
        given = f", not {reprlib.repr(options[name])}" if field.repr else ""
        raise InputError(f"`{name}` must be {form.words}{given}.") from None
    for name, (field, form) in known.items():
        if in_file and name not in options and field.default is field.default_factory is MISSING:
            raise InputError(f"`{name}` is missing. Add it as {form.words}.")
    read = {known[name][0].name: getattr(values, name) for name in options}
    return read | {"better_declared": True} if "better" in read else read


@cache
def model(kind: Any) -> type[pydantic.BaseModel]:
    """The pydantic model of a definition. Each option may be left out, as it is in a change."""
    forms: dict[str, Any] = {name: (form.type, None) for name, (_, form) in _options(kind).items()}
    return pydantic.create_model(kind.__name__, **forms)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place before the message of an expected failure."""
    try:
        yield
    except QuantabError as error:
        raise type(error)(f"{place}: {error}") from None


@cache
def _options(kind: Any) -> dict[str, tuple[Field[Any], _Form]]:
    hints = get_type_hints(kind, include_extras=True)
    given = [field for field in fields(kind) if field.name not in _NOT_OPTIONS]
    return {_OPTION_NAMES.get(field.name, field.name): (field, _form(hints[field.name])) for field in given}


def _form(hint: Any) -> _Form:
    if hint in _FORMS:
        return _FORMS[hint]
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return _Form(hint, f"one of: {', '.join(parts)}")
    if origin is None:
        return _Form(_parsed(lambda table: hint(**read(hint, table, in_file=True)), Table), "a table")
    item, words = _form(parts[1] if origin is Mapping else parts[0])
    if NoneType in parts:
        return _Form(item | None, words)
    if origin is Mapping:
        return _Form(dict[StrictStr, item], f"a table, with each value {words}")  # type: ignore[valid-type]
    return _Form(_several(item), f"a list, with each item {words}")


def _parsed(parse: Callable[[Any], Any], written: Any) -> Any:
    return Annotated[written, AfterValidator(parse)]


def _several(item: Any) -> Any:
    """A lone string is one value, not a sequence of letters."""
    listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    return Annotated[tuple[item, ...], listed]


def _unless(unclear: Any, written: Any, *, in_file: Any = ()) -> Any:
    """Refuse the types that pydantic would convert, although it cannot know what was meant."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, unclear) or (info.context and isinstance(value, in_file)):
            raise ValueError("unclear")
        return value

    return Annotated[written, BeforeValidator(check)]


def _duration(value: str | timedelta) -> timedelta:
    """Through its text, which is what the store must be able to read back."""
    return parse_duration(format_duration(value) if isinstance(value, timedelta) else value)


def _variants(given: Any) -> tuple[Variant, ...]:
    if isinstance(given, Mapping):
        return tuple(Variant(name, weight) for name, weight in given.items())
    return tuple(map(Variant.parse, given))


def _steps(given: tuple[str | float, ...]) -> tuple[float, ...]:
    parts = (each.split(",") if isinstance(each, str) else [each] for each in given)
    return tuple(parse_share("step", step) for steps in parts for step in steps)


def _filters(given: Table) -> dict[str, str]:
    check_distinct("filter", map(str.lower, given))
    return {dimension.lower(): str(value) for dimension, value in given.items()}


_NUMBER = _unless(bool, float)
_WHOLE = _unless(bool, int)
# In a file, `coverage = 1` is as likely to mean 1% as everyone.
_SHARE = _unless(bool, StrictStr | float, in_file=(int, float))
_DURATION = StrictStr | InstanceOf[timedelta]
_VARIANTS = dict[StrictStr, StrictInt | _NUMBER | None] | _several(StrictStr | InstanceOf[Variant])  # type: ignore[valid-type]

_FORMS: dict[Any, _Form] = {
    str: _Form(StrictStr, "text in quotes"),
    bool: _Form(bool, "true or false"),
    int: _Form(_WHOLE, "a whole number"),
    float: _Form(_NUMBER, "a number"),
    datetime: _Form(
        _parsed(parse_time, StrictStr | InstanceOf[date]), "a time, such as 2026-03-04T09:30:00Z"
    ),
    timedelta: _Form(_parsed(_duration, _DURATION), 'a duration in quotes, such as "30m"'),
    Retention: _Form(
        _parsed(lambda text: None if text == "off" else _duration(text), _DURATION),
        'a duration in quotes, such as "90d", or "off"',
    ),
    Share: _Form(
        _parsed(lambda share: parse_share("share", share), _SHARE), 'a percentage in quotes, such as "5%"'
    ),
    Steps: _Form(
        _parsed(_steps, _unless(Set, _several(_SHARE))),
        'percentages in quotes, such as ["1%", "10%", "100%"]',
    ),
    OptOut: _Form(
        _parsed(
            lambda text: text if text == "all" else str(Measure.parse(text)), StrictStr | InstanceOf[Measure]
        ),
        'text such as "lcp:p75", or "all"',
    ),
    Unit: _Form(_parsed(str.strip, StrictStr), 'text in quotes, such as "ms"'),
    FailureValue: _Form(_NUMBER | Literal["none"] | None, 'a number, such as -1, or "none"'),
    EventLimit: _Form(
        _parsed(lambda limit: None if limit == "auto" else limit, _WHOLE | Literal["auto", "off"] | None),
        'a whole number, such as 200, "auto" or "off"',
    ),
    Filters: _Form(
        _parsed(_filters, dict[StrictStr, StrictStr | StrictInt]), 'a table of text, such as { os = "ios" }'
    ),
    Measure: _Form(_parsed(Measure.parse, StrictStr | InstanceOf[Measure]), 'text such as "page_load:p90"'),
    Tolerance: _Form(
        _parsed(Tolerance.parse, StrictStr | InstanceOf[Tolerance]),
        'an amount and unit in quotes, such as "5%" or "100ms"',
    ),
    Schedule: _Form(
        _parsed(Schedule.parse, _DURATION | InstanceOf[Schedule]), 'an interval, a cron line or "off"'
    ),
    # Neither a set nor a TOML table has an order, so neither can say which variant is the control.
    tuple[Variant, ...]: _Form(
        _parsed(_variants, _unless(Set, _VARIANTS, in_file=Mapping)),
        'a list with control first, such as ["control=50", "treatment=50"]',
    ),
    Table: _Form(Table, "a table"),
    Mapping[str, Table]: _Form(Mapping[str, Table], "a set of named tables, each headed like [metrics.NAME]"),
}
_FORMS[tuple[Guardrail, ...]] = _Form(
    _several(_form(Guardrail).type),
    "a list of tables, each headed [[experiments.KEY.guardrails]] or [[store.guardrails]]",
)
