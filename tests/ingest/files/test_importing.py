import gzip
import json
import os
import random
import signal
import subprocess
import sys

import pytest

from quantab_platform import Platform
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.workspace import as_list, open_workspace, scratch_folder
from tests.ingest.stored import stored

HEADER = "user_id,metric,value,timestamp\n"
ROW = "u1,lcp,5,2026-03-01\n"


@pytest.fixture
def write(tmp_path):
    def run(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return run


def test_equal_rows_are_separate_events_and_an_overlapping_export_adds_only_what_is_new(platform, write):
    first = platform.ingest.events(write(HEADER + ROW * 2))
    second = platform.ingest.events(write(HEADER + "u2,lcp,5,2026-03-01\n" + "u1,lcp,5.0,1772323200\n" * 3))

    assert (first.accepted, second.accepted, second.duplicates) == (2, 2, 2)
    assert len(stored(platform)) == 4


def test_the_span_of_the_whole_file_is_known_from_the_first_chunk_on(platform, write, monkeypatch):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 1)
    times = ["2026-02-10", "1 Feb 2026", "1.772323200E+9", "1970-01-01", "2099-01-01", "soon", ""]
    path = write(HEADER + "".join(f"u{n},lcp,5,{time}\n" for n, time in enumerate(times)))
    spans = []

    def look(done, total):
        spans.extend((each.first_us, each.last_us) for each in (platform.ingest.list() if done else ()))

    assert platform.ingest.events(path, progress=look).accepted == 3
    assert spans == [(1769904000 * 10**6, 1772323200 * 10**6)] * len(times)


def test_with_a_given_time_different_files_never_overlap(platform, write):
    contents = [
        "user_id,value\nu1,5\n",
        "user_id,value\nu1,5\nu2,5\n",
        gzip.compress(b"user_id,value\nu1,5\n"),
    ]

    reports = [platform.ingest.events(write(each), metric="lcp", timestamp="2026-03-01") for each in contents]

    assert [report.accepted for report in reports] == [1, 2, 0]


def test_the_latest_revision_stands_and_the_later_line_breaks_a_tie(platform, write, monkeypatch):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 2)
    rows = ["9,2026-03-01T00:00:02,e", "3,2026-03-01T00:00:02,e", "7,2026-03-01T00:00:01,e", "1,2026-03-01,"]
    path = write("user_id,value,timestamp,event_id\n" + "".join(f"u1,{row}\n" for row in rows))

    for _ in range(2):
        platform.ingest.events(path, metric="inp")
        assert [event["value"] for event in stored(platform)] == [1, 3]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_an_export_reads_back_unchanged(platform, write, load, tmp_path, format):
    content = (
        "user_id,anonymous_id,value,timestamp,page,variant\n"
        + "007,a1,0.1,2026-03-01,/x,b\n,a2,1e-7,1772323200.5,,a\n" * 2
    )
    platform.ingest.events(write(content), metric="cls", experiment="lazy")
    platform.export(tmp_path / "out", format=format)

    for kind in ("events", "exposures"):
        path = tmp_path / "out" / f"{kind}.{format}"
        assert getattr(load(path, kind=kind), kind) == stored(platform, kind) != []
        assert getattr(platform.ingest, kind)(path).accepted == 0


def test_columns_are_mapped_and_dimensions_are_kept_only_when_named(load):
    content = "visitor,ms,when,URL,Plan,select,email,variant\nv,5,2026-03-01,/a?b=c,pro,x,a@example.com,b\n"
    columns = {"user_id": "visitor", "value": "ms", "timestamp": "when", "page": "url"}

    loaded = load(content, metric="lcp", columns=columns, dimensions=["plan", "select", "tier"])

    (event,) = loaded.events
    assert [event[name] for name in ("user_id", "page", "plan", "select")] == ["v", "/a", "pro", "x"]
    assert loaded.report.ignored_columns == ["email", "variant"]
    assert ["--experiment KEY" in note or "tier" in note for note in loaded.report.files[0].notes] == [
        True,
        True,
    ]


def test_a_column_taken_under_another_name_is_mentioned(load):
    loaded = load("user_id,metric,value,Date\n" + ROW, name="caf\udce9.csv")

    assert loaded.report.accepted == 1
    assert loaded.report.files[0].notes == ["Read timestamp from the column Date."]


def test_a_truncated_gzip_stores_nothing_not_even_a_store(sqlite_url, write, tmp_path):
    packed = gzip.compress((HEADER + "".join(f"u{n},lcp,{n},2026-03-01\n" for n in range(30_000))).encode())

    with (
        Platform(sqlite_url) as platform,
        pytest.raises(InputError, match=r"truncated.*Nothing of it was stored"),
    ):
        platform.ingest.events(write(packed[:-1000], "data.csv.gz"))
    assert not (tmp_path / "quantab.db").exists()


def test_a_failure_among_several_files_says_which_are_stored(platform, write):
    good = write(HEADER + ROW, "good.csv")

    with pytest.raises(InputError, match="no file"):
        platform.ingest.events([good, good.with_name("missing.csv")])
    assert stored(platform) == []
    with pytest.raises(InputError, match=r"stored, up to .*good\.csv"):
        platform.ingest.events([good, write("a,b\n1,2\n")])
    assert len(stored(platform)) == 1


# Dies by SIGKILL inside the transaction of the given chunk, after its rows are written.
KILLED = """
import itertools, os, signal, sys
from quantab_platform import Platform
from quantab_platform.ingest.files import importing, workspace

workspace.CHUNK_ROWS = 50
save, calls = importing.save, itertools.count(1)
def dying(*arguments):
    counts = save(*arguments)
    if next(calls) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    return counts
importing.save = dying
Platform(sys.argv[1]).ingest.events(sys.argv[2], experiment="lazy")
"""


def test_a_rerun_completes_a_killed_import_with_nothing_doubled(
    platform, database_url, write, load, monkeypatch, tmp_path
):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 50)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    rows = (f"u{n % 7},lcp,{n % 3 if n % 40 else 'bad'},2026-03-01,b\n" for n in range(400))
    path = write(HEADER.replace("\n", ",variant\n") + "".join(rows))

    for chunk, position in ((3, 100), (2, 150)):
        command = [sys.executable, "-c", KILLED, database_url, path, str(chunk)]
        assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
        (record,) = platform.ingest.list()
        assert (record.state, record.position) == ("running", position)
        assert len(stored(platform)) + platform.ingest.rejects().total == position
    report = platform.ingest.events(path, experiment="lazy")

    whole = load(path, experiment="lazy")
    assert (report.accepted, report.rejected, report.files[0].resumed) == (390, 10, 150)
    assert (stored(platform), stored(platform, "exposures")) == (whole.events, whole.exposures)
    assert [reject.line for reject in platform.ingest.rejects(1).rejects] == list(range(2, 402, 40))
    assert [record.state for record in platform.ingest.list()] == ["finished"]


@pytest.mark.parametrize("names", [["a"], [None], ["", "a", "ab", "B", "é", "z" * 40, None]])
def test_rows_that_are_sorted_in_two_parts_come_in_order_and_in_full_chunks(monkeypatch, names):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 70)
    rng = random.Random(1)
    columns = {key: rng.choices(names, k=1000) for key in "abc"}

    with open_workspace("rows") as space:
        space.spool("given", iter([{**columns, "position": list(range(1000))}]), {"position": "BIGINT"})
        space.sort("sorted", "position", "FROM given", 1000, list(columns))
        chunks = [as_list(chunk["position"]) for chunk in space.chunks("sorted")]

    order = sorted(range(1000), key=lambda at: [(cells[at] is None, cells[at]) for cells in columns.values()])
    assert chunks == [order[start : start + 70] for start in range(0, 1000, 70)]


def test_a_load_that_stops_while_its_rows_are_being_sorted_is_taken_up_again(platform, write, monkeypatch):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 20)
    path = write(HEADER + "".join(f"u{n % 11},lcp,{n % 3},2026-03-01\n" for n in range(300)))

    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        platform.ingest.events(path, progress=stop)
    report = platform.ingest.events(path)

    assert (report.files[0].resumed, report.accepted, len(stored(platform))) == (20, 300, 300)


def test_a_killed_imports_folder_is_removed_and_a_running_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    abandoned, other = tmp_path / "quantab-ingest-killed", tmp_path / "other"

    with scratch_folder() as running:
        for folder in (abandoned, other, running):
            folder.mkdir(exist_ok=True)
            (folder / "copy").touch()
            os.utime(folder, (0, 0))
        with scratch_folder():
            assert [folder.exists() for folder in (abandoned, other, running)] == [False, True, True]


def test_the_commands_from_load_to_undo(cli, write):
    path = write("user_id,value,timestamp,email\nu1,5,2026-03-01,x\nu2,\x1b[2J,2026-03-01,x\n")

    first = cli("ingest", "events", path, "--metric", "lcp")
    again = cli("ingest", "events", path, "--metric", "lcp", "--json")

    assert (first.exit_code, again.exit_code) == (3, 3)
    for said in (
        "1 accepted, 0 duplicates, 1 rejected",
        r"line 3: value '\x1b[2J'",
        "Ignored columns: email",
    ):
        assert said in first.stdout
    assert {"accepted": 0, "duplicates": 1, "rejected": 1}.items() <= json.loads(again.stdout).items()
    (reject,) = json.loads(cli("rejects", "--json").stdout)["rejects"]
    assert (reject["source"], reject["line"]) == (str(path), 3)
    assert "is not a number" in cli("rejects", "--import", 1).stdout
    assert "finished" in cli("ingest", "list").stdout
    assert json.loads(cli("ingest", "undo", 1, "--json").stdout)["removed"] == 1
    assert "No row was rejected" in cli("rejects").stdout
    assert json.loads(cli("ingest", "list", "--json").stdout)["imports"][0]["state"] == "undone"
    assert "quantab ingest list" in cli("rejects", "--import", 9).stderr


def test_exposures_from_standard_input(cli):
    content = gzip.compress(b"visitor;variant\nv1;a\nv1;a\nv2;b\n")
    options = ["--experiment", "lazy", "--timestamp", "2026-03-01", "--column", "anonymous_id=visitor"]

    done = cli("ingest", "exposures", "-", *options, input=content)

    assert done.exit_code == 0
    assert "standard input (exposures, import 1): 2 accepted, 1 duplicate," in done.stdout


def test_progress_counts_up_to_all_rows(load, monkeypatch):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 2)
    seen = []

    load(HEADER + ROW * 3, progress=lambda done, total: seen.append((done, total)))

    assert seen == [(0, None), (2, 3), (3, 3)]
