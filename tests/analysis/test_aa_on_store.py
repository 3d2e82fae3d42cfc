import json

import numpy as np
import pytest

from quantab_platform.analysis.aa import measure_aa
from quantab_platform.errors import InputError, NotFoundError, UnsupportedError
from quantab_platform.stats import registry
from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Inference, Interval
from quantab_platform.stats.sample import Sample
from tests.support.aa import check_sample
from tests.support.data import add_events
from tests.support.experiments import run_experiment


def test_an_experiment_is_checked_on_its_control_arm_alone(platform):
    control, _ = run_experiment(platform, effect=2.0)
    (check,) = platform.aa("test", ["load:p90"], seed=5).checks
    direct = check_sample(control, "p90", Options(seed=5))
    assert (check.users, check.events, check.status) == (400, len(control), "pass")
    assert (check.hits, check.histogram) == (direct.hits, direct.histogram)
    assert platform.analyze("test").health.aa == {"load:p90": "pass"}


def test_without_an_experiment_all_users_of_every_metric_are_split(platform):
    rng = np.random.default_rng(1)
    users, values = np.repeat(np.arange(500), 3), rng.lognormal(7, 1, 1500)
    add_events(platform.store, "other", ["gap"], 1)
    add_events(platform.store, "load", users, values)
    report = platform.aa(splits=200, seed=2)
    assert [(check.metric, check.statistic, check.status) for check in report.checks] == [
        ("load", "p50", "pass"),
        ("load", "p90", "pass"),
        ("other", "p50", "insufficient-data"),
        ("other", "p90", "insufficient-data"),
    ]
    assert (report.checks[0].users, report.checks[0].events) == (500, len(Sample(users, values)))
    assert platform.aa(splits=200, seed=2) == report


def test_trying_another_method_fails_loudly_and_leaves_the_experiment_trusted(platform, cli):
    run_experiment(platform)
    done = cli("aa", "test", "--method", "naive", "--seed", 1, "--json")
    checks = json.loads(done.stdout)["checks"]
    assert done.exit_code == 3
    assert [(check["status"], check["recorded"], check["method"]["name"]) for check in checks] == [
        ("fail", False, "naive")
    ] * 2
    assert checks[0]["false_positive_rate"] > 0.2
    assert platform.analyze("test").health.aa == {}


def always_significant(reducer, statistic, options):
    return Inference(difference=Interval(1, 0.5, 1.5), relative=None, p_value=0.0)


def test_a_failure_of_the_own_method_withholds_verdicts_until_a_full_check_passes(platform, monkeypatch):
    run_experiment(platform, measures=["load:mean"], users=100)
    with monkeypatch.context() as patch:
        patch.setitem(
            registry._BUILT_IN, "broken", registry.MethodSpec("broken", always_significant, ("mean",))
        )
        patch.setitem(registry.DEFAULTS, "mean", "broken")
        assert measure_aa(platform.store, "test", seed=1).failed
        assert platform.analyze("test").trustworthy
        platform.aa("test", seed=1)
    assert platform.report("test").verdict.tone == "withheld"
    assert not platform.aa("test", splits=20, seed=1).failed
    assert not platform.analyze("test").trustworthy
    platform.aa("test", seed=1)
    assert platform.analyze("test").trustworthy


def test_a_named_method_serves_the_statistics_that_it_can(platform):
    run_experiment(platform, measures=["load:p50", "load:over3000"])
    report = platform.aa("test", method="naive", seed=1)
    assert [check.method.name for check in report.checks] == ["naive", "two-proportion"]
    assert report.binding == report.checks[1:]
    with pytest.raises(UnsupportedError, match="two-proportion"):
        platform.aa("test", ["load:over3000"], "naive")


def test_the_command_sets_the_naive_rate_beside_the_default(platform, cli):
    run_experiment(platform)
    done = cli("aa", "test", "--seed", 1)
    assert done.exit_code == 0
    assert all(
        text in done.stdout for text in ("load:p90: PASS", "85 would fail", "naive", "seed 1", "Recorded")
    )
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_mistakes_say_what_to_type(platform):
    with pytest.raises(NotFoundError, match="quantab ingest events"):
        platform.aa()
    platform.experiments.create("bare", ["a", "b"])
    with pytest.raises(InputError, match="--metric"):
        platform.aa("bare")
    add_events(platform.store, "load", [1], 1)
    with pytest.raises(NotFoundError, match="Did you mean 'load'"):
        platform.aa(measures=["laod:p90"])
