"""How rows reach the collector from a page that closes, goes offline or has much to send."""

import time

import pytest

from tests.support.waiting import wait_until

# Events that differ in so much that 64 KiB holds about 35.
TRACK_LARGE = """for (let i = 0; i < 100; i++)
  quantab.track("large", i, {release: i + "é".repeat(450), country: i + "y".repeat(900)});"""


def values(shop, metric):
    return sorted(row["value"] for row in shop.rows(metric))


def saved_queues(page):
    return page.evaluate("Object.keys(localStorage).filter((name) => name.startsWith('quantab_rows'))")


def test_what_is_reported_as_the_page_closes_arrives(shop):
    shop.script = """
    const report = (name) => () => quantab.vitals({name, id: "v6-1", value: 0});
    addEventListener("visibilitychange", report("CLS"), true);
    addEventListener("pagehide", report("INP"));
    """
    page = shop.visitor()
    page.goto("/")
    page.goto("/away")
    assert wait_until(lambda: shop.rows("cls") and shop.rows("inp"))


def test_600_rows_queued_as_the_page_is_left_all_arrive(shop):
    page = shop.open()
    page.evaluate(
        """for (let i = 0; i < 600; i++) quantab.track(i % 2 ? "image" : "script", i + 1 / 3);
        quantab.expose("lazy", "new");
        location = "/away";"""
    )
    wait_until(lambda: len(shop.rows("image") + shop.rows("script")) == 600)
    assert values(shop, "image") == [i + 1 / 3 for i in range(1, 600, 2)]
    assert len(shop.exposures()) == 1


def test_what_a_closing_page_cannot_send_the_next_one_does_once(shop):
    page = shop.open()
    page.evaluate(f"{TRACK_LARGE} location = '/away';")
    page.wait_for_url("/away")
    page.goto("/")
    page.evaluate("quantab.flush()")
    assert values(shop, "large") == [*range(100)]
    assert shop.site.platform.ingest.rejects().total == 0


def test_rows_outlive_a_page_that_was_left_during_an_outage(shop):
    page = shop.open()
    page.evaluate("void (fetch = () => Promise.reject(new TypeError()))")
    page.evaluate("quantab.identify('ann'), quantab.track('search', 12), quantab.flush()")
    later = page.context.new_page()
    page.close()
    assert shop.rows("search") == []
    later.goto("/next")
    later.evaluate("quantab.flush()")
    assert [(row["user_id"], row["page"]) for row in shop.rows("search")] == [("ann", "/")]


def test_more_than_64_kib_at_once_arrives_and_a_bad_row_costs_no_other(shop):
    page = shop.open()
    page.evaluate(
        f"""{TRACK_LARGE}
        quantab.track("large", 100, {{release: "x".repeat(70000)}});
        quantab.track("large", 101, {{release: 1n}});
        quantab.track("large", NaN);
        quantab.track("large", 102);
        quantab.flush()"""
    )
    assert values(shop, "large") == [*range(100), 102]
    assert [row["value"] for row in shop.rows("large") if "release" not in row] == [102]
    assert shop.site.platform.ingest.rejects().total == 2
    assert shop.loads(page)
    assert saved_queues(page) == []


def test_a_full_queue_drops_events_and_keeps_exposures(shop):
    page = shop.open()
    assert shop.loads(page)
    page.evaluate(
        """for (let i = 0; i < 2100; i++) quantab.track("search", i);
        quantab.expose("lazy", "new");
        quantab.flush()"""
    )
    assert values(shop, "search") == [*range(2000)]
    assert len(shop.exposures()) == 1
    assert sum("queue is full" in text for text in page.logged) == 1


def test_offline_it_gives_control_and_sends_later(shop):
    page = shop.visitor()
    page.goto("/")
    page.context.set_offline(True)
    assert page.evaluate("quantab.assign('lazy', 'old')") == "old"
    page.evaluate("quantab.track('search', 12), quantab.flush()")
    assert shop.rows("search") == []
    page.context.set_offline(False)
    assert len(wait_until(lambda: shop.rows("search"))) == 1
    assert shop.exposures() == []


def test_it_works_with_storage_blocked_and_a_wrong_clock(shop):
    page = shop.visitor()
    page.add_init_script(
        """Object.defineProperty(window, "localStorage", { get() { throw new Error("denied"); } });
        const realNow = Date.now;
        Date.now = () => realNow() + 3 * 86400e3;"""
    )
    page.goto("/")
    page.evaluate("quantab.track('search', 12), quantab.flush()")
    assert shop.rows("search")[0]["time_us"] == pytest.approx(time.time() * 1e6, abs=90e6)


def test_plain_beacons_of_text_and_of_json(shop):
    page = shop.visitor()
    page.goto("/")
    page.evaluate(
        """(url) => {
          const body = (value) => JSON.stringify({events: [{anonymous_id: "a", metric: "beacon", value}]});
          navigator.sendBeacon(url, body(1));
          navigator.sendBeacon(url, new Blob([body(2)], {type: "application/json"}));
        }""",
        f"{shop.site.url}/v1/events?key={shop.site.key}",
    )
    assert wait_until(lambda: len(shop.rows("beacon")) == 2)
