"""From stored exposures to the users who count: each one's variant and time of entry."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.times import duration_us, to_us
from quantab_platform.evidence.protocol import MAX_UNKNOWN_VARIANTS, Exposed, bucketed
from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.passes import for_each, side_by_side
from quantab_platform.store.blocks.encoding import Columns, Integers

NEVER = 2**62


@dataclass(frozen=True)
class Span:
    """A window in microseconds. An open side is ±NEVER."""

    start: int
    end: int
    pauses: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, window: Window) -> Self:
        start, end = (
            to_us(window.start) if window.start else -NEVER,
            to_us(window.end) if window.end else NEVER,
        )
        return cls(start, end, tuple((to_us(pause.start), to_us(pause.end)) for pause in window.pauses))

    def paused(self, times: Integers) -> NDArray[np.bool_]:
        inside = np.zeros(len(times), bool)
        for start, end in self.pauses:
            inside |= (times >= start) & (times < end)
        return inside


def id_field(experiment: Experiment) -> str:
    """The column of a block that holds the id which the experiment randomizes."""
    return "users" if experiment.id_column == "user_id" else "anonymous"


class Change(NamedTuple):
    """A table of the users whose arm or entry `moved`. By arm, each old code's new one, or -1 for those."""

    moved: NDArray[np.bool_]
    codes: list[NDArray[np.int32]]


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """Who is in the experiment, as tables by `key - base`, whose ends stand for every key beyond them.

    Attributes:
        arms: The variant's position; one past the last if excluded, and two past if never exposed.
        codes: The user's number within their arm.
        opens: The time from which the user's events count: their entry less the lookback.
        untouched: The same for their first exposure ever. An earlier phase's events are no fair history.
    """

    exposed: Exposed
    base: int
    arms: NDArray[np.uint16]
    codes: NDArray[np.int32]
    opens: Integers
    untouched: Integers
    lookback_us: int = 0

    @property
    def bytes(self) -> int:
        return sum(table.nbytes for table in (self.arms, self.codes, self.opens, self.untouched))

    def since(self, earlier: "Cohort") -> Change | None:
        """How it differs from another of the same variants, unless that has keys beyond its own."""
        start = earlier.base - self.base
        shared = slice(start, start + len(earlier.arms))
        if start < 0 or shared.stop > len(self.arms):
            return None
        variants = len(self.exposed.users)
        moved = self.arms <= variants
        retimed = (self.opens[shared] != earlier.opens) | (self.untouched[shared] != earlier.untouched)
        moved[shared] = (self.arms[shared] != earlier.arms) | (retimed & (earlier.arms < variants))
        codes = np.where(moved[shared], -1, self.codes[shared])
        return Change(moved, [codes.compress(earlier.arms == arm) for arm in range(variants)])


def read_cohort(parts: Iterable[Columns], experiment: Experiment, window: Window) -> Cohort:
    field, names = id_field(experiment), experiment.variant_names
    inside, earlier, exposed = _sift(parts, experiment, Span.of(window))
    if not inside:
        never, unexposed = np.array([NEVER]), np.array([len(names) + 1], np.uint16)
        return Cohort(
            exposed=exposed, base=0, arms=unexposed, codes=np.zeros(1, np.int32), opens=never, untouched=never
        )

    first_us, newest_us = _extremes(inside, "times")
    least, greatest = _extremes(inside, field)
    base, size, rows = least - 1, greatest - least + 3, sum(map(len, inside))
    assigned, entry = side_by_side(
        lambda: _assign(inside, field, base, size, names),
        lambda: _earliest(inside, field, base, np.full(size, NEVER)),
        rows,
    )
    arms, multiple, unknown = assigned
    inside.clear()
    codes = np.zeros(size, np.int32)

    def number(arm: int) -> Integers:
        members = np.flatnonzero(arms == arm)
        codes[members] = np.arange(len(members), dtype=np.int32)
        return entry.take(members)

    entered = for_each(number, len(names), rows)
    starts, entries, opened_us = bucketed(partial(_tally, entered), first_us, newest_us)
    exposed = replace(
        exposed,
        users=dict(zip(names, entries.sum(axis=0).tolist(), strict=True)),
        entries=entries.tolist(),
        entry_starts_us=starts.tolist(),
        opened_us=opened_us,
        multiple=multiple,
        unknown=unknown,
        first_us=first_us,
        newest_us=newest_us,
    )
    entry[arms == len(names)] = NEVER
    lookback_us = duration_us(experiment.lookback)
    untouched = _earliest(earlier, field, base, entry.copy()) - lookback_us if earlier else entry
    entry -= lookback_us
    return Cohort(
        exposed=exposed,
        base=base,
        arms=arms,
        codes=codes,
        opens=entry,
        untouched=untouched,
        lookback_us=lookback_us,
    )


def _extremes(parts: list[Columns], field: str) -> tuple[int, int]:
    columns = [getattr(part, field) for part in parts]
    return min(int(column.min()) for column in columns), max(int(column.max()) for column in columns)


def _earliest(parts: list[Columns], field: str, base: int, table: Integers) -> Integers:
    """Lower each user's time in the table to that of their first row."""
    for part in parts:
        np.minimum.at(table, (getattr(part, field) - base).clip(0, len(table) - 1), part.times)
    return table


def _tally(entered: list[Integers], width: int) -> tuple[Integers, Integers]:
    """Count each arm's times of entry in buckets of this width."""

    def count(arm: int) -> tuple[Integers, Integers]:
        buckets = user_codes.encode(entered[arm] // width)
        counts = np.bincount(buckets.codes, minlength=len(buckets.labels))
        return user_codes.listed(buckets.labels)[counts > 0], counts[counts > 0]

    arms = for_each(count, len(entered), sum(map(len, entered)))
    numbers = np.unique(np.concatenate([own for own, _ in arms]))
    table = np.zeros((len(numbers), len(arms)), np.int64)
    for arm, (own, counts) in enumerate(arms):
        table[numbers.searchsorted(own), arm] = counts
    return numbers * width, table


def _sift(
    parts: Iterable[Columns], experiment: Experiment, span: Span
) -> tuple[list[Columns], list[Columns], Exposed]:
    """The exposures that count, those from before the window or in a pause, and a tally of strays."""
    inside, earlier, late, missing_id = [], [], [np.empty(0, np.int64)], 0
    for part in parts:
        if experiment.rolled_back_at:
            variant = part.labels["variant"]
            treated = np.array([name != experiment.control for name in variant.names]).take(variant.codes)
            late.append(part.times[treated & (part.times >= to_us(experiment.rolled_back_at))])
        in_window = (part.times >= span.start) & (part.times < span.end) & ~span.paused(part.times)
        has_id = getattr(part, id_field(experiment)) != 0
        counts = in_window & has_id
        if counts.all():
            inside.append(part)
            continue
        missing_id += int(np.count_nonzero(in_window & ~has_id))
        inside.append(part.take(np.flatnonzero(counts)))
        earlier.append(part.take(np.flatnonzero(~in_window & has_id & (part.times < span.end))))
    after_stop = np.concatenate(late)
    strays = Exposed(
        users=dict.fromkeys(experiment.variant_names, 0),
        missing_id=missing_id,
        after_stop=len(after_stop),
        newest_after_stop_us=int(after_stop.max()) if len(after_stop) else None,
    )
    return [part for part in inside if len(part)], [part for part in earlier if len(part)], strays


def _assign(
    inside: list[Columns], field: str, base: int, size: int, names: tuple[str, ...]
) -> tuple[NDArray[np.uint16], int, dict[str, int]]:
    """Each place's arm, the number of users who saw several variants, and that of each undeclared one."""
    seen: dict[str | None, int] = {name: arm for arm, name in enumerate(names)}
    parts = [(getattr(part, field) - base, part.labels["variant"].renumbered(seen)) for part in inside]
    # One of each user's variants lands here; any row that disagrees with it shows a second one.
    chosen = np.full(size, len(seen), np.min_scalar_type(len(seen)))
    for own, codes in parts:
        chosen[own] = codes
    several = np.unique(np.concatenate([own[chosen.take(own) != codes] for own, codes in parts]))
    excluded = len(names)
    arms = np.minimum(chosen, excluded).astype(np.uint16) + (chosen == len(seen))
    arms[several] = excluded
    return arms, len(several), _unknown(parts, list(seen), excluded) if len(seen) > excluded else {}


def _unknown(
    parts: list[tuple[Integers, NDArray[np.integer]]], seen: list[str | None], declared: int
) -> dict[str, int]:
    pairs = np.concatenate([(own * len(seen) + codes)[codes >= declared] for own, codes in parts])
    users = np.bincount(np.unique(pairs) % len(seen), minlength=len(seen))
    ranked = sorted((-int(users[code]), str(seen[code])) for code in np.flatnonzero(users))
    return {name: -count for count, name in ranked[:MAX_UNKNOWN_VARIANTS]}
