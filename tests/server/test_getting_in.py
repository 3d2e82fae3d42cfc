"""From an empty store or a wrong address to a result, by what the server itself says."""

import html
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from quantab_platform import Platform
from quantab_platform.cli.main import app
from quantab_platform.errors import StoreError
from quantab_platform.server import create_app
from quantab_platform.server.first_steps import command
from quantab_platform.server.refusals import Limits
from tests.support.collector import QUANTAB, Serve, call, open_site, running
from tests.support.postgres import PASSWORD
from tests.support.waiting import wait_until

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def blocks(reply):
    found = re.findall(r"(?s)<pre.*?>(.*?)</pre>", reply.content.decode())
    return [html.unescape(re.sub("<.*?>", "", block)) for block in found]


def shell(script, folder, **variables):
    path = f"{Path(QUANTAB).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=os.environ | {"PATH": path} | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_empty_store_leads_to_a_result_as_printed(tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with Serve("sqlite:///the team's.db", "--no-scheduler") as server:
        hint = wait_until(lambda: re.search(r"(?m)^  (quantab .* --scope read)$", server.log))
        key = shell(hint[1], elsewhere).strip()
        said = shell("\n".join(blocks(call(server.url, "/", key=key))), elsewhere)
        page = call(server.url, "/", key=key).content.decode()
    assert "faster" in said
    assert "Ship" in page
    assert [path.name for path in elsewhere.iterdir()] == ["example.csv"]


def test_the_commands_reach_the_served_store(platform):
    platform.metrics.add("load")
    typed = command(platform.store).replace("PASSWORD", PASSWORD)
    done = CliRunner().invoke(app, [*shlex.split(typed)[1:], "metric", "list"])
    assert (done.exit_code, "load" in done.stdout) == (0, True)


def test_a_password_is_left_to_the_environment_or_to_the_reader(monkeypatch):
    url = "postgresql://ann:hunter2@db/ab"
    with Platform(url) as platform:
        assert command(platform.store) == "quantab --db postgresql://ann:PASSWORD@db/ab"
        monkeypatch.setenv("QUANTAB_DATABASE_URL", url)
        assert command(platform.store) == "quantab"


def test_the_reference_has_an_example_that_works_and_this_servers_limits(sqlite_url, tmp_path):
    with open_site(sqlite_url, Limits(rows=1234, body_bytes=3 * 2**20)) as site:
        assert b"sqlite" not in call(site.url, "/docs", key=site.key).content
        reply = call(site.url, "/docs", key=site.platform.keys.create("reader", scope="read").secret)
        assert '"accepted":1' in shell(blocks(reply)[0], tmp_path)
        assert site.values() == [182]
    assert all(text in reply.content for text in (b"1,234", b"3 MiB", b"--scope read"))


def test_a_browser_gets_a_page_where_a_program_gets_json(site):
    read = site.platform.keys.create("reader", scope="read").secret
    cases = [
        ("/", None, 401, "Sign in"),
        ("/", "mistyped", 401, "That key does not open this page"),
        ("/", site.key, 403, "That key does not open this page"),
        ("/experiments/%3Cb%3E", read, 404, "no experiment &#39;&lt;b&gt;&#39;"),
        ("/experiments/a?format=pdf", read, 400, 'href="./a"'),
        ("/no/such/page", None, 404, 'href="../../"'),
    ]
    for path, key, status, words in cases:
        page, data = call(site.url, path, key=key, headers=BROWSER), call(site.url, path, key=key)
        assert (page.status, data.status, list(data.json())) == (status, status, ["code", "message"])
        assert words in page.content.decode()
        assert page.headers["WWW-Authenticate"] == data.headers["WWW-Authenticate"]
    assert call(site.url, "/v1/experiments", headers=BROWSER).json()["code"] == "unauthorized"
    assert read not in call(site.url, f"/?key={read}&q=a", headers=BROWSER).content.decode()


@pytest.mark.parametrize(("error", "status"), [(StoreError, 503), (RuntimeError, 500)])
def test_a_failure_offers_another_try_and_keeps_its_cause_for_the_log(sqlite_url, monkeypatch, error, status):
    def fail():
        raise error("hunter2")

    with Platform(sqlite_url) as platform:
        key = platform.keys.create("reader", scope="read").secret
        monkeypatch.setattr(platform, "status", fail)
        with running(create_app(platform)) as url:
            page = call(url, "/", key=key, headers=BROWSER)
    assert (page.status, b"Try again" in page.content, b"hunter2" in page.content) == (status, True, False)
