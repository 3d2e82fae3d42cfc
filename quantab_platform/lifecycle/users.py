"""Exporting and erasing one person's data, by their user id or an anonymous id."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import IdColumn
from quantab_platform.domain.ids import NOBODY, without_float
from quantab_platform.domain.text import check_choice
from quantab_platform.errors import InputError
from quantab_platform.store.database import Store
from quantab_platform.store.events import rejects, rows, streams, users
from quantab_platform.store.events.users import IdKind
from quantab_platform.store.tables import RECORDS, history
from quantab_platform.store.upkeep import erasure, holdings, transfer
from quantab_platform.store.upkeep.holdings import Person

_KINDS = {kind.field: kind for kind in IdKind}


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
    """What goes with a person.

    Attributes:
        shared_ids: Their anonymous ids that also came with someone else's user id, and so stay.
        other_users: The users who were logged in under an anonymous id that goes.
        other_rows: Those users' events and exposures with that id. They stay, less the id.
        waits_for_reader: SQLite's files hold the old pages until a read that began earlier has ended.
    """

    ids: list[str]
    user_ids: list[str]
    anonymous_ids: list[str]
    shared_ids: list[str]
    events: int
    exposures: int
    history: int
    rejects: int
    other_users: int
    other_rows: int
    waits_for_reader: bool = False


class Users:
    """The store's people. Each is an id and those on the same rows, unless others used those too.

    `id` says which kind of id is meant. It is needed only for text that is one person's user id, and
    another's anonymous id.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def export(self, user: str, *, id: IdColumn | None = None) -> PersonalData:
        with self.stream(user, id=id) as parts:
            return PersonalData(**{name: list(items) for name, items in parts.items()})

    @contextmanager
    def stream(self, user: str, *, id: IdColumn | None = None) -> Iterator[dict[str, Iterator[Any]]]:
        """The fields of `export` as iterators over one snapshot, which hold only a page of rows at a time."""
        with self._store.read() as connection, ExitStack() as cursors:
            person = _person(connection, user, id)

            def file_rows(table: sa.Table, kind: Kind | None = None) -> Iterator[dict[str, Any]]:
                for stream in streams.listing(connection, kind):
                    pages = rows.pages(connection, table, stream.id, person.owns(table))
                    # If the caller stops early, the cursor has to close before its connection does.
                    for page in cursors.enter_context(closing(pages)):
                        yield from transfer.as_file_rows(connection, stream, page)

            parts = {
                **{kind: file_rows(RECORDS[kind], kind) for kind in ("events", "exposures")},
                "history": file_rows(history),
                "rejects": (reject.to_dict() for reject in holdings.own_rejects(connection, person)),
            }
            yield {"ids": iter(person.texts), **parts}

    def preview(self, user: str, *, id: IdColumn | None = None) -> Erasure:
        """What `erase` would delete, and whom else it would touch."""
        with self._store.read() as connection:
            return _summary(connection, _person(connection, user, id))

    def erase(self, user: str, *, id: IdColumn | None = None) -> Erasure:
        """Delete the person's data for good, take their ids out of all else, and refuse their later rows."""
        with self._store.erase() as commit:
            person = _person(commit.connection, user, id)
            summary = _summary(commit.connection, person)
            erasure.erase(commit, person)
        return replace(summary, waits_for_reader=self._store.holds_erased_pages)


def _person(connection: sa.Connection, user: str, field: IdColumn | None) -> Person:
    if not isinstance(user, str) or not user.strip():
        raise InputError(f"Give the user id or anonymous id as text, not {user!r}.")
    text = rejects.storable(user.strip())
    if text in NOBODY:
        raise InputError(f"{text!r} stands for nobody, so no one has it as an id. Give their anonymous id.")
    # An earlier release may have stored the id just as a float printed it.
    if not any(users.keys_of(connection, kind, [text]) for kind in IdKind):
        text = without_float(text) or text
    if field is not None:
        check_choice("id", field, _KINDS)
        return holdings.find(connection, _KINDS[field], text)
    people = [holdings.find(connection, kind, text) for kind in holdings.kinds_of(connection, text)]
    if not people:
        return Person(ids={kind: [text] for kind in IdKind})
    if people[0] != people[-1] and any(person.user or person.devices for person in people):
        raise InputError(
            f"{text!r} is a user id, and also an anonymous id that may be someone else's. "
            "Say which you mean, with --id user_id or --id anonymous_id."
        )
    return replace(people[0], ids={**people[-1].ids, **people[0].ids})


def _summary(connection: sa.Connection, person: Person) -> Erasure:
    counts = dict.fromkeys(("events", "exposures", "history", "other_rows"), 0)
    for stream in streams.listing(connection):
        table = RECORDS[stream.kind]
        counts[stream.kind] += holdings.count(connection, table, stream, person.owns(table))
        counts["history"] += holdings.count(connection, history, stream, person.owns(history))
        counts["other_rows"] += holdings.count(connection, table, stream, person.lent(table))
    return Erasure(
        ids=person.texts,
        user_ids=list(person.ids.get(IdKind.USER, ())),
        anonymous_ids=list(person.ids.get(IdKind.ANONYMOUS, ())),
        shared_ids=sorted(users.ids_of(connection, list(person.shared)).values()),
        rejects=len(holdings.own_rejects(connection, person)),
        other_users=len(person.others),
        events=counts["events"],
        exposures=counts["exposures"],
        history=counts["history"],
        other_rows=counts["other_rows"],
    )
