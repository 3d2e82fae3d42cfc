import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from quantab_platform import Sample, compare
from quantab_platform.errors import InputError
from quantab_platform.stats import registry
from quantab_platform.stats.aa import check, splits
from quantab_platform.stats.aa.result import AACheck, failing_hits, rate_interval
from quantab_platform.stats.options import FAILED, Options
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory
from quantab_platform.stats.results import Inference, Interval
from quantab_platform.stats.sample import History
from quantab_platform.stats.scenario import Scenario
from tests.support.aa import check_sample

SEEDED = Options(seed=1)
USUAL = Scenario(users=3000)
CASES = {
    "continuous": (USUAL, "p90", None, {}),
    "steps of 8": (replace(USUAL, step=8), "p50", None, {}),
    "steps of 400": (replace(USUAL, step=400), "p75", None, {}),
    "ties left whole": (replace(USUAL, step=8), "p50", None, {"step": 0}),
    "partly rounded": (replace(USUAL, step=100, rounded_users=0.5), "p50", None, {}),
    "very active": (replace(USUAL, pareto=1.2), "p90", None, {}),
    "barely enough": (Scenario(users=80), "p90", None, {}),
    "the edge of a cap": (USUAL, "p90", None, {"cap": 3480}),
    "one side, any time": (USUAL, "p50", None, {"horizon": "anytime", "alternative": "greater"}),
    "history": (replace(USUAL, history_events=6), "p90", None, {}),
    "rounded history": (replace(USUAL, history_events=2, step=100), "p50", None, {"cap": 5000}),
    "history of a few": (Scenario(users=250, history_events=6, pareto=1.2), "p75", None, {}),
    "mean": (USUAL, "mean", None, {}),
    "mean with history": (replace(USUAL, history_events=6), "mean", None, {}),
    "over": (replace(USUAL, step=100), "over3000", None, {}),
    **{
        name: (replace(USUAL, step=step), "p90", name, {"resamples": 99})
        for name in ("cluster-delta", "bootstrap", "naive", "order-statistic", "resampling-free")
        for step in [8 * (len(name) % 2)]
    },
}


def data_of(sample):
    history = sample.history and ArmHistory(sample.history.users.astype(np.int32), sample.history.values)
    return ArmData(sample.users.astype(np.int32), sample.values, sample.users.max() + 1, history)


def half(sample, chosen):
    def rows(events):
        return events.users[chosen[events.users]], events.values[chosen[events.users]]

    return Sample(*rows(sample), history=sample.history and History(*rows(sample.history)))


def assert_same_as_compare(sample, statistic, method, settings, splits=25):
    trials = check.Trials(data_of(sample), statistic, Options(seed=2, **settings), method)
    p_values, naive = trials.p_values(splits)
    for split in range(splits):
        treated = trials.splitter.treated(split)
        arms = half(sample, ~treated), half(sample, treated)
        result = compare(*arms, statistic, method=method, seed=2 + split, **settings)
        assert p_values[split] == pytest.approx(result.p_value or np.nan, rel=1e-7, nan_ok=True)
        if (
            statistic.startswith("p")
            and not result.note("activity-capped")
            and (expected := compare(*arms, statistic, method="naive", **settings).p_value)
        ):
            assert naive[split] == pytest.approx(expected, rel=1e-6)
    return p_values


@pytest.mark.parametrize(("scenario", "statistic", "method", "settings"), CASES.values(), ids=CASES)
def test_each_split_has_the_p_value_that_compare_gives(scenario, statistic, method, settings):
    # At the edge of what can be compared, some samples have hardly a split with a p-value. Then draw more.
    checked = (assert_same_as_compare(scenario.draw(n)[0], statistic, method, settings) for n in range(20))

    assert any(np.isfinite(p_values).sum() >= 5 for p_values in checked)


@pytest.mark.parametrize("step", [0, 20])
def test_splits_that_leave_the_window_are_still_exact(step, monkeypatch):
    monkeypatch.setattr(check, "_REACH", 4.5)

    assert np.isfinite(assert_same_as_compare(replace(USUAL, step=step).draw(3)[0], "p50", None, {})).all()


def test_the_default_passes_where_the_naive_method_fails():
    sample = Scenario(users=12_000).draw(4)[0]
    default, naive = (check_sample(sample, "p50", SEEDED, method=m, splits=600) for m in (None, "naive"))

    assert (default.status, naive.status) == ("pass", "fail")
    assert stats.binomtest(default.hits, 600, 0.05).pvalue > 0.001
    assert default.naive_rate == naive.false_positive_rate == pytest.approx(0.31, abs=0.08)
    assert stats.chisquare(default.histogram).pvalue > 0.001
    assert (default.histogram[0], sum(default.histogram)) == (default.hits, 600)
    assert (default.users, default.method.valid, naive.method.valid) == (12_000, True, False)
    assert AACheck.from_dict(json.loads(json.dumps(default.to_dict()))) == default


def test_the_recorded_seed_gives_the_same_check_for_any_row_order_and_labels():
    sample, rng = Scenario(users=500, step=8).draw(5)[0], np.random.default_rng(6)
    rows, labels = rng.permutation(len(sample)), rng.permutation(500).astype(str)
    first = check_sample(sample, "p50", splits=50)
    shuffled = Sample(labels[sample.users[rows]], sample.values[rows])

    assert check_sample(shuffled, "p50", Options(seed=first.seed), splits=50) == first


def test_the_check_records_variance_reduction():
    found = check_sample(replace(USUAL, history_events=6).draw(7)[0], "p50", SEEDED, splits=100)

    assert found.status == "pass"
    assert found.method.parameters["variance_reduction"] > 0.5


def test_a_broken_method_from_another_package_fails(monkeypatch):
    def eager(reducer, statistic, options):
        return Inference(difference=Interval(1, 0.5, 1.5), relative=None, p_value=0.01)

    monkeypatch.setattr(registry, "_plugins", lambda: {"eager": lambda: registry.MethodSpec("eager", eager)})
    found = check_sample(Scenario(users=100).draw(8)[0], "p50", SEEDED, method="eager", splits=20)

    assert (found.status, found.false_positive_rate) == ("fail", 1)


@pytest.mark.parametrize("statistic", ["p90", "mean"])
@pytest.mark.parametrize("sample", [Sample([], []), Sample([1, 1], [2, 3]), Sample(range(999), [7] * 999)])
def test_too_little_data_gives_a_reason_and_no_rate(sample, statistic):
    found = check_sample(sample, statistic, SEEDED, splits=20)

    assert (found.status, found.false_positive_rate) == ("insufficient-data", None)
    assert "None" not in found.reason


@pytest.mark.parametrize("splits", [0, 5, 10**9, 100.0, True])
def test_an_unusable_number_of_splits_is_refused(splits):
    with pytest.raises(InputError, match="splits must be"):
        check_sample(Sample([], []), "p50", splits=splits)


@pytest.mark.parametrize(("splits", "alpha"), [(1000, 0.05), (20, 0.05), (5000, 0.01), (300, 0.4)])
def test_the_verdict_and_the_rates_interval_follow_the_binomial(splits, alpha):
    hits = failing_hits(splits, alpha)
    interval = rate_interval(hits, splits)

    assert (
        stats.binom.sf(hits - 1, splits, 1.2 * alpha) <= 0.001 < stats.binom.sf(hits - 2, splits, 1.2 * alpha)
    )
    assert (interval.low, interval.high) == pytest.approx(
        stats.binomtest(hits, splits).proportion_ci(method="wilson")
    )
    assert failing_hits(1000, 0.05) == 85


@pytest.mark.parametrize(
    "case", ["continuous", "steps of 8", "very active", "history", "mean", "cluster-delta"]
)
def test_ordinary_splits_leave_the_events_alone(case, monkeypatch):
    """Any split may need its events, as may most splits of an odd sample. The usual sample has few such."""
    scenario, statistic, method, _ = CASES[case]
    arms, divided = check.Splitter.arms, []
    monkeypatch.setattr(
        check.Splitter, "arms", lambda self, split: divided.append(split) or arms(self, split)
    )

    def count_divided(seed):
        divided.clear()
        check_sample(scenario.draw(seed)[0], statistic, SEEDED, method=method, splits=70)
        return len(divided)

    assert np.median([count_divided(seed) for seed in range(11)]) <= 3


@pytest.mark.parametrize("options", [{"within": ("page",)}, {"failed": FAILED}])
def test_a_check_that_compares_in_full_takes_a_sample_of_whole_users(options, monkeypatch):
    monkeypatch.setattr(splits, "SAMPLE_EVENTS", 4000)
    rng = np.random.default_rng(1)
    users, values, pages = np.arange(20_000) // 4, rng.lognormal(size=20_000), rng.integers(2, size=20_000)

    def run(rows, ids, **options):
        sample = Sample(ids[rows], values[rows], dimensions={"page": pages[rows]})
        return check_sample(sample, "p50", Options(seed=1, **options), splits=20)

    found = run(slice(None), users, **options)
    assert (found.method.parameters["user_sample"], found.splits) == (0.2, 20)
    assert found.events == 4 * found.users == pytest.approx(4000, rel=0.15)
    assert run(rng.permutation(20_000), -users, **options) == found
    assert run(slice(None), users).events == 20_000
