import json
from datetime import timedelta

import numpy as np
import pytest

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import to_us
from quantab_platform.errors import InputError
from quantab_platform.evidence.stored.population import read_population
from quantab_platform.stats.planning import plan as planning
from quantab_platform.stats.scenario import Scenario
from quantab_platform.store.blocks.encoding import DAY_US
from tests.support.data import START, add_events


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
    plan, direct = platform.plan("load:p90", "20%").plan, planning.plan(*traffic, "p90", effect=0.2)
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
    assert max(map(len, text.splitlines())) <= 80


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
        found = [read_population(connection, home, column) for column in (None, "user_id", "anonymous_id")]
    assert [(each.size, sorted(each.values)) for each in found] == [
        (2, [2, 3, 10]),
        (1, [2, 10]),
        (3, [2, 3, 10]),
    ]
    assert all(set(each.users) == set(range(each.size)) for each in found)
