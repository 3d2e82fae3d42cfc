"""The rows of one request, on their way from JSON to the store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from quantab_platform.domain.batch import Kind
from quantab_platform.ingest.requests import clock_skew_us, parse_rows
from quantab_platform.ingest.validator import Checked
from quantab_platform.ingest.writing import RowCounts
from quantab_platform.server.directory import DirectoryState
from quantab_platform.server.replies import RefusedError
from quantab_platform.store.keys import StoredKey

_KINDS: tuple[Kind, ...] = ("exposures", "events")
# An answer repeats only this much of what was wrong.
_LISTED = 20
_LISTED_NAME_LENGTH = 64


class Upload(NamedTuple):
    """Unchecked rows of each kind, by their index in the request. `skipped` messages are of no use to us."""

    rows: Mapping[Kind, Mapping[int, object]]
    sent_at: object
    skipped: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.rows.values())) + self.skipped


class Part(NamedTuple):
    """The checked rows of one kind. `lines` are the indexes in the request of all of them, rejects too."""

    checked: Checked
    source: str
    lines: Sequence[int]


class Submission(NamedTuple):
    """What one request asks to store, checked under `snapshot`."""

    sender: StoredKey
    snapshot: DirectoryState
    parts: Sequence[Part]
    ignored: Sequence[str]
    notes: Sequence[str] = ()


class Receipt(NamedTuple):
    """What became of a submission."""

    submission: Submission
    counts: RowCounts

    def to_dict(self) -> dict[str, Any]:
        submission = self.submission
        return {
            **vars(self.counts),
            "errors": [
                {"kind": part.checked.kind, "index": reject.line, "reason": reject.reason}
                for part in submission.parts
                for reject in part.checked.rejects[:_LISTED]
            ],
            "ignored_columns": [name[:_LISTED_NAME_LENGTH] for name in submission.ignored[:_LISTED]],
            "notes": submission.notes,
        }


def check_count(count: int, limit: int) -> None:
    if count > limit:
        message = f"A request may hold {limit:,} rows, and this has {count:,}. Send them in several requests."
        raise RefusedError(413, "too-many-rows", message)


def read_native(document: Mapping[str, Any], limit: int) -> Upload:
    """The body of `POST /v1/events`."""
    given = {kind: document[kind] for kind in _KINDS if document.get(kind) is not None}
    if not given or not all(isinstance(rows, list) for rows in given.values()):
        message = 'The body needs a list of "events", of "exposures", or both: {"events": [{...}]}.'
        raise RefusedError(400, "invalid-body", message)
    check_count(sum(map(len, given.values())), limit)
    return Upload({kind: dict(enumerate(rows)) for kind, rows in given.items()}, document.get("sent_at"))


def validate(upload: Upload, sender: StoredKey, snapshot: DirectoryState, received_us: int) -> Submission:
    parts, all_ignored = [], []
    skew_us = 0 if upload.sent_at is None else clock_skew_us(upload.sent_at, received_us)
    for kind, rows in upload.rows.items():
        if not rows:
            continue
        source = f"{kind} sent with key {sender.key.name}"
        checked, ignored = parse_rows(
            kind,
            list(rows.values()),
            source=source,
            received_us=received_us,
            skew_us=skew_us,
            dimensions=snapshot.dimensions,
        )
        lines = list(rows)
        if checked.rejects:
            rejects = [replace(reject, line=lines[reject.line]) for reject in checked.rejects]
            checked = replace(checked, rejects=rejects)
        parts.append(Part(checked, source, lines))
        all_ignored += ignored
    return Submission(sender, snapshot, parts, all_ignored)
