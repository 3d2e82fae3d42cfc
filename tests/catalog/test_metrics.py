import pytest

from quantab_platform.errors import ConflictError, InputError, NotFoundError
from tests.support.data import add_events, add_exposures


@pytest.fixture
def metrics(platform):
    platform.metrics.add("load", unit="ms", cap=60_000)
    platform.metrics.add("checkout", base="load", where={"page": "/checkout"})
    return platform.metrics


def measure(platform, name):
    platform.experiments.create("test", ["control", "treatment"], [f"{name}:p90"])
    add_exposures(platform.store, "test", [1], "control")


def test_a_derived_metric_resolves_to_its_stream_and_follows_its_base(metrics):
    metrics.add("mobile", base="checkout", where={"Device": "mobile"}, step=8)
    metrics.set("load", cap=30_000, better="higher")
    mobile = metrics.get("mobile")
    assert (mobile.stream, mobile.where) == ("load", {"page": "/checkout", "device": "mobile"})
    assert (mobile.unit, mobile.better, mobile.cap, mobile.step) == ("ms", "higher", 30_000, 8)


def test_derivations_that_cannot_work_are_refused_whole(metrics, store):
    add_events(store, "lcp", [1], [900])
    for call, message in [
        (lambda: metrics.set("load", base="checkout", where={"os": "ios"}), "derives from itself"),
        (lambda: metrics.add("cart", base="checkout", where={"page": "/cart"}), "could match no event"),
        (lambda: metrics.add("cart", base="load"), "needs both"),
        (lambda: metrics.add("cart", base="load", where={"variant": "b"}), "cannot be a dimension"),
        (lambda: metrics.add("cart", base="load", where={"os": "ios"}, unit="s"), "never converted"),
        (lambda: metrics.add("lcp", base="load", where={"os": "ios"}), "would hide them"),
    ]:
        with pytest.raises((InputError, ConflictError), match=message):
            call()
    assert [(each.metric.name, each.version) for each in metrics.list()] == [
        ("checkout", 1),
        ("lcp", 0),
        ("load", 1),
    ]


def test_adding_again_changes_nothing_or_is_refused(metrics):
    metrics.add("load", unit="ms", cap=60_000)
    with pytest.raises(ConflictError, match="quantab metric set load"):
        metrics.add("load", unit="s")
    assert len(metrics.history("load")) == 1


def test_meaning_is_fixed_under_a_running_experiment_even_through_a_derived_metric(metrics, platform):
    measure(platform, "checkout")
    for name, change in [
        ("load", {"cap": 5000}),
        ("load", {"cap": None}),
        ("load", {"step": 8}),
        ("load", {"unit": "s"}),
        ("load", {"max_events_per_user": "off"}),
        ("checkout", {"where": {"page": "/cart"}}),
    ]:
        with pytest.raises(ConflictError, match="while 'test' is measuring it"):
            metrics.set(name, **change)
    assert metrics.set("load", unit="s", correct="it was always seconds").unit == "s"
    platform.experiments.stop("test")
    assert metrics.set("load", cap=5).cap == 5


def test_a_first_failure_value_may_come_at_any_time_and_is_then_fixed(metrics, platform):
    measure(platform, "checkout")
    metrics.set("load", failure_value=-1)
    for name, value in [("load", 0), ("load", None), ("checkout", "none")]:
        with pytest.raises(ConflictError, match="failure value of 'checkout'"):
            metrics.set(name, failure_value=value)


def test_failure_value_and_event_limit_are_typed_inherited_shown_and_cleared(metrics, cli):
    def both(name):
        return metrics.get(name).failure_value, metrics.get(name).max_events_per_user

    shown = cli("metric", "set", "load", "--failure-value", "-1", "--max-events-per-user", "200").stdout
    assert ("failure value" in shown, both("load"), both("checkout")) == (True, (-1, 200), (-1, 200))
    cli("metric", "set", "checkout", "--failure-value", "none", "--max-events-per-user", "off")
    assert both("checkout") == ("none", "off")
    cli("metric", "set", "load", "--clear", "failure-value", "--max-events-per-user", "auto")
    assert both("load") == (None, None)
    assert "max events per user: 200 -> none" in cli("metric", "history", "load").stdout


@pytest.mark.parametrize(
    "option",
    [{"max_events_per_user": each} for each in (0, 2.5, "many", True)]
    + [{"failure_value": each} for each in ("nan", "off", False)],
)
def test_a_failure_value_or_event_limit_that_means_nothing_is_refused(metrics, option):
    with pytest.raises(InputError, match="must be"):
        metrics.set("load", **option)


def test_a_metric_may_be_registered_after_its_data(platform):
    measure(platform, "lcp")
    add_events(platform.store, "lcp", [1, 1], [900, 950])
    assert platform.metrics.add("lcp", unit="ms", cap=60_000).cap == 60_000
    assert platform.metrics.show("lcp").events == 2


def test_a_unit_cannot_change_to_one_that_a_guardrail_does_not_fit(metrics, platform):
    platform.experiments.create("test", ["control", "treatment"])
    platform.guardrails.add("test", "checkout:p90", "100ms")
    with pytest.raises(InputError, match="guardrail on checkout:p90"):
        metrics.set("load", unit="bytes")
    assert metrics.get("load").unit == "ms"


def test_set_refuses_a_misspelt_name_but_takes_one_that_an_experiment_uses(metrics, platform):
    with pytest.raises(NotFoundError, match="Did you mean 'load'"):
        metrics.set("laod", unit="ms")
    measure(platform, "inp")
    assert metrics.set("inp", unit="ms").unit == "ms"


def test_a_dimension_that_is_not_kept_and_a_threshold_past_the_cap_are_noted(metrics, platform):
    metrics.add("paying", base="load", where={"plan": "pro"})
    assert "'plan' is not kept" in metrics.show("paying").notes[0]
    platform.experiments.create("test", {"a": 1, "b": 1}, ["load:over60000"])
    assert "can count nobody" in platform.experiments.show("test").notes[0]
