import logging
from datetime import UTC, datetime, timedelta

from quantab_platform.server.access import hide_keys
from tests.support.collector import call, open_site
from tests.support.data import Clock

VARIANTS = ["control", "treatment"]
HOUR = timedelta(hours=1)


def features(site, key=None, **headers):
    return call(site.url, f"/api/features/{key or site.key}", headers=headers)


def test_only_a_write_key_may_be_in_the_path_and_only_from_its_origins(site):
    reader = site.platform.keys.create("me", "read").secret
    tied = site.platform.keys.create("web", origins=["https://shop.example.com"]).secret
    assert [features(site, key).status for key in ("wrong", reader, tied)] == [401, 401, 403]
    reply = features(site, tied, Origin="https://shop.example.com")
    assert reply.json()["features"] == {}
    assert reply.headers["Access-Control-Allow-Origin"] == "https://shop.example.com"


def test_the_key_is_hidden_from_an_access_log():
    record = logging.makeLogRecord({"msg": "GET %s", "args": ("/quantab/api/features/secret?a=1",)})
    hide_keys(record)
    assert record.getMessage() == "GET /quantab/api/features/hidden?a=1"


def test_the_date_and_the_etag_move_with_every_edit_and_scheduled_change_and_not_between(sqlite_url):
    clock = Clock(datetime.now(UTC))
    with open_site(sqlite_url, clock=clock) as site:
        experiments, times = (
            site.platform.experiments,
            {"start": clock.now + HOUR, "end": clock.now + 2 * HOUR},
        )
        last = features(site)
        for change in (
            lambda: experiments.create("lazy", VARIANTS, coverage=0.1, **times),
            lambda: clock.advance(HOUR),
            lambda: experiments.ramp("lazy", 0.2),
            lambda: (clock.advance(-timedelta(seconds=1)), experiments.ramp("lazy", 0.3)),
            lambda: clock.advance(HOUR),
        ):
            change()
            reply = features(site, **{"If-None-Match": last.headers["ETag"]})
            before, after = (datetime.fromisoformat(each.json()["dateUpdated"]) for each in (last, reply))
            assert before < after
            clock.advance(timedelta(seconds=1))
            assert features(site, **{"If-None-Match": reply.headers["ETag"]}).status == 304
            last = reply
        assert last.json()["features"] == {"lazy": {"defaultValue": "control"}}
