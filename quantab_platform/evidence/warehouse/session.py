"""All that has been read of one metric's events, kept so that later runs need not read it again."""

from collections.abc import Hashable, Sequence
from typing import Any

from quantab_platform.evidence.warehouse import rules
from quantab_platform.evidence.warehouse.dialects import Query
from quantab_platform.evidence.warehouse.reading import Reading
from quantab_platform.evidence.warehouse.rules import Fate


class Session:
    """The readings of some events and of their history. A thinned session adds its own to its parent's."""

    def __init__(self, current: Reading, parent: "Session | None" = None) -> None:
        self.current = current
        self.past = Reading(current.warehouse, current.rows, current.users, Fate.HISTORY, current.sketch)
        self.readings: list[Reading] = parent.readings if parent else []
        # History comes first, because its quantiles define the covariates of the current events.
        self.readings += [self.past, self.current]
        self._thinned: dict[Hashable, Session] = {}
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

    def answer(self, question: Hashable, query: Query) -> Sequence[Any]:
        """Do as `aside` does, for a question that has no guess, and so ends a rehearsal."""
        if (found := self.aside(question, query)) is None:
            raise LookupError("A rehearsal sends no statement.")
        return found

    def thinned(self, limit: int | None, past_limit: int | None) -> "Session":
        """The session with fewer events, or this one in a rehearsal."""
        whole, limits = self.current, (limit, past_limit)
        if limits not in self._thinned and not self.rehearsing:
            reading = Reading(
                whole.warehouse, lambda history: rules.thinned(whole.rows(history), *limits), whole.users
            )
            self._thinned[limits] = Session(reading, self)
        return self._thinned.get(limits, self)
