"""The one way between our frozen dataclasses and JSON, led by their fields and type annotations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import field, fields, is_dataclass
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, Union, get_args, get_origin, get_type_hints

from quantab_platform.domain.times import format_duration, iso, parse_duration, parse_time


class Document:
    """A dataclass that is written as a JSON object with a key for each field.

    In reading, a missing key leaves its field's default, so a new field needs no new format version.
    """

    json_extras: ClassVar[tuple[str, ...]] = ()
    """Properties that are written too."""
    json_names: ClassVar[Mapping[str, str | None]] = {}
    """The keys of fields that go by another name, or None for those that are left out."""

    def to_dict(self) -> dict[str, Any]:
        return _encode_fields(self)

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        readers = _readers(cls)  # type: ignore[arg-type]
        return cls(**{name: read(body[key]) for name, key, read in readers if key in body})


def about(description: str, max_length: int | None = None, **options: Any) -> Any:
    """A dataclass field, with what a generated JSON Schema says about it."""
    return field(metadata={"description": description, "max_length": max_length}, **options)


optional = partial(about, default_factory=NoneType)


def encode(value: Any) -> Any:
    """Give a value in plain JSON types. NaN and the infinities become null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "tolist"):
        return encode(value.tolist())
    if isinstance(value, datetime | timedelta):
        return iso(value) if isinstance(value, datetime) else format_duration(value)
    # What has a `parse`, such as a measure, is written as the text that this reads.
    if isinstance(value, PurePath) or hasattr(value, "parse"):
        return str(value)
    return _encode_fields(value) if is_dataclass(value) else value


def _encode_fields(value: Any) -> dict[str, Any]:
    return {key: encode(getattr(value, name)) for name, key in _keys(value.__class__).items()}


@cache
def _keys(cls: Any) -> dict[str, str]:
    names = (*(each.name for each in fields(cls)), *getattr(cls, "json_extras", ()))
    return {name: key for name in names if (key := getattr(cls, "json_names", {}).get(name, name))}


@cache
def _readers(cls: Any) -> list[tuple[str, str, Callable[[Any], Any]]]:
    hints = get_type_hints(cls)
    return [(name, key, _reader(hints[name])) for name, key in _keys(cls).items() if name in hints]


def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, parts = get_origin(hint), [part for part in get_args(hint) if part is not NoneType]
    if origin in (Union, UnionType):
        read = _reader(parts[0])
        return lambda value: None if value is None else read(value)
    if origin in (tuple, list):
        read = _reader(parts[0])
        return lambda items: origin(map(read, items))
    if origin in (Mapping, dict):
        read = _reader(parts[1])
        return lambda items: {key: read(item) for key, item in items.items()}
    known: dict[Any, Callable[[Any], Any]] = {datetime: parse_time, timedelta: parse_duration}
    return known.get(hint) or getattr(hint, "from_dict", None) or getattr(hint, "parse", lambda value: value)
