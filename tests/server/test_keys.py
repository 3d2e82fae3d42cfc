import base64
import json
from pathlib import Path

import pytest

from quantab_platform import Platform
from quantab_platform.domain.key import parse_origin
from quantab_platform.errors import InputError
from quantab_platform.server import Limits, create_app
from quantab_platform.store.events import rejects
from tests.support.collector import Site, call, event, open_site, running, stored
from tests.support.waiting import wait_until


def basic(name, password):
    return {"Authorization": f"Basic {base64.b64encode(f'{name}:{password}'.encode()).decode()}"}


def test_the_commands_show_a_key_once(cli):
    created = json.loads(cli("key", "create", "web", "--origin", "https://Shop.example/", "--json").stdout)
    assert (created["scope"], created["origins"]) == ("write", ["https://shop.example"])
    reader = cli("key", "create", "me", "--scope", "read").stdout.strip()
    listed = cli("key", "list").output + cli("key", "list", "--json").output
    assert created["key"][:10] in listed
    assert created["key"] not in listed
    assert reader not in listed
    assert "quantab key revoke web" in cli("key", "create", "web").stderr
    assert "Did you mean 'web'" in cli("key", "revoke", "webb").stderr
    assert cli("key", "revoke", reader).stdout == "Revoked the key 'me'.\n"
    again = cli("key", "revoke", reader)
    assert again.exit_code == 1
    assert reader not in again.output
    assert cli("key", "create", "me").exit_code == 0


def test_the_store_does_not_hold_the_secret(sqlite_url, tmp_path):
    with Platform(sqlite_url) as platform:
        created = platform.keys.create("web")
    content = b"".join(map(Path.read_bytes, tmp_path.iterdir()))
    assert created.key.prefix.encode() in content
    assert created.secret.encode() not in content
    assert created.secret not in repr(created)


@pytest.mark.parametrize(
    ("typed", "origin"),
    [
        ("https://Shop.example:443/", "https://shop.example"),
        ("http://localhost:3000", "http://localhost:3000"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("http://[::1]:80", "http://[::1]"),
    ],
)
def test_origins_are_spelt_as_browsers_send_them(typed, origin):
    assert parse_origin(typed) == origin


@pytest.mark.parametrize(
    "typed", ["shop.example", "https://*.example", "https://a.example/cart", "http://a:b"]
)
def test_an_origin_that_could_never_match_is_refused(typed):
    with pytest.raises(InputError, match="Write it like"):
        parse_origin(typed)


def test_each_scope_opens_only_its_own_routes(site):
    reader = site.platform.keys.create("me", "read").secret

    def statuses(query="", **options):
        posts = [
            call(site.url, path + query, {"events": [], "batch": []}, **options)
            for path in ("/v1/events", "/v1/batch")
        ]
        gets = [
            call(site.url, path + query, **options) for path in ("/v1/config", "/metrics", "/", "/healthz")
        ]
        return [reply.status for reply in posts + gets]

    assert statuses() == statuses(key="wrong") == [401, 401, 401, 401, 401, 200]
    assert statuses(key=site.key) == statuses(f"?key={site.key}") == [200, 200, 200, 403, 403, 200]
    assert statuses(key=reader) == statuses(headers=basic("me", reader)) == [403, 403, 200, 200, 200, 200]
    assert statuses(f"?key={reader}") == [401, 401, 401, 401, 401, 200]
    assert statuses(headers=basic(site.key, "")) == [200, 200, 200, 401, 401, 200]
    assert call(site.url, "/experiments/any").headers["WWW-Authenticate"].startswith("Basic ")
    assert site.post({}, key=None).headers["WWW-Authenticate"] == "Bearer"


def test_a_revocation_from_elsewhere_holds_from_the_next_request(each_site, cli):
    spare, reader = (cli("key", "create", name, "--scope", name).stdout.strip() for name in ("write", "read"))
    each_site.send(event(1.0))
    cli("key", "revoke", "site")
    assert each_site.post({"events": [event(2.0)]}).status == 401
    each_site.send(event(3.0), key=spare)
    for name, path, key in [("write", "/v1/config", spare), ("read", "/metrics", reader)]:
        assert call(each_site.url, path, key=key).status == 200
        cli("key", "revoke", name)
        assert call(each_site.url, path, key=key).status == 401
    assert each_site.values() == [1, 3]


def test_a_key_tied_to_origins(site):
    key = site.platform.keys.create("web", origins=["https://shop.example"]).secret
    for headers, status in [
        ({"Origin": "https://shop.example"}, 200),
        ({"Referer": "https://shop.example/cart?a=1"}, 200),
        ({"Origin": "https://shop.example.net", "Referer": "https://shop.example/"}, 403),
        ({"Origin": "http://shop.example"}, 403),
        ({"Origin": "null"}, 403),
        ({}, 403),
    ]:
        assert site.post({"events": [event()]}, key=key, headers=headers).status == status
        assert call(site.url, "/v1/config", key=key, headers=headers).status == status
    assert len(site.values()) == 2


def test_a_key_tied_to_metrics(site):
    key = site.platform.keys.create("web", metrics=["lcp"]).secret
    receipt = site.send(
        event(None), event(1.0, metric="revenue"), event(2.0, metric="lcp", page="/"), key=key
    )
    assert (receipt["accepted"], receipt["rejected"]) == (1, 2)
    assert receipt["errors"][1] == {
        "kind": "events",
        "index": 1,
        "reason": "metric is not one that this key may send",
    }
    assert site.send(event(metric="revenue"), key=key)["rejected"] == 1
    assert [(row["name"], row["value"], row["page"]) for row in stored(site.platform)] == [("lcp", 2, "/")]


def test_a_key_adds_only_so_many_metrics_and_experiments_over_all_collectors(database_url):
    limits = Limits(new_names=3)
    with open_site(database_url, limits) as first, running(create_app(first.platform, limits)) as url:
        second = Site(first.platform, url, first.key)
        for site, names, accepted in [
            (first, "a", 1),
            (second, "ab", 2),
            (first, "bcde", 2),
            (second, "fc", 1),
        ]:
            assert site.send(*(event(metric=name) for name in names))["accepted"] == accepted
        assert "quantab metric add" in first.send(event(metric="z"))["errors"][0]["reason"]
        first.platform.metrics.add("z")
        first.platform.experiments.create("real", ["control", "b"], ["lcp:p75"])
        assert first.send(event(metric="z"), event(metric="lcp"))["accepted"] == 2
        exposures = [{"user_id": "ann", "experiment": key, "variant": "b"} for key in [*"vwxyz", "real"]]
        assert first.post({"exposures": exposures}).json()["rejected"] == 2
        carried = first.send(event(metric="a", experiment="u", variant="b"))
        assert (carried["accepted"], carried["exposures"], len(carried["notes"])) == (1, 0, 1)
        assert {row["name"] for row in stored(first.platform)} == {*"abcz", "lcp"}
        assert {row["name"] for row in stored(first.platform, "exposures")} == {*"vwx", "real"}


def test_past_its_limit_of_dimension_values_a_key_loses_no_event(sqlite_url):
    with open_site(sqlite_url, Limits(dimension_values=2)) as site:
        site.platform.metrics.add("checkout_load", base="page_load", where={"page": "/checkout"})
        receipt = site.send(
            *(event(page=page, device="mobile") for page in ["/a", "/b", "/c", "/checkout", "/a"])
        )
        assert "page" in receipt["notes"][0]
        rows = stored(site.platform)
        assert [row["page"] for row in rows] == ["/a", "/b", "(other)", "/checkout", "/a"]
        assert {row["device"] for row in rows} == {"mobile"}


def test_rejects_do_not_grow_without_bound(site):
    for _ in range(3):
        receipt = site.send(*[None] * 6_000)
    assert (receipt["rejected"], len(receipt["errors"])) == (6_000, 20)
    with site.platform.store.read() as connection:
        assert rejects.count(connection) == rejects.KEPT_FROM_REQUESTS


def test_a_key_past_its_rate_is_told_when_to_come_back(site):
    key = site.platform.keys.create("slow", rate=1).secret
    site.send(*[event()] * 100, key=key)
    reply = site.post({"events": [event()]}, key=key)
    assert reply.status == 429
    assert 30 < int(reply.headers["Retry-After"]) <= 90
    site.send(event())
    assert len(site.values()) == 101
    brisk = site.platform.keys.create("brisk", rate=100).secret
    site.send(*[event()] * 1_020, key=brisk)
    assert wait_until(lambda: site.post({"events": []}, key=brisk).status == 200)
