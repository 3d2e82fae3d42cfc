"""Cells that take whole experiments through the real look, policy and gate, with their events in memory."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from quantab_platform import Platform
from quantab_platform.analysis.context import Context
from quantab_platform.analysis.model import Request
from quantab_platform.analysis.problems import effect
from quantab_platform.domain.experiment import Phase
from quantab_platform.evidence.stored.evidence import StoredEvidence
from quantab_platform.guardrails import gate, recent
from quantab_platform.guardrails.bounds import judge
from quantab_platform.guardrails.look import look_at
from quantab_platform.stats import multiplicity
from quantab_platform.store.blocks.encoding import Columns, Labels
from tests.calibration.study import Cell, Limits
from tests.support.production import PAGES, VARIANTS, VISITS, Production, microseconds, moment

MONTH = 28 * 24
P90 = ("load:p90",)
FIVE = ("load:p50", "load:p75", "load:p90", "load:p95", "load:mean")
AT_MOST = Limits(high=0.05)


class Replay(StoredEvidence):
    """Evidence whose rows come from arrays, as they stood at one time."""

    def __init__(self, rows, *arguments):
        super().__init__(*arguments, None)
        self._rows = rows

    def _exposures(self):
        return self._so_far("exposures")

    def _run(self, join):
        return join.add(join.begin(len(self._rows["events"])), self._so_far("events"))

    def _so_far(self, kind):
        rows = self._rows[kind]
        return [rows.take(np.arange(rows.times.searchsorted(self._now_us)))]


@cache
def registered(measures, tolerance, share):
    platform = Platform("sqlite://")
    platform.metrics.add("load", unit="" if tolerance.endswith("pp") else "ms")
    platform.experiments.create("test", {"control": 1 - share, "treatment": share}, start=moment(0))
    for measure in measures:
        platform.guardrails.add("test", measure, tolerance)
    return platform, platform.experiments.get("test")


class Run:
    """One simulated experiment, which can be looked at at any hour. `phases` are the hours that open one."""

    def __init__(self, seen, measures=P90, tolerance="5%", share=0.5, phases=()):
        self.seen, self.phases = seen, phases
        self.platform, self.experiment = registered(measures, tolerance, share)
        # A user is exposed again in each later phase, by their next event.
        again = np.flatnonzero(seen.hour >= seen.entry[seen.user]) if phases else []
        users, hours = np.r_[np.arange(len(seen.arm)), seen.user[again]], np.r_[seen.entry, seen.hour[again]]
        variants = Labels(VARIANTS.tolist(), seen.arm[users])
        labels = {name: Labels.of(own.tolist()) for name, own in seen.dimensions.items()}
        rows = {
            "exposures": Columns(times=microseconds(hours), users=users + 1, labels={"variant": variants}),
            "events": Columns(
                times=microseconds(seen.hour), users=seen.user + 1, amounts=seen.value, labels=labels
            ),
        }
        self.rows = {kind: own.take(np.argsort(own.times)) for kind, own in rows.items()}

    def context(self, connection, hour):
        opened = (
            Phase(start=moment(at), variants=self.experiment.variants) for at in self.phases if at < hour
        )
        experiment, now = replace(self.experiment, phases=tuple(opened)), moment(hour)
        evidence = Replay(self.rows, connection, experiment, experiment.window(), now)
        return Context(
            connection=connection,
            experiment=experiment,
            window=experiment.window(),
            evidence=evidence,
            request=Request(),
            now=now,
            as_of=None,
        )

    def gate(self, hour):
        with self.platform.store.read() as connection:
            return gate.decide(look_at(self.context(connection, hour)), self.experiment)

    def passes_on_the_whole_alone(self, hour):
        """Release 0.1.0's rule: every upper bound is within the tolerance, with alpha divided among them."""
        with self.platform.store.read() as connection:
            context, guardrails = self.context(connection, hour), self.experiment.guardrails
            options = multiplicity.correct(context.options("anytime"), measures=len(guardrails))
            events = context.evidence.events(self.platform.metrics.get("load"))
            tests = (
                partial(
                    judge, statistic=each.measure.statistic, options=options, tolerance=0.05, relative=True
                )
                for each in guardrails[::-1]
            )
            return all(events.reduce("treatment", test).state == "safe" for test in tests)

    def users_by(self, hour):
        return int((self.seen.entry < hour).sum())


def riskiest_hours(seen, scores, phases):
    """The minutes at which each view comes nearest to a breach, by running sums that ignore the users.

    Looking in full at each of a month's 40,320 minutes would take half an hour a run.
    """
    counted = seen.hour >= seen.entry[seen.user]
    minute, arms = (seen.hour[counted] * 60).astype(int), seen.arm[seen.user[counted]]

    def running(weights):
        return np.array([np.bincount(minute, weights * (arms == arm), MONTH * 60).cumsum() for arm in (0, 1)])

    def z(totals, sizes):
        sizes = np.maximum(sizes, 1)
        return (totals[1] / sizes[1] - totals[0] / sizes[0]) / np.sqrt((1 / sizes).sum(axis=0))

    def peaks(series, parts):
        return [part[series[part].argmax()] for part in parts]

    totals, sizes, everything = running(scores[counted]), running(1), np.arange(MONTH * 60)
    minutes = []
    for start, end in zip([0, *phases], [*phases, MONTH], strict=True):
        first, span = int(start * 60), everything[int(start * 60) : int(end * 60)]
        parts = np.split(span, len(span) // np.array([3] if phases else [27, 9, 3]))[0 if phases else 1 :]
        minutes += peaks(z(totals - totals[:, [first]], sizes - sizes[:, [first]]), parts)
    for length in np.array(recent.LENGTHS_US) // 60_000_000:
        own, events = (sums - np.pad(sums, [(0, 0), (length, 0)])[:, :-length] for sums in (totals, sizes))
        minutes += peaks(z(own, events), np.split(everything, [len(everything) // 4]))
        share = arms.mean()
        shortfall = (share * events.sum(axis=0) - events[1]) / np.sqrt(np.maximum(events.sum(axis=0), 1))
        minutes += peaks(shortfall, [everything]) if length <= 60 else []
    return sorted({(minute + 1) / 60 for minute in minutes} | {MONTH})


def harmless(rng, users=12_000, share=0.5, cycles=True, phases=(), ramp=False, bots=0, errors=False):
    """Treatment's harm is exactly the tolerance, which is the hardest case that must not breach."""
    seen = Production.draw(rng, users, MONTH, share=share, cycles=cycles)
    if ramp:
        coverage = np.array([0.02, 0.1, 0.5, 1])[(seen.entry * 4 // MONTH).astype(int).clip(max=3)]
        seen = replace(seen, entry=np.where(rng.random(users) < coverage, seen.entry, 2 * MONTH))
    seen = seen.failing(rng, (0.001, 0.001)) if errors else seen
    scores = seen.value if errors else 1.0 * (seen.value > np.quantile(seen.value, 0.9))
    hours = riskiest_hours(seen, scores, phases)
    for _ in range(bots):
        start, events = rng.uniform(0, MONTH), int(10 ** rng.uniform(2, 4.5))
        busy = rng.uniform(start, min(start + 10 ** rng.uniform(-1, 2.5), MONTH), events)
        seen = seen.with_bot(rng.integers(2), busy, rng.lognormal(rng.uniform(5, 10), 0.3, events))
        hours += [busy.max() + 1 / 60]
    settings = (("load:mean",), "0pp") if errors else (P90, "5%")
    run = Run(seen if errors else seen.slower(1.05), *settings, share, phases)
    looks = [run.gate(hour).analysis for hour in hours]
    breached = {each.view for look in looks for each in look.standings if each.state == "breached"}
    alerted = any(effect(code).alert for look in looks for code in look.health.codes)
    yield settings[0][0][5:], "breached or alerted", bool(breached) or alerted
    yield settings[0][0][5:], "by a recent window", "recent" in breached


def growing(run, hours, first_users=400):
    """The hours by which the users have grown by a tenth each time."""
    entries = np.sort(run.seen.entry)
    counts = first_users * 1.1 ** np.arange(100)
    return [hour for hour in entries[counts[counts < len(entries)].astype(int)] if hour < hours]


def harmful(spoil, history, rng):
    run = Run(spoil(Production.draw(rng, 25_000, 168, history=history), rng))
    decisions = (run.gate(hour).decision for hour in growing(run, 168))
    yield "p90", "ever passed", next((each for each in decisions if each != "undecided"), None) == "pass"


def treated_history(seen, rng):
    return seen.slower(1.1, seen.arm[seen.user] == 1)


def hidden_by_bots(seen, rng):
    seen = seen.slower(1.1)
    for number in range(10):
        seen = seen.with_bot(number % 2, rng.uniform(0, 168, 2000), rng.lognormal(8.5, 0.3, 2000))
    return seen


def users_to_pass(measures, history, rng):
    run = Run(Production.draw(rng, 60_000, 336, history=history), measures)
    hours = [*growing(run, 336, 1500), 336]

    def first(passes):
        return run.users_by(next(filter(passes, hours), 336))

    yield (
        ", ".join(each[5:] for each in measures),
        "users needed",
        (first(run.gate), first(run.passes_on_the_whole_alone)),
    )


def turns_bad(factor, limit, events_an_hour, rng):
    """The looks are a minute apart, or as far apart as a tenth of the users allowed."""
    seen = Production.draw(rng, int(events_an_hour * 480 / (VISITS * PAGES)), 480)
    harmed = seen.treated & (seen.hour >= 336)
    run, first = Run(seen.slower(factor, harmed)), np.full(len(seen.arm), np.inf)
    np.minimum.at(first, seen.user[harmed], seen.hour[harmed])
    hours = np.floor(np.sort(first)[limit // 10 :: limit // 10][:10] * 60) / 60
    yield "p90", "caught", any(run.gate(hour).decision == "fail" for hour in hours[::-1] if hour < 480)


def cells():
    table, limits = "Harmless experiments that ever breach", {"breached or alerted": AT_MOST}
    for name, settings, runs in [
        ("80 events an hour", {}, 200),
        ("8 events an hour", {"users": 1200}, 200),
        ("2,000 events an hour", {"users": 300_000}, 40),
        ("95/5", {"share": 0.05}, 200),
        ("a ramp from 2% to 100%", {"ramp": True}, 200),
        ("five phases", {"phases": (96, 192, 336, 504)}, 200),
        ("three bots", {"bots": 3}, 200),
        ("one error in 1,000, tolerance 0", {"errors": True}, 200),
    ]:
        yield Cell(table, name, partial(harmless, **settings), limits, runs)
    for name, spoil, history in [
        ("5.1% slower", lambda seen, rng: seen.slower(1.051), 0),
        ("10% slower, and so is its history", treated_history, 6),
        (
            "10% slower, with views moved to a light page",
            lambda seen, rng: seen.with_pages(rng, (0.3, 0.22)).slower(1.1),
            0,
        ),
        ("10% slower, among ten slow monitors", hidden_by_bots, 0),
        (
            "10% slower, with a quarter of slow loads abandoned",
            lambda seen, rng: seen.slower(1.1).abandoned(rng, 0.25),
            0,
        ),
        ("10% slower, with half abandoned", lambda seen, rng: seen.slower(1.1).abandoned(rng, 0.5), 0),
    ]:
        yield Cell(
            "Harmful experiments that ever pass",
            name,
            partial(harmful, spoil, history),
            {"ever passed": AT_MOST},
            200,
        )
    ratio = {"users needed": Limits(high=1.25, summary=lambda pairs: np.divide(*pairs.mean(axis=0)))}
    for measures in (P90, FIVE):
        for name, history in (("no history", 0), ("six events of history", 6)):
            trial = partial(users_to_pass, measures, history)
            name = f"{name}, {'one guardrail' if measures is P90 else 'five guardrails'}"
            yield Cell(
                "What the views cost a healthy experiment", name, trial, ratio, 100 if measures is P90 else 40
            )
    for name, factor, limit in (
        ("threefold, within 300 users", 3, 300),
        ("30%, within 3,000 users", 1.3, 3000),
    ):
        for pace in (200, 2000):
            trial = partial(turns_bad, factor, limit, pace)
            yield Cell(
                "Harm that starts on day 14",
                f"{name}, {pace:,} events an hour",
                trial,
                {"caught": Limits(low=0.5)},
                50,
            )
