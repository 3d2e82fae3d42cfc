"""Adjusting for each user's history."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from quantab_platform.stats.compare import compare, compare_reduced
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.arrays import ArrayReducer, encode
from quantab_platform.stats.sample import History, Sample
from quantab_platform.stats.scenario import Scenario
from tests.stats import plain

PERSISTENT = Scenario(users=600, history_events=6, effect=0.05)


def test_matches_a_plain_regression_on_history_times_tenure():
    samples, level = replace(PERSISTENT, users=150).draw(1), 0.5
    tenure = np.random.default_rng(1).uniform(0.5, 1, 300)
    arms = [encode(sample)[0] for sample in samples]
    arms = [
        replace(a, history=replace(a.history, tenure=t))
        for a, t in zip(arms, np.split(tenure, 2), strict=True)
    ]
    result = compare_reduced(ArrayReducer(*arms), "p50", Options())

    def residuals(parts, level):
        users, values = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("users", "values")
        )
        below = values <= plain.quantile(values, level)
        return np.bincount(users, below - below.mean(), 300)

    histories = [sample.history for sample in samples]
    x = np.column_stack(
        [residuals(histories, at) * tenure for at in result.method.parameters["history_levels"]]
    )
    x, r = x - x.mean(axis=0), residuals(samples, level)
    left_out = [r[i] - x[i] @ np.linalg.lstsq(np.delete(x, i, 0), np.delete(r, i))[0] for i in range(300)]
    gain = 1 - np.square(left_out).sum() / (r @ r)
    assert result.method.parameters["variance_reduction"] == pytest.approx(gain, abs=0.002)
    errors = np.split(r - x @ np.linalg.lstsq(x, r)[0], 2)
    gap = errors[0].sum() / len(samples[0]) - errors[1].sum() / len(samples[1])
    variance = sum(
        np.square(part).sum() / len(s) ** 2
        for part, s in zip(np.split(np.array(left_out), 2), samples, strict=True)
    )
    # The method estimates this variance in another way, and with 300 users the two differ by a few percent.
    assert stats.norm.isf(result.p_value / 2) == pytest.approx(
        abs(gap) / np.sqrt(variance), rel=0.15, abs=0.05
    )


def test_the_unadjusted_difference_is_kept_and_the_arms_are_untouched():
    samples = PERSISTENT.draw(1)
    adjusted, original = compare(*samples), compare(*samples, variance_reduction=False)
    assert (adjusted.unadjusted, adjusted.control) == (original.difference, original.control)
    assert (original.unadjusted, original.method.parameters) == (None, {})


@pytest.mark.parametrize(("level", "step"), [(0.5, 0), (0.9, 0), (0.75, 100)])
def test_six_events_of_history_halve_the_variance_and_intervals_still_cover(level, step):
    scenario, rng, runs = replace(PERSISTENT, step=step), np.random.default_rng(2), 150
    results = [compare(*scenario.draw(rng), f"p{level * 100:g}") for _ in range(runs)]
    adjusted = [r for r in results if not r.note("history-unbalanced")]
    assert runs - len(adjusted) <= stats.binom.isf(0.0001, runs, 0.005)
    assert np.mean([r.method.parameters["variance_reduction"] for r in adjusted]) > 0.5
    widths = np.mean([[i.high - i.low for i in (r.difference, r.unadjusted)] for r in adjusted], axis=0)
    assert (widths[0] / widths[1]) ** 2 < 0.5
    misses = sum(not r.difference.contains(scenario.difference(level)) for r in results)
    assert misses <= stats.binom.isf(0.001, runs, 0.05)


@pytest.mark.parametrize("pareto", [None, 1.2])
def test_useless_history_claims_little(pareto):
    scenario, rng = replace(PERSISTENT, history_persistence=0, pareto=pareto), np.random.default_rng(3)
    gains = [
        compare(*scenario.draw(rng), "p50").method.parameters.get("variance_reduction", 0) for _ in range(60)
    ]
    assert np.median(gains) == 0
    assert np.mean(gains) < (0.15 if pareto else 0.01)


def test_history_is_left_alone_with_few_users_one_sided_history_or_constant_history():
    control, treatment = PERSISTENT.draw(1)
    constant = [
        Sample(s.users, s.values, history=History(s.users, np.ones(len(s)))) for s in (control, treatment)
    ]
    few = replace(PERSISTENT, users=99).draw(1)
    for samples in (few, (control, Sample(treatment.users, treatment.values)), constant):
        result = compare(*samples, "p50")
        assert (result.status, result.unadjusted) == ("ok", None)


def test_a_variant_that_changes_who_sends_events_is_not_adjusted_away():
    """Slow users leave treatment, so its median really is lower, and their history is no chance imbalance."""
    control, treatment = replace(PERSISTENT, users=8000, effect=0).draw(1)
    speed = np.bincount(treatment.users, np.log(treatment.values)) / np.maximum(
        np.bincount(treatment.users), 1
    )
    stays = speed[treatment.users] < np.log(2200)
    result = compare(
        control, Sample(treatment.users[stays], treatment.values[stays], history=treatment.history), "p50"
    )
    assert result.difference.high < -100
    assert result.unadjusted.contains(result.difference.estimate)
