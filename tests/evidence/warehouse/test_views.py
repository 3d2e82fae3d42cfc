"""Every view of a guardrail gives the store's answer on a warehouse."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests.evidence.warehouse.twins import KEY, assert_same_analysis, times
from tests.support.production import HOUR_US, VARIANTS, Production

NOW = 7 * 24


def late(seen):
    return seen.treated & (seen.hour > NOW - 20)


def with_bot(seen, rng):
    hours = np.r_[rng.uniform(-100, -2, 3000), rng.uniform(0, NOW, 5000)]
    seen = seen.with_bot(1, hours, rng.uniform(5000, 9000, 8000))
    return replace(seen, entry=np.maximum(seen.entry, 0))


CASES = {
    "turns slow": (lambda seen, rng: seen.slower(5, late(seen)), "recent"),
    "goes silent": (lambda seen, rng: seen.keeping(~late(seen)), "recent"),
    "mix": (lambda seen, rng: seen.with_pages(rng, (0.6, 0.1)).slower(2), "like-for-like"),
    "treated history": (lambda seen, rng: seen.slower(2.2, seen.arm[seen.user] == 1), "unadjusted"),
    "abandoned": (lambda seen, rng: seen.abandoned(rng, 0.9, 1800), "missing-as-worst"),
    "a bot": (with_bot, "whole"),
    "failures": (
        lambda seen, rng: replace(seen, value=np.where(seen.treated & (seen.value > 2500), -1, seen.value)),
        "whole",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_view_decides_with_the_same_numbers(twins, case):
    rng, (spoil, view) = np.random.default_rng(1), CASES[case]
    seen = spoil(Production.draw(rng, 3000, NOW, history=3), rng)
    events = {
        "user_id": seen.user.astype(str),
        "metric": "load",
        "value": seen.value.round(),
        "timestamp": times(seen.hour * HOUR_US),
        "device": seen.dimensions.get("page", np.where(seen.user % 2, "a", "b")),
    }
    exposures = {
        "user_id": np.arange(len(seen.arm)).astype(str),
        "experiment": KEY,
        "variant": VARIANTS[seen.arm],
        "timestamp": times(seen.entry * HOUR_US),
    }
    twins.load(*(pl.DataFrame(table) for table in (events, exposures)))
    twins.both(lambda platform: platform.metrics.add("load", unit="ms", failure_value=-1))
    twins.create(["load:p90", "load:mean"])
    twins.both(lambda platform: platform.guardrails.add(KEY, "load:p90", "50%"))

    local, remote = twins.both(lambda platform: platform.check(KEY).analysis)

    assert remote.standings[0].view == view
    assert_same_analysis(remote, local)
    twins.analyze()
    if case == "a bot":
        first, second = twins.both(
            lambda platform: platform.aa(KEY, ["load:p90"], splits=40, seed=1).checks[0]
        )
        assert (first.histogram, first.events) == (second.histogram, second.events)
