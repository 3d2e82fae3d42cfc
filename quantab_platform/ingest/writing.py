"""The write path that files and requests share: checked rows in, counts out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import add

from quantab_platform.domain.batch import Batch
from quantab_platform.domain.codec import Document
from quantab_platform.ingest.validator import Checked
from quantab_platform.store.database import Commit
from quantab_platform.store.events import rejects, write
from quantab_platform.store.events.write import WriteOutcome


@dataclass(frozen=True)
class RowCounts(Document):
    """What became of some rows. `exposures` are the new ones that event rows carried."""

    accepted: int = 0
    duplicates: int = 0
    rejected: int = 0
    erased: int = 0
    exposures: int = 0

    def __add__(self, other: "RowCounts") -> "RowCounts":
        return RowCounts(*map(add, vars(self).values(), vars(other).values()))


def save(
    commit: Commit, parts: Sequence[Checked], import_id: int | None = None, keep_rejects: int | None = None
) -> list[RowCounts]:
    """Store the parts together, and count each one's rows. At most `keep_rejects` of a part's are kept."""
    events = _write(commit, [part.events for part in parts], import_id)
    exposures = _write(commit, [part.exposures for part in parts], import_id)
    rejects.add(commit, [reject for part in parts for reject in part.rejects[:keep_rejects]], import_id)
    counts = []
    for part, of_events, of_exposures in zip(parts, events, exposures, strict=True):
        own, carried = (of_events, of_exposures) if part.kind == "events" else (of_exposures, [])
        accepted = own.count(WriteOutcome.ACCEPTED)
        duplicates = own.count(WriteOutcome.DUPLICATE) if accepted < len(own) else 0
        counts.append(
            RowCounts(
                accepted=accepted,
                duplicates=duplicates,
                rejected=len(part.rejects),
                erased=len(own) - accepted - duplicates,
                exposures=carried.count(WriteOutcome.ACCEPTED),
            )
        )
    return counts


def _write(
    commit: Commit, batches: Sequence[Batch | None], import_id: int | None
) -> list[list[WriteOutcome]]:
    present = [batch for batch in batches if batch]
    outcomes = write.write(commit, Batch.followed_by(*present), import_id) if present else []
    edges = accumulate((len(batch or ()) for batch in batches), initial=0)
    return [outcomes[start:end] for start, end in pairwise(edges)]
