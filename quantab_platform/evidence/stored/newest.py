"""The newest events of an experiment, joined without reading its older exposures again."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.evidence.protocol import Exposed
from quantab_platform.evidence.stored.cohort import Cohort, Span, id_field, read_cohort
from quantab_platform.evidence.stored.events import StoredEvents
from quantab_platform.evidence.stored.joining import Join
from quantab_platform.stats.reduce import user_codes
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Integers, Labels, concatenate
from quantab_platform.store.cache import Cache
from quantab_platform.store.events import streams


@dataclass(frozen=True)
class Roster:
    """A cohort in about a byte a user: each one's arm, and the `entries` of the `latest` to enter, by key.

    `arms` has twice the cohort's, plus one for the latest.
    """

    exposed: Exposed
    base: int
    arms: NDArray[np.unsignedinteger]
    latest: Integers
    entries: Integers

    @classmethod
    def of(cls, cohort: Cohort, since_us: int) -> Self:
        """Those who entered before `since_us` are only known to have done so."""
        variants = len(cohort.exposed.users)
        places = np.flatnonzero((cohort.opens >= since_us - cohort.lookback_us) & (cohort.arms < variants))
        arms = 2 * cohort.arms.astype(np.min_scalar_type(2 * variants + 3))
        arms[places] += 1
        return cls(
            cohort.exposed, cohort.base, arms, places + cohort.base, cohort.opens[places] + cohort.lookback_us
        )

    @property
    def bytes(self) -> int:
        return self.arms.nbytes + self.latest.nbytes + self.entries.nbytes

    def exposures(self, keys: Integers) -> Columns:
        """An exposure for each of these users who has entered, under their place among `keys`, from 1."""
        names = [*self.exposed.users, None]
        arms = self.arms.take(keys - self.base, mode="clip")
        known = np.flatnonzero(arms < 2 * len(names))
        keys, arms = keys.take(known), arms.take(known)
        times = np.full(len(known), self.exposed.first_us or 0)
        late = np.flatnonzero(arms & 1 == 1)
        # The search is several times quicker in order.
        late = late.take(keys.take(late).argsort())
        times[late] = self.entries.take(self.latest.searchsorted(keys.take(late)))
        return Columns(times=times, users=known + 1, labels={"variant": Labels(names, arms >> 1)})


def read_newest(
    connection: sa.Connection,
    cache: Cache,
    experiment: Experiment,
    roster: Roster,
    metric: Metric,
    start_us: int,
    now_us: int,
) -> StoredEvents:
    """A metric's events from `start_us` on, without history. Its cohort has only the users of that time."""
    field, window = id_field(experiment), experiment.window()

    def read(kind: Kind, name: str, fields: list[str]) -> Columns:
        stream = streams.find(connection, kind, name)
        listed = blocks.overlapping(connection, stream.id, start_us, None) if stream else []
        kept = [
            part.take(np.flatnonzero((part.times >= start_us) & (getattr(part, field) != 0)))
            for part in blocks.standing(connection, listed, [field, "times", *fields], cache)
        ]
        return concatenate(kept) if kept else Columns(times=np.empty(0, np.int64))

    events = read(
        "events", metric.stream, ["amounts", *(["labels"] if metric.where or metric.within else [])]
    )
    exposures = read("exposures", experiment.key, ["labels"])
    # Numbering these few users afresh keeps every table as small as they are.
    users = user_codes.encode(np.concatenate([getattr(events, field), getattr(exposures, field)]))
    own, entering = np.split(users.codes.astype(np.int64) + 1, [len(events)])
    earlier = roster.exposures(user_codes.listed(users.labels))
    parts = [earlier, Columns(times=exposures.times, users=entering, labels=exposures.labels)]
    cohort = read_cohort(filter(len, parts), replace(experiment, id_column="user_id"), window)
    join = Join(
        cohort=cohort,
        span=Span.of(window),
        start=start_us,
        id_field="users",
        metric=metric.of_events,
        with_history=False,
    )
    return StoredEvents(
        cohort, join.add(join.begin(len(events)), [replace(events, users=own)]), metric, now_us
    )
