"""Runs the examples of each page in one shell, in an empty folder, as a reader would.

A block marked `sh` or `python` is run and must succeed. One marked like `toml title="name.toml"` is saved
under that name. Any other block is only shown. The server of a page gets a free port in place of 8000.
A `sleep` is only for the reader to watch, so it is skipped, and no example can count on one.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.postgres import free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(
    r"^(?P<indent> *)```(?P<info>[^\n]*)\n(?P<body>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL
)
LINK = re.compile(r"\]\((?![a-z]+:)(?P<path>[^)#\s]*)(?:#(?P<anchor>[^)\s]+))?\)")
TIMEOUT_SECONDS = 600


def name_of(page):
    return page.name


def script_for(text):
    """One shell script that does what the page's blocks say, or nothing if none of them runs."""
    steps, runs = ["set -eu", "sleep() { :; }"], False
    for block in FENCE.finditer(text):
        body = re.sub(f"^{block['indent']}", "", block["body"], flags=re.MULTILINE)
        line = text.count("\n", 0, block.start()) + 1
        if title := re.fullmatch(r'\w+ title="([^"]+)"', block["info"]):
            steps.append(f"printf %s {shlex.quote(body)} > {shlex.quote(title[1])}")
        elif block["info"] in ("sh", "python"):
            runs = True
            command = body if block["info"] == "sh" else f"python -c {shlex.quote(body)}"
            steps += [f"echo '--- the block at line {line}'", command]
    return "\n".join(steps) if runs else None


def run(script, folder):
    """The script's exit code and output. Whatever it leaves running in the background is ended."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    (folder / "reader").mkdir()
    with (folder / "output").open("w+", encoding="utf-8", errors="replace") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder / "reader",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            code = shell.wait(TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        return code, output.read()


@pytest.mark.parametrize("page", [each for each in PAGES if script_for(each.read_text("utf-8"))], ids=name_of)
def test_the_examples_run(page, tmp_path):
    text = re.sub(r"(127\.0\.0\.1:|--port )8000", rf"\g<1>{free_port()}", page.read_text("utf-8"))
    code, output = run(script_for(text), tmp_path)
    assert code == 0, output[-4000:]


@pytest.mark.parametrize("failing", ["```sh\nfalse\ntrue\n```", "```python\nraise ValueError('it')\n```"])
def test_a_failing_example_fails_its_page(failing, tmp_path):
    page = f'```csv title="a.csv"\nit\'s\n```\n```sh\ncat a.csv\n```\n{failing}\n```sh\necho too far\n```'
    code, output = run(script_for(page), tmp_path)
    assert code == 1
    assert "it's" in output
    assert "too far" not in output


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for link in LINK.finditer(FENCE.sub("", page.read_text("utf-8"))):
        target = page.parent / link["path"] if link["path"] else page
        if not target.exists() or (link["anchor"] and link["anchor"] not in anchors(target)):
            broken.append(link[0])
    assert broken == []
