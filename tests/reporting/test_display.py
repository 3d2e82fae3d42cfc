"""Results in a REPL and in a notebook."""

import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from typer.testing import CliRunner

from quantab_platform import Sample, compare
from quantab_platform.cli.main import app
from tests.support.experiments import run_experiment


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)
        self.rows += [[]] if tag == "tr" else []

    def handle_data(self, text):
        self.rows[-1].append(text)

    @property
    def words(self):
        return " ".join(cell for row in self.rows for cell in row).split()


def test_every_result_has_the_same_words_as_text_and_as_tables(platform, tmp_path):
    run_experiment(platform, users=1000, effect=1.0)
    platform.guardrails.add("test", "load:p90", "5%")
    (tmp_path / "in.csv").write_text("user_id,lcp,timestamp\nann,5,2026-03-01\nbob,slow,2026-03-01\n")
    analysis = platform.analyze("test")
    expected = {
        "ms slower": analysis,
        "load:p50, treatment": analysis.results[0],
        "FAIL: load:p90 is breached": platform.check("test"),
        "guardrail": platform.report("test"),
        "A/A check on the users in control": platform.aa("test", splits=20),
        "load:p90": platform.plan("load:p90", "5%"),
        "1 accepted, 0 duplicates, 1 rejected": platform.ingest.events(tmp_path / "in.csv"),
        "tolerance 5%: BREACHED": platform.status(),
    }

    for phrase, shown in expected.items():
        assert phrase in " ".join(repr(shown).split())
        assert str(shown) == repr(shown)
        assert Page(shown).words == repr(shown).split()


def test_a_result_prints_as_the_command_prints_it_and_has_a_row_for_each_arm():
    users, values = np.arange(400), np.random.default_rng(1).lognormal(7, 0.5, 400)
    content = "".join(f"{n},{('control', 'treatment')[n // 200]},{values[n]}\n" for n in users)
    result = compare(Sample(users[:200], values[:200]), Sample(users[200:], values[200:]), "p50")

    printed = CliRunner().invoke(
        app, ["compare", "-", "--statistic", "p50"], f"user_id,variant,value\n{content}"
    )

    assert printed.stdout == f"{result!r}\n"
    assert ["control", f"{np.median(values[:200]):,.0f}", "200 users", "200 events"] in Page(result).rows


@pytest.mark.parametrize("name", ["<img src=x>", "</td><b>&amp;"])
def test_names_stay_text(name):
    result = compare(Sample([1, 2], [1, 2]), Sample([3, 4], [1, 2]), metric=name, variants=("a\x1b[2J", name))

    assert Page(result).tags == {"div", "table", "tr", "th", "td"}
    assert name in [row[0] for row in Page(result).rows]
    assert "\x1b" not in repr(result) + result._repr_html_()


def test_nothing_is_imported_to_show_a_result_until_one_is_shown():
    script = "import sys; from quantab_platform import Result; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    assert "reporting" not in modules.stdout
