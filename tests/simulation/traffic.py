"""Experiments that run through a real store and monitor, one look for each hour of a simulated clock."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from quantab_platform import Platform
from quantab_platform.client.assignment import Split
from quantab_platform.domain.times import to_us
from quantab_platform.stats.scenario import Scenario
from tests.support.data import START, Clock, add_events, add_exposures

LOOKS = 100
HOUR = timedelta(hours=1)
HOUR_US = 3_600_000_000
VARIANTS = ("control", "treatment")
# The coverage from each of these hours on.
RAMP = {0: 0.02, 20: 0.1, 40: 0.5, 60: 1.0}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Users first come within `arrival` hours, and then return at random until the end."""

    name: str
    users: int = 3000
    arrival: int = LOOKS
    ramp: bool = False
    effect: float = 0.0
    tolerance: str = "0%"


@dataclass(frozen=True)
class Ending:
    """`look` is the first that breached, if any did, and `users` and `events` are both arms' at the last."""

    look: int | None
    users: int
    events: int
    other_alerts: tuple[str, ...]


class Traffic:
    """One product's page loads. Each user has a speed of their own, and everyone is slower at busy hours."""

    def __init__(self, key, setting, rng):
        self.key, self.setting = key, setting
        shape = Scenario()
        visits = rng.geometric(1 / shape.events_per_user, setting.users)
        first = rng.uniform(0, setting.arrival, setting.users)
        users = np.repeat(np.arange(setting.users), visits)
        hours = rng.uniform(first[users], LOOKS)
        hours[np.cumsum(visits) - visits] = first
        speeds = rng.normal(0, shape.user_sigma, setting.users)
        load = 0.15 * np.sin(2 * np.pi * hours / 24) + 0.3 * hours / LOOKS
        values = shape.median * np.exp(speeds[users] + load + rng.normal(0, shape.event_sigma, len(users)))
        order = np.argsort(hours)
        self.users, self.hours, self.values = users[order], hours[order], values[order]
        self.variants = {}
        self.coverage = RAMP[0] if setting.ramp else 1.0

    def register(self, platform):
        platform.metrics.add(self.key, unit="ms")
        platform.experiments.create(
            self.key,
            dict.fromkeys(VARIANTS, 50),
            start=START,
            coverage=self.coverage,
            schedules={"analysis": "off", "aa": "off"},
        )
        platform.guardrails.add(self.key, f"{self.key}:p90", self.setting.tolerance, on_breach="stop")

    def send(self, platform, hour):
        """Users outside the coverage send events too, so they enter later with a history."""
        if self.setting.ramp and hour in RAMP:
            self.coverage = RAMP[hour]
            platform.experiments.ramp(self.key, self.coverage)
        part = slice(*np.searchsorted(self.hours, [hour, hour + 1]))
        users = [f"{self.key}/{user}" for user in self.users[part]]
        times = to_us(START) + (self.hours[part] * HOUR_US).astype(np.int64)
        split = Split(
            key=self.key, variants=VARIANTS, weights=(0.5, 0.5), coverage=self.coverage, id="", phase=1
        )
        entering = []
        for user, time in zip(users, times.tolist(), strict=True):
            if user not in self.variants and (variant := split.choose(user)):
                self.variants[user] = variant
                entering.append((user, variant, time))
        if entering:
            add_exposures(platform.store, self.key, *map(list, zip(*entering, strict=True)))
        treated = np.array([self.variants.get(user) == "treatment" for user in users])
        values = self.values[part] * (1 + self.setting.effect * treated)
        add_events(platform.store, self.key, users, values, times)


def run(database_url, setting, seeds):
    """Run one experiment for each seed, side by side in an empty store, and say how each ended."""
    clock = Clock(START)
    with Platform(database_url, clock=clock) as platform:
        everyone = [Traffic(f"run{seed}", setting, np.random.default_rng(seed)) for seed in seeds]
        for traffic in everyone:
            traffic.register(platform)
        running, breached = list(everyone), {}
        for hour in range(LOOKS):
            for traffic in running:
                traffic.send(platform, hour)
            clock.advance(HOUR)
            done = platform.monitor.run_once()
            looked = {run.job.experiment for run in done.runs if run.status != "failed"}
            assert looked >= {traffic.key for traffic in running}, done.runs
            breached |= {
                each.experiment: hour + 1 for each in done.alerts if each.kind == "guardrail-breached"
            }
            running = [traffic for traffic in running if traffic.key not in breached]
            if not running:
                break
        return [_ending(platform, traffic.key, breached.get(traffic.key)) for traffic in everyone]


def _ending(platform, key, look):
    (standing,) = platform.check(key).analysis.standings
    arms = (standing.result.control, standing.result.treatment)
    others = tuple(alert.title for alert in platform.alerts.list(key) if alert.kind != "guardrail-breached")
    return Ending(look, sum(arm.users for arm in arms), sum(arm.events for arm in arms), others)
