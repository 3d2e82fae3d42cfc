"""The script in Chromium, on a page of another origin than the collector's."""

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from tests.support.browser import browser  # noqa: F401
from tests.support.collector import running, stored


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
        """A page in a browser of its own, with what it has `logged` and its `requests` to the API."""
        page = self._chromium.new_context(base_url=self.url, **options).new_page()
        # On a busy machine an answer can take longer than the script waits for its config.
        page.add_init_script(
            "{const wait = AbortSignal.timeout; AbortSignal.timeout = () => wait(window.patience ?? 6e4)}"
        )
        page.on("pageerror", lambda error: self.errors.append(error))
        page.logged, page.requests = [], []
        page.on("console", lambda message: page.logged.append(message.text))
        page.on("request", lambda request: "/v1/" in request.url and page.requests.append(request))
        return page

    def rows(self, metric):
        return [row for row in stored(self.site.platform) if row["name"] == metric]

    def loads(self, page):
        """The `page_load` rows, once the page has measured its own and had it confirmed."""
        # The script measures in a timer that is set at the load, and timers run in order.
        page.evaluate("new Promise((done) => setTimeout(done)).then(quantab.flush)")
        return self.rows("page_load")

    def exposures(self):
        return stored(self.site.platform, "exposures")

    def open(self, path="/", **options):
        page = self.visitor(**options)
        page.goto(path)
        return page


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
