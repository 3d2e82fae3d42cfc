"""Who an id stands for, and which rows and rejects are theirs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from quantab_platform.store.events import rows, users
from quantab_platform.store.events.rejects import StoredReject
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.events.users import ERASED_USER, IdKind
from quantab_platform.store.tables import counter, rejects


@dataclass(frozen=True, kw_only=True)
class Person:
    """A user and their own devices, or a device that is no one user's. `ids` include any without a key.

    `shared` are the keys of the user's devices that others used too. `others` are those of a device's users.
    """

    ids: Mapping[IdKind, Sequence[str]]
    user: int | None = None
    devices: Collection[int] = ()
    shared: Collection[int] = ()
    others: Collection[int] = ()

    @property
    def texts(self) -> list[str]:
        return sorted({text for texts in self.ids.values() for text in texts})

    def owns(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """The rows with their user id, and those with only an anonymous id of theirs."""
        if self.user is None:
            return _among(table.c.owner_key, self.devices) & table.c.user_key.is_(None)
        near = _among(table.c.owner_key, [self.user, *self.devices, *self.shared])
        return near & ((table.c.user_key == self.user) | _among(table.c.owner_key, self.devices))

    def lent(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """The rows of the users who were logged in on this device."""
        on_device = _among(table.c.owner_key, self.devices) | _among(table.c.anonymous_key, self.devices)
        near = _among(table.c.owner_key, [*self.devices, *self.others])
        return near & on_device & table.c.user_key.is_not(None) if self.others else sa.false()


def kinds_of(connection: sa.Connection, text: str) -> list[IdKind]:
    """The kinds of id that the store knows this text as, whether on rows, on rejects or as erased."""
    salt = connection.execute(sa.select(counter.c.salt)).scalar_one()
    return [
        kind
        for kind in IdKind
        if users.keys_of(connection, kind, [text])
        or users.erased(connection, salt, kind, [text])
        or connection.scalar(sa.select(sa.exists().where(rejects.c[kind.field] == text)))
    ]


def find(connection: sa.Connection, kind: IdKind, text: str) -> Person:
    """The person with this id. A device that only one user has used is theirs."""
    key = users.keys_of(connection, kind, [text]).get(text)
    if key is None:
        return Person(ids={kind: [text]})
    if kind is IdKind.ANONYMOUS:
        owners = users.linked(connection, kind, [key])[key]
        if len(owners) != 1 or owners == [ERASED_USER]:
            return Person(ids={kind: [text]}, devices=[key], others=set(owners) - {ERASED_USER})
        (key,) = owners
    used = users.linked(connection, IdKind.ANONYMOUS, users.linked(connection, IdKind.USER, [key])[key])
    devices = sorted(device for device, owners in used.items() if len(owners) == 1)
    ids = {
        of_kind: sorted(users.ids_of(connection, keys).values())
        for of_kind, keys in ((IdKind.USER, [key]), (IdKind.ANONYMOUS, devices))
    }
    return Person(ids=ids, user=key, devices=devices, shared=sorted(used.keys() - devices))


def count(connection: sa.Connection, table: sa.Table, stream: Stream, chosen: sa.ColumnElement[bool]) -> int:
    query = sa.select(sa.func.count()).where(table.c.stream_id == stream.id, chosen)
    return connection.execute(query).scalar_one()


def own_rejects(connection: sa.Connection, person: Person) -> list[StoredReject]:
    """Rejects under their ids, and lines too broken to have an id that hold one of them as a whole field."""
    user_ids, anonymous_ids = (set(person.ids.get(kind, ())) for kind in IdKind)
    field = re.compile(rf"(?<![\w.:-])({'|'.join(map(re.escape, person.texts))})(?![\w.:-])")

    def is_theirs(reject: StoredReject) -> bool:
        if reject.user_id:
            return reject.user_id in user_ids
        return (
            reject.anonymous_id in anonymous_ids
            if reject.anonymous_id
            else bool(field.search(reject.content))
        )

    query = rejects.select().where(rejects.c.user_id.in_(user_ids) | rejects.c.user_id.is_(None))
    with connection.execute(
        query.order_by(rejects.c.id), execution_options={"yield_per": rows.PAGE_ROWS}
    ) as found:
        return [reject for row in found if is_theirs(reject := StoredReject(*row))]


def _among(column: sa.Column[int], keys: Collection[int]) -> sa.ColumnElement[bool]:
    # Written into the statement, since there may be more keys than a database takes variables.
    return column.in_(sa.bindparam(None, sorted(keys), expanding=True, literal_execute=True))
