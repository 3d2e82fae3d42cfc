"""What ended experiments add to pruning and to the monitor's search for work, beside a store with none."""

from datetime import timedelta

from quantab_platform import Platform
from quantab_platform.domain.settings import Settings
from quantab_platform.monitoring.jobs.agenda import Agenda
from quantab_platform.store import definitions
from tests.benchmarks.harness import Row, measure
from tests.support.data import START, Clock, add_events
from tests.support.monitored import DAY, HOUR, SECOND, add_ended, begin, settle

SHAPES, SIZES = ("plain",), ("usual",)
ENDED = (100, 400)
RUNNING = 100


def _minute(store, agenda):
    """A minute's polls, with an event to find. The jobs that they lead to are left out of the time."""
    add_events(store, "page_load", [1], [1.0], store.now())
    seconds = 0
    for second in range(60):
        store.now.advance(SECOND)
        poll = measure(lambda sweep=not second: agenda.due(sweep=sweep), repeats=1)
        seconds += poll.seconds
        for job in poll.value:
            begin(store, job)()
    return seconds


def _times(platform, agenda):
    store = platform.store
    store.now.advance(2 * HOUR)
    settle(store, agenda)
    minute = min(_minute(store, agenda) for _ in range(2))
    cold = measure(lambda: Agenda(store).due(sweep=True))
    prune = measure(platform.db.prune)
    assert not cold.value
    assert not prune.value.events
    return minute, cold.seconds, prune.seconds


def run(size, shape, folder):
    works = (
        ("a minute of the monitor's polls", 0.5),
        ("a new monitor's first poll", None),
        ("db prune with nothing to delete", None),
    )
    table = []
    with Platform(f"sqlite:///{folder}/year.db", clock=Clock(START)) as platform:
        with platform.store.write(create=True) as commit:
            definitions.save(commit, Settings(retention=timedelta(days=365)))
        for number in range(RUNNING):
            platform.experiments.create(
                f"on-{number}", {"a": 50, "b": 50}, ["page_load:p50"], end=START + 28 * DAY
            )
        agenda = Agenda(platform.store)
        without = _times(platform, agenda)
        for had, count in zip((0, *ENDED), ENDED, strict=False):
            add_ended(platform, [f"over-{number}" for number in range(had, count)])
            for (work, target), ours, theirs in zip(works, _times(platform, agenda), without, strict=True):
                work = f"{work}, {RUNNING} running and {count} ended experiments"
                table.append(Row(work, "the same with none ended", ours, theirs, target))
    for file in folder.glob("year.db*"):
        file.unlink()
    return table
