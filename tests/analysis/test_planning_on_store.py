import json
import shlex
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import DAY_US, to_us
from quantab_platform.errors import InputError
from quantab_platform.evidence.stored.population import read_population
from quantab_platform.stats.planning import plan as planning
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.scenario import Scenario
from tests.support.data import START, add_events, add_exposures
from tests.support.traffic import Traffic


@pytest.fixture
def traffic(platform):
    """A fortnight of page loads, and a much slower day from long before."""
    platform.metrics.add("load", unit="ms")
    sample, _ = Scenario(users=1000).draw(1)
    times = to_us(START) - np.random.default_rng(2).integers(14 * DAY_US, size=len(sample))
    add_events(platform.store, "load", sample.users, sample.values, times)
    add_events(platform.store, "load", range(1000), 60_000, START - timedelta(days=60))
    return sample.users.astype(np.int32), times, sample.values


def test_a_plan_is_made_from_the_recent_events_alone(platform, traffic):
    plan, direct = platform.plan("load:p90", "20%").plan, planning.plan(Past(*traffic), "p90", effect=0.2)
    assert plan.baseline == pytest.approx(np.quantile(traffic[2], 0.9))
    assert (plan.fixed.users, plan.anytime.users) == (direct.fixed.users, direct.anytime.users)
    assert platform.plan("load:p90", "20%", history="90d").plan.history_events == len(traffic[2]) + 1000


def test_an_effect_is_read_in_any_fitting_unit_and_either_direction(platform, traffic):
    effects = [platform.plan("load:p90", text).plan.fixed.effect for text in ("500ms", "+0.5s", "-500ms")]
    assert effects == pytest.approx([500, 500, -500])
    assert platform.plan("load:over3000", "5pp").plan.fixed.effect == pytest.approx(0.05)
    for text, advice in {
        "5": "with a unit",
        "0%": "other than 0",
        "5kB": "an effect of 5kB does not fit",
    }.items():
        with pytest.raises(InputError, match=advice):
            platform.plan("load:p90", text)


def test_the_command_answers_each_of_the_three_questions(cli, traffic):
    def fixed(*options):
        return json.loads(cli("plan", "load:p90", *options, "--json").stdout)["fixed"]

    needed = fixed("--effect", "40%")
    assert fixed("--days", needed["days"])["relative"] == pytest.approx(0.4, rel=0.02)
    assert fixed("--days", needed["days"], "--effect", "40%")["power"] == pytest.approx(0.8, abs=0.01)
    assert fixed("--days", needed["days"], "--effect", "40%", "--coverage", "50%")["power"] < 0.7
    text = cli("plan", "load:p90", "--effect", "40%").stdout
    assert all(part in text for part in (f"{needed['users']:,} users", "always valid", "cluster-score"))
    assert max(map(len, text.splitlines()[:-1])) <= 80


def test_too_little_history_gives_a_reason_and_no_number(platform, cli):
    add_events(platform.store, "load", range(5), [1, 2, 3, 4, 5])
    assert cli("plan", "load:p90", "--effect", "2%").stdout.startswith("No plan for load:p90.")
    assert platform.plan("load:p90", "2%", id_column="anonymous_id").plan.history_users == 0


def test_the_population_follows_the_id_the_filter_the_cap_and_revisions(store):
    add_events(
        store, "load", ["ann", "ann", None], [1, 2, 3], anonymous=["x", "y", "z"], event_ids="abc", page="/"
    )
    add_events(
        store, "load", ["ann"], 50, START + timedelta(seconds=1), anonymous=["x"], event_ids="a", page="/"
    )
    add_events(store, "load", ["bob"], 4, page="/other")
    home = Metric(name="home", base="load", where={"page": "/"}, cap=10)
    with store.read() as connection:
        found = [
            read_population(connection, home, column).past for column in (None, "user_id", "anonymous_id")
        ]
    assert [(each.size, sorted(each.values)) for each in found] == [
        (2, [2, 3, 10]),
        (1, [2, 10]),
        (3, [2, 3, 10]),
    ]
    assert all(set(each.users) == set(range(each.size)) for each in found)


@pytest.fixture
def shop(platform):
    """4,000 visitors in a fortnight, of whom every tenth spends 50 a minute after arriving."""
    users = np.arange(4000)
    times = to_us(START) - np.random.default_rng(3).integers(14 * DAY_US, size=4000)
    add_events(platform.store, "order", users[::10], 50, times[::10] + 60_000_000)
    for name, how in {"conversion": "any", "revenue": "sum"}.items():
        platform.metrics.add(name, base="order", per_user=how)
    return users, times


def test_a_per_user_metric_is_planned_over_everyone_seen(platform, cli, shop):
    users, times = shop
    add_events(platform.store, "load", users[:2000], 1, times[:2000])
    add_events(platform.store, "load", None, 1, times, anonymous=users)
    add_exposures(platform.store, "old", users[2000:], "a", times[2000:])
    conversion, revenue = (platform.plan(f"{name}:mean", "20%") for name in ("conversion", "revenue"))
    text = " ".join(cli("plan", "conversion:mean", "--effect", "2pp").stdout.split())

    assert (conversion.plan.baseline, revenue.plan.baseline) == pytest.approx((0.1, 5), rel=0.02)
    # Textbooks give 3,841 users an arm for a rise from 10% to 12%.
    assert conversion.plan.fixed.users == pytest.approx(2 * 3841, rel=0.05)
    assert platform.plan("revenue:over10", "20%").plan.fixed.users == pytest.approx(2 * 3841, rel=0.05)
    assert all(part in text for part in ("+2 points", "everyone seen in load, order, exposures to old"))
    assert platform.plan("conversion:mean", users_from="load").plan.history_users == pytest.approx(
        2000, abs=20
    )
    assert "many events share" in platform.plan("revenue:p50").plan.reason
    assert [check.users for check in platform.aa(None, ["conversion:mean"], splits=20).checks] == [
        conversion.plan.history_users
    ]
    for measure, options, advice in [
        ("revenue:mean", {"effect": "2pp"}, "no share"),
        ("conversion:mean", {"effect": "95pp"}, "outside 0% to 100%"),
        ("load:p90", {"users_from": "order"}, "not per user"),
    ]:
        with pytest.raises(InputError, match=advice):
            platform.plan(measure, **options)


def test_buyers_alone_give_no_plan_and_no_aa_check(platform, shop):
    add_events(platform.store, "load", ["tester"], 1, START - timedelta(days=14))
    for measure in ("conversion:mean", "revenue:mean"):
        report = platform.plan(measure, "5%")
        assert (report.plan.baseline, report.command) == (None, None)
        assert "appear nowhere else" in report.plan.reason
    assert "100%" in platform.plan("conversion:mean", "5%", users_from="order").plan.reason
    with pytest.raises(InputError, match="appear nowhere else"):
        platform.aa(None, ["conversion:mean"])


def test_visits_from_before_orders_were_collected_do_not_dilute_the_rate(platform, shop):
    users, times = shop
    add_events(platform.store, "load", users, 1, times)
    add_events(platform.store, "load", users + 4000, 1, times - 14 * DAY_US)
    assert platform.plan("conversion:mean").plan.baseline == pytest.approx(0.1, rel=0.03)


def test_a_like_for_like_metric_is_planned_and_checked_within_its_dimensions(platform):
    past = Traffic(users=1000, devices=(1, 4)).history(14, np.random.default_rng(4))
    device = np.array(["phone", "desk"])[past.dimensions["device"].codes]
    add_events(platform.store, "load", past.users, past.values, to_us(START) - past.times_us, device=device)
    platform.metrics.add("fair", base="load", within=["device"])
    fair, plain = (platform.plan(f"{name}:p50", variance_reduction=False).plan for name in ("fair", "load"))
    [check] = platform.aa(None, ["fair:p50"], splits=20, seed=1).checks
    [unfair] = platform.aa(None, ["load:p50"], splits=20, seed=1).checks

    assert fair.fixed.variance_reduction > 0.3 > plain.fixed.variance_reduction
    assert check.method.parameters["within"] == ["device"]
    assert check.histogram != unfair.histogram


def test_the_printed_command_creates_the_experiment_that_was_planned(platform, cli):
    past = Traffic(users=1000).history(14, np.random.default_rng(5))
    add_events(
        platform.store, "it's slow", None, past.values, past.times_us + to_us(START), anonymous=past.users
    )
    asked = ("plan", "it's slow:p50", "--days", 9, "--split", "20%", "--coverage", "50%", "--alpha", 0.01)
    for key, options in {"it-s-slow-test": (), "it-s-slow-test-2": ("--no-variance-reduction",)}.items():
        body = json.loads(cli(*asked, *options, "--json").stdout)
        assert cli(*asked, *options).stdout.splitlines()[-1].strip() == body["command"]
        assert cli(*shlex.split(body["command"])[1:]).exit_code == 0
        made = platform.experiments.get(key)

        assert (made.planned_events, made.variance_reduction) == (body["fixed"]["events"], not options)
        assert (made.window().weights, made.coverage, made.alpha) == ((0.8, 0.2), 0.5, 0.01)
        assert (made.id_column, str(*made.measures)) == ("anonymous_id", "it's slow:p50")
        assert round((made.end - datetime.now(UTC)) / timedelta(days=1)) == 9
    assert platform.plan("it's slow:p50", "0.01%").command is None
