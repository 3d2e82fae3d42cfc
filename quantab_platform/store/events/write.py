"""The one write path for events and exposures, from files and requests alike."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import repeat
from typing import Any

import numpy as np
import orjson

from quantab_platform.domain.batch import Batch, select_rows
from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Integers, Labels, groups
from quantab_platform.store.database import Commit
from quantab_platform.store.events import rows, streams, users
from quantab_platform.store.events.rows import KEY, Record
from quantab_platform.store.imports import claims, imports
from quantab_platform.store.tables import RECORDS

_READING = ("user_key", "anonymous_key", "label", "value")


class WriteOutcome(StrEnum):
    ACCEPTED = "accepted"  # a new row, or a revision that now stands
    DUPLICATE = "duplicate"  # stored already, or older than the revision that stands
    ERASED = "erased"  # its user was erased, so nothing of it is kept


def write(commit: Commit, batch: Batch, import_id: int | None = None) -> list[WriteOutcome]:
    """Store a batch, with one outcome for each of its rows.

    Of the rows with one identity, the latest by the sender's clock stands, and arrival breaks a tie.
    """
    if not len(batch):
        return []
    outcomes = [WriteOutcome.ACCEPTED] * len(batch)
    incoming = _Incoming(batch)
    ids, last_old_key = incoming.ids(), commit.last_user_key
    stored = users.known(commit, ids)
    if stored.erased:
        incoming.drop(incoming.carrying(stored.erased), outcomes, WriteOutcome.ERASED)
        if not len(incoming):
            return outcomes
        ids = incoming.ids()
    incoming.resolve(commit, users.register(commit, ids, stored))
    if import_id is not None:
        imports.add_streams(commit.connection, import_id, incoming.columns["stream_id"])
    incoming.drop(incoming.superseded(), outcomes, WriteOutcome.DUPLICATE)
    replaced = _settle(commit, incoming, outcomes, import_id, last_old_key)
    if len(incoming):
        _insert(commit, incoming, import_id, replaced)
    return outcomes


class _Incoming:
    """A batch's columns under the tables' names, narrowed step by step to the rows that will be inserted."""

    def __init__(self, batch: Batch) -> None:
        self.kind = batch.kind
        self.labels = {name: texts for name, texts in sorted(batch.labels.items()) if any(texts)}
        given = {
            "position": range(len(batch)),
            "name": batch.names,
            "user_id": batch.user_ids,
            "anonymous_id": batch.anonymous_ids,
            "identity": batch.identities,
            "time_us": batch.times_us,
            "skew_us": batch.skews_us,
            "value": batch.values,
            "label": self.labels["variant"] if batch.kind == "exposures" else _as_json(self.labels),
        }
        self.columns: dict[str, Sequence[Any]] = {
            name: given for name, given in given.items() if given is not None
        }

    def __len__(self) -> int:
        return len(self.columns["position"])

    def ids(self) -> list[str]:
        both = dict.fromkeys(self.columns["user_id"]) | dict.fromkeys(self.columns.get("anonymous_id", ()))
        return [text for text in both if text is not None]

    def carrying(self, ids: set[str]) -> set[int]:
        columns = (self.columns.get(name, ()) for name in ("user_id", "anonymous_id"))
        return {row for column in columns for row, text in enumerate(column) if text in ids}

    def drop(self, unwanted: set[int], outcomes: list[WriteOutcome], outcome: WriteOutcome) -> None:
        if not unwanted:
            return
        for row in unwanted:
            outcomes[self.columns["position"][row]] = outcome
        keep = [row not in unwanted for row in range(len(self))]
        self.columns, self.labels = select_rows(self.columns, keep), select_rows(self.labels, keep)

    def resolve(self, commit: Commit, keys: Mapping[str, int]) -> None:
        """Add the keys of streams and users, and a serial for each row."""
        columns = self.columns
        stream_ids = streams.ensure(commit, self.kind, columns["name"])
        columns["stream_id"] = list(map(stream_ids.__getitem__, columns.pop("name")))
        columns["owner_key"] = columns["user_key"] = list(map(keys.get, columns.pop("user_id")))
        if "anonymous_id" in columns:
            columns["anonymous_key"] = list(map(keys.get, columns.pop("anonymous_id")))
            pairs = list(zip(columns["user_key"], columns["anonymous_key"], strict=True))
            columns["owner_key"] = [user or anonymous for user, anonymous in pairs]
            users.link(commit.connection, pairs)
        columns["serial"] = range(commit.last_serial + 1, commit.last_serial + 1 + len(self))
        commit.last_serial += len(self)

    def superseded(self) -> set[int]:
        """The rows that lose to another row of this batch."""
        if len(set(self.columns["identity"])) == len(self):
            return set()
        keys = list(zip(*(self.columns[name] for name in KEY), strict=True))
        latest = {keys[row]: row for row in np.argsort(self.client_times(), kind="stable").tolist()}
        return set(range(len(self))).difference(latest.values())

    def keys(self, chosen: Sequence[int]) -> dict[str, list[Any]]:
        return {name: list(map(self.columns[name].__getitem__, chosen)) for name in KEY}

    def readings(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """Each row's values for these columns, with the time as the sender gave it."""
        columns = {**self.columns, "time_us": self.client_times().tolist()}
        return list(zip(*(columns.get(name, repeat(None)) for name in names), strict=False))

    def client_times(self) -> Integers:
        return np.subtract(self.columns["time_us"], self.columns.get("skew_us", 0), dtype=np.int64)

    def record(self, row: int, commit: Commit, import_id: int | None) -> Record:
        known: dict[str, Any] = {"skew_us": 0, "anonymous_key": None, "label": None}
        known |= {name: column[row] for name, column in self.columns.items() if name != "position"}
        return Record(**known, received_us=commit.at_us, commit_number=commit.number, import_id=import_id)

    def arrays(self) -> Columns:
        def keys(name: str) -> Integers:
            if name not in self.columns:
                return np.zeros(len(self), np.int64)
            column = self.columns[name]
            return np.fromiter(column if all(column) else (key or 0 for key in column), np.int64, len(self))

        return Columns(
            users=keys("user_key"),
            anonymous=keys("anonymous_key"),
            times=np.fromiter(self.columns["time_us"], np.int64, len(self)),
            amounts=np.array(self.columns["value"], np.float64)
            if self.kind == "events"
            else np.zeros(len(self)),
            serials=np.fromiter(self.columns["serial"], np.int64, len(self)),
            labels={name: Labels.of(texts) for name, texts in self.labels.items()},
        )


def _as_json(labels: Mapping[str, Sequence[str | None]]) -> list[str | None] | None:
    if not labels:
        return None
    combinations = list(zip(*labels.values(), strict=True))
    texts: dict[tuple[str | None, ...], str | None] = {}
    for combination in set(combinations):
        present = {name: text for name, text in zip(labels, combination, strict=True) if text is not None}
        texts[combination] = orjson.dumps(present).decode() if present else None
    return list(map(texts.__getitem__, combinations))


def _repeats(
    commit: Commit, incoming: _Incoming, import_id: int | None, last_old_key: int
) -> tuple[set[int], list[int]]:
    """The rows that are stored just as they are, and those whose identity is stored with other content."""
    # A user who is new in this commit has no stored rows to look for.
    candidates = [row for row, owner in enumerate(incoming.columns["owner_key"]) if owner <= last_old_key]
    table = RECORDS[incoming.kind]
    compared = [name for name in _READING if name in table.c]
    wanted = ["import_id", "serial", "time_us", "skew_us", *compared]
    found = bulk.lookup(commit.connection, table, incoming.keys(candidates), wanted)
    readings = incoming.readings(["time_us", *compared]) if found else []
    repeated, revised, claimed = set(), [], []
    for position, holder_id, serial, time_us, skew_us, *reading in found:
        row = candidates[position]
        if (time_us - skew_us, *reading) == readings[row]:
            repeated.add(row)
            claimed.append((holder_id, serial))
        else:
            revised.append(row)
    claims.add(commit.connection, import_id, claimed)
    return repeated, revised


def _settle(
    commit: Commit,
    incoming: _Incoming,
    outcomes: list[WriteOutcome],
    import_id: int | None,
    last_old_key: int,
) -> list[Record]:
    """Decide between incoming and stored rows of one identity, and return the stored ones that lost."""
    losers, revised = _repeats(commit, incoming, import_id, last_old_key)
    replaced, waiting = [], []
    for position, old in rows.matching(commit.connection, RECORDS[incoming.kind], incoming.keys(revised)):
        row = revised[position]
        new = incoming.record(row, commit, import_id)
        if new.client_us < old.client_us:
            losers.add(row)
            # What lost to another import is kept, so that it can take over if that import is undone.
            if old.import_id not in (None, import_id):
                waiting.append(new)
        else:
            replaced.append(old)
            if (new.client_us, new.value) == (old.client_us, old.value):
                outcomes[incoming.columns["position"][row]] = WriteOutcome.DUPLICATE
    if revised:
        rows.remember(commit, replaced + waiting)
        rows.remove(commit.connection, incoming.kind, replaced)
    incoming.drop(losers, outcomes, WriteOutcome.DUPLICATE)
    return replaced


def _insert(commit: Commit, incoming: _Incoming, import_id: int | None, replaced: list[Record]) -> None:
    table = RECORDS[incoming.kind]
    columns = {name: column for name, column in incoming.columns.items() if name in table.c}
    shared = {"received_us": commit.at_us, "commit_number": commit.number}
    if "skew_us" not in columns:
        shared["skew_us"] = 0
    if import_id is not None:
        shared["import_id"] = import_id
    by_stream = groups(np.array(columns["stream_id"]))
    if len(by_stream) == 1:
        shared["stream_id"] = columns.pop("stream_id")[0]
    bulk.insert(commit.connection, table, columns, shared)
    arrays = incoming.arrays()
    for stream_id, part in by_stream:
        added = arrays if len(by_stream) == 1 else arrays.take(part)
        blocks.append(commit.connection, stream_id, added)
        gone = [record.time_us for record in replaced if record.stream_id == stream_id]
        oldest_us = min([int(added.times.min()), *gone])
        streams.grew(commit, stream_id, len(added) - len(gone), oldest_us, int(added.times.max()))
