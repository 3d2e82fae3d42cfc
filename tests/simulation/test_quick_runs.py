"""A few seeded runs of the simulation: enough to notice a gross fault, while the full one measures rates."""

from tests.simulation.__main__ import HARMFUL, HARMLESS
from tests.simulation.traffic import run


def test_a_harmless_ramp_pages_nobody_in_a_hundred_looks(sqlite_url):
    (ramp,) = (setting for setting in HARMLESS if setting.ramp)
    (ending,) = run(sqlite_url, ramp, [1])
    assert (ending.look, ending.other_alerts) == (None, ())
    assert ending.events > 3 * ending.users > 6000


def test_a_tenth_more_on_p90_is_caught(sqlite_url):
    assert all(ending.look for ending in run(sqlite_url, HARMFUL[0], [1, 2]))
