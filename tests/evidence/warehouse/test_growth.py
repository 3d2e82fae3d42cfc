"""A table that is written to during an analysis gives the exact answer for one of its states."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from quantab_platform import Sample, compare
from quantab_platform.errors import StoreUnavailableError
from quantab_platform.evidence.warehouse import dialects, reading
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.stats.scenario import Scenario
from tests.evidence.warehouse.twins import KEY, NOW, assert_close, frames, register
from tests.support.data import START

USERS = 4000


class Writer:
    """Commits one more batch from another thread and connection as each statement starts.

    The batches are late events, so no watermark on time could hide them. They are slow and all from the
    treatment, so a count from one state set against a quantile from another would show.
    """

    def __init__(self, lake, events, size):
        self._lake, self._size, self._rng = lake, size, np.random.default_rng(5)
        self._treated = events.filter(treated())
        self.pool, self._pending = ThreadPoolExecutor(1), None
        self.states = [events]

    def start_batch(self):
        if self._pending:
            self._pending.result()
        rows = self._treated[self._rng.integers(0, len(self._treated), self._size)]
        batch = rows.with_columns(value=self._rng.lognormal(8, 0.5, self._size))
        self.states.append(pl.concat([self.states[-1], batch]))
        self._pending = self.pool.submit(self._lake.append, "events", batch)


def treated():
    return pl.col("user_id").str.slice(1).cast(pl.Int64) >= USERS


@pytest.fixture
def no_snapshots(monkeypatch):
    """Makes PostgreSQL show each statement the latest rows, as Trino does."""
    postgres = dialects.DIALECTS["postgresql"]
    options = {**postgres.options, "isolation_level": "READ COMMITTED"}
    monkeypatch.setitem(dialects.DIALECTS, "postgresql", replace(postgres, options=options))


def analyze_while_writing(twins, monkeypatch, size, **options):
    events, exposures = frames(Scenario(users=USERS))
    twins.lake.create("events", events)
    twins.lake.create("exposures", exposures)
    register(twins.remote, twins.lake.url)
    twins.clock.advance(timedelta(hours=1))
    twins.remote.experiments.create(
        KEY, ["control", "treatment"], ["load:p90"], source="lake", start=START, end=NOW
    )
    writer, fetch = Writer(twins.lake, events, size), Warehouse.fetch

    def fetch_beside_a_write(*arguments):
        writer.start_batch()
        return fetch(*arguments)

    monkeypatch.setattr(Warehouse, "fetch", fetch_beside_a_write)
    with writer.pool:
        return twins.remote.analyze(KEY, **options), writer.states


def state_seen(analysis, states, **options):
    """The number of the state whose answer this is, which is checked against `compare`."""
    [result] = analysis.results
    number = [len(state) for state in states].index(result.control.events + result.treatment.events)
    arms = [states[number].filter(side) for side in (~treated(), treated())]
    expected = compare(
        *(Sample(arm["user_id"], arm["value"]) for arm in arms), "p90", horizon="anytime", **options
    ).to_dict()
    for part in ("control", "treatment", "difference", "relative", "p_value"):
        assert_close(result.to_dict()[part], expected[part], part)
    assert analysis.health.metrics["load"].events["treatment"] == result.treatment.events
    return number


@pytest.mark.usefixtures("no_snapshots")
@pytest.mark.parametrize(
    ("size", "options"),
    [(100, {}), (3000, {}), (1000, {"method": "bootstrap", "seed": 3})],
    ids=["trickle", "flood", "bootstrap"],
)
def test_the_answer_is_that_of_one_state(twins, monkeypatch, size, options):
    analysis, states = analyze_while_writing(twins, monkeypatch, size, **options)

    assert state_seen(analysis, states, **options) >= 3


def test_postgres_shows_every_statement_the_same_rows(twins, monkeypatch):
    if twins.lake.engine.name != "postgresql":
        pytest.skip("Only PostgreSQL keeps a snapshot")
    analysis, states = analyze_while_writing(twins, monkeypatch, 3000)

    assert state_seen(analysis, states) == 0


@pytest.mark.usefixtures("no_snapshots")
def test_running_out_of_attempts_gives_an_error_and_never_a_guess(twins, monkeypatch):
    monkeypatch.setattr(reading, "_MAX_RUNS", 1)

    with pytest.raises(StoreUnavailableError, match="changed too much between queries"):
        analyze_while_writing(twins, monkeypatch, 100)
