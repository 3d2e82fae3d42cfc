"""Clients of release 0.1.0 that are still deployed follow a ship."""

from quantab_platform.client.assignment import bucket
from tests.support.collector import call, open_site, stored

USERS = [f"user-{number}" for number in range(200)]


def assign_as_released(config, key, user, default):
    """The rule of 0.1.0's Python client and browser script, on the only fields that they read."""
    for split in config["experiments"]:
        if split["key"] == key:
            point, start = bucket(key, user), 0.0
            for variant, weight in zip(split["variants"], split["weights"], strict=True):
                if start <= point < start + split["coverage"] * weight:
                    return variant
                start += weight
            return split["variants"][0]
    return config["controls"].get(key, default)


def test_everyone_gets_the_shipped_variant_until_a_stop(sqlite_url):
    with open_site(sqlite_url) as site:
        experiments = site.platform.experiments

        def served(default="control"):
            config = call(site.url, "/v1/config", key=site.key).json()
            return {assign_as_released(config, "test", user, default) for user in USERS}

        experiments.create("test", {"control": 50, "new": 50}, steps="50%,100%")
        assert served() == {"control", "new"}
        experiments.ship("test", "new")
        assert served() == {"new"}
        with site.client() as client:
            assert {client.assign("test", user) for user in USERS} == {"new"}
        flag = site.post({"context": {"targetingKey": "ann"}}, "/ofrep/v1/evaluate/flags/test").json()
        assert (flag["value"], flag["reason"]) == ("new", "STATIC")
        assert call(site.url, f"/api/features/{site.key}").json()["features"] == {
            "test": {"defaultValue": "new"}
        }
        assert stored(site.platform, "exposures") == []
        experiments.ship("test", "control")
        assert served(default="new") == {"control"}
        experiments.ship("test", "new")
        experiments.stop("test")
        assert served() == {"control"}
