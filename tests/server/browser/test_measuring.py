"""What the script measures, and under which page and dimensions."""

import json

import numpy as np
import pytest

from tests.support.waiting import wait_until

PHONE = "Mozilla/5.0 (Linux; Android 14) AppleWebKit/537.36 Chrome/130.0 Mobile Safari/537.36"
# What web-vitals does for LCP, from the browser's own measurement.
REPORT_LCP = """
new PerformanceObserver((list) => {
  window.lcp = list.getEntries().at(-1).startTime;
  quantab.vitals({ name: "LCP", id: "v6-" + performance.timeOrigin, value: lcp, delta: lcp });
}).observe({ type: "largest-contentful-paint", buffered: true });
"""
# A report as web-vitals gives it. With `reportSoftNavs`, a route's comes after the next route has begun.
REPORT = """
const report = (name, value, navigationType, url, dimensions) => quantab.vitals(
  {name, value, id: `v6-${value}`, navigationType, navigationURL: url && new URL(url, location).href},
  dimensions,
);
const go = (url) => history.pushState({}, "", url);
"""
WEBKIT = "AppleWebKit/605.1.15 (KHTML, like Gecko)"
BLINK = "AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130.0.0.0"
IPHONE = f"(iPhone; CPU iPhone OS 18_0 like Mac OS X) {WEBKIT}"
MAC_SAFARI = f"(Macintosh; Intel Mac OS X 10_15_7) {WEBKIT} Version/18.0 Safari/605.1.15"
AGENTS = [
    (f"(Windows NT 10.0; Win64; x64) {BLINK} Safari/537.36 Edg/130.0", 0, ("desktop", "Edge", "Windows")),
    (f"(Windows NT 10.0; Win64; x64) {BLINK} Safari/537.36 OPR/115.0", 10, ("desktop", "Opera", "Windows")),
    (f"(X11; CrOS x86_64 14541.0.0) {BLINK} Safari/537.36", 0, ("desktop", "Chrome", "ChromeOS")),
    ("(X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0", 0, ("desktop", "Firefox", "Linux")),
    (f"(Linux; Android 10; K) {BLINK} Mobile Safari/537.36", 5, ("mobile", "Chrome", "Android")),
    (f"(Linux; Android 10) SamsungBrowser/27.0 {BLINK} Safari", 5, ("tablet", "Samsung Internet", "Android")),
    (f"{IPHONE} Version/18.0 Mobile/15E148 Safari/604.1", 5, ("mobile", "Safari", "iOS")),
    (f"{IPHONE} CriOS/130.0 Mobile/15E148 Safari/604.1", 5, ("mobile", "Chrome", "iOS")),
    (MAC_SAFARI, 0, ("desktop", "Safari", "macOS")),
    (MAC_SAFARI, 5, ("tablet", "Safari", "iOS")),
    ("(Television)", 0, ("desktop", "other", "other")),
]


def pages(shop, metric):
    return {row["value"]: row["page"] for row in shop.rows(metric)}


def test_from_landing_pages_to_p75_lcp_by_variant(shop):
    # The exposure comes only after the page's measurements have been reported.
    shop.script = REPORT_LCP
    page, seen = shop.visitor(), {"old": [], "new": []}
    for number in range(8):
        shop.attributes = f'data-visitor="visitor-{number}"'
        page.goto("/")
        page.wait_for_function("window.lcp")
        if number % 2:
            shop.loads(page)
        seen[page.evaluate("quantab.assign('lazy')")].append(page.evaluate("lcp"))
    page.goto("/away")
    wait_until(lambda: len(shop.exposures()) == len(shop.rows("page_load")) == 8)
    analysis = shop.site.platform.analyze("lazy").to_dict()
    assert analysis["health"]["events_before_exposure"] == 0
    lcp, page_load = analysis["results"]
    for arm, variant in [("control", "old"), ("treatment", "new")]:
        assert lcp[arm]["estimate"] == pytest.approx(np.quantile(seen[variant], 0.75))
        assert lcp[arm]["events"] == page_load[arm]["events"] == len(seen[variant])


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


def test_an_event_may_leave_its_value_out_but_not_lose_it(shop):
    page = shop.visitor()
    page.goto("/")
    page.evaluate(
        """quantab.track("order", 25);
        quantab.track("order", 25);
        quantab.track("signup");
        quantab.track("signup", {release: "4.1"});
        quantab.track("search", undefined);
        quantab.track("lcp");
        quantab.flush()"""
    )
    assert [row["value"] for row in shop.rows("order")] == [25, 25]
    assert [(row["value"], row.get("release")) for row in shop.rows("signup")] == [(1, None), (1, "4.1")]
    assert shop.rows("search") + shop.rows("lcp") == []


def test_a_routes_vitals_are_stored_under_it_though_reported_on_the_next(shop):
    shop.script = REPORT
    shop.open("/home").evaluate(
        """go("/list?sort=price"); report("LCP", 1, "navigate", "/home");
        go("/cart"); report("LCP", 2, "soft-navigation", "/list?sort=price");
        report("INP", 3, "soft-navigation", "/list?sort=price");
        report("LCP", 4, "soft-navigation", "/cart");
        report("INP", 5, "navigate");
        quantab.flush()"""
    )
    assert pages(shop, "lcp") == {1: "/home", 2: "/list", 4: "/cart"}
    assert pages(shop, "inp") == {3: "/list", 5: "/home"}


@pytest.mark.parametrize("prefix", ["/", "/#/", "/?view="])
def test_routes_keep_their_names_and_dimensions_whatever_the_router(shop, prefix):
    shop.script = REPORT
    shop.attributes = 'data-page="app" data-dimensions="release=4.1&amp;country=NZ"'
    page = shop.open(f"{prefix}home")
    assert [row["page"] for row in shop.loads(page)] == ["app"]
    page.evaluate(
        """(prefix) => {
          quantab.route("home");
          go(prefix + "product/7"); quantab.route("/product/:id", {release: "4.2"});
          go(prefix + "cart"); quantab.route("/cart");
          report("LCP", 1, "navigate");
          report("LCP", 2, "soft-navigation", prefix + "product/7");
          report("LCP", 3, "soft-navigation", prefix + "cart", {page: "own", country: "AU", os: undefined});
          go("#reviews"); quantab.track("search", 4);
          return quantab.flush();
        }""",
        prefix,
    )
    assert [(row["page"], row["release"], row["country"], "os" in row) for row in shop.rows("lcp")] == [
        ("home", "4.1", "NZ", True),
        ("/product/:id", "4.2", "NZ", True),
        ("own", "4.1", "AU", True),
    ]
    assert pages(shop, "search") == {4: "/cart"}
    assert [row["page"] for row in shop.rows("page_load")] == ["home"]


def test_only_a_load_that_was_waited_for_has_a_ttfb(shop):
    shop.script = REPORT
    waited = ["navigate", "reload", "back-forward", "restore", None]
    shop.open().evaluate(
        """(types) => (types.forEach((type, index) => report("TTFB", index, type)), quantab.flush())""",
        [*waited, "soft-navigation", "back-forward-cache", "prerender"],
    )
    assert [*pages(shop, "ttfb")] == [*range(len(waited))]


def test_a_restored_pages_vitals_are_of_the_route_that_was_restored(shop):
    # Without `reportSoftNavs`, web-vitals gives a restore the address of the first load.
    shop.script = f"""{REPORT}
    addEventListener("pageshow", (event) => {{
      if (event.persisted) go("/next"), report("LCP", 1, "back-forward-cache", "/home");
    }});"""
    page = shop.open("/home")
    page.evaluate("go('/list')")
    page.goto("/away")
    page.evaluate("history.back()")
    assert wait_until(lambda: pages(shop, "lcp")) == {1: "/list"}
    assert len(wait_until(lambda: shop.rows("page_load"))) == 1


def test_a_script_that_is_loaded_late_knows_the_landing_page(shop):
    page = shop.open("/away")
    page.evaluate(
        """([src, key]) => {
          history.pushState({}, "", "/later");
          const script = Object.assign(document.createElement("script"), {src});
          script.dataset.key = key;
          document.head.append(script);
        }""",
        [f"{shop.site.url}/quantab.js", shop.key],
    )
    assert [*wait_until(lambda: pages(shop, "page_load")).values()] == ["/away"]


def test_it_names_the_device_browser_os_and_connection(shop):
    page = shop.visitor()
    for index, (agent, touch_points, _) in enumerate(AGENTS):
        facts = {"userAgent": f"Mozilla/5.0 {agent}", "maxTouchPoints": touch_points}
        if index:
            facts["connection"] = {"effectiveType": "3g"} if index == 1 else None
        page.add_init_script(
            f"""for (const [name, value] of Object.entries({json.dumps(facts)}))
              Object.defineProperty(navigator, name, {{value, configurable: true}})"""
        )
        page.goto("/")
        page.evaluate("quantab.track('search', 1), quantab.flush()")
    rows = shop.rows("search")
    assert [(row["device"], row["browser"], row["os"]) for row in rows] == [named for *_, named in AGENTS]
    assert rows[0]["connection"] in ("slow-2g", "2g", "3g", "4g")
    assert [row.get("connection") for row in rows[1:3]] == ["3g", None]


def test_a_dimension_that_is_not_kept_is_named_once_in_the_console(shop):
    page = shop.open()
    for _ in range(2):
        page.evaluate("quantab.track('search', 12, {plan: 'pro'}), quantab.flush()")
    assert ["dimension plan is not kept" in text for text in page.logged if "quantab:" in text] == [True]
