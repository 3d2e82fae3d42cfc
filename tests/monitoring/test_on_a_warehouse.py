"""A warehouse does not say when it changes, so its experiments are looked at on schedule."""

from quantab_platform import Platform
from quantab_platform.stats.scenario import Scenario
from tests.evidence.warehouse.lakes import PostgresLake
from tests.evidence.warehouse.twins import KEY, NOW, frames, register
from tests.support.data import Clock
from tests.support.monitored import DAY, HOUR, MINUTE


def test_a_warehouse_is_watched_and_then_asked_ever_more_rarely(sqlite_url, postgres_url):
    lake, clock = PostgresLake(postgres_url), Clock(NOW)
    events, exposures = frames(Scenario(users=200, effect=2))
    lake.create("events", events.clear())
    lake.create("exposures", exposures)
    with Platform(sqlite_url, clock=clock) as platform:
        register(platform, lake.url)
        options = {"source": "lake", "quiet_after": "30d", "schedules": {"aa": "off"}}
        platform.experiments.create(KEY, ["control=1", "treatment=1"], ["load:p50"], **options)
        platform.guardrails.add(KEY, "load:p50", "5%", on_breach="stop")
        assert not platform.monitor.run_once().alerts

        lake.append("events", events)
        clock.advance(MINUTE)
        assert [alert.details["stopped"] for alert in platform.monitor.run_once().alerts] == [True]

        clock.advance(4 * HOUR)
        assert [run.status for run in platform.monitor.run_once().runs] == ["ok", "ok"]
        assert {job.next_run for job in platform.jobs.list()} == {clock.now + HOUR}
        clock.advance(7 * DAY)
        platform.monitor.run_once()
        assert {job.state for job in platform.jobs.list()} == {"finished"}
        assert len(platform.results.list(KEY, kind="analysis")) == 2
