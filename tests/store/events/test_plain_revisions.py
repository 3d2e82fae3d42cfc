"""The quick way to settle the usual revision gives what the general one does."""

import numpy as np
import pytest

from quantab_platform import Platform
from quantab_platform.domain.ids import REVISION_US
from quantab_platform.domain.times import to_us
from quantab_platform.store.events import rows, write
from quantab_platform.store.tables import events, history
from tests.support.data import START, Clock, add_events

IDS = [("u1", None), ("u1", None), ("u1", "d1"), (None, "d1"), ("u2", "d1")]


def load(seed):
    """The outcomes of many small batches that revise each other, and the rows and history that they leave."""
    rng = np.random.default_rng(seed)
    with Platform("sqlite://", clock=Clock(START)) as platform:
        outcomes = []
        for _ in range(12):
            users, devices = zip(*(IDS[at] for at in rng.integers(len(IDS), size=30)), strict=True)
            outcomes += add_events(
                platform.store,
                "page_load",
                users,
                rng.integers(2, size=30),
                to_us(START) + rng.choice([0, 0, 1, REVISION_US, REVISION_US + 1], 30),
                event_ids=rng.integers(25, size=30).astype(str).tolist(),
                anonymous=devices,
                device=rng.choice(["mobile", "desktop"], 30),
            )
        with platform.store.read() as connection:
            tables = [
                {record for page in rows.pages(connection, table, 1) for record in page}
                for table in (events, history)
            ]
    return outcomes, tables


@pytest.mark.parametrize("seed", range(3))
def test_the_same_rows_stand_with_and_without_it(seed, monkeypatch):
    quick, settled = write._plainly_revised, []

    def counted(*arguments):
        settled.extend(found := quick(*arguments))
        return found

    monkeypatch.setattr(write, "_plainly_revised", counted)
    with_it = load(seed)
    monkeypatch.setattr(write, "_plainly_revised", lambda *_: [])
    assert settled
    assert with_it == load(seed)
