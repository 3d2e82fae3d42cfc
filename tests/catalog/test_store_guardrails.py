"""Guardrails that are set once for the whole store, and who made each change."""

import getpass
import json
from pathlib import Path

import pytest

from quantab_platform.errors import ConflictError, InputError, NotFoundError
from tests.support.monitored import DAY, HOUR, Watched, on_sqlite

FILE = """
[[store.guardrails]]
metric = "lcp:p75"
tolerance = "5%"

[experiments.listed]
variants = ["a", "b"]
"""


def tolerances(platform, key):
    return {str(each.measure): str(each.tolerance) for each in platform.experiments.get(key).guardrails}


def create(platform, *keys, **options):
    for key in keys:
        platform.experiments.create(key, ["a", "b"], **options)


def test_they_apply_unless_an_experiment_has_its_own_or_opts_out(platform):
    guardrails = platform.guardrails
    create(platform, "earlier", "own", "removed", "changed")
    guardrails.add("own", "lcp:p75", "9%")
    guardrails.add("lcp:p75", tolerance="5%", all=True)
    create(platform, "later")
    create(platform, "declined", opt_out="lcp:p75")
    create(platform, "apart", opt_out="all")
    guardrails.remove("removed", "lcp:p75")
    guardrails.set("changed", "lcp:p75", "7%")
    guardrails.set("lcp:p75", tolerance="3%", all=True)
    assert {key: str(each.tolerance) for key, each in guardrails.list()} == {
        "earlier": "3%",
        "later": "3%",
        "own": "9%",
        "changed": "7%",
    }
    guardrails.remove("own", "lcp:p75")
    platform.experiments.set("apart", opt_out=())
    assert tolerances(platform, "own") == tolerances(platform, "apart") == {"lcp:p75": "3%"}
    guardrails.remove("lcp:p75", all=True)
    assert [key for key, _ in guardrails.list()] == ["changed"]


@on_sqlite
def test_looks_act_on_them_and_earlier_looks_still_verify(platform):
    test = Watched(platform, tolerance=None).feed(slowdown=1.5)
    test.tick()
    platform.guardrails.add("test:p50", tolerance="900%", on_breach="stop", all=True)
    lenient = platform.check("test")
    platform.guardrails.set("test:p50", tolerance="5%", all=True)
    test.tick()
    assert (test.state, platform.experiments.show("test").state) == ("breached", "stopped")
    assert platform.report("test").to_dict()["guardrails"][0]["state"] == "breached"
    assert lenient.passed
    assert platform.results.verify(lenient.analysis.id).confirmed


@on_sqlite
def test_a_finished_experiment_keeps_what_it_had_until_it_is_resumed(platform, clock):
    platform.guardrails.add("lcp:p75", tolerance="5%", all=True)
    create(platform, "stopped", "shipped")
    create(platform, "ended", end=clock() + HOUR)
    platform.experiments.stop("stopped")
    platform.experiments.ship("shipped", "b")
    clock.advance(DAY)
    platform.guardrails.remove("lcp:p75", all=True)
    platform.guardrails.add("inp:p75", tolerance="8%", all=True)
    for key in ("stopped", "shipped", "ended"):
        platform.experiments.set(key, owner="Web")
        assert tolerances(platform, key) == {"lcp:p75": "5%"}
    platform.experiments.resume("stopped")
    assert tolerances(platform, "stopped") == {"inp:p75": "8%"}


@on_sqlite
def test_a_metric_that_never_comes_holds_the_gate_but_pages_nobody(platform):
    platform.guardrails.add("lcp:p75", tolerance="5%", all=True)
    test = Watched(platform, schedules={}).feed()
    test.tick(7 * HOUR)
    assert [alert.subject for alert in platform.alerts.list()] == ["test"]
    test.feed().tick()
    gate = platform.check("test")
    assert gate.decision == "undecided"
    assert "`quantab guardrail remove test lcp:p75`" in gate.reasons[0]
    assert [result.metric for result in platform.analyze("test").results] == ["test"]
    platform.guardrails.remove("test", "lcp:p75")
    assert platform.check("test").passed


@on_sqlite
def test_a_file_and_commands_can_be_mixed(platform, tmp_path):
    (file := tmp_path / "file.toml").write_text(FILE)
    create(platform, "unlisted")
    changed = [(each.name, each.action) for each in platform.apply(file).definitions]
    assert changed == [("store", "created"), ("listed", "created"), ("unlisted", "updated")]
    platform.guardrails.add("inp:p75", tolerance="8%", all=True)
    platform.guardrails.remove("listed", "inp:p75")
    assert platform.apply(file).changed == 0
    file.write_text("[store]\n" + FILE[FILE.index("[experiments") :])
    platform.apply(file)
    assert (tolerances(platform, "listed"), tolerances(platform, "unlisted")) == ({}, {"inp:p75": "8%"})


@on_sqlite
def test_one_that_cannot_work_is_refused_at_once(platform):
    platform.metrics.add("lcp", unit="ms")
    platform.guardrails.add("lcp:p75", tolerance="100ms", all=True)
    with pytest.raises(InputError, match="of the store"):
        platform.metrics.set("lcp", unit="bytes")
    platform.apply(Path(__file__).parents[2] / "config/warehouse.toml")
    platform.metrics.add("paid", base="lcp", where={"tier": "paid"})
    for error, message, measure, options in [
        (ConflictError, "guardrail set --all lcp:p75", "lcp:p75", {"tolerance": "5%"}),
        (InputError, "of the store.*measured in ms", "lcp:p90", {"tolerance": "1kB"}),
        (NotFoundError, "no destination", "lcp:p90", {"tolerance": "5%", "notify": "nobody"}),
        (ConflictError, "dimension 'tier'.*--opt-out paid:p90", "paid:p90", {"tolerance": "5%"}),
    ]:
        with pytest.raises(error, match=message):
            platform.guardrails.add(measure, all=True, **options)
    assert len(platform.guardrails.of_store()) == 1


@on_sqlite
def test_the_commands(cli, monkeypatch):
    monkeypatch.setenv("QUANTAB_AUTHOR", "Ann")
    added = cli("guardrail", "add", "--all", "lcp:p75", "--tolerance", "5%")
    assert "of the store: tolerance 5%" in added.stdout
    assert "'lcp' is not known yet" in added.stderr
    created = cli("experiment", "create", "test", "--variant", "a", "--variant", "b")
    assert "tolerance 5%, on breach alert (the store's)" in created.stdout
    listed = json.loads(cli("guardrail", "list", "--json").stdout)["guardrails"]
    assert [each["experiment"] for each in listed] == [None, "test"]
    for wrong in (["lcp:p75"], ["--all", "test", "lcp:p75"]):
        assert cli("guardrail", "remove", *wrong).exit_code == 2
    cli("guardrail", "set", "--all", "lcp:p75", "--tolerance", "2%")
    for history in (["guardrail", "history"], ["experiment", "history", "test"]):
        assert "Ann  guardrail set --all  guardrail lcp:p75: tolerance 5%" in cli(*history).stdout


def test_every_change_records_who_made_it(platform, monkeypatch):
    monkeypatch.delenv("QUANTAB_AUTHOR", raising=False)
    platform.metrics.add("lcp")
    monkeypatch.setenv("QUANTAB_AUTHOR", "pipeline 7")
    with platform.acting_as("Ann\0"):
        platform.metrics.set("lcp", unit="ms")
    platform.metrics.set("lcp", cap=9000)
    login, named, variable = (each.to_dict()["author"] for each in platform.metrics.history("lcp"))
    assert login.startswith(f"{getpass.getuser()}@")
    assert (named, variable) == ("Ann\\x00", "pipeline 7")
