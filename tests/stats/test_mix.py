"""Like-for-like comparisons, against pandas and a plain bootstrap of users."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from quantab_platform import Sample, compare
from quantab_platform.errors import InputError, UnsupportedError


def visits(rng, users=3000, heavy=(0.4, 0.2), effect=1.0):
    """Pages belong to events, and devices to users."""
    user = np.repeat(np.arange(users), rng.geometric(0.3, users))
    arm, phone = user % 2, (rng.random(users) < 0.5)[user]
    search = rng.random(len(user)) < np.take(heavy, arm)
    noise = rng.normal(0, 0.3, users)[user] + rng.normal(0, 0.3, len(user))
    value = 1000 * np.exp(noise + search + 0.8 * phone) * effect**arm
    return pd.DataFrame({"user": user, "arm": arm, "page": search, "device": phone, "value": value})


def samples(frame):
    return [
        Sample(own.user, own.value, dimensions={"page": own.page, "device": own.device})
        for _, own in frame.groupby("arm")
    ]


def standardised(frame, statistic):
    cell = frame.groupby(["page", "device"]).value.transform("size")
    weights = cell / frame.groupby(["page", "device", "arm"]).value.transform("size")
    found = [
        np.average(own.value, weights=weights[own.index])
        if statistic == "mean"
        else np.quantile(
            own.value, int(statistic[1:]) / 100, weights=weights[own.index], method="inverted_cdf"
        )
        for _, own in frame.groupby("arm")
    ]
    return np.array(found)


@pytest.mark.parametrize("statistic", ["p50", "p90", "mean"])
def test_estimates_and_intervals_are_those_of_reweighted_events(statistic):
    rng = np.random.default_rng(1)
    frame = visits(rng, 6000, effect=1.1)
    result = compare(*samples(frame), statistic, within=["page", "device"])
    assert [result.control.estimate, result.treatment.estimate] == pytest.approx(
        standardised(frame, statistic), rel=0.003
    )

    rows, sizes = np.arange(len(frame)), frame.groupby("user").size().to_numpy()
    drawn = (rows.repeat(rng.poisson(1, len(sizes)).repeat(sizes)) for _ in range(100))
    spread = np.std([np.diff(standardised(frame.iloc[each].reset_index(), statistic)) for each in drawn])
    assert (result.difference.high - result.difference.low) / 3.92 == pytest.approx(spread, rel=0.35)


def test_a_changed_mix_is_named_and_an_unchanged_one_seldom_is():
    rng = np.random.default_rng(2)
    result = compare(*samples(visits(rng)), "p90")
    assert "page" in result.like_for_like.method.parameters["within"]
    assert result.relative.high < 0
    assert abs(result.like_for_like.relative.estimate) < 0.1

    unchanged = [compare(*samples(visits(rng, 600, (0.3, 0.3), effect=2)), "p75") for _ in range(100)]
    assert sum(bool(each.note("mix-changed")) for each in unchanged) <= stats.binom.isf(1e-4, 100, 0.01)


def test_a_page_that_one_arm_lacks_does_not_count():
    frame = visits(np.random.default_rng(3), heavy=(0, 0.3))
    assert compare(*samples(frame), "p90").relative.low > 0.3
    assert abs(compare(*samples(frame), "p90", within="page").relative.estimate) < 0.1


@pytest.mark.parametrize(("users", "towns"), [(600, 90), (3000, 300)])
def test_a_dimension_with_too_many_values_leaves_the_others_in_force(users, towns):
    frame = visits(np.random.default_rng(4), users)
    arms = [
        Sample(own.user, own.value, dimensions={"town": own.user // 2 % towns, "page": own.page})
        for _, own in frame.groupby("arm")
    ]
    both, page = (compare(*arms, "p90", within=each) for each in (["town", "page"], ["page"]))
    assert both.difference.estimate == pytest.approx(page.difference.estimate, abs=100)


def test_what_cannot_be_compared_like_for_like_is_refused():
    arms = samples(visits(np.random.default_rng(4)))
    with pytest.raises(InputError, match="dimension 'os'"):
        compare(*arms, within="os")
    with pytest.raises(InputError, match="single values"):
        Sample([1, 2], [3, 4], dimensions={"tags": [["new"], ["new", "paid"]]})
    with pytest.raises(UnsupportedError, match="share of users"):
        compare(*arms, "over3000", within="page")
    with pytest.raises(UnsupportedError, match="resampled"):
        compare(*arms, method="bootstrap", within="page")
