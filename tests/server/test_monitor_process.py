"""The monitor that `quantab serve` keeps beside it."""

import os
import signal
import subprocess

from quantab_platform import Platform
from tests.support.collector import QUANTAB, Serve, call, wait_until


def await_jobs(platform, key):
    platform.experiments.create(key, {"control": 1, "treatment": 1}, ["load:p90"])
    wait_until(lambda: platform.jobs.history(key))


def test_a_monitor_that_dies_is_replaced_and_one_whose_server_is_killed_ends(database_url):
    with Serve(database_url) as server, Platform(database_url) as platform:
        (first,) = wait_until(lambda: server.monitors)
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: "ERROR The monitor is down (signal 9)" in server.log)
        assert call(server.url, "/healthz").status == 200
        await_jobs(platform, "lazy")
        assert len(server.monitors) == 2
        server.kill()
        wait_until(server.is_gone)
        assert "Traceback" not in server.log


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
