"""A named place that alerts are sent to."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from quantab_platform.domain.secrets import check_url, conceal
from quantab_platform.domain.text import check_name


@dataclass(frozen=True, kw_only=True)
class Destination:
    """An http(s) `url` is a webhook, signed with `secret`; any other is an Apprise URL.

    Both may be written `env:NAME`, so pass them through `secrets.reveal` before use.
    """

    name: str
    url: str = field(repr=False)
    secret: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_name("destination name", self.name)
        check_url(f"the destination {self.name!r}", self.url)

    def to_dict(self) -> dict[str, Any]:
        """The destination with its credentials hidden."""
        return {"name": self.name, "url": conceal(self.url), "secret": self.secret and conceal(self.secret)}

    def to_stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return cls(**body)
