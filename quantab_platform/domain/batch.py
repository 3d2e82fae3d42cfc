"""Validated rows, column by column: what ingest hands to the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal

from quantab_platform.domain.codec import Document

Kind = Literal["events", "exposures"]
# In a stored identity, what follows this sets apart the events that share an event id.
SLOT_MARK = "\x01"
# An identity that starts with this was made from the row, which had no event id.
DERIVED_MARK = "~"
_COLUMNS = ("names", "user_ids", "anonymous_ids", "identities", "times_us", "skews_us", "values")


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

    def select(self, keep: Sequence[bool] | None) -> "Batch":
        """The rows for which `keep` is true. None keeps them all."""
        if keep is None:
            return self
        columns = select_rows({name: getattr(self, name) for name in _COLUMNS}, keep)
        return replace(self, labels=select_rows(self.labels, keep), **columns)

    def followed_by(self, *others: "Batch") -> "Batch":
        """One batch of all the rows, with blanks where a batch lacks a column that another has."""
        if not others:
            return self
        batches = (self, *others)
        sizes = [len(batch.names) for batch in batches]

        def chain(columns: list[Sequence[Any] | None], blank: int | None = None) -> Any:
            if not any(columns):
                return None
            cells: list[Any] = []
            for column, size in zip(columns, sizes, strict=True):
                cells += column or [blank] * size
            return cells

        blanks = dict.fromkeys(_COLUMNS) | {"skews_us": 0}
        columns = {name: chain([getattr(batch, name) for batch in batches], blanks[name]) for name in blanks}
        names = dict.fromkeys(name for batch in batches for name in batch.labels)
        labels = {name: chain([batch.labels.get(name) for batch in batches]) for name in names}
        return replace(self, labels=labels, **columns)


def select_rows(columns: Mapping[str, Sequence[Any] | None], keep: Sequence[bool] | None) -> dict[str, Any]:
    """Each column's cells for which `keep` is true. None keeps them all."""
    return {name: list(compress(cells, keep)) if cells and keep else cells for name, cells in columns.items()}


@dataclass(frozen=True)
class Reject(Document):
    """A row that could not be read. `user_id` and `anonymous_id` let erasure find it."""

    json_names = dict.fromkeys(("source", "content", "user_id", "anonymous_id"))

    source: str
    line: int
    reason: str
    content: str
    user_id: str | None = None
    anonymous_id: str | None = None
