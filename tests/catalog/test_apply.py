import json
import tomllib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform import Platform, QuantabError
from quantab_platform.catalog.apply import MAX_BYTES, load
from quantab_platform.errors import ConflictError, InputError
from quantab_platform.store import definitions
from tests.support.data import add_exposures

CONFIG = Path(__file__).parents[2] / "config"
EXPERIMENT = """
[experiments.test]
variants = ["control=50", "treatment=50"]
metrics = ["lcp:p75"]
coverage = "10%"
"""
GUARDRAIL = '[[experiments.test.guardrails]]\nmetric = "lcp:p75"\ntolerance = "5%"\n'


@pytest.fixture
def apply(platform, tmp_path):
    def run(text, **options):
        (tmp_path / "file.toml").write_text(text)
        return platform.apply(tmp_path / "file.toml", **options)

    return run


@pytest.fixture
def experiments(platform, apply):
    apply(EXPERIMENT)
    add_exposures(platform.store, "test", [1], "control")
    return platform.experiments


@pytest.mark.parametrize("file", sorted(CONFIG.glob("*.toml")), ids=lambda file: file.name)
def test_each_example_applies_without_a_note_and_then_changes_nothing(platform, file):
    first = platform.apply(file)
    assert first.changed > 0
    assert [note for change in first.definitions for note in change.notes] == []
    assert platform.apply(file).changed == 0


def test_a_dry_run_says_what_the_real_one_does_and_stores_nothing(apply, experiments):
    text = EXPERIMENT.replace("10%", "30%") + GUARDRAIL
    rehearsed = apply(text, dry_run=True)
    assert experiments.show("test").version == 1
    assert rehearsed.definitions == apply(text).definitions
    assert "coverage: 10% -> 30%" in map(str, rehearsed.definitions[0].differences)


def test_a_dry_run_creates_no_store(sqlite_url, tmp_path):
    with Platform(sqlite_url) as platform:
        assert platform.apply(CONFIG / "minimal.toml", dry_run=True).changed == 2
    assert list(tmp_path.iterdir()) == []


def test_one_refused_change_stores_nothing_of_the_file(apply, experiments, platform):
    with pytest.raises(ConflictError, match=r"\[experiments.test\].*weights"):
        apply('[metrics.lcp]\nunit = "ms"\n' + EXPERIMENT.replace("control=50", "control=90"))
    assert platform.metrics.list() == []


def test_what_operators_did_by_command_survives_the_old_file(apply, experiments, platform):
    experiments.ramp("test", "50%")
    experiments.phase("test", ["control=20", "treatment=80"])
    experiments.set("test", owner="web")
    platform.guardrails.add("test", "lcp:p90", "5%")
    steered = experiments.stop("test", "too slow")
    applied = apply(EXPERIMENT)
    assert (applied.changed, experiments.get("test")) == (0, steered)
    notes = " ".join(applied.definitions[0].notes)
    assert all(fact in notes for fact in ("stays stopped", "stays at 50%", "phase 2", "lcp:p90"))


def test_the_file_may_catch_up_with_a_phase_but_not_make_one(apply, experiments):
    experiments.phase("test", ["control=25", "treatment=75"])
    assert apply(EXPERIMENT.replace("treatment=50", "treatment=150")).changed == 0
    with pytest.raises(ConflictError, match="match no phase"):
        apply(EXPERIMENT.replace("treatment=50", "treatment=5"))


def test_a_file_cannot_lower_its_own_coverage_nor_raise_it_by_omission(apply, experiments):
    with pytest.raises(ConflictError, match="cannot fall"):
        apply(EXPERIMENT.replace("10%", "5%"))
    apply(EXPERIMENT.replace('coverage = "10%"', ""))
    assert experiments.get("test").coverage == 0.1


def test_what_leaves_the_file_leaves_the_store(apply, experiments, platform):
    apply("[metrics.inp]\ncap = 900\n" + EXPERIMENT + 'owner = "web"\n' + GUARDRAIL)
    experiments.ramp("test", "20%")
    apply("[metrics.inp]\n" + EXPERIMENT)
    experiment = experiments.get("test")
    assert (experiment.owner, experiment.guardrails, platform.metrics.get("inp").cap) == (None, (), None)


def test_definitions_may_come_in_any_order_and_change_together(apply, platform):
    text = '[metrics.lcp]\nfrom = "raw"\nwhere = { os = "ios" }\n[metrics.raw]\nunit = "ms"\n'
    text = EXPERIMENT + GUARDRAIL.replace("5%", "100ms") + text
    apply(text)
    apply(text.replace("ms", "fps"))
    assert platform.metrics.get("lcp").unit == "fps"


def test_settings_stay_until_a_file_names_them_again(apply, store):
    applied = apply('[store]\ndimensions = ["plan"]\nretention = "90d"')
    assert "deleted for good" in applied.definitions[0].notes[0]
    apply(EXPERIMENT)
    with store.read() as connection:
        assert {"plan", "device"} <= set(definitions.dimensions(connection))
        assert definitions.settings(connection).retention == timedelta(days=90)


def test_a_destination_is_removed_only_once_nothing_notifies_it(apply, store):
    apply('[destinations.team]\nurl = "env:URL"\n' + EXPERIMENT + 'notify = ["team"]')
    removal = "[destinations.team]\nremove = true\n"
    with pytest.raises(ConflictError, match="while 'test' notifies it"):
        apply(removal)
    assert apply(removal + EXPERIMENT).changed == 2
    assert apply(removal).changed == 0
    with store.read() as connection:
        assert definitions.destinations(connection) == []


def test_a_changed_secret_is_stored_and_reported_but_never_shown(apply, store):
    text = """
        [destinations.hook]
        url = "https://example.com/hunter1"
        secret = "hunter1"
        [sources.lake]
        url = "trino://me:hunter1@example.com/hive?password=hunter1"
        events.table = "e"
        exposures.table = "x"
    """
    outputs = [apply(text), apply(text.replace("hunter1", "hunter2"))]
    assert [each.field for change in outputs[1].definitions for each in change.differences] == [
        "url",
        "secret",
        "url",
    ]
    with store.read() as connection:
        assert definitions.destination(connection, "hook").secret == "hunter2"
        outputs += definitions.history(connection, "source", "lake")
    assert "hunter" not in json.dumps([each.to_dict() for each in outputs]) + repr(outputs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[experiment.test]", "Did you mean 'experiments'"),
        (
            EXPERIMENT + "lookbak = '1m'",
            r"\[experiments.test\]: Unknown key 'lookbak'. Did you mean 'lookback'",
        ),
        (EXPERIMENT + GUARDRAIL + "onbreach = 'stop'", "Did you mean 'on_breach'"),
        (EXPERIMENT + GUARDRAIL.replace('"5%"', "5"), "`tolerance` must be an amount and unit"),
        (EXPERIMENT.replace('"10%"', "1"), "`coverage` must be a percentage"),
        ("[experiments.test]\nvariants = { a = 1, b = 1 }", "control first"),
        ("[experiments.test]", "`variants` is missing"),
        ("[[experiments]]\nkey = 'test'", "named tables"),
        ("[metrics.lcp]\ncap = true", "`cap` must be a number"),
        ("[metrics.lcp]\ncap = nan", "finite"),
        ("[store]\nretention = '6m'", "m means minutes"),
        ("[destinations.team]\nurl = 'hunter2'", "must look like scheme"),
        ("[sources.s]\nurl = 'env:U'\nevents.tabel = 'e'\nexposures.table = 'x'", "events: .*mean 'table'"),
        ("[metrics", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("\n" + "a." * 40_000 + "a = 1", "Line 2 has a key of over 64", id="dotted"),
        pytest.param("[" + """ "a\\"" . '' .""" * 9_000 + "a]", "key of over 64", id="dotted and quoted"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than", id="large"),
        pytest.param(EXPERIMENT.encode("utf-16"), "Save it as UTF-8", id="utf-16"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cure(content, message, tmp_path):
    file = tmp_path / "file.toml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as refusal:
        load(file)
    assert "hunter2" not in str(refusal.value)


def test_a_file_from_windows_reads_the_same(tmp_path):
    file = tmp_path / "windows.toml"
    file.write_text((CONFIG / "full.toml").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(file) == load(CONFIG / "full.toml")


LINES = (CONFIG / "full.toml").read_text().splitlines()
VALUES = [
    '""',
    '"x"',
    '"0"',
    "-1",
    "0",
    "1e400",
    "9" * 400,
    "true",
    "[]",
    "[1]",
    '[""]',
    "{}",
    "{ a = 1 }",
    "12:00:00",
]


@given(
    st.sampled_from([number for number, line in enumerate(LINES) if " = " in line]), st.sampled_from(VALUES)
)
def test_any_value_under_any_key_is_read_or_refused_with_a_message(tmp_path, number, value):
    changed = f"{LINES[number].removeprefix('# ').split(' = ')[0]} = {value}"
    file = tmp_path / "file.toml"
    file.write_text("\n".join([*LINES[:number], changed, *LINES[number + 1 :]]))
    with suppress(QuantabError):
        assert load(file).experiments.keys() == tomllib.loads(file.read_text())["experiments"].keys()
