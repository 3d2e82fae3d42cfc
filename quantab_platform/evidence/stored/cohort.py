"""From stored exposures to the users who count: each one's variant and time of entry."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.times import duration_us, to_us
from quantab_platform.evidence.protocol import MAX_UNKNOWN_VARIANTS, Exposed, bucketed
from quantab_platform.stats.reduce import user_codes
from quantab_platform.store.blocks.encoding import Columns, Integers, concatenate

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


def read_cohort(parts: Iterable[Columns], experiment: Experiment, window: Window) -> Cohort:
    field, names = id_field(experiment), experiment.variant_names
    inside, earlier, exposed = _sift(parts, experiment, Span.of(window))
    if not inside:
        never, unexposed = np.array([NEVER]), np.array([len(names) + 1], np.uint16)
        return Cohort(
            exposed=exposed, base=0, arms=unexposed, codes=np.zeros(1, np.int32), opens=never, untouched=never
        )

    rows = concatenate(inside)
    inside.clear()
    base = int(getattr(rows, field).min()) - 1
    places, variant = getattr(rows, field) - base, rows.labels["variant"]
    arms, multiple = _assign(places, variant.codes, variant.names, names)
    entry = np.full(len(arms), NEVER)
    np.minimum.at(entry, places, rows.times)
    first_us, newest_us = int(rows.times.min()), int(rows.times.max())

    codes, entered = np.zeros(len(arms), np.int32), []
    for arm in range(len(names)):
        members = np.flatnonzero(arms == arm)
        codes[members] = np.arange(len(members), dtype=np.int32)
        entered.append(entry.take(members))
    starts, entries, opened_us = bucketed(partial(_tally, entered), first_us, newest_us)
    exposed = replace(
        exposed,
        users=dict(zip(names, entries.sum(axis=0).tolist(), strict=True)),
        entries=entries.tolist(),
        entry_starts_us=starts.tolist(),
        opened_us=opened_us,
        multiple=multiple,
        unknown=_unknown(places, variant.codes, variant.names, names),
        first_us=first_us,
        newest_us=newest_us,
    )
    entry[arms == len(names)] = NEVER
    lookback_us = duration_us(experiment.lookback)
    entry -= lookback_us
    untouched = entry.copy() if earlier else entry
    for part in earlier:
        np.minimum.at(
            untouched, np.clip(getattr(part, field) - base, 0, len(arms) - 1), part.times - lookback_us
        )
    return Cohort(
        exposed=exposed,
        base=base,
        arms=arms,
        codes=codes,
        opens=entry,
        untouched=untouched,
        lookback_us=lookback_us,
    )


def _tally(entered: list[Integers], width: int) -> tuple[Integers, Integers]:
    """Count each arm's times of entry in buckets of this width."""
    buckets = user_codes.encode(np.concatenate(entered) // width)
    numbers = user_codes.listed(buckets.labels)
    arms = np.split(buckets.codes, np.cumsum([len(times) for times in entered[:-1]]))
    table = np.stack([np.bincount(codes, minlength=len(numbers)) for codes in arms], axis=1)
    order = np.argsort(numbers)
    order = order[table[order].any(axis=1)]
    return numbers[order] * width, table[order]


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
    places: Integers, codes: NDArray[np.integer], seen: list[str | None], names: tuple[str, ...]
) -> tuple[NDArray[np.uint16], int]:
    """Each place's arm, and the number of users who saw several variants."""
    excluded, size = len(names), int(places.max()) + 2
    # One of each user's variants lands here; any row that disagrees with it shows a second one.
    chosen = np.full(size, len(seen), np.min_scalar_type(len(seen)))
    chosen[places] = codes
    several = np.unique(places[chosen.take(places) != codes])
    arm_of = [names.index(name) if name in names else excluded for name in seen]
    arms = np.array([*arm_of, excluded + 1], np.uint16).take(chosen)
    arms[several] = excluded
    return arms, len(several)


def _unknown(
    places: Integers, codes: NDArray[np.integer], seen: list[str | None], names: tuple[str, ...]
) -> dict[str, int]:
    undeclared = np.array([name not in names for name in seen])
    if not undeclared.any():
        return {}
    rows = np.flatnonzero(undeclared.take(codes))
    users = np.bincount(np.unique(places[rows] * len(seen) + codes[rows]) % len(seen), minlength=len(seen))
    ranked = sorted((-int(users[code]), str(seen[code])) for code in np.flatnonzero(users))
    return {name: -count for count, name in ranked[:MAX_UNKNOWN_VARIANTS]}
