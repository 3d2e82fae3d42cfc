"""Per-user metrics, against pandas and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from quantab_platform.errors import InputError
from tests.support.data import add_events
from tests.support.monitored import on_sqlite
from tests.support.production import Production, microseconds, moment

pytestmark = on_sqlite
NOW, USERS = 240, 20_000


@pytest.fixture
def shop(platform, clock):
    """Store page loads, and orders that each arm's users place at its own rate. Give the users and orders."""

    def fill(rates, measures, guardrail=None, history=False, **options):
        rng = np.random.default_rng(1)
        seen = Production.draw(rng, USERS, NOW)
        clock.now = moment(0)
        platform.metrics.add("load", unit="ms")
        platform.metrics.add("order", unit="EUR")
        platform.metrics.add("conversion", base="order", per_user="any")
        platform.metrics.add("orders", base="order", per_user="count", window="1d")
        platform.metrics.add("revenue", base="order", per_user="sum")
        platform.experiments.create("test", {"control": 50, "treatment": 50}, measures, **options)
        if guardrail:
            platform.guardrails.add("test", *guardrail)
        clock.now = moment(NOW)
        seen.store_in(platform.store)
        buyers = np.flatnonzero(rng.random(USERS) < np.take(rates, seen.arm))
        user = np.repeat(buyers, rng.geometric(0.6, len(buyers)))
        hour, value = (
            rng.uniform(seen.entry[user], NOW),
            rng.lognormal(3, 0.8, USERS)[user] + rng.random(len(user)),
        )
        add_events(platform.store, "order", user, value, microseconds(hour))
        if history:
            add_events(platform.store, "order", user, value * rng.lognormal(0, 0.2, len(user)), moment(-24))
        orders = pd.DataFrame({"user": user, "value": value, "age": hour - seen.entry[user]})
        return pd.DataFrame({"arm": seen.arm, "entry": seen.entry}), orders

    return fill


def test_every_exposed_user_counts_and_the_numbers_are_those_of_pandas(shop, platform, cli):
    measures = ["conversion:mean", "orders:mean", "revenue:mean", "revenue:p95", "revenue:over50"]
    users, orders = shop((0.1, 0.13), measures)
    users["conversion"] = users.index.isin(orders.user)
    users["orders"] = orders[orders.age < 24].groupby("user").size()
    users["revenue"] = orders.groupby("user").value.sum()
    arms = users.fillna(0).groupby("arm")
    expected = [
        *(arms[name].mean() for name in ("conversion", "orders", "revenue")),
        arms.revenue.quantile(0.95),
        arms.revenue.agg(lambda spent: (spent > 50).mean()),
    ]

    analysis = platform.analyze("test")

    assert analysis.health.problems == ()
    for result, estimates in zip(analysis.results, expected, strict=True):
        assert [result.control.users, result.treatment.users] == arms.size().tolist()
        assert [result.control.estimate, result.treatment.estimate] == pytest.approx(estimates.tolist())
    conversion, (hits, sizes) = analysis.results[0], (arms.conversion.sum()[::-1], arms.size()[::-1])
    assert conversion.significant
    fixed = platform.analyze("test", measures=["conversion:mean"]).results[0]
    low, high = confint_proportions_2indep(
        *(x for pair in zip(hits, sizes, strict=True) for x in pair), method="wald"
    )
    x = USERS * (-2 * np.log(fixed.alpha) + np.log1p(-2 * np.log(fixed.alpha))) / 10_000
    critical = np.sqrt(2 * (x + 1) / x * np.log(np.sqrt(x + 1) / fixed.alpha))
    width = (high - low) * critical / stats.norm.isf(0.025)
    assert fixed.difference.high - fixed.difference.low == pytest.approx(width, rel=0.01)
    assert "share of users with conversion in treatment is" in cli("analyze", "test").stdout
    assert "points higher (better)" in " ".join(cli("analyze", "test").stdout.split())


@pytest.mark.parametrize(("rates", "decision"), [((0.1, 0.13), "pass"), ((0.1, 0.06), "fail")])
@pytest.mark.parametrize("tolerance", ["10%", "1pp"])
def test_a_guardrail_on_conversion_follows_its_direction(shop, platform, rates, decision, tolerance):
    shop(rates, ["load:p90"], ("conversion:mean", tolerance))
    assert not platform.aa("test").failed
    assert platform.check("test").decision == decision


def test_after_a_ramp_only_new_users_can_show_a_conversion_safe(shop, platform):
    shop((0.1, 0.13), [], ("conversion:mean", "1pp"), coverage="10%")
    platform.experiments.ramp("test", "50%")
    assert platform.check("test").decision == "undecided"


def test_a_rare_metric_spoils_only_its_own_verdict_and_names_the_one_to_declare(shop, platform):
    shop((0.1, 0.15), ["order:mean", "load:p90"], ("order:over0", "5%"))
    analysis, gate = platform.analyze("test"), platform.check("test")

    assert analysis.trustworthy
    assert [bool(result.note("untrustworthy")) for result in analysis.results] == [True, False]
    assert "load p90" in platform.report("test").verdict.sentence
    assert (gate.decision, gate.analysis.standings[0].state) == ("undecided", "insufficient-data")
    assert "--from order --per-user any" in gate.reasons[0]
    assert platform.alerts.list() == []


def test_history_narrows_a_mean_in_the_analysis_and_in_its_aa_check(shop, platform):
    shop((0.2, 0.2), ["revenue:mean"], history=True)
    (result,) = platform.analyze("test").results
    widths = [each.high - each.low for each in (result.difference, result.unadjusted)]
    assert widths[0] < 0.8 * widths[1]
    (check,) = platform.aa("test").checks
    assert (check.status, check.method.parameters["variance_reduction"] > 0.36) == ("pass", True)


@pytest.mark.parametrize(
    ("stream", "base", "own", "better"),
    [
        ("order", {}, {}, "higher"),
        ("order", {"unit": "EUR"}, {}, "higher"),
        ("js_error", {}, {}, "lower"),
        ("wait", {"unit": "ms"}, {}, "lower"),
        ("ticket", {"better": "lower"}, {}, "lower"),
        ("ticket", {"better": "higher"}, {"better": "lower"}, "lower"),
    ],
)
def test_the_direction_is_the_declared_one_or_else_the_likely_one(platform, stream, base, own, better):
    platform.metrics.add(stream, **base)
    assert platform.metrics.add("derived", base=stream, per_user="sum", **own).better == better
    assert bool(platform.metrics.show("derived").notes) == ("better" not in base)


def test_caps_apply_to_events_and_to_users_in_turn(shop, platform):
    platform.metrics.add("capped", base="order", per_user="sum", cap=45)
    users, orders = shop((0.1, 0.1), ["capped:mean"])
    platform.metrics.set("order", cap=30, correct="It was always meant.")
    spent = orders.value.clip(upper=30).groupby(orders.user).sum().clip(upper=45)
    expected = users.assign(spent=spent).fillna(0).groupby("arm").spent.mean()[0]
    assert platform.analyze("test").results[0].control.estimate == pytest.approx(expected)


def test_a_period_of_a_per_user_metric_is_the_users_who_entered_in_it(shop, platform):
    users, orders = shop((0.1, 0.1), ["conversion:mean"])
    late = users[(users.entry >= 100) & (users.arm == 0)]
    control = platform.analyze("test", since=moment(100)).results[0].control
    assert (control.users, control.estimate) == (
        len(late),
        pytest.approx(late.index.isin(orders.user).mean()),
    )


def test_a_metric_cannot_be_both_per_user_and_like_for_like(platform):
    with pytest.raises(InputError, match="both per user and like for like"):
        platform.metrics.add("both", base="order", per_user="any", within="page")
