import re
from datetime import timedelta

import numpy as np
import pytest
from playwright.sync_api import expect

from quantab_platform import Platform
from quantab_platform.server import create_app
from tests.support.browser import browser, follow  # noqa: F401
from tests.support.collector import running
from tests.support.data import START, Clock, add_events, add_exposures
from tests.support.experiments import MINUTE, run_experiment

MARKUP = '"><img src=x>'
ODD_KEY = f"a/b?c#{MARKUP}"
PHONE = {"width": 320, "height": 640}
# The lowest WCAG contrast between any text and the surface behind it.
LOWEST_CONTRAST = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  return Math.min(...[...document.querySelectorAll("p, a, dt, dd, th, td, h1, h2, span, text")]
    .filter(node => !node.closest(".spot")).map(node => {
    const ink = light(getComputedStyle(node)[node.tagName === "text" ? "fill" : "color"]);
    const paper = light(getComputedStyle(node.closest(".card") ?? document.body).backgroundColor);
    return Math.max(ink / paper, paper / ink);
  }));
}"""
CUT_OFF = """() => [...document.querySelectorAll("div, td, th")]
  .filter(node => node.clientWidth && !node.closest(".plot, .entry"))
  .filter(node => node.scrollWidth > node.clientWidth + 1)
  .map(node => node.textContent)"""
OVERLAPPING_LABELS = """() => [...document.querySelectorAll("svg[role=img]")].flatMap(chart => {
  const labels = [...chart.querySelectorAll("text")]
    .map(node => [node.textContent, node.getBoundingClientRect()]);
  return labels.flatMap(([text, a], i) => labels.slice(0, i)
    .filter(([, b]) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
    .map(([other]) => `${other} and ${text}`));
})"""


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """One experiment with everything that a report can show, and one with markup in every name."""
    clock = Clock(START + timedelta(hours=1))
    with Platform(f"sqlite:///{tmp_path_factory.mktemp('pages')}/q.db", clock=clock) as platform:
        platform.metrics.add("load", unit="ms")
        run_experiment(platform, users=3000, effect=-0.15, tail=2.0)
        platform.guardrails.add("test", "load:p90", "5%")
        platform.metrics.add(MARKUP, unit="<i>")
        variants = [f"a{MARKUP}", "b" * 128]
        texts = {"owner": MARKUP, "description": MARKUP, "runbook": "javascript:void(0)"}
        platform.experiments.create(ODD_KEY, dict.fromkeys(variants, 1), [f"{MARKUP}:p50"], **texts)
        platform.guardrails.add(ODD_KEY, f"{MARKUP}:p50", "5%")
        add_exposures(platform.store, ODD_KEY, range(400), variants * 200)
        add_events(
            platform.store,
            MARKUP,
            range(400),
            np.arange(400) * np.tile([1, 3], 200),
            START + MINUTE,
            page=MARKUP,
        )
        platform.monitor.run_once()
        clock.advance(timedelta(hours=1))
        add_events(platform.store, "load", range(50), np.arange(50) * 100, clock.now)
        yield platform


@pytest.fixture
def visit(browser):  # noqa: F811
    """Opens a page, and afterwards fails on any error in it or any request for something else."""
    contexts, strays = [], []

    def open_page(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: strays.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or strays.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert strays == []


def saved(platform, folder, key, by):
    platform.report(key, by).write(folder / "report.html")
    return (folder / "report.html").as_uri()


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")


def test_the_file_opens_with_the_recommendation_and_draws_every_chart_by_itself(filled, visit, tmp_path):
    page = visit(saved(filled, tmp_path, "test", "device"), viewport={"width": 1100, "height": 800})
    assert page.locator("#verdict .action").inner_text() == "Don't ship treatment"
    assert "ms slower" in page.locator("#verdict").inner_text()
    table = page.locator("#summary").bounding_box()
    assert table["y"] + table["height"] < 800
    charts = {
        name: page.locator(f"#{name} svg[role=img]").count()
        for name in ("results", "curves", "segments", "history", "guardrails", "aa")
    }
    assert charts == {"results": 2, "curves": 2, "segments": 4, "history": 2, "guardrails": 1, "aa": 2}
    assert all("cluster-score" in card.text_content() for card in page.locator("article:has(svg)").all())

    page.locator("#summary").get_by_role("link", name="load:p50").click()
    expect(page.locator("#results .strip:visible")).to_have_count(2)
    faster, slower = (
        [strip.locator(part).bounding_box()["x"] for part in (".point", ".zero")]
        for strip in page.locator("#results .strip").all()
    )
    assert (faster[0] < faster[1], slower[0] > slower[1]) == (True, True)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_reads_well_on_a_phone_in_either_scheme(filled, visit, tmp_path, scheme):
    page = visit(saved(filled, tmp_path, "test", "device"), viewport=PHONE, color_scheme=scheme)
    unfold(page)
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    assert page.evaluate(OVERLAPPING_LABELS) == []
    red = page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])")
    assert (red < 64) == (scheme == "dark")


def test_a_chart_gives_exact_values_on_hover_and_on_tap(filled, visit, tmp_path):
    page = visit(saved(filled, tmp_path, "test", None), viewport=PHONE, has_touch=True)
    points = filled.report("test", keep=False).analysis.curves[0]["points"]
    unfold(page)
    spots, shown = page.locator("#curves .plot").first.locator(".spot"), page.locator(".spot p:visible")
    assert shown.count() == 0
    for point_at, place, name in ((spots.first.tap, 0, "p5"), (spots.last.hover, -1, "p99")):
        point_at()
        # Chromium restyles for the pointer in a later frame, so the old reading may stand for a moment.
        reading = f"{name}: {points[place]['difference']['estimate']:+,.0f} ms ["
        expect(shown).to_have_text([re.compile(f"^{re.escape(reading)}")])
        box = shown.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]


def test_folded_sections_print_open(filled, visit, tmp_path):
    page = visit(saved(filled, tmp_path, "test", None), viewport={"width": 720, "height": 1000})
    are_shown = "parts => parts.map(part => part.checkVisibility())"
    parts = page.locator(".folded, .folded table")
    assert not all(parts.evaluate_all(are_shown))
    page.emulate_media(media="print")
    assert all(parts.evaluate_all(are_shown))
    assert page.evaluate(CUT_OFF) == []


def test_nothing_is_told_by_colour_alone(filled, visit, tmp_path):
    page = visit(saved(filled, tmp_path, "test", None))
    assert page.locator("#summary .badge").all_inner_texts() == ["Better", "Worse", "Guardrail: breached"]
    dashes = page.locator("#curves .plot :is(.control, .treatment)").evaluate_all(
        "lines => lines.map(line => getComputedStyle(line).strokeDasharray)"
    )
    assert len(set(dashes)) == 2


def test_served_pages_link_up_and_keep_names_as_text(filled, visit):
    credentials = {"username": "", "password": filled.keys.create("reader", scope="read").secret}
    with running(create_app(filled)) as url:
        page = visit(url, http_credentials=credentials, viewport=PHONE)

        def is_sound():
            fits = page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
            return fits and page.locator("img, i, script, a[href^=javascript]").count() == 0

        assert "breach" in page.locator("#now").inner_text().lower()
        assert "load p90 in treatment is" in page.locator("#experiments").text_content()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert page.locator("img, i, a[href^=javascript]").count() == 0
        follow(page.locator("#experiments").get_by_role("link", name=ODD_KEY))
        assert page.locator("h1").inner_text() == ODD_KEY
        unfold(page)
        assert page.locator("#segments nav a").all_inner_texts() == ["page", "day"]
        follow(page.get_by_role("link", name="page", exact=True))
        assert page.locator("#segments .entry b").inner_text() == MARKUP
        assert is_sound()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        assert '"segment"' in download.value.path().read_text().splitlines()[2]
        follow(page.locator("#segments .entry a"))
        assert f"page={MARKUP}" in page.locator("#narrowed").inner_text()
        assert is_sound()
        follow(page.get_by_role("link", name="All experiments"))
        assert "guardrails" in page.locator("#jobs").text_content()
