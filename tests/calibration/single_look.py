"""Cells that analyse each simulated experiment once."""

import csv
import gzip
import itertools
from dataclasses import replace
from functools import cache, partial
from itertools import islice

import numpy as np
from scipy import stats

from quantab_platform import History, Sample, compare
from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.aa.check import Trials
from quantab_platform.stats.compare import compare_plainly, compare_reduced
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning.plan import plan
from quantab_platform.stats.reduce.arrays import ArrayReducer, encode
from quantab_platform.stats.scenario import Scenario
from tests.calibration.study import RUNS, Cell, Limits, level_of, seeded
from tests.support.traffic import Shop, Traffic

SCORE, DELTA, BOOTSTRAP = VALID = ("cluster-score", "cluster-delta", "bootstrap")
INDEPENDENT = ("naive", "order-statistic", "resampling-free")
USUAL = Scenario(users=2000)
BOTH = ("p50", "p90")
AT_MOST, EVEN, COVERS, ALWAYS = Limits(high=0.05), Limits(0.035, 0.05), Limits(low=0.94), Limits(low=1)


def fired(result):
    return None if result.p_value is None else result.significant


def covered(interval, truth):
    return interval and interval.contains(truth)


def false_positives(scenario, statistics, methods, rng):
    reducer, options = ArrayReducer.from_samples(*scenario.draw(rng)), seeded(rng)
    for statistic in statistics:
        for method in {"mean": [DELTA], "over3000": ["two-proportion"]}.get(statistic, methods):
            yield statistic, method, fired(compare_reduced(reducer, statistic, options, method))


def false_positive_cells():
    trial = partial(false_positives, Scenario(), BOTH, (*INDEPENDENT, SCORE))
    limits = {SCORE: EVEN, **dict.fromkeys(INDEPENDENT, Limits(low=0.2))}
    yield Cell("Events taken as independent", "6,000 users an arm", trial, limits, runs=3000)
    trial = partial(false_positives, Scenario(events_per_user=1), ["p90"], (*INDEPENDENT, SCORE))
    yield Cell(
        "Events taken as independent", "the same, one event each", trial, dict.fromkeys(limits, AT_MOST)
    )

    everything = (*BOTH, "mean", "over3000")
    for name, scenario, statistics, methods, limit in [
        ("6,000 users an arm", Scenario(), everything, VALID, EVEN),
        ("very active users", replace(USUAL, pareto=1.2), everything, VALID, AT_MOST),
        ("steps of 8 ms", replace(USUAL, step=8), BOTH, VALID[:2], EVEN),
        ("steps of 100 ms", replace(USUAL, step=100), BOTH, VALID[:2], EVEN),
        ("steps of 400 ms", replace(USUAL, step=400), ["p50"], VALID, EVEN),
        ("100 users an arm", Scenario(users=100), everything, VALID, AT_MOST),
        ("far tail", USUAL, ["p99"], VALID, AT_MOST),
        ("95/5 split", Scenario(users=3800, treatment_users=200), everything[1:], VALID, AT_MOST),
    ]:
        limits = {**dict.fromkeys((*VALID, "two-proportion"), AT_MOST), SCORE: limit}
        yield Cell("False positives", name, partial(false_positives, scenario, statistics, methods), limits)


def with_a_bot(times, rng):
    """One user in a random arm has this many times the events of the others there, at a speed of its own."""
    arms, side = list(Scenario(users=300).draw(rng)), rng.integers(2)
    values = rng.lognormal(rng.uniform(6, 9), 0.3, times * len(arms[side]))
    arms[side] = Sample(np.r_[arms[side].users, np.full(len(values), -1)], np.r_[arms[side].values, values])
    reducer = ArrayReducer.from_samples(*arms)
    for statistic, method in (("p50", SCORE), ("p90", SCORE), ("p90", DELTA), ("mean", DELTA)):
        yield statistic, method, fired(compare_reduced(reducer, statistic, Options(), method))


def skewed_mean(rng):
    """One user in ten spends a lognormal amount."""
    spent = rng.lognormal(3, 1, 10_100) * (rng.random(10_100) < 0.1)
    users = np.arange(len(spent))
    result = compare(Sample(users[100:], spent[100:]), Sample(users[:100], spent[:100]), "mean")
    yield "mean", DELTA, fired(result)


def rare_errors(rate, share, rng):
    """Users differ in how prone they are to errors."""
    arms = Scenario(users=round(5000 * (1 - share)), treatment_users=round(5000 * share)).draw(rng)
    prone = rng.gamma(0.2, 5 * rate, 5000)
    errors = [Sample(arm.users, 1.0 * (rng.random(len(arm)) < prone[arm.users])) for arm in arms]
    yield "mean", DELTA, fired(compare(*errors, "mean"))


def hard_cells():
    trials = {
        f"one bot with {times} times an arm's events": partial(with_a_bot, times) for times in (1, 10, 100)
    }
    trials |= {
        "a skewed mean, 10,000 users against 100": skewed_mean,
        "about four errors an arm": partial(rare_errors, 0.0004, 0.5),
        "about 50 errors an arm": partial(rare_errors, 0.005, 0.5),
        "1% errors, 95/5": partial(rare_errors, 0.01, 0.05),
    }
    for name, trial in trials.items():
        yield Cell(
            "False positives",
            name,
            trial,
            dict.fromkeys(VALID, AT_MOST),
            500 if "100 times" in name else RUNS,
        )


def real_data_cell(path, runs):
    """Split the users of a CSV file, gzipped or not, that has the columns user_id and value."""

    @cache
    def p_values(statistic, method):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
            rows = list(csv.DictReader(file))
        sample = Sample([row["user_id"] for row in rows], [float(row["value"]) for row in rows])
        return np.transpose(Trials(encode(sample)[0], statistic, Options(seed=0), method).p_values(runs))

    splits = itertools.count()

    def trial(rng):
        split = next(splits)
        for statistic, method in [*((s, m) for s in BOTH for m in (SCORE, DELTA)), ("mean", DELTA)]:
            p_value, naive = p_values(statistic, method)[split]
            yield statistic, method, None if np.isnan(p_value) else p_value < 0.05
            if method == SCORE:
                yield statistic, "naive", None if np.isnan(naive) else naive < 0.05

    return Cell(
        "False positives on real data", path.name.split(".")[0], trial, dict.fromkeys(VALID, AT_MOST), runs
    )


def coverage(scenario, statistics, methods, noisy, rng):
    arms = scenario.draw(rng)
    if noisy:
        # Subtracting two clock readings leaves this much error in a rounded duration.
        clocks = [rng.uniform(0, 1e6, len(arm)) for arm in arms]
        arms = [
            Sample(arm.users, (clock + arm.values) - clock) for arm, clock in zip(arms, clocks, strict=True)
        ]
    reducer, options = ArrayReducer.from_samples(*arms), seeded(rng)
    for statistic in statistics:
        control, treatment = scenario.quantiles(level_of(statistic))
        for method in methods:
            result = compare_reduced(reducer, statistic, options, method)
            yield statistic, method, covered(result.difference, treatment - control)
            if method == SCORE:
                yield statistic, "cluster-score, relative", covered(result.relative, treatment / control - 1)


def coverage_cells():
    limits = dict.fromkeys((*VALID, "cluster-score, relative"), COVERS)
    rounded, uneven = replace(USUAL, step=100, shift=37), Scenario(users=3600, treatment_users=400)
    for name, scenario, statistics, methods in [
        ("100 ms slower", replace(USUAL, shift=100), BOTH, VALID[:2]),
        ("10% slower", replace(USUAL, effect=0.1), ["p90"], VALID),
        ("tail doubled beyond p80", replace(USUAL, tail=1), ["p75", "p90"], VALID),
        ("1.5 times the spread", replace(USUAL, spread=1.5), BOTH, VALID[:2]),
        ("1.5 times the spread, 90/10", replace(uneven, spread=1.5), ["p50"], VALID),
        ("half the spread, 90/10", replace(uneven, spread=0.5), BOTH, VALID[:2]),
        ("very active users, 10% slower", replace(USUAL, pareto=1.2, effect=0.1), ["p90"], VALID),
        ("steps of 100 ms, 37 ms slower", rounded, BOTH, VALID[:2]),
        ("the same, half of users rounded", replace(rounded, rounded_users=0.5), ["p50"], VALID),
        ("the same, all rounded, with float noise", rounded, ["p50"], VALID[:2]),
        ("steps of 400 ms, 200,000 users", Scenario(users=100_000, step=400, shift=100), BOTH, VALID[:1]),
    ]:
        yield Cell(
            "Coverage",
            name,
            partial(coverage, scenario, statistics, methods, "noise" in name),
            limits,
            300 if scenario.users > 10_000 else RUNS,
        )


def with_history(scenario, statistics, rng):
    reducer = ArrayReducer.from_samples(*scenario.draw(rng))
    for statistic in statistics:
        truth, result = (
            scenario.difference(level_of(statistic)),
            compare_reduced(reducer, statistic, Options()),
        )
        plain = result.unadjusted or result.difference
        if truth:
            yield statistic, "coverage", result.difference.contains(truth)
            yield statistic, "power", result.significant
            yield statistic, "power gained", result.significant - (not plain.contains(0))
        else:
            yield statistic, "false positives", result.significant
        yield statistic, "variance left", (result.difference.estimate - truth, plain.estimate - truth)


def history_cells():
    def ratio(errors):
        return np.divide(*np.square(errors).sum(axis=0))

    six = Scenario(users=1000, history_events=6)
    useless = replace(six, history_persistence=0)
    for name, scenario, statistics, most_left in [
        ("six events of history", six, BOTH, 0.5),
        ("six, 10% slower", replace(six, effect=0.1), BOTH, 0.5),
        ("two, steps of 100 ms", replace(six, history_events=2, step=100), ["p75"], 1),
        ("six, very active users", replace(six, pareto=1.2), ["p75"], 1),
        ("six, 100 users an arm", replace(six, users=100), ["p75"], 1),
        ("useless history, 10% slower", replace(useless, effect=0.1), ["p75"], np.inf),
        ("useless, very active users", replace(useless, pareto=1.2), ["p75"], np.inf),
    ]:
        limits = {
            "false positives": AT_MOST,
            "coverage": COVERS,
            "variance left": Limits(high=most_left, summary=ratio),
            "power gained": Limits(low=-0.01, summary=np.mean),
        }
        yield Cell("Variance reduction", name, partial(with_history, scenario, statistics), limits)


def per_user(arms, rng, rate, effect):
    """Each user's revenue now and before: regular buyers spend alike in both."""
    samples, first = [], 0
    for users, factor in zip(arms, (1, 1 + effect), strict=True):
        ids, keen, basket = (
            np.arange(first, first + users),
            rng.gamma(0.3, rate / 0.3, users),
            rng.lognormal(3, 0.8, users),
        )
        before, now = (
            rng.poisson(keen * times, users) * basket * rng.lognormal(0, 0.2, users) for times in (3, factor)
        )
        samples.append(Sample(ids, now, history=History(ids, before)))
        first += users
    return samples


def per_user_measures(arms, rate, effect, rng):
    revenue, is_rare = per_user(arms, rng, rate, effect), rate < 0.05
    converted = [
        Sample(arm.users, arm.values > 0, history=History(arm.users, arm.history.values > 0))
        for arm in revenue
    ]
    buying = [1 - (1 + rate * factor / 0.3) ** -0.3 for factor in (1, 1 + effect)]
    for name, samples, statistic, truth in (
        ("conversion", converted, "mean", buying[1] - buying[0]),
        ("revenue", revenue, "mean", rate * effect * np.exp(3 + 0.8**2 / 2 + 0.2**2 / 2)),
        *([] if effect or is_rare else [("p95 of revenue", revenue, "p95", 0)]),
    ):
        # With so few buyers, history is all but never used.
        yield from islice(outcomes(name, compare(*samples, statistic), truth), 1 if is_rare else 2)


def outcomes(name, result, truth):
    yield (
        name,
        *(("coverage", covered(result.difference, truth)) if truth else ("false positives", fired(result))),
    )
    if result.difference and result.unadjusted:
        yield name, "variance left", (result.difference.estimate - truth, result.unadjusted.estimate - truth)


def like_for_like(scenario, countries, heavy, rng):
    """Device and country together explain as much as the user's own speed does."""
    arms, speeds = [], stats.norm.ppf((np.arange(countries) + 0.5) / countries)
    for arm, share in zip(scenario.draw(rng), heavy, strict=True):
        device, country = (
            rng.integers(count, size=arm.users.max() + 1)[arm.users] for count in (2, countries)
        )
        page = rng.random(len(arm)) < share
        factor = np.exp(0.39 * (2 * device - 1) + 0.39 * speeds[country] / speeds.std() + page)
        arms.append(
            Sample(
                arm.users,
                arm.values * factor,
                dimensions={"device": device, "country": country, "page": page},
            )
        )
    reducer, fair = ArrayReducer.from_samples(*arms), Options(within=("device", "country", "page"))
    for statistic in ("p50", "p90", "mean"):
        result, plain = (
            compare_plainly(reducer, Statistic.parse(statistic), each) for each in (fair, Options())
        )
        if scenario.effect:
            yield statistic, "coverage", covered(result.relative, scenario.effect)
        else:
            yield statistic, "false positives", fired(result)
        if heavy[0] == heavy[1] and not scenario.effect and result.difference:
            yield statistic, "variance left", (result.difference.estimate, plain.difference.estimate)


def measure_cells():
    def ratio(errors):
        return np.divide(*np.square(errors).sum(axis=0))

    limits = {"false positives": AT_MOST, "coverage": COVERS, "variance left": Limits(summary=ratio)}
    for name, *settings in [
        ("5,000 users an arm, 13% buy", (5000, 5000), 0.2, 0),
        ("the same, 20% more orders", (5000, 5000), 0.2, 0.2),
        ("10,000 users against 500", (10_000, 500), 0.2, 0),
        ("2,000 users an arm, 1% buy", (2000, 2000), 0.01, 0),
    ]:
        yield Cell("Per-user metrics", name, partial(per_user_measures, *settings), limits)
    for name, *settings in [
        ("10 cells", USUAL, 5, (0, 0)),
        ("100 cells of 40 users, some very active", replace(USUAL, pareto=1.2), 50, (0, 0)),
        ("20 cells, and a heavy page's share falls by half", USUAL, 5, (0.4, 0.2)),
        ("the same, 10% slower", replace(USUAL, effect=0.1), 5, (0.4, 0.2)),
        ("10 cells, 95/5", Scenario(users=3800, treatment_users=200), 5, (0, 0)),
    ]:
        yield Cell("Like for like", name, partial(like_for_like, *settings), limits, 1000)


def refusals(scenario, statistic, cap, rng):
    reducer = ArrayReducer.from_samples(*scenario.draw(rng), cap=cap)
    for method in VALID:
        result = compare_reduced(reducer, statistic, seeded(rng, cap=cap), method)
        yield statistic, method, result.status == "insufficient-data" and result.p_value is None


def invariance(scenario, rng):
    arms, labels = scenario.draw(rng), rng.permutation(2 * scenario.users).astype(str)
    orders, unit = [(arm, rng.permutation(len(arm))) for arm in arms], 10.0 ** rng.integers(-6, 7)
    changed = [Sample(labels[arm.users[rows]], arm.values[rows] * unit) for arm, rows in orders]
    first, second = (compare(*pair, "p75") for pair in (arms, changed))
    same = first.significant == second.significant and np.isclose(first.p_value, second.p_value, rtol=1e-6)
    yield "p75", SCORE, same


def certainty_cells():
    limits = dict.fromkeys(VALID, ALWAYS)
    for name, scenario, statistic, cap in [
        ("an empty arm", Scenario(users=100, treatment_users=0), "p50", None),
        ("a one-user arm", Scenario(users=100, treatment_users=1, events_per_user=50), "p50", None),
        ("too few users beyond the quantile", Scenario(users=100), "p99", None),
        ("a cap that 28% of events reach", Scenario(users=300), "p90", 2100),
    ]:
        yield Cell("Results withheld", name, partial(refusals, scenario, statistic, cap), limits)
    for name, step in (("continuous", 0), ("steps of 100 ms", 100)):
        trial = partial(invariance, Scenario(users=200, effect=0.1, step=step))
        yield Cell("The same p-value in another unit, row order and labelling", name, trial, limits)


def planned_power(traffic, statistic, horizon, asked, rng):
    found = plan(traffic.history(28, rng), statistic, **asked)
    result = traffic.experiment(found, horizon, rng)
    yield statistic, "power", result.significant
    yield (
        statistic,
        "users, of those planned",
        (result.control.users + result.treatment.users) / getattr(found, horizon).users,
    )


def planning_cells():
    limits = {"power": Limits(0.75, 0.85, np.mean), "users, of those planned": Limits(0.9, 1.1, np.mean)}
    loyal, passing = Traffic(users=2000), Traffic(users=600, stay_days=5)
    crowd, plain = Traffic(users=3000, stay_days=5), Options(variance_reduction=False)
    alike, history = {"options": Options(within=("device",))}, {"options": Options(), "days": 10}
    devices, conversion = replace(loyal, devices=(1, 2, 4)), Shop(crowd, "any", window_days=2)
    regulars, rounded = Shop(replace(loyal, visits_a_day=0.6), "sum", 0.4), replace(loyal, step=200)
    for name, traffic, statistic, horizon, asked in [
        ("a fixed population, 7 days, steps of 200 ms", rounded, "p90", "fixed", {"days": 7}),
        ("a fixed population, 56 days, always valid", loyal, "p50", "anytime", {"days": 56}),
        ("users who stay 5 days, 56 days, 80/20", passing, "p75", "fixed", {"days": 56, "split": 0.2}),
        ("three bots, 7 days", replace(loyal, bots=3), "p75", "fixed", {"days": 7}),
        ("conversion within 2 days, a rise of 20%", conversion, "mean", "fixed", {"effect": 0.2}),
        ("revenue per user, 42 days", Shop(loyal, "sum"), "mean", "fixed", {"days": 42}),
        ("revenue per user, 10 days", Shop(crowd, "sum"), "p95", "fixed", {"days": 10}),
        ("like for like on three devices, 14 days", devices, "p90", "fixed", alike),
        ("history, a fixed population, 10 days", loyal, "p75", "fixed", history),
        ("history, revenue of regular buyers, 10 days", regulars, "mean", "fixed", history),
    ]:
        trial = partial(planned_power, traffic, statistic, horizon, {"options": plain, **asked})
        yield Cell("Power at the planned size", name, trial, limits, runs=1000)
