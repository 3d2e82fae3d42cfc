"""The one write path for events and exposures, from files and requests alike."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import orjson

from quantab_platform.domain.batch import DERIVED_MARK, Batch, select_rows
from quantab_platform.domain.ids import REVISION_US
from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Integers, Labels, groups
from quantab_platform.store.database import Commit
from quantab_platform.store.events import rows, streams, users
from quantab_platform.store.events.revisions import Slots
from quantab_platform.store.events.rows import KEY, Record
from quantab_platform.store.events.users import IdKind
from quantab_platform.store.imports import claims, imports
from quantab_platform.store.tables import RECORDS

_READING = ("user_key", "anonymous_key", "label", "value")
_reading = attrgetter(*_READING)
_IDS = ("owner_key", "identity", "user_key", "anonymous_key")
_ids = attrgetter(*_IDS)
# An anonymous id with more users than this is no device, and a lookup under each of them would be slow.
_MOST_USERS_OF_A_DEVICE = 500


class WriteOutcome(StrEnum):
    ACCEPTED = "accepted"  # a new row, or a revision that now stands
    DUPLICATE = "duplicate"  # stored already, or older than the revision that stands
    ERASED = "erased"  # its user was erased, so nothing of it is kept


def write(commit: Commit, batch: Batch, import_id: int | None = None) -> list[WriteOutcome]:
    """Store a batch, with one outcome for each of its rows.

    Of the versions of one event, the latest by the sender's clock stands, and arrival breaks a tie.
    """
    if not len(batch):
        return []
    outcomes = [WriteOutcome.ACCEPTED] * len(batch)
    incoming, last_old_key = _Incoming(batch), commit.last_user_key
    ids = incoming.ids()
    stored = {kind: users.known(commit, kind, texts) for kind, texts in ids.items()}
    if any(known.erased for known in stored.values()):
        erased = {kind: known.erased for kind, known in stored.items()}
        incoming.drop(incoming.clear_erased(erased), outcomes, WriteOutcome.ERASED)
        if not len(incoming):
            return outcomes
        ids = incoming.ids()
    incoming.resolve(commit, {kind: users.register(commit, kind, ids[kind], stored[kind]) for kind in ids})
    if import_id is not None:
        imports.add_streams(commit.connection, import_id, incoming.stream_ids)
    rivals: set[int] = set()
    if len(set(incoming.columns["identity"])) < len(incoming):
        incoming.drop(incoming.superseded(), outcomes, WriteOutcome.DUPLICATE)
        rivals = incoming.rivals()
    replaced = _settle(commit, incoming, outcomes, import_id, last_old_key, rivals)
    if len(incoming):
        _insert(commit, incoming, import_id, replaced)
    return outcomes


class _Incoming:
    """A batch's columns under the tables' names, narrowed step by step to the rows that will be inserted."""

    def __init__(self, batch: Batch) -> None:
        self.kind = batch.kind
        self.stream_ids: list[int] = []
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

    def ids(self) -> dict[IdKind, list[str]]:
        columns = {kind: self.columns[kind.field] for kind in IdKind if kind.field in self.columns}
        return {kind: list(filter(None, dict.fromkeys(column))) for kind, column in columns.items()}

    def clear_erased(self, erased: Mapping[IdKind, set[str]]) -> set[int]:
        """Take erased anonymous ids off the rows of other users, and return the rows of erased owners."""
        user_ids = self.columns["user_id"]
        gone = {row for row, text in enumerate(user_ids) if text in erased[IdKind.USER]}
        if devices := erased.get(IdKind.ANONYMOUS):
            anonymous, identities = list(self.columns["anonymous_id"]), list(self.columns["identity"])
            for row in [row for row, text in enumerate(anonymous) if text in devices]:
                if not user_ids[row]:
                    gone.add(row)
                if self.kind == "exposures":
                    identities[row] = identities[row].removesuffix(anonymous[row])
                anonymous[row] = None
            self.columns |= {"anonymous_id": anonymous, "identity": identities}
        return gone

    def drop(self, unwanted: set[int], outcomes: list[WriteOutcome], outcome: WriteOutcome) -> None:
        if not unwanted:
            return
        for row in unwanted:
            outcomes[self.columns["position"][row]] = outcome
        keep = [row not in unwanted for row in range(len(self))]
        self.columns, self.labels = select_rows(self.columns, keep), select_rows(self.labels, keep)

    def resolve(self, commit: Commit, keys: Mapping[IdKind, Mapping[str, int]]) -> None:
        """Add the keys of streams and users, and a serial for each row."""
        columns = self.columns
        names = columns.pop("name")
        # A file's rows often share one name, and counting is much quicker than a set.
        is_one = names.count(names[0]) == len(names)
        ids = streams.ensure(commit, self.kind, names[:1] if is_one else names)
        self.stream_ids = list(ids.values())
        columns["stream_id"] = self.stream_ids * len(names) if is_one else list(map(ids.__getitem__, names))
        columns["owner_key"] = columns["user_key"] = list(map(keys[IdKind.USER].get, columns.pop("user_id")))
        if "anonymous_id" in columns:
            columns["anonymous_key"] = list(map(keys[IdKind.ANONYMOUS].get, columns.pop("anonymous_id")))
            pairs = list(zip(columns["user_key"], columns["anonymous_key"], strict=True))
            columns["owner_key"] = [user or anonymous for user, anonymous in pairs]
            users.link(commit.connection, pairs)
        columns["serial"] = range(commit.last_serial + 1, commit.last_serial + 1 + len(self))
        commit.last_serial += len(self)

    def superseded(self) -> set[int]:
        """The rows that plainly lose to another row of this batch: it has the same key, and is soon after."""
        keys, times = list(zip(*(self.columns[name] for name in KEY), strict=True)), self.client_times()
        latest = {keys[row]: row for row in np.argsort(times, kind="stable").tolist()}
        earlier, at = set(range(len(self))).difference(latest.values()), times.tolist()
        return {row for row in earlier if at[latest[keys[row]]] - at[row] <= REVISION_US}

    def rivals(self) -> set[int]:
        """The rows that share their identity and one of their ids with another row of this batch."""
        columns, found = self.columns, set[int]()
        for name in {"owner_key", "anonymous_key"}.intersection(columns):
            keys = list(zip(columns["stream_id"], columns[name], columns["identity"], strict=True))
            if len(counts := Counter(keys)) < len(keys):
                found.update(row for row, key in enumerate(keys) if key[1] and counts[key] > 1)
        return found

    def keys(self, places: Sequence[tuple[int, int]]) -> dict[str, list[Any]]:
        """The keys that some rows would have, each under the owner that comes with it."""
        streams, identities = self.columns["stream_id"], self.columns["identity"]
        return {
            "stream_id": [streams[row] for row, _ in places],
            "owner_key": [owner for _, owner in places],
            "identity": [identities[row] for row, _ in places],
        }

    def move(self, placed: Mapping[int, Record]) -> None:
        """Give some rows the slots that were found for them."""
        for name in ("owner_key", "identity", "user_key"):
            self.columns[name] = column = list(self.columns[name])
            for row, record in placed.items():
                column[row] = getattr(record, name)

    def readings(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """Each row's values for these columns, with the time as the sender gave it."""
        columns = {**self.columns, "time_us": self.client_times().tolist() if "time_us" in names else ()}
        return list(zip(*(columns.get(name, repeat(None)) for name in names), strict=False))

    def client_times(self) -> Integers:
        return np.subtract(self.columns["time_us"], self.columns.get("skew_us", 0), dtype=np.int64)

    def latest_first(
        self, chosen: set[int], commit: Commit, import_id: int | None
    ) -> Iterator[tuple[int, Record]]:
        """Some rows as records, in falling order of `Record.rank` and then of arrival."""
        if not chosen:
            return
        shared = {
            "skew_us": 0,
            "received_us": commit.at_us,
            "commit_number": commit.number,
            "import_id": import_id,
        }
        logged_in = np.fromiter(map(bool, self.columns["user_key"]), bool, len(self))
        order = [row for row in np.lexsort((logged_in, self.client_times()))[::-1].tolist() if row in chosen]
        cells = [
            map(self.columns[name].__getitem__, order) if name in self.columns else repeat(shared.get(name))
            for name in Record._fields
        ]
        yield from zip(order, map(Record, *cells), strict=True)

    def arrays(self) -> Columns:
        def keys(name: str) -> Integers:
            if name not in self.columns:
                return np.zeros(len(self), np.int64)
            column = self.columns[name]
            return np.fromiter(column if all(column) else (key or 0 for key in column), np.int64, len(self))

        serials = self.columns["serial"]
        return Columns(
            users=keys("user_key"),
            anonymous=keys("anonymous_key"),
            times=np.fromiter(self.columns["time_us"], np.int64, len(self)),
            amounts=np.fromiter(self.columns.get("value", repeat(0)), np.float64, len(self)),
            serials=np.arange(serials.start, serials.stop)
            if isinstance(serials, range)
            else np.array(serials),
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


def _across_a_login(
    commit: Commit, incoming: _Incoming, last_old_key: int, settled: Container[int]
) -> list[tuple[int, int]]:
    """Each row with each owner but its own under which another version of it may be stored."""
    columns = incoming.columns
    on_devices = [
        (row, device)
        for row, device in enumerate(columns.get("anonymous_key", ()) if incoming.kind == "events" else ())
        if device and device <= last_old_key and row not in settled
        if not columns["identity"][row].startswith(DERIVED_MARK)
    ]
    logged_out = list({device for row, device in on_devices if not columns["user_key"][row]})
    users_of, places = users.linked(commit.connection, IdKind.ANONYMOUS, logged_out), []
    for row, device in on_devices:
        owners = [device] if columns["user_key"][row] else users_of.get(device, [])
        if len(owners) <= _MOST_USERS_OF_A_DEVICE:
            places += [(row, owner) for owner in owners]
    return places


def _repeats(
    commit: Commit, incoming: _Incoming, places: Sequence[tuple[int, int]]
) -> tuple[dict[int, tuple[int | None, int]], set[int]]:
    """The rows that are stored just as they are, each with its holder and serial; and all with any match."""
    table = RECORDS[incoming.kind]
    compared = [name for name in _READING if name in table.c]
    wanted = ["import_id", "serial", "time_us", "skew_us", *compared]
    found = bulk.lookup(commit.connection, table, incoming.keys(places), wanted, slots=True)
    readings = incoming.readings(["time_us", *compared]) if found else []
    repeated, matched = {}, set()
    for position, holder_id, serial, time_us, skew_us, *reading in found:
        row = places[position][0]
        matched.add(row)
        if (time_us - skew_us, *reading) == readings[row]:
            repeated[row] = holder_id, serial
    return repeated, matched


def _look_up(
    commit: Commit, incoming: _Incoming, last_old_key: int, rivals: set[int]
) -> tuple[dict[int, tuple[int | None, int]], dict[int, list[Record]]]:
    """The plain repeats, each with its holder and serial; and for other rows, what they may revise."""
    # An id that is new in this commit has no stored rows to look for.
    places = [(row, key) for row, key in enumerate(incoming.columns["owner_key"]) if key <= last_old_key]
    repeated, matched = _repeats(commit, incoming, places)
    if others := _across_a_login(commit, incoming, last_old_key, repeated):
        repeated_there, matched_there = _repeats(commit, incoming, others)
        places, repeated, matched = places + others, repeated | repeated_there, matched | matched_there
    for row in rivals:
        repeated.pop(row, None)
    stored: dict[int, list[Record]] = {row: [] for row in sorted(matched.difference(repeated))}
    places = [place for place in places if place[0] in stored] if stored else []
    found = rows.matching(commit.connection, RECORDS[incoming.kind], incoming.keys(places), slots=True)
    for position, record in found:
        stored[places[position][0]].append(record)
    return repeated, stored


def _plainly_revised(
    incoming: _Incoming, stored: dict[int, list[Record]], rivals: set[int], outcomes: list[WriteOutcome]
) -> list[Record]:
    """Settle the usual revision at once, take it out of `stored`, and return the versions that lost.

    It has the ids of the one stored row that it matches, is no older, and no other row has a part in it.
    """
    if not stored:
        return []
    matches = Counter(old.serial for versions in stored.values() for old in versions)
    ids, revised = incoming.readings(_IDS), []
    times, values = incoming.client_times().tolist(), incoming.columns.get("value")
    for row, versions in list(stored.items()):
        old = versions[0]
        if len(versions) == 1 == matches[old.serial] and row not in rivals and _ids(old) == ids[row]:
            later_us = times[row] - old.client_us
            if 0 <= later_us <= REVISION_US:
                revised.append(stored.pop(row)[0])
                if not later_us and (values is None or values[row] == old.value):
                    outcomes[incoming.columns["position"][row]] = WriteOutcome.DUPLICATE
    return revised


def _settle(
    commit: Commit,
    incoming: _Incoming,
    outcomes: list[WriteOutcome],
    import_id: int | None,
    last_old_key: int,
    rivals: set[int],
) -> list[Record]:
    """Decide between each event's incoming and stored versions, and return the stored ones that lost."""
    repeated, stored = _look_up(commit, incoming, last_old_key, rivals)
    replaced = _plainly_revised(incoming, stored, rivals, outcomes)
    contested, losers, claimed = rivals.union(stored), set(repeated), list(repeated.values())
    slots, placed, waiting = Slots(), {}, []
    decided: dict[tuple[int, int, str], int] = {}
    # Latest first, so that no row has to give up a slot that it has just taken.
    for row, record in incoming.latest_first(contested, commit, import_id):
        new, old = slots.place(record, stored.get(row, ()))
        if old and new.client_us == old.client_us and _reading(new) == _reading(old):
            losers.add(row)
            claimed.append((old.import_id, old.serial))
        elif old and (record.rank < old.rank or new.key in decided):
            losers.add(row)
            if new.user_key != old.user_key and old.serial >= incoming.columns["serial"][0]:
                # The report after a logout came in this same batch.
                placed[decided[old.key]] = old._replace(user_key=new.user_key)
                slots.take(placed[decided[old.key]], has_rivals=True)
            # What lost to another import is kept, so that it can take over if that import is undone.
            if old.import_id not in (None, import_id):
                waiting.append(new)
        else:
            slots.take(new, has_rivals=row in rivals)
            if new is not record:
                placed[row] = new
            if old:
                replaced.append(old)
                if (new.client_us, new.value) == (old.client_us, old.value):
                    outcomes[incoming.columns["position"][row]] = WriteOutcome.DUPLICATE
        decided.setdefault(new.key, row)
    if replaced or waiting:
        rows.remember(commit, replaced + waiting)
        rows.remove(commit.connection, incoming.kind, replaced)
    if placed:
        incoming.move(placed)
    claims.add(commit.connection, import_id, claimed)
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
    ids = columns["stream_id"]
    by_stream = groups(np.full(len(ids), ids[0]) if len(incoming.stream_ids) == 1 else np.array(ids))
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
