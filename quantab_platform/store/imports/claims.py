"""Which stored rows were brought again by someone else, so that undoing their first import keeps them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import sqlalchemy as sa

from quantab_platform.store.blocks.encoding import pack_integers, unpack_integers
from quantab_platform.store.events.rows import Record
from quantab_platform.store.imports import imports
from quantab_platform.store.tables import claims


def add(connection: sa.Connection, import_id: int | None, repeated: Iterable[tuple[int | None, int]]) -> None:
    """Note that an import, or a request (None), also brought the rows with these holders and serials."""
    serials = defaultdict(list)
    for holder, serial in repeated:
        # Requests are never undone, so their rows need no claim.
        if holder not in (None, import_id):
            serials[holder].append(serial)
    for holder_id, claimed in serials.items():
        packed = pack_integers(np.array(claimed, np.int64))
        connection.execute(claims.insert().values(holder_id=holder_id, import_id=import_id, serials=packed))


class RowClaims:
    """The live claims on one import's rows, oldest first."""

    def __init__(self, holder_id: int) -> None:
        self._holder_id = holder_id
        self._last_id = 0
        self._serials: dict[int | None, np.typing.NDArray[np.int64]] = {}

    def claimants(self, connection: sa.Connection, records: Sequence[Record]) -> list[list[int | None]]:
        """For each row, who else brought it. A request comes first, since it is there for good."""
        self._load_new(connection)
        undone = imports.undone_ids(connection)
        serials = np.array([record.serial for record in records], np.int64)
        found: list[list[int | None]] = [[] for _ in records]
        for import_id in sorted(self._serials.keys() - undone, key=lambda import_id: import_id or 0):
            claimed = self._serials[import_id]
            nearest = claimed.take(np.searchsorted(claimed, serials), mode="clip")
            for row in np.flatnonzero(nearest == serials).tolist():
                found[row].append(import_id)
        return found

    def _load_new(self, connection: sa.Connection) -> None:
        query = claims.select().where(claims.c.holder_id == self._holder_id, claims.c.id > self._last_id)
        parts = defaultdict(list)
        for row in connection.execute(query.order_by(claims.c.id)):
            parts[row.import_id].append(unpack_integers(row.serials))
            self._last_id = row.id
        for import_id, serials in parts.items():
            earlier = self._serials.get(import_id, serials[0][:0])
            self._serials[import_id] = np.sort(np.concatenate([earlier, *serials]))


def discard(connection: sa.Connection, import_id: int) -> None:
    connection.execute(
        claims.delete().where((claims.c.holder_id == import_id) | (claims.c.import_id == import_id))
    )
