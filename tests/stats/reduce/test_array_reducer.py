"""The array reducer against its contract, computed the slow way."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantab_platform.stats.reduce import passes
from quantab_platform.stats.reduce.arrays import ArmData, ArrayReducer
from quantab_platform.stats.reduce.distribution import Distribution
from quantab_platform.stats.reduce.estimates import numpy_quantiles
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario
from tests.stats import plain

values = st.one_of(st.integers(-3, 6).map(float), st.floats(-10, 10).map(lambda x: round(x, 3)))
arms = st.lists(st.tuples(st.integers(0, 7), values), min_size=1, max_size=40)
levels = st.lists(st.sampled_from([0.01, 0.07, 0.25, 0.5, 0.618, 0.9, 0.99]), max_size=4)
steps = st.sampled_from([0.0, 0.5, 1.0, 4.0])


def reduce(control, treatment):
    samples = [
        Sample([user + first for user, _ in rows], [value for _, value in rows])
        for rows, first in ((control, 0), (treatment, 100))
    ]
    return ArrayReducer.from_samples(*samples), samples


def assert_moments(reducer, samples, thresholds, level, step):
    for sample, found in zip(samples, reducer.moments((thresholds, thresholds), level, step), strict=True):
        n = plain.per_user(sample.users, np.ones(len(sample)))
        for index, threshold in enumerate(thresholds):
            r = plain.per_user(sample.users, plain.counted(sample.values, threshold, step)) - level * n
            answers = [part[index] for part in (found.total, found.squares, found.by_events, found.largest)]
            assert answers == pytest.approx([r.sum(), r @ r, r @ n, (r**2).max()], abs=1e-7)


@given(arms, arms, levels, steps)
def test_quantiles_invert_the_spread_share(control, treatment, levels, step):
    reducer, samples = reduce(control, treatment)
    found = [*reducer.quantiles((levels, levels), step), reducer.pooled_quantiles(levels, step)]
    sets = [samples[0].values, samples[1].values, np.concatenate([sample.values for sample in samples])]
    for answers, events in zip(found, sets, strict=True):
        assert answers == pytest.approx([plain.quantile(events, level, step) for level in levels], abs=1e-8)


@given(arms, arms, levels)
def test_estimates_equal_numpy_to_the_last_bit(control, treatment, levels):
    reducer, samples = reduce(control, treatment)
    for sample, found in zip(samples, numpy_quantiles(reducer, levels), strict=True):
        assert found.tolist() == np.quantile(sample.values, levels).tolist()


def test_a_counted_window_gives_the_quantiles_of_all_events():
    events = np.sort(Scenario(users=300, step=100, rounded_users=0.7).draw(1)[0].values)
    distinct, counts = np.unique(events[(events > 1000) & (events < 2000)], return_counts=True)
    window = Distribution(distinct, counts, below=int((events <= 1000).sum()), events=len(events))
    for step in (0, 100):
        assert window.quantiles([0.45, 0.5], step) == pytest.approx(
            Distribution(events).quantiles([0.45, 0.5], step)
        )


@given(arms, arms, st.lists(values, max_size=5), steps)
def test_moments(control, treatment, thresholds, step):
    assert_moments(*reduce(control, treatment), thresholds, 0.3, step)


@pytest.mark.parametrize("step", [0, 1, 400])
def test_moments_in_separate_bands_chunks_and_threads(step, monkeypatch):
    monkeypatch.setattr(passes, "_CHUNK", 5000)
    monkeypatch.setattr(passes, "_THREADED_EVENTS", 0)
    samples = Scenario(step=step).draw(2)
    reducer = ArrayReducer.from_samples(*samples)
    for thresholds in ([3500, 1400, 1402.5, 700, 9000, 1400], [-np.inf, 2000, np.inf], [1990]):
        assert_moments(reducer, samples, thresholds, 0.9, step)


@given(arms, arms, st.lists(values, max_size=3))
def test_activity_user_counts_and_mean(control, treatment, thresholds):
    reducer, samples = reduce(control, treatment)
    answers = (reducer.activity(), reducer.user_counts((thresholds, thresholds)), reducer.mean_moments())
    for sample, activity, counts, mean in zip(samples, *answers, strict=True):
        n = plain.per_user(sample.users, np.ones(len(sample)))
        assert dict(zip(activity.sizes, activity.counts, strict=True)) == Counter(n)
        assert (activity.users, activity.events, activity.squares) == (len(n), len(sample), n @ n)
        assert counts.at_or_below.tolist() == [len(set(sample.users[sample.values <= t])) for t in thresholds]
        assert counts.above.tolist() == [len(set(sample.users[sample.values > t])) for t in thresholds]
        e = plain.per_user(sample.users, sample.values - sample.values.mean())
        expected = [sample.values.mean(), e @ e, e @ n, (e**2).max()]
        assert [mean.mean, mean.squares, mean.by_events, mean.largest] == pytest.approx(expected, abs=1e-9)


@given(arms, arms, values, st.sampled_from([0.1, 1.0, 2.5]), st.integers(1, 12))
@settings(max_examples=200)
def test_common_values(control, treatment, low, width, least):
    reducer, samples = reduce(control, treatment)
    events = np.concatenate([sample.values for sample in samples])
    events = events[(low <= events) & (events <= low + 8)]
    cells = np.floor((events - 0.3) / width)
    groups = [events[cells == cell] for cell in np.unique(cells)]
    found = reducer.common_values(low, low + 8, origin=0.3, width=width, least=least)
    expected = [(group.min(), len(group)) for group in groups if len(group) >= least]
    assert list(zip(found.values, found.counts, strict=True)) == expected


@given(arms, arms, st.one_of(values, st.just(-np.inf)), st.sampled_from([0, 3, 30]))
def test_a_window_lists_each_kind_of_user_once(control, treatment, low, length):
    reducer, samples = reduce(control, treatment)
    high = max(low, -5) + length
    for sample, window in zip(samples, reducer.window(((low, high), (low, high))), strict=True):
        mine = (sample.values[sample.users == user] for user in set(sample.users))
        expected = Counter(
            (len(v), (v < low).sum(), tuple(sorted(v[(low <= v) & (v <= high)]))) for v in mine
        )
        kinds = enumerate(zip(window.events, window.below, window.copies, strict=True))
        assert {(n, s, tuple(window.values[window.kinds == k])): c for k, (n, s, c) in kinds} == expected
        assert (np.diff(window.values) >= 0).all()


def test_thinning_keeps_evenly_spaced_events_of_busy_users_only():
    reducer, _ = reduce([(0, float(v)) for v in range(12, 0, -1)] + [(1, 50.0), (1, 60.0)], [(0, 1.0)])
    control, treatment = reducer.thinned(3).window(((-np.inf, np.inf), (-np.inf, np.inf)))
    assert (control.values.tolist(), treatment.values.tolist()) == ([2, 6, 10, 50, 60], [1])


def test_codes_without_events_are_not_users_and_the_cap_drops_nothing():
    arm = ArmData(np.array([1, 1, 4], np.int32), np.array([5.0, 900.0, 7.0]), size=9)
    reducer = ArrayReducer(arm, ArmData(np.empty(0, np.int32), np.empty(0), 0), cap=100)
    assert [(a.users, a.events) for a in reducer.activity()] == [(2, 3), (0, 0)]
    assert reducer.quantiles(([1.0], []))[0].tolist() == [100]
    assert arm.values.max() == 900
