"""Which variant the script gives: from a new config, from a kept one, or because it was forced."""

import time

import pytest

from quantab_platform.client.assignment import bucket
from quantab_platform.domain.ids import NOBODY
from tests.support.collector import stored
from tests.support.ids import EXACT, ROUNDED
from tests.support.waiting import wait_until

ASSIGN = "quantab.assign('lazy')"
TREATED = next(visitor for visitor in map("visitor-{}".format, range(99)) if bucket("lazy", visitor) >= 0.5)
START = time.time()
DAY = 86_400


def set_clock(page, seconds):
    """Hold the clock of this page, and of later ones, that long after the start."""
    script = f"void (Date.now = () => {round((START + seconds) * 1000)})"
    page.add_init_script(script)
    page.evaluate(script)


def load_at(page, seconds):
    """The variant on a new page, and whether it was known before the page had a body to paint."""
    page.goto("/away")
    set_clock(page, seconds)
    page.goto("/")
    return tuple(page.evaluate("first"))


@pytest.fixture
def treated(shop):
    """The page of a visitor who has just been given the treatment."""
    shop.attributes = f'data-visitor="{TREATED}"'
    shop.script = f"window.first = {ASSIGN}.then((variant) => [variant, !document.body]);"
    page = shop.visitor()
    assert load_at(page, 0)[0] == "new"
    return page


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
    with shop.site.client() as client:
        assert variants == [client.assign("three-ü", user) for user in users]
    assert set(variants) == {"a", "b", "c"}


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
    exposed = wait_until(shop.exposures)
    assert {row["user_id"] for row in exposed} == {*EXACT.values(), "5"}
    assert {len(row["anonymous_id"]) for row in exposed} == {32}
    assert shop.site.platform.ingest.rejects().total == 0
    with shop.site.client() as client:
        assert variants == [client.assign("42", user) for user in users]


def test_what_is_tracked_while_the_variant_is_awaited_counts(shop):
    shop.script = "window.variant = quantab.assign('lazy'); quantab.track('search', 12);"
    page = shop.visitor()
    page.goto("/")
    page.evaluate("variant.then(quantab.flush)")
    (exposure,) = wait_until(shop.exposures)
    assert exposure["time_us"] <= wait_until(lambda: shop.rows("search"))[0]["time_us"]


def test_a_later_page_has_its_variant_before_the_first_paint(treated):
    assert load_at(treated, 5) == ("new", True)
    assert sum("/v1/config" in request.url for request in treated.requests) == 1
    assert load_at(treated, 25) == ("new", True)


@pytest.mark.parametrize(
    "failure",
    [
        lambda route: route.abort(),
        lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
        lambda route: route.fulfill(json={"portal": "Sign in"}),
        lambda route: None,
    ],
    ids=["no connection", "a proxy's error", "another's answer", "no answer"],
)
def test_a_treated_visitor_stays_treated_while_the_config_cannot_be_read(treated, failure):
    treated.route("**/v1/config*", failure)
    treated.add_init_script("window.patience = 200")
    assert load_at(treated, DAY)[0] == "new"
    assert load_at(treated, DAY + 5) == ("new", True)
    treated.unroute_all(behavior="ignoreErrors")


def test_a_config_is_given_up_after_a_week_or_with_its_key(shop, treated):
    treated.route("**/v1/config*", lambda route: route.abort())
    assert [load_at(treated, days * DAY)[0] for days in (6, 8)] == ["new", "control"]
    treated.unroute_all()
    assert load_at(treated, 9 * DAY)[0] == "new"
    shop.site.platform.keys.revoke("shop")
    assert [load_at(treated, 10 * DAY + seconds)[0] for seconds in (0, 5)] == ["control", "control"]


def test_a_stop_reaches_a_new_page_in_30_seconds_and_an_open_one_too(shop, treated):
    shop.site.platform.experiments.stop("lazy")
    assert load_at(treated, 31)[0] == "old"
    shop.site.platform.experiments.resume("lazy")
    assert load_at(treated, 62)[0] == "new"
    shop.site.platform.experiments.stop("lazy")
    set_clock(treated, 93)
    assert treated.evaluate(ASSIGN) == "old"


def test_an_open_page_keeps_the_config_young_for_the_next(shop, treated):
    treated.add_init_script(
        "{const every = setInterval; setInterval = (act, ms) => (window.period = ms, every(act, 20))}"
    )
    load_at(treated, 0)
    assert treated.evaluate("period") <= 10_000
    shop.site.platform.experiments.stop("lazy")
    set_clock(treated, 60)
    treated.wait_for_function(
        "Object.values(localStorage).some((text) => text.includes('\"experiments\":[]'))"
    )
    assert load_at(treated, 65) == ("old", True)


def test_a_shipped_variant_is_everyones_and_logs_no_exposure(shop):
    shop.site.platform.experiments.create("by-user", ["control", "fast"], coverage=0.01)
    for key, variant in [("lazy", "new"), ("by-user", "fast")]:
        shop.site.platform.experiments.ship(key, variant)
    page = shop.visitor()
    for seconds, visitor in enumerate("abcdef"):
        shop.attributes = f'data-visitor="{visitor}"'
        set_clock(page, seconds * DAY)
        page.goto("/")
        assert page.evaluate(f"Promise.all([{ASSIGN}, quantab.assign('by-user')])") == ["new", "fast"]
        page.evaluate("quantab.flush()")
        # From the second page on, it is the kept config that says so.
        page.route("**/v1/config*", lambda route: route.abort())
    assert shop.exposures() == []
    page.unroute_all()
    shop.site.platform.experiments.stop("lazy")
    set_clock(page, 6 * DAY)
    assert page.evaluate(ASSIGN) == "old"


@pytest.mark.parametrize(
    "storage",
    [
        """for (const area of ["localStorage", "sessionStorage"])
          Object.defineProperty(window, area, { get() { throw new Error("denied"); } })""",
        "Storage.prototype.setItem = () => { throw new Error('full'); }",
        """for (const name of ["config", "rows", "forced"]) for (const area of [localStorage, sessionStorage])
          area[`quantab_${name}_KEY`] = '[1, {"config": 5}]'""",
    ],
    ids=["blocked", "full", "spoiled"],
)
def test_without_sound_storage_the_config_lasts_for_the_page(shop, storage):
    shop.attributes = f'data-visitor="{TREATED}"'
    page = shop.visitor()
    page.add_init_script(f"if (location.protocol === 'http:') {{ {storage.replace('KEY', shop.key)} }}")
    page.goto("/")
    assert page.evaluate(ASSIGN) == "new"
    page.route("**/v1/config*", lambda route: route.abort())
    set_clock(page, DAY)
    assert page.evaluate(ASSIGN) == "new"
    page.evaluate("quantab.flush()")
    assert [row["variant"] for row in shop.exposures()] == ["new"]


def test_a_forced_variant_holds_for_the_tab_and_nothing_is_counted(shop):
    shop.attributes = f'data-visitor="{TREATED}"'
    shop.site.platform.experiments.create("other", ["a", "b"], id="anonymous_id")
    page = shop.visitor()
    for path in ("/?quantab_force=lazy:old&quantab_force=not:yet:v2", "/next"):
        page.goto(path)
        assert page.evaluate(f"Promise.all([{ASSIGN}, quantab.assign('not:yet')])") == ["old", "v2"]
        assert page.evaluate("quantab.assign('other')") in ("a", "b")
        page.evaluate("quantab.expose('lazy', 'old'), quantab.track('search', 1), quantab.flush()")
    assert any("not counted" in text for text in page.logged)
    assert stored(shop.site.platform) == shop.exposures() == []
    page.goto("/?quantab_force=")
    page.goto("/last")
    assert page.evaluate(ASSIGN) == "new"
    page.evaluate("quantab.track('search', 2), quantab.flush()")
    assert [row["variant"] for row in shop.exposures()] == ["new"]
    assert [row["value"] for row in shop.rows("search")] == [2]


def test_a_link_forces_only_a_variant_or_a_plain_word(shop):
    shop.attributes = f'data-visitor="{TREATED}"'
    page = shop.open("/?quantab_force=lazy:odl&quantab_force=later:<b>&quantab_force=nonsense")
    assert page.evaluate(f"Promise.all([{ASSIGN}, quantab.assign('later')])") == ["new", "control"]
    assert any("odl is not a variant of lazy" in text for text in page.logged)
