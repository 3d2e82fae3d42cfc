"""A named place that alerts are sent to."""

from dataclasses import dataclass, field
from typing import Any

from quantab_platform.domain.codec import Document
from quantab_platform.domain.secrets import check_url, conceal
from quantab_platform.domain.text import check_name


@dataclass(frozen=True, kw_only=True)
class Destination(Document):
    """A place for alerts: a webhook signed with `secret` if `url` is http(s), or else an Apprise URL.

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
        return super().to_dict()
