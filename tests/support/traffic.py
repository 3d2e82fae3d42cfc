"""Page loads over time, from users who return."""

from dataclasses import dataclass

import numpy as np

from quantab_platform import Sample, compare

DAY_US = 86_400_000_000


@dataclass(frozen=True)
class Traffic:
    """Each user visits at a rate of their own, with a speed of their own.

    With `stay_days`, users come and go, `users` of them being around at any time. Otherwise all stay.
    """

    users: int = 3000
    visits_a_day: float = 0.3
    stay_days: float | None = None
    step: float = 0.0

    def draw(self, days, rng):
        """Each event's user, time in days and unrounded value, by user."""
        start, end = np.zeros(self.users), np.full(self.users, float(days))
        if self.stay_days:
            start = np.append(start, rng.uniform(0, days, rng.poisson(self.users * days / self.stay_days)))
            end = np.minimum(start + rng.exponential(self.stay_days, len(start)), days)
        rates = rng.exponential(self.visits_a_day, len(start))
        users = np.repeat(np.arange(len(start), dtype=np.int32), rng.poisson(rates * (end - start)))
        deviations = rng.normal(0, 0.55, len(start))[users] + rng.normal(0, 0.45, len(users))
        return users, start[users] + (end - start)[users] * rng.random(len(users)), 1400 * np.exp(deviations)

    def rounded(self, values):
        return np.round(values / self.step) * self.step if self.step else values

    def history(self, days, rng):
        users, times, values = self.draw(days, rng)
        return users, (times * DAY_US).astype(np.int64), self.rounded(values)

    def experiment(self, plan, horizon, rng):
        """Run a test as planned, with the effect that it was planned for."""
        design = getattr(plan, horizon)
        users, _, values = self.draw(design.days, rng)
        entered, treated = (rng.random((2, users.max() + 1)) < [[plan.coverage], [plan.split]])[:, users]
        values = self.rounded(values * (1 + design.relative * treated))
        arms = (Sample(users[rows], values[rows]) for rows in (entered & ~treated, entered & treated))
        return compare(*arms, plan.statistic, horizon=horizon)
