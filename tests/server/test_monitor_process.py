"""The monitor that `quantab serve` keeps beside it."""

import json
import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from prometheus_client import CollectorRegistry

from quantab_platform import Platform
from quantab_platform.cli import monitor_process
from tests.support.collector import QUANTAB, Serve, call
from tests.support.waiting import wait_until


def await_jobs(platform, key):
    platform.experiments.create(key, {"control": 1, "treatment": 1}, ["load:p90"])
    wait_until(lambda: platform.jobs.history(key))


@pytest.mark.parametrize(
    ("database_url", "number", "cause"),
    [("sqlite", signal.SIGSTOP, "suspended"), ("postgres", signal.SIGKILL, "signal 9")],
    indirect=["database_url"],
)
def test_a_monitor_that_stops_is_replaced_and_one_whose_server_is_killed_ends(database_url, number, cause):
    with Serve(database_url) as server, Platform(database_url) as platform:
        key = platform.keys.create("prometheus", "read").secret
        (first,) = wait_until(lambda: server.monitors)
        os.kill(first, number)
        wait_until(lambda: f"ERROR The monitor is down ({cause})" in server.log)
        assert call(server.url, "/healthz").status == 200
        assert b"quantab_monitor_restarts_total 1.0" in call(server.url, "/metrics", key=key).content
        await_jobs(platform, "lazy")
        wait_until(lambda: len(server.monitors) == 2)
        server.kill()
        wait_until(server.is_gone)
        assert "Traceback" not in server.log


# One search for due jobs ends, which must set the shorter limit, and the next never does.
HANGING = """
import threading
from quantab_platform.cli import monitor_process
from quantab_platform.monitoring.jobs.agenda import Agenda

def hang(*_, **__):
    threading.Event().wait()

def once(*_, **__):
    monitor_process._HUNG_SECONDS, Agenda.due = 0.1, hang
    return []

Agenda.due = once
monitor_process._monitor_until_input_closes()
"""


def test_a_hung_monitor_says_where_and_ends(sqlite_url):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HANGING], **pipes) as child:
        print(json.dumps([sqlite_url, None]), file=child.stdin, flush=True)
        assert child.wait(60) == 1
        assert "_monitor_until_input_closes" in child.stderr.read().partition("Timeout")[2]


def test_a_monitor_that_keeps_dying_is_started_ever_more_slowly(sqlite_url, monkeypatch, caplog):
    monkeypatch.setattr(monitor_process, "_run_child", lambda *_: "exit code 1")
    monkeypatch.setattr(monitor_process, "_FIRST_RESTART", timedelta(milliseconds=1))
    monkeypatch.setattr(monitor_process, "_LONGEST_RESTART", timedelta(milliseconds=5))
    with Platform(sqlite_url) as platform, monitor_process.monitoring(platform, None, CollectorRegistry()):
        wait_until(lambda: len(caplog.records) >= 5)
    assert [record.args[1] for record in caplog.records[:5]] == [0.001, 0.002, 0.004, 0.005, 0.005]


def test_a_service_managers_signal_to_both_is_a_clean_stop(sqlite_url):
    with Serve(sqlite_url) as server:
        for pid in (*wait_until(lambda: server.monitors), server.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert server.is_gone()
        assert "ERROR" not in server.log


def test_a_wrong_heartbeat_url_stops_the_server_at_once(sqlite_url):
    command = [QUANTAB, "--db", sqlite_url, "serve", "--port", "0", "--heartbeat-url", "nowhere"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (
        1,
        "Error: The heartbeat URL must start with http:// or https://.\n",
    )
