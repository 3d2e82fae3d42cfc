"""A few seeded runs of the simulation: enough to notice a gross fault, while the full one measures rates."""

from dataclasses import replace

from tests.simulation.__main__ import HARMFUL, HARMLESS
from tests.simulation.traffic import run


def test_a_harmless_ramp_never_breaches_in_a_hundred_looks(sqlite_url):
    (ramp,) = (setting for setting in HARMLESS if setting.ramp)
    # With no tolerance, up to one harmless run in twenty may breach.
    (ending,) = run(sqlite_url, replace(ramp, tolerance="10%"), [1])
    assert ending.look is None
    # At 2% coverage, six hours can really pass without an event.
    assert all("feed is quiet" in title for title in ending.other_alerts)
    assert ending.events > 3 * ending.users > 6000


def test_a_tenth_more_on_p90_is_caught(sqlite_url):
    assert all(ending.look for ending in run(sqlite_url, HARMFUL[0], [1, 2]))
