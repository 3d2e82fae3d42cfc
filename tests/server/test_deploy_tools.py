"""The files in config/ for Argo Rollouts, Flagger and Prometheus, against a real server.

The first two are judged by those tools' documented rules, and the last by `promtool`.
"""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.collector import call
from tests.support.monitored import DAY, HOUR, Watched, on_sqlite, scans
from tests.support.services import require

CONFIG = Path(__file__).parents[2] / "config"
RULES = CONFIG / "prometheus-rules.yaml"
KEY = "edge-cache"
TRAFFIC = {"good": {}, "slow": {"slowdown": 2}, "thin": {"control": 3}}

pytestmark = on_sqlite


def argo_measurement(metric, api, experiment):
    web = metric["provider"]["web"]
    arguments = {"url": "", "experiment": experiment, "key": api.read_key}

    def filled(text):
        return re.sub(r"\{\{args\.(\w+)\}\}", lambda found: arguments[found[1]], text)

    headers = {each["key"]: filled(each["value"]) for each in web["headers"]}
    reply = call(api.url, filled(web["url"]), headers=headers)
    if not 200 <= reply.status < 300:
        return "Error"
    result = reply.json()[re.fullmatch(r"\{\$\.(\w+)\}", web["jsonPath"])[1]]
    for condition, phase in (("failureCondition", "Failed"), ("successCondition", "Successful")):
        if result == re.fullmatch(r'result == "(\w+)"', metric[condition])[1]:
            return phase
    return "Inconclusive"


def argo_analysis(api, experiment=KEY, before_each=lambda _number: None):
    """Measure until the analysis ends, and give its phase and the number of measurements."""
    (metric,) = yaml.safe_load((CONFIG / "argo-rollouts.yaml").read_text())["spec"]["metrics"]
    limits = {"Failed": metric["failureLimit"], "Inconclusive": metric["inconclusiveLimit"], "Error": 4}
    seen = []
    while len(seen) < metric["count"]:
        before_each(len(seen))
        seen.append(argo_measurement(metric, api, experiment))
        for phase, limit in limits.items():
            if Counter(seen)[phase] > limit:
                return phase, len(seen)
        if seen[-metric["consecutiveSuccessLimit"] :] == ["Successful"] * metric["consecutiveSuccessLimit"]:
            break
    return "Successful", len(seen)


@pytest.mark.parametrize(
    ("traffic", "outcome"),
    [("good", ("Successful", 4)), ("slow", ("Failed", 4)), ("thin", ("Inconclusive", 120))],
)
def test_argo_succeeds_only_on_a_pass(api, platform, traffic, outcome):
    test = Watched(platform, KEY)
    assert argo_analysis(api, before_each=lambda n: n == 3 and test.feed(**TRAFFIC[traffic])) == outcome
    assert argo_analysis(api, "misspelt") == ("Error", 5)


def flagger_move(api):
    """What Flagger does with a canary that has passed its own checks."""
    passed = {}
    for hook in yaml.safe_load((CONFIG / "flagger.yaml").read_text())["spec"]["analysis"]["webhooks"]:
        metadata = {name: value.replace("READ_KEY", api.read_key) for name, value in hook["metadata"].items()}
        body = {
            "name": "shop",
            "namespace": "web",
            "phase": "Progressing",
            "checksum": "1",
            "metadata": metadata,
        }
        url = urlsplit(hook["url"])
        passed[hook["type"]] = 200 <= call(api.url, f"{url.path}?{url.query}", body).status <= 202
    return "roll back" if passed["rollback"] else "promote" if passed["confirm-promotion"] else "wait"


@pytest.mark.parametrize(("traffic", "move"), [("good", "promote"), ("slow", "roll back"), ("thin", "wait")])
def test_flagger_promotes_on_a_pass_and_rolls_back_on_a_fail(api, platform, traffic, move):
    assert flagger_move(api) == "wait"
    Watched(platform, KEY).feed(**TRAFFIC[traffic])
    assert flagger_move(api) == move


def scrape(api):
    """Each series, written as Prometheus writes it, with its value."""
    families = text_string_to_metric_families(api.read("/metrics").content.decode())
    return {
        sample.name
        + "{"
        + ",".join(f'{name}="{text}"' for name, text in sample.labels.items())
        + "}": sample.value
        for family in families
        for sample in family.samples
    }


def test_the_series_say_what_the_latest_look_found(api, platform, clock):
    Watched(platform, steps="10%,100%").feed(slowdown=1.5).tick()
    with scans(platform.store) as found:
        series = scrape(api)
    assert not found
    guardrail = 'experiment="test",measure="test:p50"'
    low, estimate, high = (
        series[f'quantab_guardrail_harm{{bound="{bound}",{guardrail},scale="relative",variant="treatment"}}']
        for bound in ("low", "estimate", "high")
    )
    assert 0.2 < low < estimate < high
    assert estimate == pytest.approx(0.5, abs=0.02)
    expected = {
        'quantab_experiment_coverage_ratio{experiment="test"}': 0.1,
        'quantab_experiment_state{experiment="test",state="running"}': 1,
        'quantab_experiment_look_timestamp_seconds{experiment="test"}': clock().timestamp(),
        f'quantab_guardrail_state{{{guardrail},state="breached",variant="treatment"}}': 1,
        f'quantab_guardrail_state{{{guardrail},state="safe",variant="treatment"}}': 0,
        f'quantab_guardrail_tolerance{{{guardrail},scale="relative",variant="treatment"}}': 0.2,
        'quantab_rollout_state{experiment="test",state="halted"}': 1,
        "quantab_alerts_open{}": 1,
    }
    assert {name: series[name] for name in expected} == expected
    fresh = series['quantab_experiment_fresh_timestamp_seconds{experiment="test",metric="test"}']
    assert clock().timestamp() - fresh == pytest.approx(90, abs=60)


def promtool(*arguments, **options):
    require(shutil.which("promtool"), "promtool")
    done = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_firing(series, now, folder, expected, rise=0):
    """Have Prometheus see these values for 20 minutes. Its clock starts at 0, so times are moved there."""
    shifted = {
        name: value - now.timestamp() if "_timestamp_seconds" in name else value
        for name, value in series.items()
    }
    firing = [{"labels": f'{{alertname="Quantab{name}"}}', "value": 1} for name in expected]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{value:f}+{rise}x20"} for name, value in shifted.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": firing}],
    }
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", folder / "test.yaml")


def test_each_prometheus_rule_fires_when_it_should_and_not_before(api, platform, clock, tmp_path):
    def expect(*alerts):
        assert_firing(scrape(api), clock(), tmp_path, alerts)

    promtool("check", "rules", RULES)
    test = Watched(platform, steps="10%,100%").feed()
    test.tick()
    promtool("check", "metrics", input=api.read("/metrics").content.decode())
    expect()
    clock.advance(HOUR / 2)
    expect("MonitorBehind")
    test.feed(900, slowdown=2).tick()
    expect("GuardrailBreached", "RolloutHalted")
    test.feed(2000, 10).tick(2 * DAY)
    expect("GuardrailBreached", "RolloutHalted", "DataUntrustworthy", "FeedStale", "RolloutStalled")
    platform.experiments.stop("test")
    test.tick()
    expect()
    assert_firing({"quantab_status_readable": 0}, clock(), tmp_path, ["Unreachable"])
    restarts = {"quantab_status_readable": 0, "quantab_monitor_restarts_total": 0}
    assert_firing(restarts, clock(), tmp_path, ["Unreachable", "MonitorRestarting"], rise=1)
