"""Group commit: the requests that arrive during one transaction share the next, and its one disk sync."""

import logging
from collections.abc import Sequence
from functools import reduce
from itertools import compress, islice
from operator import add, attrgetter

from prometheus_client import CollectorRegistry, Counter, Histogram

from quantab_platform.errors import StoreError
from quantab_platform.ingest.writing import RowCounts, save
from quantab_platform.server.collector.cardinality import Allowances
from quantab_platform.server.collector.uploads import Committed, Submission
from quantab_platform.server.refusals import Limits
from quantab_platform.store import keys
from quantab_platform.store.database import Store

logger = logging.getLogger(__name__)

# Keeps one commit, and so every waiting request, to a fraction of a second.
GROUP_ROWS = 10_000


class Writer:
    """The collector's one way into the store."""

    def __init__(self, store: Store, limits: Limits, registry: CollectorRegistry) -> None:
        self._store = store
        self._allowances = Allowances(limits)
        rows = Counter("quantab_rows", "Rows in committed requests.", ["outcome"], registry=registry)
        self._rows = {name: rows.labels(name) for name in ("accepted", "duplicates", "rejected", "erased")}
        self._userless = rows.labels("userless")
        self._warned: set[str] = set()
        self._commit_seconds = Histogram(
            "quantab_commit_seconds", "Time for one commit, with the wait for the lock.", registry=registry
        )

    def write(self, group: list[Submission]) -> Sequence[Committed | Exception | None]:
        """Commit, and answer each submission. None says that its keys or definitions were out of date."""
        try:
            return self._commit(group)
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 - it goes to the one request that caused it
            if len(group) == 1:
                return [error]
        return [answer for submission in group for answer in self.write([submission])]

    def _commit(self, group: list[Submission]) -> list[Committed | None]:
        try:
            with self._commit_seconds.time(), self._store.write() as commit:
                # Read under the write lock, so nothing is stored with a key after its revocation.
                edition = keys.edition(commit.connection)
                current = [submission.state.edition == edition for submission in group]
                group = [self._allowances.apply(commit.connection, each) for each in compress(group, current)]
                counts = save(commit, [part.checked for submission in group for part in submission.parts])
        except Exception:
            self._allowances.forget()
            raise
        for outcome, counter in self._rows.items():
            counter.inc(sum(map(attrgetter(outcome), counts)))
        self._count_userless(group)
        of_parts = iter(counts)
        stored = (
            Committed(each, reduce(add, islice(of_parts, len(each.parts))) if each.parts else RowCounts())
            for each in group
        )
        return [next(stored) if is_current else None for is_current in current]

    def _count_userless(self, group: list[Submission]) -> None:
        """Count the messages that named no user. It is logged too, since few exporters show our answer."""
        for submission in group:
            if count := submission.upload.userless:
                self._userless.inc(count)
                if (name := submission.sender.key.name) not in self._warned:
                    self._warned.add(name)
                    logger.warning(
                        "The key %r sends spans or records that name no user, which are not stored. "
                        "Set user.id or enduser.pseudo.id on them. /metrics counts them as userless.",
                        name,
                    )
