"""The effect curve and its simultaneous band."""

import json

import numpy as np
import pytest
from scipy import stats

from quantab_platform.stats.compare import compare
from quantab_platform.stats.curve import LEVELS, EffectCurve, effect_curve
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario


def curve_of(samples, **options):
    curve = effect_curve(ArrayReducer.from_samples(*samples), Options(**options))
    assert EffectCurve.from_dict(json.loads(json.dumps(curve.to_dict(), allow_nan=False))) == curve
    return curve


@pytest.mark.parametrize(("step", "horizon"), [(0, "fixed"), (100, "anytime")])
def test_each_point_is_the_default_method_at_a_divided_alpha(step, horizon):
    samples = Scenario(users=3000, tail=0.3, step=step).draw(1)
    curve = curve_of(samples, horizon=horizon)
    assert [curve.points[index].statistic for index in (0, -1)] == ["p5", "p99"]
    for point in curve.points:
        result = compare(*samples, point.statistic, alpha=0.05 / len(LEVELS), horizon=horizon)
        assert (point.control, point.treatment) == (result.control.estimate, result.treatment.estimate)
        width = result.difference.high - result.difference.low
        # The two interpolate between different probes, and in the far tail the next event is a long way off.
        slack = width * (0.03 if point.level < 0.99 else 0.15)
        assert point.difference.to_dict() == pytest.approx(result.difference.to_dict(), abs=slack)
    assert curve.quantiles.treatment == tuple(np.quantile(samples[1].values, curve.quantiles.levels))


def test_a_faster_median_does_not_hide_a_slower_tail():
    [note] = curve_of(Scenario(effect=-0.1, tail=1).draw(1)).notes
    lower, higher = note.message.split("but higher")
    assert (note.code, "p50" in lower, "p95" in higher) == ("opposite-effects", True, True)


def test_the_band_covers_every_level_at_once():
    scenario, rng, runs = Scenario(users=800, spread=1.2), np.random.default_rng(5), 80
    curves = [curve_of(scenario.draw(rng)) for _ in range(runs)]
    misses = sum(
        any(p.difference and not p.difference.contains(scenario.difference(p.level)) for p in curve.points)
        for curve in curves
    )
    assert misses <= stats.binom.isf(0.01, runs, 0.05)


def test_points_without_enough_data_or_on_a_mass_point_say_why():
    samples = [Sample(s.users, np.maximum(s.values, 700)) for s in Scenario(users=150).draw(1)]
    points = {point.statistic: point for point in curve_of(samples).points}
    assert (points["p5"].difference, points["p99"].difference, points["p50"].reason) == (None, None, None)
    assert "many events share" in points["p5"].reason
    assert "above its quantile" in points["p99"].reason


def test_an_empty_arm_gives_no_points():
    curve = curve_of((Scenario(users=50).draw(1)[0], Sample([], [])))
    assert (curve.points, len(curve.quantiles.control), curve.quantiles.treatment) == ((), 99, ())
