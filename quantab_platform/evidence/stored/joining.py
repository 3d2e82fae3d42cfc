"""Joining a metric's events to the cohort, a block at a time, so that the work stays in the CPU's cache."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.history import GAP_US, HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import duration_us
from quantab_platform.evidence.protocol import NOT_SET
from quantab_platform.evidence.stored.cohort import Cohort, Span
from quantab_platform.stats.failures import with_failures
from quantab_platform.store.blocks.encoding import Columns, Floats, Integers, Labels

_BLOCKS_AHEAD = 6


class Piece(NamedTuple):
    """Some of one arm's events. `labels` has codes for each dimension, and lacks those that no event has."""

    users: NDArray[np.int32]
    values: Floats
    times: Integers
    labels: Mapping[str, NDArray[Any]]

    def take(self, rows: NDArray[np.intp]) -> "Piece":
        labels = {name: codes.take(rows) for name, codes in self.labels.items()}
        return Piece(self.users.take(rows), self.values.take(rows), self.times.take(rows), labels)

    def label(self, dimension: str) -> NDArray[Any]:
        return self.labels[dimension] if dimension in self.labels else np.zeros(len(self.users), np.uint8)


_NOTHING = Piece(np.empty(0, np.int32), np.empty(0), np.empty(0, np.int64), {})


@dataclass(kw_only=True)
class Joined:
    """By arm, the events that count and those from before exposure. `names` numbers their labels."""

    current: list[Piece] = field(default_factory=list)
    history: list[Piece] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    names: defaultdict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(lambda: {NOT_SET: 0}))
    in_range: int = 0


@dataclass(frozen=True, kw_only=True)
class Join:
    """The rules for one metric's events. They are read from `start`, a fortnight before any can count."""

    cohort: Cohort
    span: Span
    start: int
    id_field: str
    metric: Metric
    with_history: bool

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.id_field, "times", "amounts", "labels")

    def run(self, parts: Iterable[Columns]) -> Joined:
        joined, arms = Joined(), range(len(self.cohort.exposed.users))
        current: list[list[Piece]] = [[] for _ in arms]
        history: list[list[Piece]] = [[] for _ in arms]

        def add(part: Columns) -> None:
            self._add(self._selected(part, joined), joined, current, history)

        # One thread joins the blocks, in order, while this one reads the next few.
        with ThreadPoolExecutor(1, "quantab-join") as joiner:
            waiting = deque[Future[None]]()
            for part in parts:
                waiting.append(joiner.submit(add, part))
                if len(waiting) > _BLOCKS_AHEAD:
                    waiting.popleft().result()
            for job in waiting:
                job.result()
        joined.current = [_merged(pieces) for pieces in current]
        joined.history = [_merged(pieces) for pieces in history]
        return joined

    def _selected(self, part: Columns, joined: Joined) -> Columns:
        keep = (part.times >= self.start) & (part.times < self.span.end)
        joined.in_range += int(np.count_nonzero(keep))
        if self.metric.where:
            keep &= matching(part, self.metric.where)
        return part if keep.all() else part.take(np.flatnonzero(keep))

    def _add(
        self, part: Columns, joined: Joined, current: list[list[Piece]], history: list[list[Piece]]
    ) -> None:
        if not len(part):
            return
        cohort, keys = self.cohort, getattr(part, self.id_field)
        places = keys - cohort.base
        arms = cohort.arms.take(places, mode="clip")
        opens = cohort.opens.take(places, mode="clip")
        counts = part.times >= opens
        values = with_failures(part.amounts, self.metric)
        labels = {name: numbered(column, joined.names[name]) for name, column in part.labels.items()}

        def collect(chosen: NDArray[np.bool_], into: list[list[Piece]]) -> None:
            for arm, pieces in enumerate(into):
                piece = Piece(places, values, part.times, labels).take(np.flatnonzero(chosen & (arms == arm)))
                pieces.append(piece._replace(users=cohort.codes.take(piece.users)))

        if not counts.all():
            early = self._tally(keys, arms, counts, joined.dropped)
            if early and self.with_history:
                until = cohort.untouched.take(places, mode="clip")
                collect((part.times < until - GAP_US) & (part.times >= until - HISTORY_US), history)
        if self.span.pauses:
            paused = counts & self.span.paused(part.times)
            joined.dropped["paused"] += int(np.count_nonzero(paused))
            counts &= ~paused
        if self.metric.window:
            late = counts & (part.times >= opens + (cohort.lookback_us + duration_us(self.metric.window)))
            joined.dropped["after_window"] += int(np.count_nonzero(late))
            counts &= ~late
        if counts.any():
            collect(counts, current)

    def _tally(
        self,
        keys: NDArray[np.int64],
        arms: NDArray[np.uint16],
        counts: NDArray[np.bool_],
        dropped: Counter[str],
    ) -> int:
        """Add up why events do not count, and return how many came before their user's entry."""
        excluded = len(self.cohort.exposed.users)
        missing_id = len(keys) - int(np.count_nonzero(keys))
        not_exposed = int(np.count_nonzero(arms > excluded))
        left_out = int(np.count_nonzero(arms == excluded))
        early = len(counts) - int(np.count_nonzero(counts)) - not_exposed - left_out
        dropped.update(
            missing_id=missing_id,
            not_exposed=not_exposed - missing_id,
            excluded_user=left_out,
            before_exposure=early,
        )
        return early


def matching(part: Columns, where: Mapping[str, str]) -> NDArray[np.bool_]:
    """Which rows have all these values of dimensions."""
    keep = np.ones(len(part), bool)
    for dimension, wanted in where.items():
        column = part.label(dimension)
        keep &= np.array([(text or NOT_SET) == wanted for text in column.names]).take(column.codes)
    return keep


def numbered(column: Labels, numbers: dict[str, int]) -> NDArray[Any]:
    """A block's labels as codes in `numbers`, which gains those that are new."""
    known = [numbers.setdefault(text or NOT_SET, len(numbers)) for text in column.names]
    return np.array(known, np.min_scalar_type(len(numbers))).take(column.codes)


def _merged(pieces: list[Piece]) -> Piece:
    """One piece. The list is emptied, so that only one arm is ever held twice."""
    users, values, times, labels = zip(_NOTHING, *pieces, strict=True)
    names = dict.fromkeys(name for own in labels for name in own)
    codes = {name: np.concatenate([piece.label(name) for piece in pieces]) for name in names}
    pieces.clear()
    return Piece(np.concatenate(users), np.concatenate(values), np.concatenate(times), codes)
