from datetime import UTC, datetime, timedelta

import pytest
from openfeature.evaluation_context import EvaluationContext

from quantab_platform.server import Limits
from tests.support import sdks
from tests.support.collector import call, open_site, stored
from tests.support.data import Clock
from tests.support.waiting import wait_until

FLAGS = "/ofrep/v1/evaluate/flags"
VARIANTS = ["control", "treatment"]


def ask(site, user="ann", flag="/lazy", attributes=None, **options):
    return site.post({"context": {"targetingKey": user, **(attributes or {})}}, FLAGS + flag, **options)


def exposed(site):
    return [row["user_id"] for row in stored(site.platform, "exposures")]


def test_only_a_random_assignment_is_a_split_and_an_exposure(each_site):
    each_site.platform.experiments.create("team/lazy images", VARIANTS, coverage=0.5)
    flags = sdks.openfeature(each_site)
    details = {
        user: flags.get_string_details("team/lazy images", "fallback", EvaluationContext(user))
        for user in map(str, range(30))
    }
    kinds = {(each.reason, each.value, each.variant) for each in details.values()}
    assert kinds == {("STATIC", "control", "control"), *(("SPLIT", name, name) for name in VARIANTS)}
    assert exposed(each_site) == [user for user, each in details.items() if each.reason == "SPLIT"]


def test_a_shipped_variant_is_everyones_and_no_exposure(site):
    site.platform.experiments.create("lazy", VARIANTS, coverage=0.5)
    site.platform.experiments.ship("lazy", "treatment")
    shipped = {"key": "lazy", "value": "treatment", "variant": "treatment", "reason": "STATIC"}
    for user in (None, "guest", *range(10)):
        assert ask(site, user).json() == shipped
        assert ask(site, user, flag="").json() == {"flags": [shipped]}
    assert exposed(site) == []


def test_the_sdk_understands_each_failure(site):
    site.platform.experiments.create("lazy", VARIANTS)
    flags = sdks.openfeature(site)
    for key, context, code in [
        ("other", EvaluationContext("ann"), "FLAG_NOT_FOUND"),
        ("lazy", None, "TARGETING_KEY_MISSING"),
        ("lazy", EvaluationContext("a" * 201), "INVALID_CONTEXT"),
    ]:
        details = flags.get_string_details(key, "fallback", context)
        assert (details.value, details.error_code) == ("fallback", code)
        assert details.error_message
    assert site.post(b"{", FLAGS + "/lazy").json()["errorCode"] == "PARSE_ERROR"
    assert site.post({"context": [1]}, FLAGS).json()["errorCode"] == "INVALID_CONTEXT"
    assert exposed(site) == []


@pytest.mark.parametrize("flag", ["/lazy", ""])
def test_it_needs_a_write_key_within_its_rate(site, flag):
    site.platform.experiments.create("lazy", VARIANTS)
    reader, slow = site.platform.keys.create("me", "read"), site.platform.keys.create("slow", rate=1)
    assert [ask(site, flag=flag, key=key).status for key in (None, reader.secret)] == [401, 403]
    refusal = wait_until(lambda: (reply := ask(site, flag=flag, key=slow.secret)).status == 429 and reply)
    assert refusal.headers["Retry-After"]
    assert ask(site, flag=flag).status == 200
    site.platform.keys.revoke("site")
    assert ask(site, flag=flag).status == 401


def test_a_user_who_is_asked_about_on_every_request_is_logged_now_and_then(sqlite_url):
    clock = Clock(datetime.now(UTC))
    with open_site(sqlite_url, clock=clock) as site:
        site.platform.experiments.create("lazy", VARIANTS)
        for _ in range(30):
            ask(site)
            clock.advance(timedelta(seconds=30))
        assert exposed(site) == ["ann", "ann"]


def test_the_other_id_goes_on_the_exposure(site):
    site.platform.experiments.create("lazy", VARIANTS, id="anonymous_id")
    ask(site, "phone", attributes={"user_id": 7, "email": "ann@example.com"})
    (row,) = stored(site.platform, "exposures")
    assert (row["user_id"], row["anonymous_id"]) == ("7", "phone")


def test_variants_stand_while_the_store_takes_no_writes_and_the_exposures_follow(database_url):
    with open_site(database_url, Limits(store_seconds=0.2, stale_seconds=0.1)) as site:
        site.platform.experiments.create("lazy", VARIANTS)
        wait_until(lambda: ask(site, flag="").json().get("flags"))
        with site.platform.store.write():
            during = [ask(site, user).json() for user in ("ann", "bob", "ann")]
            assert site.post({"exposures": []}).status == 503
        wait_until(lambda: {*exposed(site)} == {"ann", "bob"})
        assert during == [ask(site, user).json() for user in ("ann", "bob", "ann")]
        assert len(exposed(site)) == 2


def test_the_bulk_call_logs_nothing_and_its_etag_follows_the_context_and_the_flags(site):
    for key in ("lazy", "old"):
        site.platform.experiments.create(key, VARIANTS)
    site.platform.experiments.stop("old")
    first = ask(site, flag="", headers={"Origin": "https://shop.example.com"})
    assert "ETag" in first.headers["Access-Control-Expose-Headers"]
    assert exposed(site) == []
    assert first.json() == {"flags": [ask(site).json(), ask(site, flag="/old").json()]}
    held = {"If-None-Match": "W/" + first.headers["ETag"]}
    again = ask(site, flag="", headers=held)
    assert (again.status, again.content) == (304, b"")
    assert {ask(site, f"u{user}", flag="", headers=held).status for user in range(10)} == {200}
    site.platform.experiments.stop("lazy")
    assert ask(site, flag="", headers=held).json()["flags"][0]["reason"] == "DISABLED"


def test_a_bulk_call_without_a_user_fails_only_the_flags_that_need_one(site):
    for key in ("lazy", "old"):
        site.platform.experiments.create(key, VARIANTS)
    site.platform.experiments.stop("old")
    lazy, old = call(site.url, FLAGS, {}, key=site.key).json()["flags"]
    assert (lazy["errorCode"], old["value"]) == ("TARGETING_KEY_MISSING", "control")
