"""Simulated page loads with a known truth, for demos, tests and calibration.

The defaults are the setting in which the formula for independent events fires in about 30% of A/A tests:
each user has a persistent speed of their own, and a geometric number of pageviews with noise on each.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.protocol import Floats, Ints, Pair
from quantab_platform.stats.sample import History, Sample

Seed = int | np.random.Generator


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Load time in ms is median · exp(aᵢ + eᵢⱼ), with a normal aᵢ for each user and eᵢⱼ for each event.

    Attributes:
        users: Users in control, and in treatment unless `treatment_users` is given.
        events_per_user: The mean of the geometric number of events, which is at least 1.
        pareto: If set, events per user follow a Pareto law of this shape instead; 1.2 is very uneven.
        effect: Treatment's values are multiplied by 1 + effect...
        shift: ...and then have this added.
        spread: Multiplies treatment's log-scale deviations, which leaves its median alone.
        tail: Stretches the part of treatment's values above control's `tail_from` quantile by 1 + tail.
        step: If positive, values are rounded to multiples of it...
        rounded_users: ...for this share of the users.
        history_events: Mean events a user from before the experiment, in proportion to their activity.
        history_persistence: The correlation of a user's speed before with their speed now.
    """

    users: int = 6000
    treatment_users: int | None = None
    events_per_user: float = 4.46
    pareto: float | None = None
    median: float = 1400.0
    user_sigma: float = 0.55
    event_sigma: float = 0.45
    effect: float = 0.0
    shift: float = 0.0
    spread: float = 1.0
    tail: float = 0.0
    tail_from: float = 0.8
    step: float = 0.0
    rounded_users: float = 1.0
    history_events: float = 0.0
    history_persistence: float = 1.0

    def draw(self, seed: Seed) -> Pair[Sample]:
        """Draw control and treatment. Ids are integers from 0, control's first, and rows are by user."""
        rng = np.random.default_rng(seed)
        treated = self.users if self.treatment_users is None else self.treatment_users
        return self._arm(rng, 0, self.users, False), self._arm(rng, self.users, treated, True)

    def quantiles(self, level: float) -> Pair[float]:
        """Give control's and treatment's true quantiles, before any rounding."""
        deviation = np.array(self._deviation(level))
        return float(self.median * np.exp(deviation)), float(self._treated(deviation))

    def difference(self, level: float) -> float:
        control, treatment = self.quantiles(level)
        return treatment - control

    def _deviation(self, level: float) -> float:
        return NormalDist().inv_cdf(level) * math.hypot(self.user_sigma, self.event_sigma)

    def _treated(self, deviations: Floats) -> Floats:
        values = self.median * np.exp(deviations * self.spread)
        if self.tail:
            knee = self.median * math.exp(self._deviation(self.tail_from))
            values = values + self.tail * np.maximum(values - knee, 0)
        return values * (1 + self.effect) + self.shift

    def _activity(self, rng: np.random.Generator, users: int) -> Ints:
        if self.pareto is None:
            return rng.geometric(1 / self.events_per_user, users)
        # The limit keeps one draw from exhausting memory, and still lets a user outweigh all the others.
        return np.minimum(rng.pareto(self.pareto, users) + 1, 20 * users).astype(np.int64)

    def _arm(self, rng: np.random.Generator, first_id: int, users: int, treated: bool) -> Sample:
        activity = self._activity(rng, users)
        speeds = rng.normal(0, self.user_sigma, users)
        owners = np.repeat(np.arange(users), activity)
        deviations = speeds[owners] + rng.normal(0, self.event_sigma, len(owners))
        values = self._treated(deviations) if treated else self.median * np.exp(deviations)
        rounds = rng.random(users) < self.rounded_users
        history = None
        if self.history_events and users:
            kept = self.history_persistence
            before = kept * speeds + math.sqrt(1 - kept**2) * rng.normal(0, self.user_sigma, users)
            counts = rng.poisson(self.history_events * activity / activity.mean())
            past = np.repeat(np.arange(users), counts)
            old = self.median * np.exp(before[past] + rng.normal(0, self.event_sigma, len(past)))
            history = History(past + first_id, self._round(old, rounds[past]))
        return Sample(owners + first_id, self._round(values, rounds[owners]), history=history)

    def _round(self, values: Floats, rounds: NDArray[np.bool_]) -> Floats:
        return np.where(rounds, np.round(values / self.step) * self.step, values) if self.step else values
