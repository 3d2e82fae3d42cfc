"""OpenFeature's and GrowthBook's SDKs assign as our own client does, through an experiment's whole life."""

from datetime import UTC, datetime, timedelta

import pytest
from openfeature.evaluation_context import EvaluationContext

from tests.support import sdks
from tests.support.collector import open_site, stored
from tests.support.data import Clock

UNITS = [*(f"u{number}" for number in range(40)), 7, "007", "zoë", "名前", "guest", "undefined"]
HOUR = timedelta(hours=1)


def by_our_client(site, id_column):
    with site.client() as client:
        argument = "user" if id_column == "user_id" else id_column
        return [client.assign("lazy", **{argument: unit}) for unit in UNITS]


def by_openfeature(site, _id_column):
    flags = sdks.openfeature(site)
    return [flags.get_string_value("lazy", "fallback", EvaluationContext(unit)) for unit in UNITS]


def by_growthbook(site, id_column):
    viewed, variants = [], []

    def on_viewed(experiment, result, **_):
        viewed.append({"experiment": experiment.key, "variant": result.key, id_column: result.hashValue})

    sdk = sdks.growthbook(site, on_viewed)
    for unit in UNITS:
        sdk.set_attributes({"id" if id_column == "user_id" else id_column: unit})
        variants.append(sdk.get_feature_value("lazy", "fallback"))
    sdk.destroy()
    assert site.post({"exposures": viewed}).json()["rejected"] == 0
    return variants


@pytest.mark.parametrize("id_column", ["user_id", "anonymous_id"])
@pytest.mark.parametrize("by_sdk", [by_openfeature, by_growthbook])
def test_an_sdk_serves_and_logs_what_our_client_does(sqlite_url, by_sdk, id_column):
    clock = Clock(datetime.now(UTC))
    with open_site(sqlite_url, clock=clock) as site:
        experiments = site.platform.experiments

        def served_and_logged(assign):
            before = len(stored(site.platform, "exposures"))
            variants = assign(site, id_column)
            rows = stored(site.platform, "exposures")[before:]
            return variants, [(row[id_column], row["variant"]) for row in rows]

        def agreed():
            """The variants that both serve, and how many exposures both log."""
            variants, logged = served_and_logged(by_sdk)
            assert (variants, logged) == served_and_logged(by_our_client)
            clock.advance(timedelta(seconds=1))
            return set(variants), len(logged)

        experiments.create(
            "lazy",
            {"old": 2, "new": 1, "newer": 1},
            coverage=0.3,
            id=id_column,
            start=clock.now + HOUR,
            end=clock.now + 2 * HOUR,
        )
        everyone = {"old", "new", "newer"}, len(UNITS) - 2
        assert agreed() == ({"old"}, 0)
        clock.advance(HOUR)
        assert 0 < agreed()[1] < len(UNITS) / 2
        experiments.ramp("lazy", 1.0)
        assert agreed() == everyone
        experiments.phase("lazy", {"old": 1, "new": 3, "newer": 3})
        assert agreed() == everyone
        experiments.stop("lazy")
        assert agreed() == ({"old"}, 0)
        experiments.resume("lazy")
        assert agreed() == everyone
        clock.advance(HOUR)
        assert agreed() == ({"old"}, 0)
        experiments.ship("lazy", "new")
        assert agreed() == ({"new"}, 0)
        experiments.stop("lazy")
        assert agreed() == ({"old"}, 0)
