"""Joining a metric's events to the cohort, a block at a time, so that the work stays in the CPU's cache."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.history import GAP_US, HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import duration_us
from quantab_platform.evidence.protocol import NOT_SET
from quantab_platform.evidence.stored.cohort import NEVER, Change, Cohort, Span
from quantab_platform.evidence.stored.pieces import Filling, Piece
from quantab_platform.stats.failures import with_failures
from quantab_platform.stats.reduce.passes import for_each, is_worth_a_thread
from quantab_platform.store.blocks.encoding import Columns, concatenate

_BLOCKS_AHEAD = 6
# An arm gets room for this many times its share of the rows.
_SPARE = 1.25


@dataclass(kw_only=True)
class Joined:
    """By arm, the events that count and those from before exposure. `names` numbers their labels."""

    current: list[Piece] = field(default_factory=list)
    history: list[Piece] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    names: defaultdict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(lambda: {NOT_SET: 0}))
    in_range: int = 0
    fillings: tuple[list[Filling], list[Filling]] = field(default_factory=lambda: ([], []))

    @property
    def bytes(self) -> int:
        return sum(arm.bytes for arms in self.fillings for arm in arms)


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

    def begin(self, rows: int, over: Joined | None = None) -> Joined:
        """A join of no events yet, with room for its part of about so many rows. It overwrites `over`."""
        users = self.cohort.exposed.users.values()
        rooms = [round(_SPARE * rows * arm / max(sum(users), 1)) for arm in users]
        current, history = (
            [old[arm].emptied(room) if arm < len(old) else Filling(room) for arm, room in enumerate(rooms)]
            for old in (over or Joined()).fillings
        )
        return Joined(fillings=(current, history))

    def add(self, earlier: Joined, parts: Iterable[Columns]) -> Joined:
        """`earlier` with these rows too. It stays as it is, but anything else made from it is overwritten."""
        current, history = ([*map(copy, arms)] for arms in earlier.fillings)
        joined = Joined(
            dropped=earlier.dropped.copy(), in_range=earlier.in_range, fillings=(current, history)
        )
        joined.names.update({name: dict(numbers) for name, numbers in earlier.names.items()})
        # Once there are many, one thread copies the chosen events while this one reads and chooses the next.
        with ThreadPoolExecutor(1, "quantab-join") as copier:
            waiting = deque[Future[None]]()
            for part in parts:
                moving = self._choose(self._selected(part, joined), joined)
                if is_worth_a_thread(joined.in_range - earlier.in_range):
                    waiting.append(copier.submit(moving))
                else:
                    moving()
                if len(waiting) > _BLOCKS_AHEAD:
                    waiting.popleft().result()
            for job in waiting:
                job.result()
        joined.current, joined.history = ([arm.piece for arm in arms] for arms in joined.fillings)
        return joined

    def follow(self, earlier: "Join", joined: Joined, change: Change, parts: Iterable[Columns]) -> Joined:
        """Turn what `earlier` made of these rows into what this would, by joining only the moved users'.

        The two may differ only in their cohorts. `joined` is used up.
        """
        found = []
        for part in parts if change.moved.any() else ():
            moved = change.moved.take(getattr(part, self.id_field) - self.cohort.base, mode="clip")
            if moved.any() and len(own := self._selected(part.take(np.flatnonzero(moved)), Joined())):
                found.append(own)
        rows = [concatenate(found)] if found else []
        undone = earlier.add(earlier.begin(sum(map(len, rows))), rows)
        joined.dropped.subtract(undone.dropped)
        joined.in_range -= undone.in_range

        def renumber(arm: int) -> None:
            for arms in joined.fillings:
                arms[arm].renumber(change.codes[arm])

        for_each(renumber, len(change.codes), joined.in_range)
        return self.add(joined, rows)

    def settle(self, joined: Joined) -> None:
        """Prepare a join of ours for being added to many times."""
        for arm, size in zip(joined.fillings[0], self.cohort.exposed.users.values(), strict=True):
            arm.settle(size)

    def _selected(self, part: Columns, joined: Joined) -> Columns:
        keep = part.times >= self.start
        if self.span.end < NEVER:
            keep &= part.times < self.span.end
        joined.in_range += int(np.count_nonzero(keep))
        if self.metric.where:
            keep &= matching(part, self.metric.where)
        return part if keep.all() else part.take(np.flatnonzero(keep))

    def _choose(self, part: Columns, joined: Joined) -> Callable[[], None]:
        """Find the events that count and those that are history, and give the work of copying them."""
        if not len(part):
            return lambda: None
        current, history = joined.fillings
        cohort, keys = self.cohort, getattr(part, self.id_field)
        places = keys - cohort.base
        arms = cohort.arms.take(places, mode="clip")
        opens = cohort.opens.take(places, mode="clip")
        counts = part.times >= opens
        chosen = [(counts, current)]
        if not counts.all():
            early = self._tally(keys, arms, counts, joined.dropped)
            if early and self.with_history:
                until = cohort.untouched.take(places, mode="clip")
                chosen.append(((part.times < until - GAP_US) & (part.times >= until - HISTORY_US), history))
        if self.span.pauses:
            paused = counts & self.span.paused(part.times)
            joined.dropped["paused"] += int(np.count_nonzero(paused))
            counts &= ~paused
        if self.metric.window:
            late = counts & (part.times >= opens + (cohort.lookback_us + duration_us(self.metric.window)))
            joined.dropped["after_window"] += int(np.count_nonzero(late))
            counts &= ~late
        values = with_failures(part.amounts, self.metric)
        labels = {
            name: column.renumbered(joined.names[name], NOT_SET) for name, column in part.labels.items()
        }
        moves = [
            (into, rows)
            for marks, destinations in chosen
            for arm, into in enumerate(destinations)
            if len(rows := np.flatnonzero(marks & (arms == arm)))
        ]

        def move() -> None:
            for into, rows in moves:
                new = into.extend(len(rows), {name: own.dtype for name, own in labels.items()})
                # Only with a `mode` does `take` write straight into `out`.
                cohort.codes.take(places.take(rows), out=new.users, mode="clip")
                values.take(rows, out=new.values, mode="clip")
                part.times.take(rows, out=new.times, mode="clip")
                for name, own in labels.items():
                    own.take(rows, out=new.labels[name], mode="clip")

        return move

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
