"""Running an experiment on a source from the command line, and what is said when the source is wrong."""

import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from quantab_platform import QuantabError
from quantab_platform.analysis.context import open_context, open_evidence
from quantab_platform.analysis.model import Request
from quantab_platform.cli.main import app
from quantab_platform.domain.metric import Metric
from quantab_platform.errors import InputError, StoreUnavailableError, UnsupportedError
from quantab_platform.evidence.warehouse import connection
from quantab_platform.evidence.warehouse.dialects import DIALECTS
from quantab_platform.stats.scenario import Scenario
from tests.evidence.warehouse.twins import KEY, NOW, frames, register
from tests.support.postgres import PASSWORD

CONFIG = """
[sources.lake]
url = "env:LAKE_URL"
events = { table = "events" }
exposures = { table = "exposures" }

[experiments.trial]
source = "lake"
variants = ["control=50", "treatment=50"]
metrics = ["load:p90"]
guardrails = [{ metric = "load:p90", tolerance = "5%" }]
"""


def fill(twins, scenario, **options):
    events, exposures = frames(scenario)
    twins.lake.create("events", events)
    twins.lake.create("exposures", exposures)
    register(twins.remote, twins.lake.url)
    twins.remote.experiments.create(KEY, ["control", "treatment"], ["load:p50"], source="lake", **options)
    return events


def test_the_commands_and_the_monitor(lake, tmp_path, sqlite_url, monkeypatch):
    until_now = pl.col("timestamp") + (datetime.now(UTC) - NOW)
    for name, frame in zip(("events", "exposures"), frames(Scenario(users=1500, effect=0.4)), strict=True):
        lake.create(name, frame.with_columns(until_now))
    (tmp_path / "lake.toml").write_text(CONFIG)
    monkeypatch.setenv("LAKE_URL", lake.url)

    def run(code, *arguments):
        result = CliRunner().invoke(app, ["--db", sqlite_url, *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert PASSWORD not in result.output
        return result

    run(0, "apply", tmp_path / "lake.toml")
    run(3, "monitor", "--once")
    alerts = json.loads(run(0, "alerts", "list", "--json").stdout)["alerts"]
    gate = json.loads(run(3, "check", KEY, "--json").stdout)
    analysis = json.loads(run(0, "analyze", KEY, "--json").stdout)

    assert [alert["kind"] for alert in alerts] == ["guardrail-breached"]
    assert gate["results"][0]["state"] == "breached"
    assert analysis["health"]["aa"] == {"load:p90": "pass"}
    assert analysis["source"]["name"] == "lake"
    assert "keeps no history" in run(1, "results", "verify", analysis["id"]).output


def test_aa_takes_whole_users_and_records_their_share(twins, monkeypatch):
    events = fill(twins, Scenario(users=3000))
    monkeypatch.setattr("quantab_platform.evidence.warehouse.events.SAMPLE_EVENTS", 4000)
    experiment = twins.remote.experiments.get(KEY)
    with (
        twins.remote.store.read() as store,
        open_evidence(store, experiment, experiment.window(), NOW) as source,
    ):
        sample, share = source.events(Metric(name="load")).sample("control")

    def users(frame):
        return {tuple(values) for values in frame.group_by("user_id").agg(pl.col("value").sort())["value"]}

    taken = users(pl.DataFrame({"user_id": sample.users, "value": sample.values}))
    assert taken < users(events)
    assert len(taken) / 3000 == pytest.approx(share, abs=0.03)
    assert 0.25 < share < 0.35
    [check] = twins.remote.aa(KEY, splits=200, seed=1).to_dict()["checks"]
    assert (check["status"], check["method"]["parameters"]["user_sample"]) == ("pass", share)


def test_one_user_in_four_comes_whole_from_a_source_and_from_the_store(twins):
    events, exposures = frames(Scenario(users=1500))
    twins.load(events, exposures)
    twins.create(["load:p90"])

    def users(frame):
        rows = frame.sort("value").group_by("user_id").agg("timestamp", "value").drop("user_id").rows()
        return {(tuple(times), tuple(values)) for times, values in rows}

    everyone = users(events.with_columns(pl.col("timestamp").dt.epoch("us")))
    for platform in (twins.local, twins.remote):
        with open_context(platform.store, KEY, Request()) as context:
            past = context.evidence.events(Metric(name="load")).one_user_in(4)
        taken = users(pl.DataFrame({"user_id": past.users, "timestamp": past.times_us, "value": past.values}))
        assert taken < everyone
        assert len(taken) / len(everyone) == pytest.approx(1 / 4, abs=0.04)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({"table": "evnts"}, "cannot read the table 'evnts'.*does not exist"),
        ({"table": "nowhere.events"}, "cannot read the table 'nowhere.events'.*does not exist"),
        ({"value": "valeu"}, "has no column 'valeu'. Did you mean 'value'.*Set `value`"),
        ({"value": "device"}, "'device' of 'events' in the source 'lake' is not a number"),
        ({"timestamp": "value"}, "is not a timestamp. Set `timestamp`"),
        ({"event_id": "id"}, "has no column 'id'"),
    ],
)
def test_a_wrong_table_or_column_is_named(twins, events, message):
    fill(twins, Scenario(users=5))
    register(twins.remote, twins.lake.url, events)

    with pytest.raises(InputError, match=message):
        twins.remote.analyze(KEY)


def test_what_the_config_leaves_out_is_named(twins):
    fill(twins, Scenario(users=5))
    experiments = twins.remote.experiments
    experiments.create("visits", ["a", "b"], ["load:p50"], source="lake", id="anonymous_id")

    with pytest.raises(UnsupportedError, match="has no dimension 'country'"):
        twins.remote.analyze(KEY, by="country")
    with pytest.raises(InputError, match='Add `anonymous_id = "COLUMN"`'):
        twins.remote.analyze("visits")


def test_too_large_an_answer_is_refused(twins, monkeypatch):
    fill(twins, Scenario(users=300))
    monkeypatch.setattr(connection, "MAX_ROWS", 500)

    with pytest.raises(UnsupportedError, match="over 500 rows"):
        twins.remote.analyze(KEY)


def failure(platform, url):
    """The error for a source at this URL, which must hold no password even in its traceback."""
    register(platform, url)
    platform.experiments.create(KEY, ["control", "treatment"], ["load:p50"], source="lake")
    with pytest.raises(QuantabError) as caught:
        platform.analyze(KEY)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
    return caught.value


SECRET = "hunter2"


@pytest.mark.parametrize(
    ("url", "kind", "message"),
    [
        ("postgresql://quantab:{secret}@{server}/x", StoreUnavailableError, "authentication failed"),
        ("postgresql://quantab@{server}/x?password={secret}", StoreUnavailableError, "authentication failed"),
        ("postgresql://quantab:{secret}@x@{server}/x", InputError, "%40"),
        (
            "postgresql+pg8000://quantab:{secret}@{server}/x",
            UnsupportedError,
            "pg8000, which is not installed",
        ),
        ("mysql://quantab:{secret}@{server}/x", UnsupportedError, "only PostgreSQL and Trino"),
        ("env:NO_SUCH_VARIABLE", InputError, "NO_SUCH_VARIABLE is not set"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(twins, postgres, url, kind, message):
    error = failure(twins.remote, url.format(secret=SECRET, server=f"127.0.0.1:{postgres.port}"))

    assert isinstance(error, kind)
    assert message in str(error)


def test_a_missing_trino_driver_says_what_to_install(twins, postgres, monkeypatch):
    monkeypatch.setitem(sa.dialects.registry.impls, "trino", lambda: __import__("trino.sqlalchemy"))
    monkeypatch.setitem(sys.modules, "trino.sqlalchemy", None)

    error = failure(twins.remote, f"trino://quantab:{SECRET}@127.0.0.1:{postgres.port}/hive")

    assert "pip install 'quantab-platform[trino]'" in str(error)


@pytest.mark.parametrize(
    ("url", "scheme"),
    [
        ("trino://a:b@127.0.0.1:8443/hive", "https"),
        ("trino://a@127.0.0.1:8443/hive?access_token=b", "https"),
        ("trino://a@127.0.0.1:8443/hive?http_scheme=https", "https"),
        ("trino://a@127.0.0.1:8080/hive", None),
    ],
)
def test_trino_credentials_go_over_tls(url, scheme):
    assert DIALECTS["trino"].connect_arguments(sa.make_url(url))["http_scheme"] == scheme


class TestOnPostgres:
    @pytest.fixture(autouse=True)
    def _only_there(self, lake):
        if lake.engine.name != "postgresql":
            pytest.skip("Needs PostgreSQL's functions")

    def filtered_by(self, twins, condition):
        twins.lake.execute(f"CREATE VIEW filtered AS SELECT * FROM events WHERE {condition}")
        register(twins.remote, twins.lake.url, {"table": "filtered"})

    def test_not_even_a_view_can_write(self, twins):
        fill(twins, Scenario(users=5))
        twins.lake.execute("CREATE SEQUENCE reads")
        self.filtered_by(twins, "nextval('reads') > 0")

        with pytest.raises(QuantabError, match="read-only transaction"):
            twins.remote.analyze(KEY)

    def test_a_locked_table_ends_a_check_at_its_deadline_and_not_before(self, twins):
        fill(twins, Scenario(users=50))
        register(twins.remote, f"{twins.lake.url}?options=-c lock_timeout=20")

        with ThreadPoolExecutor(1) as pool, twins.lake.engine.connect() as loader:
            loader.exec_driver_sql("LOCK TABLE events")
            patient = pool.submit(twins.remote.check, KEY, wait="10m")
            with pytest.raises(
                StoreUnavailableError, match="the table 'events': another program holds a lock"
            ):
                twins.remote.check(KEY, wait="1s")
            assert not patient.done()
        assert patient.result().decision == "undecided"

    def test_every_wait_has_a_limit_by_default(self, twins):
        fill(twins, Scenario(users=50))
        limits = ("lock_timeout", "statement_timeout", "idle_in_transaction_session_timeout")
        self.filtered_by(twins, " AND ".join(f"current_setting('{name}') <> '0'" for name in limits))

        assert twins.remote.analyze(KEY).results[0].control.events > 0

    def test_a_source_may_be_behind_a_pooler(self, twins, postgres):
        fill(twins, Scenario(users=50))
        direct = twins.remote.analyze(KEY).results

        with postgres.pooled(twins.lake.url) as url:
            register(twins.remote, url)
            assert [twins.remote.analyze(KEY).results for _ in range(2)] == [direct] * 2

    def test_infinite_times_are_counted_without_reading_old_partitions(self, twins):
        fill(twins, Scenario(users=50))
        twins.lake.execute(
            "CREATE TABLE parted (LIKE events) PARTITION BY RANGE (timestamp);"
            "CREATE TABLE old PARTITION OF parted FOR VALUES FROM ('2000-01-01') TO ('2020-01-01');"
            "CREATE TABLE rest PARTITION OF parted DEFAULT;"
            "INSERT INTO parted SELECT * FROM events;"
            "INSERT INTO parted VALUES ('u1', 'load', 1, 'infinity'), ('u1', 'load', 1, '-infinity');"
            f"INSERT INTO exposures VALUES ('u1', '{KEY}', 'control', 'infinity')"
        )
        register(twins.remote, twins.lake.url, {"table": "parted"})

        with twins.lake.engine.connect() as other:
            # A statement that was to read it would wait for this lock, and fail.
            other.exec_driver_sql("LOCK TABLE old")
            health = twins.remote.analyze(KEY).health

        assert health.metrics["load"].dropped["unusable_time"] == 2
        assert health.exposures_dropped == {"unusable_time": 1}

    def test_a_connection_lost_midway_fails_the_job_until_the_source_is_back(self, twins):
        fill(twins, Scenario(users=50))
        self.filtered_by(twins, "pg_terminate_backend(pg_backend_pid())")

        runs = twins.remote.monitor.run_once().runs
        assert runs
        assert all("The source 'lake' is unavailable" in run.detail for run in runs)

        twins.lake.execute("CREATE OR REPLACE VIEW filtered AS SELECT * FROM events")
        twins.clock.advance(timedelta(minutes=2))
        again = twins.remote.monitor.run_once()
        assert (len(again.runs), again.failed) == (len(runs), False)
