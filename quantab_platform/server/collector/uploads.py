"""The rows of one request, on their way from its protocol to the store."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import about, optional
from quantab_platform.errors import InputError
from quantab_platform.ingest.requests import clock_skew_us, parse_rows
from quantab_platform.ingest.validator import Checked
from quantab_platform.ingest.writing import RowCounts
from quantab_platform.server.refusals import Limits, RefusedError
from quantab_platform.server.store_cache import CachedState
from quantab_platform.store.keys import StoredKey

# An answer repeats only this much of what was wrong.
_LISTED = 20
_LISTED_NAME_LENGTH = 64
# An ISO 3166 code. Proxies write XX or ZZ for a country that they do not know.
_COUNTRY = re.compile(rb"(?!XX|ZZ)[A-Z]{2}")


class Upload(NamedTuple):
    """Unchecked rows of each kind, by their index in the request.

    `skipped` messages are not meant for us. `userless` ones would have been rows, had they named a user.
    In place of a row, an UnreadableError is the reason to reject it.
    """

    rows: Mapping[Kind, Mapping[int, object]]
    sent_at: object
    skipped: int = 0
    userless: int = 0
    # From this index on, rows are further ones of messages that gave several.
    extras_from: float = math.inf
    notes: Sequence[str] = ()


class Part(NamedTuple):
    """The checked rows of one kind. `lines` are the indexes in the request of all of them, rejects too."""

    checked: Checked
    source: str
    lines: Sequence[int]


class Submission(NamedTuple):
    """What one request asks to store, checked under `state`. `size` counts unused messages too."""

    sender: StoredKey
    state: CachedState
    parts: Sequence[Part]
    ignored: Sequence[str]
    size: int
    upload: Upload
    notes: Sequence[str] = ()


@dataclass
class Receipt:
    """What was committed."""

    accepted: int = about("New rows, and revisions that now stand.")
    duplicates: int = about("Rows that were already stored, or already revised.")
    rejected: int = about("Rows that cannot be used. Sending them again will not help.")
    erased: int = about("Rows of erased users, which are not kept.")
    exposures: int = about("New exposures that event rows carried.")
    errors: list[dict[str, Any]] = about("The kind, index and reason of the first rejected rows.")
    ignored_columns: list[str] = about("Fields that are not kept.")
    notes: Sequence[str] = about("Limits that the key has reached.")
    skipped: int = optional("Segment's routes only: messages that are neither event nor exposure.")


class Committed(NamedTuple):
    """A submission as it was stored, and what became of its rows."""

    submission: Submission
    counts: RowCounts

    def receipt(self) -> Receipt:
        submission, counts = self
        errors = [
            {"kind": part.checked.kind, "index": reject.line, "reason": reject.reason}
            for part in submission.parts
            for reject in part.checked.rejects[:_LISTED]
        ]
        ignored = [name[:_LISTED_NAME_LENGTH] for name in submission.ignored[:_LISTED]]
        return Receipt(
            **vars(counts),
            errors=errors,
            ignored_columns=ignored,
            notes=submission.notes,
            skipped=submission.upload.skipped,
        )


class CountryHeader:
    """The header, if any, in which a proxy names each visitor's country."""

    def __init__(self, name: str | None) -> None:
        if name and not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise InputError(f"{name!r} is not a header's name. Give the name alone, such as CF-IPCountry.")
        self._name = (name or "").lower().encode()

    def fill(self, upload: Upload, headers: Mapping[bytes, bytes]) -> Upload:
        """The upload, with that country on each event that has none."""
        code = headers.get(self._name, b"").strip().upper()
        # A request without an origin comes from a backend, whose country is not its users'.
        if b"origin" not in headers or not _COUNTRY.fullmatch(code):
            return upload
        events = {
            index: row | {"country": row.get("country") or code.decode()} if isinstance(row, dict) else row
            for index, row in upload.rows.get("events", {}).items()
        }
        return upload._replace(rows={**upload.rows, "events": events})


def check_count(count: int, limits: Limits) -> None:
    """Refuse too many rows. A protocol calls this before it reads any, so that the refusal is quick."""
    if count > (limit := limits.rows):
        message = f"A request may hold {limit:,} rows, and this has {count:,}. Send them in several requests."
        raise RefusedError(413, "too-many-rows", message)


def validate(upload: Upload, sender: StoredKey, state: CachedState, received_us: int) -> Submission:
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
            dimensions=state.dimensions,
            uses=state.uses,
            metrics=state.known,
        )
        lines = list(rows)
        if checked.rejects:
            rejects = [replace(reject, line=lines[reject.line]) for reject in checked.rejects]
            checked = replace(checked, rejects=rejects)
        parts.append(Part(checked, source, lines))
        all_ignored += ignored
    size = sum(map(len, upload.rows.values())) + upload.skipped + upload.userless
    # Its rows take far more memory than the checked columns, so they do not wait for the commit.
    return Submission(sender, state, parts, all_ignored, size, Upload({}, *upload[1:]))
