"""Group commit: the requests that arrive during one transaction share the next, and its one disk sync."""

from collections.abc import Sequence
from functools import reduce
from itertools import compress, islice
from operator import add

from quantab_platform.errors import StoreError
from quantab_platform.ingest.writing import RowCounts, save
from quantab_platform.server.collector.cardinality import Allowances
from quantab_platform.server.collector.telemetry import Telemetry
from quantab_platform.server.collector.uploads import Receipt, Submission
from quantab_platform.server.limits import Limits
from quantab_platform.store import keys
from quantab_platform.store.database import Commit, Store

# Keeps one commit, and so every waiting request, to a fraction of a second.
GROUP_ROWS = 10_000


class Writer:
    def __init__(self, store: Store, limits: Limits, telemetry: Telemetry) -> None:
        self._store = store
        self._allowances = Allowances(limits)
        self._telemetry = telemetry

    def write(self, group: list[Submission]) -> Sequence[Receipt | Exception | None]:
        """Commit, and answer each submission. None says that its keys or definitions were out of date."""
        try:
            return self._commit(group)
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 - it goes to the one request that caused it
            if len(group) == 1:
                return [error]
        return [answer for submission in group for answer in self.write([submission])]

    def _commit(self, group: list[Submission]) -> list[Receipt | None]:
        try:
            with self._telemetry.commit_seconds.time(), self._store.write() as commit:
                # Read under the write lock, so nothing is stored with a key after its revocation.
                edition = keys.edition(commit.connection)
                current = [submission.snapshot.edition == edition for submission in group]
                receipts = self._save(commit, list(compress(group, current)))
        except Exception:
            self._allowances.forget()
            raise
        self._telemetry.count_rows([receipt.counts for receipt in receipts])
        answers = iter(receipts)
        return [next(answers) if is_current else None for is_current in current]

    def _save(self, commit: Commit, group: list[Submission]) -> list[Receipt]:
        allowed = [self._allowances.apply(commit.connection, submission) for submission in group]
        counts = iter(save(commit, [part.checked for submission in allowed for part in submission.parts]))
        return [
            Receipt(
                submission,
                reduce(add, islice(counts, len(submission.parts))) if submission.parts else RowCounts(),
            )
            for submission in allowed
        ]
