"""All that has been read of one metric's events, kept so that later runs need not read it again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from quantab_platform.evidence.warehouse.dialects import Query
from quantab_platform.evidence.warehouse.reading import Reading
from quantab_platform.evidence.warehouse.rules import Fate


class Session:
    def __init__(self, current: Reading) -> None:
        self.current = current
        self.past = Reading(current.warehouse, current.rows, current.users, Fate.HISTORY, current.sketch)
        # History comes first, because its quantiles define the covariates of the current events.
        self.readings = [self.past, self.current]
        self._thinned: dict[Hashable, Reading] = {}
        self._asides: dict[Hashable, Sequence[Any]] = {}

    @property
    def rehearsing(self) -> bool:
        """Whether this run has had a guess, so that its next questions are not worth a statement."""
        return any(reading.missed for reading in self.readings)

    def aside(self, question: Hashable, query: Query) -> Sequence[Any] | None:
        """The rows of a statement of its own, or None in a rehearsal.

        It may see later rows than the snapshot, so it suits only a setting, such as the step between ties,
        whose value is never set against the snapshot's counts.
        """
        if question not in self._asides and not self.rehearsing:
            self._asides[question] = self.current.warehouse.fetch(query)
        return self._asides.get(question)

    def thinned(self, question: Hashable, read: Callable[[], Reading]) -> Reading | None:
        """A reading of fewer events, or None in a rehearsal."""
        if question not in self._thinned and not self.rehearsing:
            self._thinned[question] = read()
            self.readings.append(self._thinned[question])
        return self._thinned.get(question)
