"""Settings of a whole store: the dimensions it keeps, for how long it keeps data, and its guardrails."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from quantab_platform.domain.codec import Document
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.text import check_distinct
from quantab_platform.domain.times import format_duration
from quantab_platform.errors import InputError

Retention = Annotated[timedelta | None, "a duration, or off"]

DEFAULT_DIMENSIONS = ("page", "device", "browser", "os", "country", "connection", "release")
MAX_DIMENSIONS = 32

_DIMENSION = re.compile(r"[a-z][a-z0-9_]{0,63}")
_FIELDS = {"user_id", "anonymous_id", "metric", "value", "timestamp", "event_id", "experiment", "variant"}
_SHORTEST_RETENTION = timedelta(days=1)


def check_dimension(name: str) -> None:
    if name in _FIELDS:
        raise InputError(f"{name!r} is a field of every row, so it cannot be a dimension. Remove it.")
    if not _DIMENSION.fullmatch(name):
        raise InputError(
            f"The dimension {name!r} must be up to 64 lower-case letters, digits and underscores, "
            "starting with a letter, such as app_version."
        )


@dataclass(frozen=True, kw_only=True)
class Settings(Document):
    """What a store keeps: `dimensions` beside the default ones, and data for `retention` or for good.

    `guardrails` apply to every experiment that neither has its own on that measure nor opts out.
    """

    dimensions: tuple[str, ...] = ()
    retention: Retention = None
    guardrails: tuple[Guardrail, ...] = ()

    def __post_init__(self) -> None:
        check_distinct("guardrail", (guardrail.measure for guardrail in self.guardrails))
        for name in self.dimensions:
            check_dimension(name)
        if len(self.kept_dimensions) > MAX_DIMENSIONS:
            raise InputError(f"A store keeps at most {MAX_DIMENSIONS} dimensions. Remove some.")
        if self.retention is not None and self.retention < _SHORTEST_RETENTION:
            raise InputError(
                f"A retention of {format_duration(self.retention)} is under a day (m means minutes). "
                "Give it in days, such as 90d, or write off."
            )

    @property
    def kept_dimensions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(DEFAULT_DIMENSIONS + self.dimensions))
