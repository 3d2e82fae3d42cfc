"""Validated rows, column by column: what ingest hands to the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["events", "exposures"]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Events or exposures in order of arrival. Every column given has one entry for each row.

    `names` are metrics for events, and experiment keys for exposures. `identities` tell apart the rows of
    one user under one name: the event id, or text derived from the row's content. `labels` hold an event's
    dimensions, or an exposure's `variant`. `skews_us` is what clock correction added to each time.
    """

    kind: Kind
    names: Sequence[str]
    user_ids: Sequence[str | None]
    anonymous_ids: Sequence[str | None] | None = None
    identities: Sequence[str]
    times_us: Sequence[int]
    skews_us: Sequence[int] | None = None
    values: Sequence[float] | None = None
    labels: Mapping[str, Sequence[str | None]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Reject:
    """A row that could not be read. `user_id` and `anonymous_id` let erasure find it."""

    source: str
    line: int
    reason: str
    content: str
    user_id: str | None = None
    anonymous_id: str | None = None
