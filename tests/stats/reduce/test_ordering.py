"""Counted and bucketed distributions against a plain sort, with the limits lowered to suit small data."""

from collections import Counter
from dataclasses import astuple
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.compare import compare
from quantab_platform.stats.reduce import arm_columns, ordering, passes, thinning, user_codes
from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.arrays import ArmData, ArrayReducer
from quantab_platform.stats.reduce.cells import Dimension
from quantab_platform.stats.reduce.estimates import estimates
from quantab_platform.stats.reduce.protocol import Score
from quantab_platform.stats.scenario import Scenario
from tests.stats import plain

STRIDE = 3
SHAPES = {
    "skewed": lambda x: np.exp(3 * x),
    "either sign": lambda x: x,
    "long lower tail": lambda x: -np.exp(3 * x),
    "rounded": lambda x: np.round(4 * x),
    "finely rounded": lambda x: np.round(x, 2),
    "partly rounded": lambda x: np.where(np.arange(len(x)) % 4, x, np.round(x)),
    "zeros and a timeout": lambda x: x.clip(-0.8, 1.2) + 0.8,
    "constant": lambda x: 0 * x,
    "last bits only": lambda x: 2.0**52 + np.round(300 * x),
    "tiny": lambda x: x * 1e-310,
    "sentinels": lambda x: np.where(abs(x) > 1.5, np.sign(x) * 1e100, x),
}
ORDERS = {
    "random": lambda x: x,
    "rising": np.sort,
    "falling": lambda x: np.sort(x)[::-1].copy(),
    "the sample sees the lowest": lambda x: np.sort(x)[
        np.argsort(np.arange(len(x)) % STRIDE, kind="stable").argsort()
    ],
}


@st.composite
def arms(draw):
    rng, shape = np.random.default_rng(draw(st.integers(0, 2**32))), SHAPES[draw(st.sampled_from([*SHAPES]))]
    size, order = draw(st.sampled_from([1, 2, 40, 3000, 3000])), ORDERS[draw(st.sampled_from([*ORDERS]))]
    values = order(shape(rng.normal(draw(st.sampled_from([0, 0.1, 2])), 1, size)))
    pages = Dimension(["a", "b", "c"], rng.integers(3, size=size))
    return ArmData(rng.integers(50, size=size, dtype=np.int32), values, 50, None, {"page": pages})


levels = st.lists(st.sampled_from([0.0, 0.001, 0.07, 0.5, 0.618, 0.9, 0.99, 1.0]), max_size=3)


@pytest.fixture(autouse=True, scope="module")
def _small_limits():
    limits = {"_MANY_EVENTS": 1, "_STRIDE": STRIDE, "_BUCKET_BITS": 8, "_MOST_PASSES": 6}
    limits |= {"_MARGIN": 0.2, "_AHEAD": 0.5, "_FEW_RUNS": 2, "_NARROW": 0.3}
    with (
        patch.multiple(ordering, **limits),
        patch.object(passes, "_CHUNK", 1000),
        patch.object(arm_columns, "_MANY_USERS", 1),
    ):
        yield


def assert_sorted_quantiles(found, sets, asked):
    for answers, values in zip(found, sets, strict=True):
        ranks = np.ceil(np.round(np.multiply(asked, len(values)), 6)).astype(int).clip(1)
        assert answers.tolist() == np.sort(values)[ranks - 1].tolist()


@given(arms(), arms(), st.lists(levels, min_size=1, max_size=4))
@settings(max_examples=300)
def test_quantiles_are_those_of_a_sort_whatever_was_asked_before(control, treatment, questions):
    reducer, both = ArrayReducer(control, treatment), np.concatenate([control.values, treatment.values])
    for asked in questions:
        found = [reducer.pooled_quantiles(asked), *reducer.quantiles((asked, asked))]
        assert_sorted_quantiles(found, (both, control.values, treatment.values), asked)


@given(arms(), arms(), levels, st.sampled_from([0.01, 1.0]), st.integers(1, 40))
@settings(max_examples=200)
def test_spread_quantiles_and_common_values_are_those_of_a_sort(control, treatment, asked, step, least):
    def answers():
        reducer, both = ArrayReducer(control, treatment), np.concatenate([control.values, treatment.values])
        ranges = [np.quantile(both, [0.3, 0.7]).tolist(), (-np.inf, np.inf)]
        near = reducer.common_values(*ranges[0], origin=0.3, width=step / 20, least=least)
        spread = [reducer.pooled_quantiles(asked, step), *reducer.quantiles((asked, asked), step)]
        everywhere = reducer.common_values(*ranges[1], origin=0.3, width=step / 20, least=least)
        return [(each.values.tolist(), each.counts.tolist()) for each in (near, everywhere)], np.array(spread)

    cells, spread = answers()
    with patch.object(ordering, "_MANY_EVENTS", np.inf):
        expected = answers()
    assert cells == expected[0]
    assert spread == pytest.approx(expected[1], rel=1e-12, abs=1e-9)


@given(arms(), levels, st.sampled_from([0.0, 0.37]), st.sampled_from([0.0, 0.5]))
@settings(max_examples=200)
def test_cells_and_reweighted_quantiles_are_those_of_a_sort(arm, asked, lightest, step):
    # The places ride in the values' last bits.
    if arm.values.min() > 2.0**51 or 0 < abs(arm.values).max() < 1e-300:
        return
    reducer, codes = ArrayReducer(arm, arm), arm.dimensions["page"].codes
    table = reducer.cells(["page"], Score((0.2, 0.2), step))
    places = np.array([table.labels.index((name,)) for name in np.array(["a", "b", "c"])[codes]])
    width = len(table.labels) + 1
    assert table.events[0].tolist() == np.bincount(places, minlength=width).tolist()
    assert table.totals[0] == pytest.approx(np.bincount(places, plain.counted(arm.values, 0.2, step), width))

    weights, order = np.array([np.pi, lightest, np.sqrt(2), 1])[:width], arm.values.argsort()
    own = weights[places[order]]
    values, through = arm.values[order][own > 0], own[own > 0].cumsum() * len(own) / own.sum()
    ranks = np.ceil(np.round(np.multiply(asked, len(own)), 6)).clip(1)
    found, _ = reducer.reweighted(table, np.stack([weights, weights]))
    assert found.quantiles(asked).tolist() == values[through.searchsorted(ranks - 1e-8)].tolist()


@given(
    arms(), st.lists(st.tuples(levels, st.floats(-0.1, 1.1), st.floats(-0.1, 1.1)), min_size=1, max_size=4)
)
@settings(max_examples=200)
def test_a_range_holds_the_same_events_whichever_buckets_are_open(arm, questions):
    columns = ArmColumns(arm.users, arm.values, arm.size)
    for asked, *ends in questions:
        columns.distribution.quantiles(asked)
        low, high = np.where(np.clip(ends, 0, 1) == ends, columns.distribution.quantiles(ends), np.inf)
        for start in (low, np.nextafter(low, -np.inf), high - 0.01, -np.inf):
            rows = np.sort(np.concatenate([*columns.rows_between(start, high)]))
            assert rows.tolist() == np.flatnonzero((arm.values > start) & (arm.values <= high)).tolist()
        expected = np.bincount(arm.users[arm.values <= low], minlength=arm.size)
        assert columns.at_or_below(low).tolist() == expected.tolist()


@given(arms(), st.integers(1, 70))
def test_thinning_keeps_the_stated_ranks_and_breaks_ties_by_row(arm, limit):
    expected = np.ones(len(arm.values), bool)
    for user in np.flatnonzero(np.bincount(arm.users) > limit):
        rows = np.flatnonzero(arm.users == user)
        kept = (2 * np.arange(len(rows) + 1) * limit + len(rows)) // (2 * len(rows))
        expected[rows[arm.values[rows].argsort(kind="stable")]] = np.diff(kept) > 0
    assert ArmColumns(arm.users, arm.values, arm.size).kept(limit).tolist() == expected.tolist()


@given(arms(), st.integers(1, 70))
@settings(max_examples=30)
def test_thinning_needs_no_bits_of_a_value_in_its_keys(arm, limit):
    columns = ArmColumns(arm.users, arm.values, arm.size)
    with patch.object(thinning, "Scale", lambda sample, _: ordering.Scale(sample, 0)):
        coarse = columns.kept(limit)
    assert coarse.tolist() == columns.kept(limit).tolist()


@given(arms(), arms(), st.lists(levels, min_size=1, max_size=3), st.sampled_from([0.1, 4]))
def test_the_whole_has_the_quantiles_of_a_sort_after_it_is_thinned(control, treatment, questions, reach):
    reducer, both = ArrayReducer(control, treatment), np.concatenate([control.values, treatment.values])
    thinned = reducer.thinned(55).activity()
    for activity, arm in zip(thinned, (control, treatment), strict=True):
        expected = Counter(min(count, 55) for count in Counter(arm.users.tolist()).values())
        assert dict(zip(activity.sizes, activity.counts, strict=True)) == expected
    for asked in questions:
        with patch.object(ordering, "_SURE", reach):
            found = [reducer.pooled_quantiles(asked), *reducer.quantiles((asked, asked))]
        assert_sorted_quantiles(found, (both, control.values, treatment.values), asked)


def test_one_quantile_of_the_whole_needs_no_distribution_of_it():
    reducer = ArrayReducer.from_samples(*Scenario(users=3000, pareto=1.2).draw(1))
    reducer.thinned(20)
    with patch.object(ordering, "Scale", side_effect=AssertionError):
        found = estimates(reducer, Statistic.parse("p90"))
    assert found == tuple(np.quantile(arm.values, 0.9) for arm in reducer.data)


@given(arms(), st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 0.02, 0.1])), max_size=5))
@settings(max_examples=60)
def test_moments_and_windows_are_the_same_whatever_was_asked_before(arm, questions):
    # A tenth of the events go to a user too busy for the table of kinds, and some codes to nobody.
    users = np.maximum(arm.users, 5)
    columns, n = ArmColumns(users, arm.values, arm.size), np.bincount(users, minlength=arm.size)
    for level, width in questions:
        low, high = np.quantile(arm.values, [level, min(level + width, 1)], method="lower")
        found = columns.moments(np.array([low, high]), 0.3, 0)
        r = np.array([np.bincount(users, arm.values <= at, arm.size) - 0.3 * n for at in (low, high)])
        expected = [r.sum(axis=1), (r * r).sum(axis=1), r @ n, (r * r).max(axis=1)]
        assert np.array(astuple(found)[:4]) == pytest.approx(np.array(expected), abs=1e-6)

        window = columns.window(low, high)
        inside = np.bincount(window.kinds, minlength=len(window.copies))
        kinds = np.repeat([window.events, window.below, inside], window.copies, axis=1)
        marks = (arm.values < low, (arm.values >= low) & (arm.values <= high))
        each = np.array([n, *(np.bincount(users, some, arm.size) for some in marks)])[:, n > 0]
        assert sorted(kinds.T.tolist()) == sorted(each.T.tolist())


@pytest.mark.parametrize("busiest", [255, 256, 70_000])
def test_counts_do_not_overflow_a_narrow_table(busiest):
    users = np.repeat(np.arange(3, dtype=np.int32), [busiest, 30, 1])
    columns = ArmColumns(users, np.zeros(len(users)), 3)
    window = columns.window(1.0, 2.0)
    assert (
        window.events.tolist() == window.below.tolist() == columns.activity.sizes.tolist() == [1, 30, busiest]
    )


@pytest.mark.parametrize("seen", [True, False])
def test_a_user_with_too_many_events_for_two_bytes_is_counted_whether_or_not_the_sample_sees_them(seen):
    users = np.full(70_000, 1, np.int32)
    users[int(seen) :: arm_columns._STRIDE] = 2
    assert ArmColumns(users, np.zeros(len(users)), 3).counts.tolist() == np.bincount(users).tolist()


def test_each_of_several_users_with_too_many_events_for_two_bytes_is_counted():
    sizes = [66_000, 140_000, 40_000, 3]
    users = np.repeat(np.arange(4, dtype=np.int32), sizes)
    assert ArmColumns(users, np.zeros(len(users)), 4).counts.tolist() == sizes


@pytest.mark.parametrize("first", [-(2**63), -1200, 2**31 - 1200, 2**32 - 1200, 2**63 - 2502])
def test_dense_ids_keep_their_codes_wherever_they_lie(first):
    places = np.random.default_rng(1).permutation(2500)
    encoded = user_codes.encode(places + first)
    assert (encoded.codes.tolist(), encoded.labels) == (places.tolist(), range(first, first + 2500))


@pytest.mark.parametrize("method", ["cluster-score", "bootstrap"])
@pytest.mark.parametrize("step", [0, 100])
def test_a_comparison_is_that_of_sorted_events(method, step):
    samples = Scenario(users=2000, effect=0.05, step=step, history_events=3).draw(1)
    found = compare(*samples, method=method, seed=1)
    with patch.object(ordering, "_MANY_EVENTS", np.inf):
        expected = compare(*samples, method=method, seed=1)
    numbers = [(r.p_value, r.difference.low, r.difference.high) for r in (found, expected)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-9)


def test_ordinary_data_is_never_sorted_whole():
    samples = Scenario(users=20_000, effect=0.02).draw(1)
    with (
        patch.multiple(ordering, _BUCKET_BITS=13, _MOST_PASSES=24),
        patch.object(np, "sort", wraps=np.sort) as sort,
        patch.object(ordering, "_STRIDE", 61),
    ):
        compare(*samples, "p50")
    assert sum(len(call.args[0]) for call in sort.call_args_list) < len(samples[0]) / 4
