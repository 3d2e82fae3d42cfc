"""Bounds on the metrics, experiments and dimension values that one key can bring into the store.

What a definition names is always allowed, so a misused key cannot lock out a running experiment's data.
"""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection

from quantab_platform.domain.batch import Batch, Reject
from quantab_platform.ingest import numberless
from quantab_platform.server.collector.uploads import Part, Submission
from quantab_platform.server.refusals import Limits
from quantab_platform.store import keys

OTHER = "(other)"

logger = logging.getLogger(__name__)

_NAME_FIELDS = {"events": "metric", "exposures": "experiment"}
_REGISTER = {"metric": "quantab metric add", "experiment": "quantab experiment create"}


class _Refusal(NamedTuple):
    names: set[str]
    reason: str


class Allowances:
    """A cache of the store's record of what each key has sent. Use it only inside a commit."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sent: dict[tuple[int, str], set[int]] = defaultdict(set)
        self._warned: set[tuple[int, str]] = set()

    def forget(self) -> None:
        """Empty the cache, which after a rollback may hold names that the store does not."""
        self._sent.clear()

    def apply(self, connection: Connection, submission: Submission) -> Submission:
        """The submission less the rows with refused names, and with refused labels pooled."""
        parts: list[Part] = []
        notes: list[str] = []
        for given in submission.parts:
            part = _without_lost_values(connection, given)
            for batch in filter(None, (part.checked.exposures, part.checked.events)):
                limited = batch
                if refusal := self._refuse_names(connection, submission, batch):
                    limited = batch.select([name not in refusal.names for name in batch.names])
                    if batch.kind == part.checked.kind:
                        part = _with_rejects(part, batch, refusal)
                    else:
                        notes.append(f"Exposures on event rows were left out: {refusal.reason}.")
                limited = self._pool_labels(connection, submission, limited, notes)
                if limited is not batch:
                    changes: dict[str, Any] = {batch.kind: limited}
                    part = part._replace(checked=replace(part.checked, **changes))
            parts.append(part)
        return submission._replace(parts=parts, notes=notes)

    def _refuse_names(self, connection: Connection, submission: Submission, batch: Batch) -> _Refusal | None:
        field, limit, tied = _NAME_FIELDS[batch.kind], self._limits.new_names, submission.sender.key.metrics
        if tied and field == "metric":
            names = set(batch.names).difference(tied)
            return _Refusal(names, "metric is not one that this key may send") if names else None
        if names := self._refused(connection, submission, field, batch.names, limit):
            reason = f"{field} is not registered, and this key has already sent {limit:,} that are not"
            return _Refusal(names, f"{reason}. Register it with `{_REGISTER[field]}`")
        return None

    def _pool_labels(
        self, connection: Connection, submission: Submission, batch: Batch, notes: list[str]
    ) -> Batch:
        limit = self._limits.dimension_values
        for field, labels in batch.labels.items():
            if refused := self._refused(connection, submission, field, labels, limit):
                pooled = [OTHER if label in refused else label for label in labels]
                batch = replace(batch, labels={**batch.labels, field: pooled})
                notes.append(
                    f"This key has sent {limit:,} values of {field}, so new ones are stored as {OTHER}."
                )
        return batch

    def _refused(
        self,
        connection: Connection,
        submission: Submission,
        field: str,
        texts: Sequence[str | None],
        limit: int,
    ) -> set[str]:
        """Record the new values that there is room for, and return the others."""
        registered = submission.state.registered.get(field, ())
        slot = (submission.sender.id, field)
        sent = self._sent[slot]
        for text in set(texts):
            if text and text not in registered and _digest(text) not in sent:
                break
        else:
            return set()
        digests = {text: _digest(text) for text in dict.fromkeys(texts) if text and text not in registered}
        # Another collector may have added some.
        if len(sent) < limit and keys.count_names(connection, *slot) != len(sent):
            sent = keys.names(connection, *slot)
        new = [digest for digest in dict.fromkeys(digests.values()) if digest not in sent]
        admitted = new[: max(limit - len(sent), 0)]
        keys.add_names(connection, *slot, admitted)
        sent.update(admitted)
        self._sent[slot] = sent
        if len(admitted) < len(new) and slot not in self._warned:
            self._warned.add(slot)
            name = submission.sender.key.name
            logger.warning("The key %r has reached its limit of %d new values of %s.", name, limit, field)
        return {text for text, digest in digests.items() if digest not in sent}


def _without_lost_values(connection: Connection, part: Part) -> Part:
    """Reject the events that were presumed to have no number, where the stored ones of their name have."""
    for name in part.checked.presumed:
        if (batch := part.checked.events) and numberless.has_numbers(connection, name):
            part = _with_rejects(part, batch, _Refusal({name}, numberless.undeclared(name)))
            kept = batch.select([each != name for each in batch.names])
            part = part._replace(checked=replace(part.checked, events=kept))
    return part


def _with_rejects(part: Part, batch: Batch, refusal: _Refusal) -> Part:
    rejects = {reject.line: reject for reject in part.checked.rejects}
    lines = [line for line in part.lines if line not in rejects]
    for row, line in enumerate(lines):
        if batch.names[row] in refusal.names:
            ids = batch.user_ids[row], batch.anonymous_ids[row] if batch.anonymous_ids else None
            content = json.dumps({_NAME_FIELDS[batch.kind]: batch.names[row]})
            rejects[line] = Reject(part.source, line, refusal.reason, content, *ids)
    return part._replace(checked=replace(part.checked, rejects=[rejects[line] for line in sorted(rejects)]))


@lru_cache(maxsize=4_096)
def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
