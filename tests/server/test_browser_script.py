"""The script in Chromium, on a page of another origin than the collector's."""

import time

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from quantab_platform import Client
from quantab_platform.domain.ids import NOBODY
from tests.support.browser import browser  # noqa: F401
from tests.support.collector import running, stored, wait_until
from tests.support.ids import EXACT, ROUNDED

PHONE = "Mozilla/5.0 (Linux; Android 14) AppleWebKit/537.36 Chrome/130.0 Mobile Safari/537.36"
# What web-vitals does for LCP, from the browser's own measurement.
REPORT_LCP = """
new PerformanceObserver((list) => {
  window.lcp = list.getEntries().at(-1).startTime;
  quantab.vitals({ name: "LCP", id: "v6-" + performance.timeOrigin, value: lcp, delta: lcp });
}).observe({ type: "largest-contentful-paint", buffered: true });
"""


class Shop:
    """A site whose pages load the script, with a key tied to its origin."""

    def __init__(self, chromium, site):
        self.site, self.script, self.attributes, self.errors = site, "", "", []
        self._chromium = chromium
        self.app = FastAPI()
        self.app.get("/{path:path}")(self._page)

    def _page(self, path):
        tag = f'<script src="{self.site.url}/quantab.js" data-key="{self.key}" {self.attributes}></script>'
        html = f"<!doctype html>{tag}<script>{self.script}</script><h1>A shop</h1>"
        # The strictest policy, under which a beacon's origin would be hidden.
        return HTMLResponse("" if path == "away" else html, headers={"Referrer-Policy": "no-referrer"})

    def visitor(self, **options):
        page = self._chromium.new_context(base_url=self.url, **options).new_page()
        page.on("pageerror", lambda error: self.errors.append(error))
        return page

    def rows(self, metric):
        return [row for row in stored(self.site.platform) if row["name"] == metric]


@pytest.fixture
def shop(browser, site):  # noqa: F811
    shop = Shop(browser, site)
    site.platform.experiments.create(
        "lazy", {"old": 1, "new": 1}, ["lcp:p75", "page_load:p50"], id="anonymous_id"
    )
    with running(shop.app) as shop.url:
        shop.key = site.platform.keys.create("shop", origins=[shop.url]).secret
        yield shop
        for context in browser.contexts:
            context.close()
    assert shop.errors == []


def test_from_landing_pages_to_p75_lcp_by_variant(shop):
    # The exposure comes only after the page's measurements have been reported.
    shop.script = REPORT_LCP
    page, seen = shop.visitor(), {"old": [], "new": []}
    for number in range(8):
        shop.attributes = f'data-visitor="visitor-{number}"'
        page.goto("/")
        page.wait_for_function("window.lcp")
        if number % 2:
            page.evaluate("quantab.flush()")
        seen[page.evaluate("quantab.assign('lazy')")].append(page.evaluate("lcp"))
    page.goto("/away")
    wait_until(lambda: len(stored(shop.site.platform, "exposures")) == 8)
    analysis = shop.site.platform.analyze("lazy").to_dict()
    assert analysis["health"]["events_before_exposure"] == 0
    lcp, page_load = analysis["results"]
    for arm, variant in [("control", "old"), ("treatment", "new")]:
        assert lcp[arm]["estimate"] == pytest.approx(np.quantile(seen[variant], 0.75))
        assert lcp[arm]["events"] == page_load[arm]["events"] == len(seen[variant])


def test_what_is_tracked_while_the_variant_is_awaited_counts(shop):
    shop.script = "window.variant = quantab.assign('lazy'); quantab.track('search', 12);"
    page = shop.visitor()
    page.goto("/")
    page.evaluate("variant.then(quantab.flush)")
    (exposure,) = wait_until(lambda: stored(shop.site.platform, "exposures"))
    assert exposure["time_us"] <= wait_until(lambda: shop.rows("search"))[0]["time_us"]


def test_a_visitor_keeps_one_id_and_page_load_has_page_and_device(shop):
    page = shop.visitor(user_agent=PHONE)
    expected = []
    for path in ("/cart?token=secret#top", "/checkout"):
        page.goto(path)
        expected.append(page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart"))
        wait_until(lambda: len(shop.rows("page_load")) == len(expected))
    rows = shop.rows("page_load")
    assert [row["value"] for row in rows] == expected
    assert [(row["page"], row["device"]) for row in rows] == [("/cart", "mobile"), ("/checkout", "mobile")]
    assert {row["anonymous_id"] for row in rows} == {page.evaluate("quantab.visitorId")}
    stranger = shop.visitor()
    stranger.goto("/")
    assert stranger.evaluate("quantab.visitorId") != rows[0]["anonymous_id"]


def test_it_assigns_as_the_python_client_does(shop):
    experiments = shop.site.platform.experiments
    experiments.create("three-ü", {"a": 5, "b": 3, "c": 1}, coverage=0.7)
    experiments.stop("lazy")
    users = [*(f"u{number}" for number in range(300)), "007", "Zoë", "用户", "😀"]
    page = shop.visitor()
    page.goto("/")
    assert page.evaluate(
        "Promise.all(['lazy', 'constructor', 'three-ü'].map((key) => quantab.assign(key)))"
    ) == [
        "old",
        "control",
        "a",
    ]
    variants = page.evaluate(
        """async (users) => {
          const variants = [];
          for (const user of users) quantab.identify(user), variants.push(await quantab.assign("three-ü"));
          return variants;
        }""",
        users,
    )
    page.evaluate("quantab.flush()")
    with Client(shop.site.url, shop.site.key, startup_timeout=30) as client:
        assert variants == [client.assign("three-ü", user) for user in users]
    assert set(variants) == {"a", "b", "c"}


def test_revisions_of_a_vital_stay_one_event_across_a_login(shop):
    page = shop.visitor()
    page.goto("/")
    page.evaluate("quantab.vitals({name: 'INP', id: 'v6-1', value: 200}), quantab.flush()")
    page.evaluate(
        """quantab.identify("ann");
        quantab.vitals({name: "INP", id: "v6-1", value: 320});
        quantab.vitals({name: "INP", id: "v6-1", value: 80});
        quantab.track("search", 12, {release: "4.1"});
        quantab.flush()"""
    )
    assert [row["value"] for row in shop.rows("inp")] == [80]
    (search,) = shop.rows("search")
    assert (search["user_id"], search["release"]) == ("ann", "4.1")
    assert search["anonymous_id"] == shop.rows("inp")[0]["anonymous_id"]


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


def test_offline_it_gives_control_and_sends_later(shop):
    page = shop.visitor()
    page.goto("/")
    page.context.set_offline(True)
    assert page.evaluate("quantab.assign('lazy', 'old')") == "old"
    page.evaluate("quantab.track('search', 12), quantab.flush()")
    assert shop.rows("search") == []
    page.context.set_offline(False)
    assert len(wait_until(lambda: shop.rows("search"))) == 1
    assert stored(shop.site.platform, "exposures") == []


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


def test_it_reads_ids_as_the_python_client_does(shop):
    shop.site.platform.experiments.create("42", {"a": 1, "b": 1, "c": 1})
    shop.attributes = 'data-visitor="undefined" data-user="None"'
    page = shop.visitor()
    page.goto("/")
    users = [*EXACT, *sorted(NOBODY), *ROUNDED, 1.4e18, 5]
    variants = page.evaluate(
        """async (users) => {
          const variants = [];
          for (const user of users) quantab.identify(user), variants.push(await quantab.assign(42));
          return variants;
        }""",
        users,
    )
    page.evaluate("quantab.flush()")
    exposed = wait_until(lambda: stored(shop.site.platform, "exposures"))
    assert {row["user_id"] for row in exposed} == {*EXACT.values(), "5"}
    assert {len(row["anonymous_id"]) for row in exposed} == {32}
    assert shop.site.platform.ingest.rejects().total == 0
    with Client(shop.site.url, shop.site.key, startup_timeout=30) as client:
        assert variants == [client.assign("42", user) for user in users]


def test_a_dimension_that_is_not_kept_is_named_once_in_the_console(shop):
    page, logged = shop.visitor(), []
    page.on("console", lambda message: logged.append(message.text))
    page.goto("/")
    for _ in range(2):
        page.evaluate("quantab.track('search', 12, {plan: 'pro'}), quantab.flush()")
    assert ["dimension plan is not kept" in text for text in logged if text.startswith("quantab")] == [True]
