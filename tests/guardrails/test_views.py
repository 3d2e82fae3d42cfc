"""What `check` and `analyze` say of situations from production, under default settings."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from quantab_platform.store.imports import imports
from tests.support.data import add_events, add_exposures
from tests.support.monitored import on_sqlite
from tests.support.production import Production, microseconds, moment

pytestmark = on_sqlite
NOW = 72


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def seen(rng):
    return Production.draw(rng, 12_000, NOW)


@pytest.fixture
def check(platform, clock):
    """Store some traffic under one guardrail, and give the gate with that guardrail's standing."""

    def run(traffic=None, measure="load:p90", tolerance="20%", metric=None, **options):
        if traffic is not None:
            clock.now = moment(0)
            platform.metrics.add("load", **({"unit": "ms"} if metric is None else metric))
            platform.experiments.create("test", {"control": 50, "treatment": 50}, [measure], **options)
            platform.guardrails.add("test", measure, tolerance)
            clock.now = moment(NOW)
            traffic.store_in(platform.store)
        gate = platform.check("test")
        return gate, gate.analysis.standings[0]

    return run


def verdict(platform):
    return platform.report("test").verdict.sentence


def codes(gate):
    return gate.analysis.health.codes


def test_a_healthy_experiment_passes(check, seen):
    gate, standing = check(seen)
    assert (gate.decision, standing.view, codes(gate)) == ("pass", "whole", set())


@pytest.mark.parametrize(("factor", "hours"), [(4, 3), (1.8, 12)])
@pytest.mark.parametrize("measure", ["load:p50", "load:p90", "load:mean"])
def test_harm_that_began_lately_breaches_and_the_alert_says_since_when(
    check, seen, platform, measure, factor, hours
):
    gate, standing = check(seen.slower(factor, seen.treated & (seen.hour > NOW - hours)), measure)

    assert (gate.decision, standing.view) == ("fail", "recent")
    assert standing.since >= moment(NOW - 25)
    assert f"for {standing.result.treatment.users:,} users" in standing.why
    (alert,) = platform.alerts.list()
    assert standing.why in alert.message
    assert alert.details["result"]["view"] == "recent"


@pytest.mark.parametrize(
    ("hours", "silent_arm", "decision"), [(2, 1, "fail"), (30, 1, "fail"), (2, 0, "undecided")]
)
def test_a_variant_that_goes_silent_breaches_and_a_silent_control_blocks(
    check, seen, hours, silent_arm, decision
):
    lost = (
        (seen.arm[seen.user] == silent_arm) & (seen.hour > NOW - hours) & (seen.hour > seen.entry[seen.user])
    )
    entered = replace(seen, entry=np.where(seen.entry < NOW - hours, seen.entry, NOW + 1))
    gate, standing = check(
        entered.keeping(~lost & (seen.entry[seen.user] < NOW - hours)), end=moment(NOW + 0.5)
    )
    assert (gate.decision, standing.view) == (decision, "recent")
    assert "only 0 of" in standing.why


def test_what_hits_both_arms_is_no_harm(check, seen):
    outage = seen.slower(5, seen.hour > NOW - 8)
    assert check(outage.keeping(outage.hour < NOW - 2))[0].decision == "pass"


@pytest.mark.parametrize("measure", ["load:p90", "load:mean"])
def test_a_change_of_mix_cannot_hide_slower_pages(check, seen, rng, platform, cli, measure):
    gate, standing = check(seen.with_pages(rng, (0.5, 0.15)).slower(1.4), measure)

    assert (gate.decision, standing.view) == ("fail", "like-for-like")
    assert standing.harm.estimate == pytest.approx(0.4, abs=0.12)
    (result,) = platform.analyze("test").results
    assert result.relative.estimate < 0.1
    assert result.like_for_like.method.parameters["within"] == ["page"]
    assert "But the mix of page changed. Like for like," in " ".join(cli("analyze", "test").stdout.split())


def test_a_breach_that_the_mix_caused_says_so(check, seen, rng):
    gate, standing = check(seen.with_pages(rng, (0.1, 0.6)))
    assert (gate.decision, standing.view) == ("fail", "whole")
    assert "mix of page caused it" in standing.why


def test_a_dimension_that_names_the_variant_is_no_mix(check, seen):
    gate, standing = check(replace(seen, dimensions={"page": np.where(seen.treated, "/new", "/old")}))
    assert (gate.decision, standing.result.like_for_like) == ("pass", None)


def test_history_that_holds_the_treatment_is_not_used(check, rng, platform):
    seen = Production.draw(rng, 8000, NOW, history=6)
    gate, standing = check(seen.slower(1.45, seen.arm[seen.user] == 1))

    assert (gate.decision, standing.view) == ("fail", "unadjusted")
    (result,) = platform.analyze("test").results
    assert result.note("history-unbalanced")
    assert result.relative.estimate == pytest.approx(0.45, abs=0.15)


def test_an_exposure_logged_a_moment_late_leaves_the_effect(check, seen, platform):
    assert check(replace(seen.slower(1.45), entry=seen.entry + 0.001))[0].decision == "fail"
    assert platform.analyze("test").results[0].unadjusted is None


def test_lost_slow_loads_block_safe_until_they_are_declared(check, seen, rng, platform):
    later = seen.hour > seen.entry[seen.user]
    gate, standing = check(
        seen.keeping(~(seen.treated & later & (seen.value > 1500) & (rng.random(len(later)) < 0.5)))
    )

    assert (gate.decision, standing.view) == ("undecided", "missing-as-worst")
    assert "its users send fewer events" in verdict(platform)
    platform.experiments.set("test", expect_fewer_events=True)
    assert check()[0].decision == "pass"


def test_more_engaged_users_pass_and_explain_a_share_that_breaches(check, seen, rng, platform):
    later = seen.hour > seen.entry[seen.user]
    assert check(seen.keeping(seen.treated | ~later | (rng.random(len(later)) < 0.4)))[0].decision == "pass"
    platform.guardrails.add("test", "load:over3000", "5%")
    platform.check("test")
    (alert,) = platform.alerts.list()
    assert "more chances" in alert.message.splitlines()[0]


@pytest.mark.parametrize("mark", [-1, 0])
def test_failures_in_disguise_block_safe_and_breach_once_declared(check, seen, platform, mark):
    gate, _ = check(replace(seen, value=np.where(seen.treated & (seen.value > 2900), mark, seen.value)))
    assert (gate.decision, gate.analysis.trustworthy) == ("undecided", False)
    assert f"--failure-value {mark}`" in " ".join(gate.reasons)

    platform.metrics.set("load", failure_value=mark)
    gate, standing = check()
    assert (standing.state, standing.result.treatment.estimate) == ("breached", None)
    assert "Failures leave" in verdict(platform)


def test_negative_values_in_both_arms_wait_for_a_declaration_but_a_stray_one_does_not(check, seen, platform):
    assert check(replace(seen, value=np.where(seen.user == 0, -1, seen.value)))[0].decision == "pass"
    add_events(platform.store, "load", np.flatnonzero(seen.entry < 2), -5, moment(3))
    gate, _ = check()
    assert (gate.decision, codes(gate)) == ("undecided", {"negative-values"})
    platform.metrics.set("load", failure_value="none")
    assert check()[0].decision == "pass"


@pytest.mark.parametrize(("factor", "decision"), [(1, "pass"), (1.45, "fail")])
def test_a_looping_client_neither_makes_nor_hides_a_verdict(check, seen, rng, platform, factor, decision):
    loop = rng.uniform(NOW - 5, NOW, 30_000), rng.uniform(4000, 9000, 30_000) if factor == 1 else 100
    assert check(seen.slower(factor).with_bot(1, loop[0], loop[1] * np.ones(30_000)))[0].decision == decision
    (result,) = platform.analyze("test").results
    assert result.method.parameters["users_capped"] >= 1
    assert result.treatment.events > 30_000
    assert result.relative.estimate == pytest.approx(factor - 1, abs=0.12)


@pytest.mark.parametrize(
    "stray", [np.array([NOW + 3.0]), np.linspace(NOW - 20, NOW, 500)], ids=["clock", "bot"]
)
def test_one_user_does_not_keep_a_dead_feed_fresh(check, seen, platform, stray):
    alive = seen.keeping(seen.hour < NOW - 20).with_bot(1, stray, np.full(len(stray), 900))
    gate, _ = check(replace(alive, entry=np.minimum(alive.entry, NOW - 20)))
    assert (gate.decision, "stale" in codes(gate)) == ("undecided", True)
    assert [alert.kind for alert in platform.alerts.list()] == ["feed-quiet"]


def test_a_misdated_exposure_does_not_hide_a_drift(check, seen, rng):
    entry = np.r_[-25 * 365 * 24, seen.entry[1:]]
    arm = (rng.random(len(entry)) < np.where(seen.entry < NOW / 2, 0.3, 0.7)) * 1
    assert "split-drift" in codes(check(replace(seen, entry=entry, arm=arm))[0])


@pytest.mark.parametrize("change", ["ramp", "resume"])
def test_a_pass_is_about_the_events_since_the_last_widening(check, seen, platform, clock, change):
    assert check(seen, coverage="10%")[0].decision == "pass"
    if change == "resume":
        platform.experiments.stop("test")
        assert check()[0].decision == "fail"
        platform.experiments.resume("test")
    else:
        platform.experiments.ramp("test", "50%")
    gate, standing = check()
    assert (gate.decision, standing.view, standing.since) == ("undecided", "recent", clock.now)

    add_events(platform.store, "load", seen.user, seen.value, clock.now)
    assert check()[0].decision == "pass"


def begin_import(store, first, last):
    with store.write() as commit:
        span = {"first_us": int(microseconds(first)), "last_us": int(microseconds(last))}
        record = imports.begin(commit, "events", "backfill.csv", "x", **span)
    add_events(store, "load", [0], 900, moment(first), import_id=record.id)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("span", [(-7200, -7000), (1, 40)], ids=["last year", "the first days"])
@pytest.mark.parametrize("fault", ["slow", "silent"])
def test_an_import_of_other_times_silences_no_breach(check, seen, platform, clock, fault, span, killed):
    check(seen.keeping(seen.hour < NOW - 2))
    begin_import(platform.store, *span)
    clock.advance(timedelta(minutes=5 * killed))
    late = seen.slower(4).keeping((seen.hour >= NOW - 2) & (~seen.treated | (fault == "slow")))
    add_events(platform.store, "load", late.user, late.value, microseconds(late.hour))

    platform.monitor.run_once()
    assert "guardrail-breached" in [alert.kind for alert in platform.alerts.list()]
    assert ("import-unfinished" in codes(check()[0])) == (span[0] > 0)


def test_half_of_a_file_of_these_very_events_is_not_judged(check, seen, platform):
    check(seen)
    begin_import(platform.store, NOW - 2, NOW)
    add_events(platform.store, "load", np.flatnonzero(seen.arm), 9000, moment(NOW - 0.01))
    assert (check()[0].decision, platform.alerts.list()) == ("undecided", [])


@pytest.mark.parametrize(("errors", "decision"), [((0, 0), "pass"), ((4, 4), "pass"), ((0, 400), "fail")])
def test_rare_errors_are_decided_and_fail_no_aa_check(check, rng, platform, errors, decision):
    seen = Production.draw(rng, 4000, NOW)
    values = np.zeros(len(seen.user))
    for side, count in zip((~seen.treated, seen.treated), errors, strict=True):
        values[rng.choice(np.flatnonzero(side), count, replace=False)] = 1
    check(replace(seen, value=values), "load:mean", "1.5pp", metric={})

    assert not platform.aa("test").failed
    gate, standing = check()
    assert (gate.decision, standing.result.method.parameters["hit_value"]) == (decision, 1)


def test_a_tolerance_that_cannot_fit_the_data_says_what_would(check, seen, platform):
    _, standing = check(replace(seen, value=0 * seen.value), "load:mean", "5%", metric={})
    assert (standing.state, "0.5pp" in standing.why) == ("watching", True)
    platform.guardrails.set("test", "load:mean", "1pp")
    add_events(platform.store, "load", seen.user, seen.value, moment(NOW))
    assert check()[1].state == "insufficient-data"


def test_events_that_mostly_fail_to_join_are_named(check, seen, platform):
    gate, _ = check(seen.keeping(seen.user % 5 == 0))
    assert "events-left-out" not in codes(gate)
    strangers = seen.keeping(seen.user % 5 > 0)
    add_events(platform.store, "load", [f"{user}.0" for user in strangers.user], strangers.value, moment(NOW))
    assert "events-left-out" in codes(check()[0])


def test_the_aa_check_weighs_history_by_tenure_as_analyze_does(check, rng, platform):
    seen = Production.draw(rng, 3000, NOW, history=6)
    twins = np.flatnonzero(seen.arm == 0)
    own = seen.keeping(seen.arm[seen.user] == 0)
    check(replace(own, entry=np.where(seen.arm, NOW + 1, seen.entry)), end=moment(NOW + 0.5))
    # With a copy of control as treatment, both see the same users, and must find the same gain in them.
    add_exposures(platform.store, "test", twins + 10_000, "treatment", microseconds(seen.entry[twins]))
    add_events(platform.store, "load", own.user + 10_000, own.value, microseconds(own.hour))

    analyzed = platform.analyze("test").results[0].method.parameters["variance_reduction"]
    checked = platform.aa("test", splits=20).checks[0].method.parameters["variance_reduction"]
    assert checked == pytest.approx(analyzed, abs=0.01)
