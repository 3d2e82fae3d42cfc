"""What the collector fills in for browsers: fields that repeat, and the country from a proxy."""

import pytest

from quantab_platform import Platform
from quantab_platform.errors import InputError
from quantab_platform.server import create_app
from tests.support import otlp
from tests.support.collector import Serve, Site, event, stored

PAGE = {"Origin": "https://shop.example.com"}


def test_an_event_inherits_what_it_does_not_give(site):
    events = [event(1, page="/a"), {"value": 2}, 7, {"value": 3, "page": None}, {"value": 3, "user_id": "bo"}]
    assert site.post({"events": events[:2]}).json()["rejected"] == 1
    assert [error["index"] for error in site.post({"events": events, "inherit": True}).json()["errors"]] == [
        2
    ]
    assert [(row["user_id"], row["value"], row.get("page")) for row in stored(site.platform)[1:]] == [
        ("ann", 1, "/a"),
        ("ann", 2, "/a"),
        ("ann", 3, None),
        ("bo", 3, None),
    ]


def test_inherited_fields_count_towards_the_size_of_a_body(site):
    reply = site.post({"events": [event(page="x" * 1000), *[{}] * 5000], "inherit": True})
    assert (reply.status, reply.json()["code"], site.values()) == (413, "body-too-large", [])


def test_a_proxys_header_gives_browsers_events_their_country(site, sqlite_url):
    site.send(event(0), headers={**PAGE, "CF-IPCountry": "NZ"})
    with Serve(sqlite_url, "--no-scheduler", "--country-header", "CF-IPCountry") as server:
        told = Site(site.platform, server.url, site.key)
        headers = {**PAGE, "cf-ipcountry": "nz"}
        assert told.send(event(1), event(2, country="AU"), "no row", headers=headers)["rejected"] == 1
        told.post({"userId": "ann", "event": "lcp", "properties": {"value": 3}}, "/v1/track", headers=headers)
        spans = otlp.encode("traces", otlp.document("traces", [otlp.span(1)], None), otlp.JSON)
        told.post(spans, "/v1/traces", headers={**headers, "Content-Type": otlp.JSON})
        told.send(event(4), headers={"CF-IPCountry": "US"})
        for unknown in ("XX", "T1", "", "New Zealand"):
            told.send(event(5), headers={**PAGE, "CF-IPCountry": unknown})
    countries = [row.get("country") for row in stored(site.platform)]
    assert countries == [None, "NZ", "AU", "NZ", "NZ", "NZ", *[None] * 5]


def test_what_is_no_headers_name_is_refused(sqlite_url):
    with Platform(sqlite_url) as platform, pytest.raises(InputError, match="Give the name alone"):
        create_app(platform, country_header="CF-IPCountry: NZ")
