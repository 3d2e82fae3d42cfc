"""A warehouse that holds an experiment's events and exposures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantab_platform.domain.codec import Document
from quantab_platform.domain.secrets import check_url, conceal
from quantab_platform.domain.text import check_name


@dataclass(frozen=True, kw_only=True)
class EventTable(Document):
    """A table or view, as `name` or `schema.name`, and its column for each of our fields.

    `dimensions` maps a dimension's name to its column.
    """

    table: str
    user_id: str = "user_id"
    anonymous_id: str | None = None
    metric: str = "metric"
    value: str = "value"
    timestamp: str = "timestamp"
    event_id: str | None = None
    dimensions: Mapping[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class ExposureTable(Document):
    """A table or view, as `name` or `schema.name`, and its column for each of our fields."""

    table: str
    user_id: str = "user_id"
    anonymous_id: str | None = None
    experiment: str = "experiment"
    variant: str = "variant"
    timestamp: str = "timestamp"


@dataclass(frozen=True, kw_only=True)
class Source(Document):
    """A warehouse. Its `url` is a SQLAlchemy URL or `env:NAME`, so pass it through `secrets.reveal`."""

    name: str
    url: str = field(repr=False)
    events: EventTable
    exposures: ExposureTable

    def __post_init__(self) -> None:
        check_name("source name", self.name)
        check_url(f"the source {self.name!r}", self.url)
        names = [*vars(self.events).values(), *vars(self.exposures).values()]
        for name in [*names, *self.events.dimensions, *self.events.dimensions.values()]:
            if isinstance(name, str):
                check_name(f"table or column name in the source {self.name!r}", name)

    def to_dict(self) -> dict[str, Any]:
        """The source with its credentials hidden."""
        return {**self.to_stored(), "url": conceal(self.url)}

    def to_stored(self) -> dict[str, Any]:
        return super().to_dict()
