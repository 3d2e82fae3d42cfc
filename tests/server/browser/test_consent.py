"""A script that is told to wait for consent."""

import pytest

from tests.support.collector import stored
from tests.support.waiting import wait_until

# Notes every use of storage, reads included.
WATCH_STORAGE = """window.touched = [];
for (const area of ["localStorage", "sessionStorage"]) {
  const real = window[area];
  Object.defineProperty(window, area, { get: () => (touched.push(area), real) });
}"""
SAVED = "[...Object.keys(localStorage), ...Object.keys(sessionStorage)]"


@pytest.fixture(autouse=True)
def _asking(shop):
    shop.attributes = 'data-consent="wait"'


def test_nothing_is_read_stored_or_sent_until_consent_and_then_nothing_is_lost(shop):
    page = shop.visitor()
    page.add_init_script(WATCH_STORAGE)
    page.goto("/")
    assert page.evaluate("quantab.assign('lazy', 'old')") == "old"
    page.evaluate("quantab.track('search', 1), quantab.expose('other', 'b'), quantab.consent('false')")
    page.evaluate("dispatchEvent(new Event('pagehide')), quantab.flush()")
    assert (page.evaluate("[touched, quantab.visitorId]"), page.requests) == ([[], None], [])
    page.evaluate("quantab.consent(true), quantab.flush()")
    rows = [*shop.rows("search"), *shop.loads(page), *shop.exposures()]
    assert [row["anonymous_id"] for row in rows] == [page.evaluate("quantab.visitorId")] * 3


def test_a_visitor_keeps_one_id_on_pages_that_wait_and_on_those_that_do_not(shop):
    page = shop.open()
    visitor = page.evaluate("quantab.consent(true), quantab.visitorId")
    page.goto("/")
    assert page.evaluate("quantab.consent(true), quantab.visitorId") == visitor
    shop.attributes = 'data-consent="granted"'
    page.goto("/")
    assert page.evaluate("quantab.visitorId") == visitor


def test_a_paint_from_before_consent_does_not_count_for_the_variant(shop):
    page = shop.open()
    page.evaluate(
        """async () => {
          const painted = performance.now() - 1;
          quantab.consent(true);
          await quantab.assign("lazy");
          quantab.vitals({name: "LCP", id: "before", value: painted});
          quantab.vitals({name: "FCP", id: "after", value: performance.now()});
          await quantab.flush();
        }"""
    )
    (exposure,) = shop.exposures()
    shop.loads(page)
    counts = {row["name"]: row["time_us"] >= exposure["time_us"] for row in stored(shop.site.platform)}
    assert counts == {"page_load": False, "lcp": False, "fcp": True}


def test_a_refusal_erases_what_was_kept_and_what_follows_is_never_sent(shop):
    page = shop.open()
    page.evaluate("localStorage.cart = 1, quantab.consent(true), quantab.assign('lazy')")
    visitor = page.evaluate("quantab.visitorId")
    page.evaluate("quantab.track('search', 1), quantab.consent(false), quantab.track('search', 2)")
    assert page.evaluate("quantab.assign('lazy', 'none')") == "none"
    page.evaluate("quantab.flush()")
    assert page.evaluate(SAVED) == ["cart"]
    page.evaluate("quantab.consent(true), quantab.track('search', 3), quantab.flush()")
    assert [(row["value"], row["anonymous_id"] == visitor) for row in shop.rows("search")] == [(3, False)]


def test_a_withdrawal_stops_other_tabs_and_restored_pages(shop):
    shop.attributes = 'data-consent="granted"'
    shop.script = "addEventListener('pageshow', (event) => window.restored = event.persisted)"
    other = shop.open()
    page = other.context.new_page()
    page.goto("/first")
    page.goto("/second")
    page.evaluate("quantab.consent(false), history.back()")
    page.wait_for_function("window.restored && !quantab.visitorId")
    other.wait_for_function("!quantab.visitorId")
    for stopped in (page, other):
        stopped.evaluate("quantab.track('search', 1), quantab.flush()")
    assert shop.rows("search") == []
    # What one tab erases reaches the others a moment later.
    wait_until(lambda: page.evaluate(SAVED) == [])


def test_a_tab_that_was_forced_is_not_counted_after_consent(shop):
    page = shop.open("/?quantab_force=lazy:new")
    assert page.evaluate("quantab.assign('lazy')") == "new"
    assert page.evaluate(SAVED) == []
    page.evaluate("quantab.consent(true)")
    page.goto("/next")
    page.evaluate("quantab.track('search', 1), quantab.consent(true), quantab.flush()")
    assert page.evaluate("quantab.assign('lazy')") == "new"
    assert stored(shop.site.platform) == shop.exposures() == []
