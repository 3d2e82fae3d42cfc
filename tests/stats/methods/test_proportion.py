import itertools

import numpy as np
import pytest
from scipy import stats

from quantab_platform import compare
from quantab_platform.errors import InputError
from quantab_platform.stats.methods.proportion import compare_proportions
from quantab_platform.stats.scenario import Scenario


def test_the_worked_example():
    result = compare_proportions((1796, 6000), (1925, 6000))

    assert round(result.method.parameters["z"], 4) == 2.5460
    assert round(result.p_value, 5) == 0.01090
    assert [round(100 * end, 4) for end in result.difference.to_dict().values()] == [2.15, 0.4953, 3.8047]
    assert result.method.name == "two-proportion"


def test_the_relative_interval_is_the_log_ratios():
    result = compare_proportions((1796, 6000), (1925, 6000), alpha=0.1)
    low, high = stats.contingency.relative_risk(1925, 6000, 1796, 6000).confidence_interval(0.9)

    assert (result.relative.low, result.relative.high) == pytest.approx((low - 1, high - 1))


def test_over_counts_users_and_not_events():
    arms = Scenario(users=500, effect=0.1, step=100).draw(1)
    counts = [(len(set(arm.users[arm.values > 3000])), 500) for arm in arms]
    result, expected = compare(*arms, "over3000"), compare_proportions(*counts)

    assert (result.difference, result.p_value) == (expected.difference, expected.p_value)
    assert result.control.estimate == counts[0][0] / 500


def test_no_hits_still_leaves_room_for_a_difference():
    result = compare_proportions((0, 1000), (0, 100))

    assert result.difference.high == pytest.approx(stats.binomtest(0, 100).proportion_ci().high)
    assert result.difference.low == pytest.approx(-stats.binomtest(0, 1000).proportion_ci().high)
    assert (result.p_value, result.relative) == (1, None)


@pytest.mark.parametrize(
    "counts", [((0, 5000), (500, 5000)), ((3, 99_000), (300, 1000)), ((9, 50), (50, 50))]
)
def test_a_sparse_cell_does_not_hide_a_large_change(counts):
    result = compare_proportions(*counts)

    assert result.p_value < 1e-9
    assert result.difference.low > 0


@pytest.mark.parametrize(("rate", "users"), [(0.0005, (9500, 500)), (0.003, (2000, 2000)), (0.2, (200, 10))])
def test_rare_hits_keep_the_false_positive_rate_by_exact_enumeration(rate, users):
    likely = [np.flatnonzero(stats.binom.pmf(range(n + 1), n, rate) > 1e-4) for n in users]
    chance = 0.0
    for hits in itertools.product(*likely):
        result = compare_proportions(*zip(hits, users, strict=True))
        chance += result.significant * stats.binom.pmf(hits, users, rate).prod()
        if result.method.parameters["interval"] == "exact-limits":
            assert result.significant != result.difference.contains(0)

    assert 0 < chance < 0.05


@pytest.mark.parametrize("counts", [(7, 5), (-1, 5), (0, 0), (1.5, 5), (True, 5), (1, 10**16)])
def test_impossible_counts_are_refused(counts):
    with pytest.raises(InputError, match="1796/6000"):
        compare_proportions((1, 5), counts)
