"""Exporting and erasing one person's data, by their user id or an anonymous id."""

from dataclasses import dataclass
from typing import Any

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.errors import InputError
from quantab_platform.store.database import Store
from quantab_platform.store.upkeep import erasure, transfer


@dataclass(frozen=True, kw_only=True)
class PersonalData(Document):
    """All that the store holds about one person. `history` has their replaced and undone rows."""

    ids: list[str]
    events: list[dict[str, Any]]
    exposures: list[dict[str, Any]]
    history: list[dict[str, Any]]
    rejects: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Erasure(Document):
    """What goes with a person. `shared_ids` also came with someone else's id, so they stay."""

    ids: list[str]
    shared_ids: list[str]
    events: int
    exposures: int
    history: int
    rejects: int


class Users:
    """The store's people. Each is an id and those on the same rows, unless others used those too."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def export(self, user: str) -> PersonalData:
        found: dict[str, list[dict[str, Any]]] = {"events": [], "exposures": [], "history": []}
        with self._store.read() as connection:
            held = erasure.holdings(connection, _checked(user))
            for stream, records in held.standing.items():
                found[stream.kind] += transfer.as_file_rows(connection, stream, records)
                found["history"] += transfer.as_file_rows(connection, stream, held.earlier[stream])
        # Someone else may have been signed in on a shared device, and their id is not this person's data.
        for row in (row for rows in found.values() for row in rows if row["user_id"] in held.shared_ids):
            row["user_id"] = None
        return PersonalData(ids=held.ids, **found, rejects=[reject.to_dict() for reject in held.rejects])

    def preview(self, user: str) -> Erasure:
        """What `erase` would delete."""
        with self._store.read() as connection:
            return _summary(erasure.holdings(connection, _checked(user)))

    def erase(self, user: str) -> Erasure:
        """Delete the person's rows, history, rejects and blocks for good, and refuse their later rows."""
        with self._store.write() as commit:
            held = erasure.holdings(commit.connection, _checked(user))
            erasure.erase(commit, held)
        self._store.empty_log()
        return _summary(held)


def _checked(user: str) -> str:
    if not isinstance(user, str) or not user.strip():
        raise InputError(f"Give the user id or anonymous id as text, not {user!r}.")
    return user.strip()


def _summary(held: erasure.Holdings) -> Erasure:
    def count(kind: Kind) -> int:
        return sum(len(records) for stream, records in held.standing.items() if stream.kind == kind)

    return Erasure(
        ids=held.ids,
        shared_ids=held.shared_ids,
        events=count("events"),
        exposures=count("exposures"),
        history=sum(map(len, held.earlier.values())),
        rejects=len(held.rejects),
    )
