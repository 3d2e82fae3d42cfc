"""Running a method on a warehouse, in few statements and on one state of its tables.

A method asks many small questions, each of which depends on the answers before it. Asking the warehouse each
one would cost a scan apiece, and a growing table would answer each from different rows. So the method is
first rehearsed on guesses from the sketch, to learn which values it cares about. One statement fetches bands
around those, and the method runs again. Its result stands only if the latest statement answered everything.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeVar

import numpy as np
import sqlalchemy as sa

from quantab_platform.errors import StoreUnavailableError
from quantab_platform.evidence.warehouse.band import Band, Range, Stretch
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.evidence.warehouse.sketch import Histogram, Sketch, read_sketch
from quantab_platform.evidence.warehouse.snapshot import BandPlan, Recipe, Snapshot, read_snapshot
from quantab_platform.stats.reduce.protocol import Activity, Sums

T = TypeVar("T")

_MAX_RUNS = 20


class Reading:
    """What is known of one set of events, and what the method's current run has asked about them.

    `rows(True)` must include history, which `rows(False)` may spare the warehouse. `users` are those
    exposed, by arm.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        rows: Callable[[bool], sa.Subquery],
        users: Sequence[int],
        fate: Fate = Fate.COUNTED,
        sketch: Sketch | None = None,
    ) -> None:
        self.warehouse, self.rows, self.users, self._fate = warehouse, rows, users, fate
        self.sketch = sketch or read_sketch(warehouse, rows(True), sum(users))
        self.snapshot: Snapshot | None = None
        self.missed = False
        self._needs: defaultdict[int, list[Range]] = defaultdict(list)
        self._recipes: list[Recipe] = []
        self._stretches: dict[tuple[tuple[int, ...], bool], list[Stretch]] = {}
        self._may_sketch = False

    def forget_questions(self) -> None:
        self.missed, self._recipes = False, []
        self._needs.clear()

    def histogram(self, arm: int) -> Histogram:
        return self.sketch.histograms[self._fate, arm]

    def activity(self, arm: int) -> Activity:
        if self.snapshot is not None:
            return self.snapshot.arms[arm].activity
        self.missed = True
        # Most events belong to users who are busier than the average. Too high a guess only widens the bands.
        events = self.histogram(arm).events
        size = max(2, math.ceil(3 * events / max(self.users[arm], 1)) - 2)
        return Activity(np.array([1, size]), np.array([events % size, events // size]))

    def held(self, arm: int, low: float, high: float) -> Band | None:
        return next((band for band in self._bands(arm) if band.covers(low, high)), None)

    def band(self, arm: int, low: float, high: float) -> Band:
        """The band that holds a range, or else a guess."""
        self._needs[arm].append((low, high))
        band = self.held(arm, low, high)
        self.missed |= band is None
        return band or self.histogram(arm).band

    def quantile(self, arms: tuple[int, ...], level: float, step: float) -> float:
        """The quantile of some arms' events together."""
        for exact in (True, False):
            self.missed |= not exact
            for stretch in self._stretches_of(arms, exact):
                if found := stretch.quantile(level, step):
                    quantile, needed = found
                    for arm in arms:
                        self._needs[arm].append(needed)
                    return quantile
        # The arms were empty when the sketch was made.
        for arm in arms:
            self._needs[arm].append((-math.inf, math.inf))
        return 0.0

    def sums(self, arm: int, threshold: float, level: float, step: float) -> Sums:
        """An arm's sums of residuals at a threshold. A guess has no covariates."""
        band = self.band(arm, threshold - step / 2, threshold + step / 2)
        if band is not self.histogram(arm).band:
            return band.sums(threshold, level, step)
        activity, share = self.activity(arm), band.share(threshold, step)
        noise = self._design_effect(arm, threshold) * activity.events * share * (1 - share)
        offset = share - level
        return Sums(offset * activity.events, noise + offset**2 * activity.squares, offset * activity.squares)

    def having(self, recipe: Recipe) -> Snapshot | None:
        """The snapshot, if it has these covariates."""
        if recipe not in self._recipes:
            self._recipes.append(recipe)
        if self.snapshot is not None and recipe in self.snapshot.plan.recipes:
            return self.snapshot
        self.missed = True
        return None

    def catch_up(self, widening: float = 1.0) -> None:
        """Fetch what the last run asked about; or sketch again, if the table has outgrown the sketch."""
        arms = range(len(self.users))
        if self._may_sketch and any(map(self._outgrown, arms)):
            self.sketch = read_sketch(self.warehouse, self.rows(True), sum(self.users))
            self._may_sketch = False
        else:
            bands = {
                arm: self.histogram(arm).place(needs, self._cluster(arm), widening)
                for arm, needs in self._needs.items()
            }
            plan = BandPlan(self._fate, [self.histogram(arm).median for arm in arms], bands, self._recipes)
            rows = self.rows(bool(self._recipes) or self._fate is Fate.HISTORY)
            self.snapshot = read_snapshot(self.warehouse, rows, plan)
            self._may_sketch = True
        self._stretches.clear()

    def _outgrown(self, arm: int) -> bool:
        histogram = self.histogram(arm)
        return abs(self.activity(arm).events - histogram.events) > histogram.error(0.5, self._cluster(arm))

    def _cluster(self, arm: int) -> float:
        activity = self.activity(arm)
        return max(1.0, activity.squares / max(activity.events, 1))

    def _bands(self, arm: int) -> list[Band]:
        return self.snapshot.arms[arm].bands if self.snapshot else []

    def _stretches_of(self, arms: tuple[int, ...], exact: bool) -> list[Stretch]:
        if (arms, exact) not in self._stretches:
            choices = [self._bands(arm) if exact else [self.histogram(arm).band] for arm in arms]
            self._stretches[arms, exact] = [
                Stretch.of(bands)
                for bands in product(*choices)
                if max(band.low for band in bands) <= min(band.high for band in bands)
            ]
        return self._stretches[arms, exact]

    def _design_effect(self, arm: int, threshold: float) -> float:
        """A guess at the design effect: the nearest band's, or halfway between its least and its most."""
        edges = [(min(max(threshold, band.low), band.high), band) for band in self._bands(arm)]
        for edge, band in sorted(edges, key=lambda pair: abs(pair[0] - threshold)):
            if 0 < (share := band.share(edge)) < 1:
                return float(band.sums(edge, share, 0.0).squares) / (band.events * share * (1 - share))
        return (1 + self._cluster(arm)) / 2


def settle(readings: Sequence[Reading], run: Callable[[], T]) -> T:
    """The result of the first run that needed no guess. A reading may depend on those listed before it."""
    misses: defaultdict[Reading, int] = defaultdict(int)
    for _ in range(_MAX_RUNS):
        for reading in readings:
            reading.forget_questions()
        try:
            result = run()
        except Exception:
            # Guesses need not agree with each other, so they can trip a sound method.
            if not any(reading.missed for reading in readings):
                raise
        behind = next((reading for reading in readings if reading.missed), None)
        if behind is None:
            return result
        # A second miss is usual. More mean that the table moves, or that a few users hold much of it.
        behind.catch_up(2.0 ** max(misses[behind] - 1, 0))
        misses[behind] += 1
    raise StoreUnavailableError(
        f"The source {readings[0].warehouse.source.name!r} changed too much between queries "
        "to be read exactly. Try again when its load has finished."
    )
