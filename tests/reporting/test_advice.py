from datetime import timedelta

import numpy as np
import pytest
from scipy.special import ndtri

from quantab_platform.reporting.advising import stored_recommendation
from tests.support.data import add_events, add_exposures
from tests.support.monitored import on_sqlite, scans

pytestmark = on_sqlite
USERS = 600
HOUR = timedelta(hours=1)
# One value from each slice of the distribution, so that no answer rests on the luck of the draw.
LOADS = np.random.default_rng(0).permutation(1000 * np.exp(0.3 * ndtri((np.arange(USERS) + 0.5) / USERS)))


def create(platform, measures=("load:p50",), guardrails=(), variants=("a", "b"), **options):
    for name in ("load", "inp"):
        platform.metrics.add(name, unit="ms")
    platform.experiments.create("test", dict.fromkeys(variants, 1), measures, **options)
    for measure, tolerance in guardrails:
        platform.guardrails.add("test", measure, tolerance)
    for place, variant in enumerate(variants):
        add_exposures(platform.store, "test", np.arange(USERS) + place * USERS, variant, platform.store.now())


def feed(platform, metric, *arms, **dimensions):
    """Control's users send `LOADS`, and each treatment's those times its factors."""
    for place, factors in enumerate((1, *arms)):
        users = np.arange(USERS) + place * USERS
        add_events(platform.store, metric, users, LOADS * factors, platform.store.now(), **dimensions)


def stored(platform):
    with platform.store.read() as connection, scans(platform.store) as read:
        found = stored_recommendation(connection, platform.experiments.get("test"), platform.store.now())
    assert not read
    return found


def advise(platform, after=timedelta(minutes=1)):
    """What `analyze` recommends, which the report and the store must agree with."""
    platform.store.now.advance(after)
    gate = platform.check("test")
    found = platform.analyze("test").recommendation
    if found.action == "ship" and len(found.variants) == 1 and gate.analysis.standings:
        assert gate.passed
    assert stored(platform) == found
    reported = platform.report("test", keep=False).to_dict()["recommendation"]
    assert (reported["action"], reported["variant"]) == (found.action, found.variant)
    return found


@pytest.mark.parametrize(
    ("load", "inp", "running", "ended", "said"),
    [
        (0.8, 1.0, "ship", "ship", "ms faster"),
        (0.8, 1.12, "wait", "do-not-ship", "inp:p50 in b is probably exceeded"),
        (0.8, 1.5, "do-not-ship", "do-not-ship", "guardrail is breached"),
        (1.0, 1.0, "wait", "no-difference", "no clear change"),
        (1.3, 1.0, "do-not-ship", "do-not-ship", "ms slower"),
    ],
)
def test_the_action_follows_results_guardrails_and_the_end(platform, clock, load, inp, running, ended, said):
    create(platform, guardrails=[("inp:p50", "10%")], end=clock.now + HOUR)
    feed(platform, "load", load)
    feed(platform, "inp", inp)
    for action, after in ((running, HOUR / 2), (ended, HOUR)):
        found = advise(platform, after)
        text = " ".join([found.sentence, *found.reasons])
        assert (found.action, found.variant, said in text, "so far" in text) == (action, "b", True, False)


def test_it_gives_the_size_the_method_and_the_command_in_text_and_json(platform, cli):
    create(platform, quiet_after="9999d")
    feed(platform, "load", 0.8)
    found = advise(platform)
    assert (found.size, found.relative.estimate) == ("-20.0% (-200 ms)", pytest.approx(-0.2))
    assert found.reasons == ("It has no guardrails, so only its own measures were checked.",)
    text = " ".join(cli("analyze", "test").stdout.split())
    assert text.startswith("test: Ship b. load p50 in b is 200 ms faster")
    assert all(part in text for part in (found.size, found.method, "`quantab experiment ship test b`"))
    assert "at each percentile" not in text
    assert '"action": "ship"' in cli("analyze", "test", "--json").stdout
    assert platform.results.verify(platform.results.latest("test").id).confirmed
    assert platform.analyze("test", measures=["load:p75"]).recommendation is None


def test_of_four_variants_it_names_the_winner_and_then_the_losers(platform):
    create(platform, guardrails=[("load:p50", "10%")], variants="abcd")
    feed(platform, "load", 0.85, 0.7, 1.5)
    found = advise(platform)
    assert (found.headline, found.variants) == ("Ship c", {"b": "ship", "c": "ship", "d": "do-not-ship"})
    assert ["in d" in reason for reason in found.reasons] == [True]


def test_of_two_breaches_it_names_the_larger(platform):
    create(platform, guardrails=[("load:p50", "5%"), ("inp:p50", "5%")])
    feed(platform, "load", 1.3)
    feed(platform, "inp", 2.0)
    assert advise(platform).measure == "inp:p50"
    assert platform.report("test").verdict.result.metric == "inp"


def test_a_faster_median_with_a_slower_tail_is_not_shipped(platform):
    create(platform)
    feed(platform, "load", np.where(np.quantile(LOADS, 0.8) < LOADS, 3, 0.8))
    found = advise(platform)
    assert (found.action, "but slower from" in found.sentence) == ("do-not-ship", True)


@pytest.mark.parametrize(("load", "inp", "action"), [(0.8, 1.3, "do-not-ship"), (1.0, 0.7, "wait")])
def test_a_watched_measure_can_forbid_shipping_but_never_justify_it(platform, load, inp, action):
    create(platform, watch=["inp:p50"])
    feed(platform, "load", load)
    feed(platform, "inp", inp)
    assert advise(platform).action == action


def test_a_measure_chosen_with_the_data_in_sight_does_not_justify_it(platform):
    create(platform)
    feed(platform, "load", 1.0)
    feed(platform, "inp", 0.7)
    advise(platform)
    platform.experiments.set("test", metrics=["load:p50", "inp:p50"])
    found = advise(platform)
    assert (found.action, "does not count" in found.reasons[0]) == ("wait", True)


def test_a_gain_that_is_only_a_change_of_mix_is_not_shipped(platform):
    create(platform, ["load:mean"])
    for place, (heavy_every, factor) in enumerate([(2, 1.0), (10, 1.0)]):
        heavy = np.arange(USERS) % heavy_every == 0
        users, pages = np.arange(USERS) + place * USERS, np.where(heavy, "heavy", "light")
        add_events(
            platform.store, "load", users, LOADS * factor * (1 + 2 * heavy), platform.store.now(), page=pages
        )
    found = advise(platform)
    assert (found.action, "faster" in found.sentence) == ("wait", True)
    assert "Like for like" in found.reasons[0]
    assert b"Like for like: " in platform.report("test").render()


def test_a_watched_metric_that_compares_unlike_users_forbids_nothing(platform):
    create(platform, watch=["inp:p50"])
    feed(platform, "load", 0.8)
    for first, users, factor in ((0, 100, 1), (USERS, 250, 3)):
        add_events(
            platform.store, "inp", np.arange(users) + first, LOADS[:users] * factor, platform.store.now()
        )
    found = advise(platform)
    assert (found.action, "compare unlike users" in " ".join(found.reasons)) == ("ship", True)


def test_fewer_events_hold_it_back_unless_they_are_by_design(platform):
    create(platform)
    feed(platform, "load", 0.8)
    add_events(platform.store, "load", np.arange(USERS // 2), LOADS[: USERS // 2], platform.store.now())
    found = advise(platform)
    assert (found.action, "33.3% fewer load events" in found.reasons[0]) == ("wait", True)
    platform.experiments.set("test", expect_fewer_events=True)
    assert advise(platform).action == "ship"


@pytest.mark.parametrize(("factor", "action"), [(0.8, "fix-data"), (2.0, "do-not-ship")])
def test_bad_data_hides_a_gain_but_not_a_breach(platform, factor, action):
    create(platform, guardrails=[("load:p50", "10%")])
    feed(platform, "load", factor)
    add_exposures(platform.store, "test", np.arange(5000, 5400), "a", platform.store.now())
    found = advise(platform)
    text = " ".join([found.sentence, *found.reasons])
    assert (found.action, "declared split" in text, "faster" in text) == (action, True, False)


@pytest.mark.parametrize(
    ("factor", "label"),
    [
        (1.0, "Within its guardrails"),
        (1.15, "Within its guardrails"),
        (1.4, "Wait"),
        (2, "Don't ship"),
        (0.8, "Ship"),
    ],
)
def test_with_only_guardrails_their_tolerance_says_what_harm_is(platform, factor, label):
    create(platform, (), [("load:p50", "40%")])
    feed(platform, "load", factor)
    assert advise(platform).label == label


def test_a_stopped_winner_waits_for_whoever_stopped_it(platform, clock):
    create(platform, guardrails=[("load:p50", "10%")])
    feed(platform, "load", 0.8)
    clock.advance(HOUR)
    platform.experiments.stop("test", reason="the cart is empty")
    found = advise(platform)
    assert (found.action, "the cart is empty" in found.reasons[0]) == ("wait", True)
    platform.experiments.ship("test", "b")
    found = advise(platform)
    assert (found.action, found.next_step) == ("ship", None)


def test_a_shipped_loser_is_to_be_rolled_back(platform, clock):
    create(platform, variants="abc")
    feed(platform, "load", 0.8, 1.3)
    clock.advance(HOUR)
    platform.experiments.ship("test", "c")
    found = advise(platform)
    assert (found.action, found.headline, "stop test" in found.next_step) == (
        "do-not-ship",
        "Roll back c",
        True,
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda platform: platform.store.now.advance(7 * HOUR),
        lambda platform: platform.experiments.ramp("test", "100%"),
        lambda platform: platform.guardrails.add("test", "inp:p50", "5%"),
        lambda platform: platform.experiments.set("test", watch=["inp:p50"]),
        lambda platform: platform.experiments.phase("test", ["a=1", "b=3"]),
    ],
)
def test_stored_results_that_no_longer_answer_the_question_never_ship(platform, change):
    create(platform, guardrails=[("load:p50", "10%")], coverage=0.5)
    assert stored(platform).action == "wait"
    feed(platform, "load", 0.8)
    assert advise(platform).action == "ship"
    change(platform)
    assert stored(platform).action == "wait"


def test_a_breach_outweighs_an_older_analysis(platform):
    create(platform, guardrails=[("inp:p50", "10%")])
    feed(platform, "load", 0.8)
    feed(platform, "inp", 1.0)
    assert advise(platform).action == "ship"
    feed(platform, "inp", 4.0)
    platform.check("test")
    assert stored(platform).action == "do-not-ship"


def test_an_experiment_that_has_not_begun_needs_nothing_done(platform):
    create(platform, guardrails=[("inp:p50", "5%")], start=platform.store.now() + HOUR)
    found = stored(platform)
    assert (found.action, found.sentence, found.reasons) == (
        "wait",
        "It starts at 2026-03-02 02:00:00 UTC.",
        (),
    )


@pytest.mark.parametrize("unit", ["", "EUR"])
def test_a_direction_that_is_first_given_after_the_end_turns_the_advice(platform, clock, unit):
    create(platform, ["basket:p50"], end=clock.now + HOUR)
    platform.metrics.add("basket", unit=unit)
    feed(platform, "basket", 0.8)
    assert advise(platform, 2 * HOUR).action == ("ship" if unit else "wait")
    platform.metrics.set("basket", unit="EUR", better="higher")
    assert stored(platform).action == "wait"
    assert advise(platform).action == "do-not-ship"


@pytest.mark.parametrize("guardrails", [[], [("inp:p50", "10%")]])
@pytest.mark.parametrize(
    "change",
    [
        lambda platform: platform.metrics.set("load", better="higher"),
        lambda platform: platform.experiments.set("test", variants={"b": 1, "a": 1}, correct="Swapped"),
        lambda platform: platform.experiments.set("test", id="anonymous_id", correct="Visitors"),
    ],
)
def test_a_stored_gain_does_not_outlive_the_definitions_that_it_rests_on(platform, change, guardrails):
    create(platform, guardrails=guardrails)
    feed(platform, "load", 0.8)
    feed(platform, "inp", 1)
    advise(platform)
    platform.experiments.set("test", owner="Web team")
    platform.check("test")
    assert stored(platform).action == "ship"
    change(platform)
    assert stored(platform).action == "wait"


def test_a_stored_look_does_not_outlive_its_metric(platform):
    create(platform, guardrails=[("inp:p50", "10%")])
    feed(platform, "load", 0.8)
    feed(platform, "inp", 0.5)
    assert advise(platform).action == "ship"
    platform.metrics.set("inp", better="higher")
    assert stored(platform).action == "wait"


def test_a_call_to_fix_the_data_opens_with_what_is_wrong(platform, clock):
    create(platform, ["load:p50", "inp:p50"], end=clock.now + HOUR)
    feed(platform, "load", 0.8)
    found = advise(platform, 2 * HOUR)
    assert (found.action, found.sentence.startswith("No event of inp counts")) == ("fix-data", True)


def test_an_open_overview_follows_a_direction_given_after_the_end(platform, clock):
    create(platform, ["basket:p50"], end=clock.now + HOUR)
    platform.metrics.add("basket", unit="EUR")
    feed(platform, "basket", 0.8)
    advise(platform, 2 * HOUR)
    assert platform.status().experiments[0].recommendation.action == "ship"
    platform.metrics.set("basket", better="higher")
    assert platform.status().experiments[0].recommendation.action == "wait"
