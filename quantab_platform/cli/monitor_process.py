"""The monitor of `quantab serve`, which is a child process. Running this module is being that child.

In threads of the server, its jobs would hold the interpreter's lock while requests wait for their commit.
The child lives until its standard input closes, which the system sees to even if the server is killed.
It ends itself if it hangs, and the server replaces it whenever it ends.
"""

import faulthandler
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from quantab_platform.cli.common import GC_THRESHOLD, log_to_stderr, warn
from quantab_platform.monitoring.alerts.senders import Heartbeat
from quantab_platform.monitoring.timing import backoff
from quantab_platform.platform import Platform

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

logger = logging.getLogger("quantab_platform.monitor")

# Each start costs the collector a core for a while, so one that fails at once is not repeated at once.
_FIRST_RESTART, _LONGEST_RESTART = timedelta(seconds=2), timedelta(seconds=30)
_SETTLED_SECONDS = 60
# Longer than any wait for a store that is locked or down.
_HUNG_SECONDS = 120.0
_POLL_SECONDS = 0.2
# Time to wait for its jobs, and then for the store to take the unfinished ones back.
_STOP_SECONDS = 36.0


@contextmanager
def monitoring(
    platform: Platform, heartbeat_url: str | None, registry: "CollectorRegistry"
) -> Iterator[None]:
    """Keep a monitor running on the platform's store until the block ends. `registry` counts its deaths."""
    from prometheus_client import Counter

    Heartbeat(heartbeat_url)  # A wrong URL stops the server now, and not the child time after time.
    # Either may hold a password, so they stay off the command line.
    settings = json.dumps([platform.store.engine.url.render_as_string(hide_password=False), heartbeat_url])
    stopping = threading.Event()
    restarts = Counter(
        "quantab_monitor_restarts", "Times that this server's monitor went down.", registry=registry
    )

    def supervise() -> None:
        failures = 0
        while not stopping.is_set():
            began = time.monotonic()
            try:
                cause = _run_child(settings, stopping)
            except OSError as error:
                cause = str(error)
            if not stopping.is_set():
                restarts.inc()
                failures = 1 if time.monotonic() - began >= _SETTLED_SECONDS else failures + 1
                seconds = backoff(failures, _FIRST_RESTART, _LONGEST_RESTART).total_seconds()
                logger.error("The monitor is down (%s). It starts again in %g s.", cause, seconds)
                stopping.wait(seconds)

    supervisor = threading.Thread(target=supervise, name="quantab-supervisor", daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stopping.set()
        supervisor.join()


def _run_child(settings: str, stopping: threading.Event) -> str:
    """Run one child until it dies or is no longer wanted, and say how it ended."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # Ctrl-C is for the server, which answers its requests first. A group, unlike a session of its own,
        # gets SIGHUP from the system if it is suspended when the server dies.
        process_group=0,
    ) as child:
        assert child.stdin is not None
        child.stdin.write(f"{settings}\n".encode())
        while child.poll() is None and not stopping.wait(_POLL_SECONDS):
            if _is_suspended(child.pid):
                # It may hold the store's lock, for which uploads wait.
                child.kill()
                return "suspended"
        child.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
        child.kill()
    return f"signal {-child.returncode}" if child.returncode < 0 else f"exit code {child.returncode}"


def _is_suspended(pid: int) -> bool:
    with suppress(ChildProcessError):
        return hasattr(os, "waitid") and os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG) is not None
    return False


def _postpone_death() -> None:
    """Unless called again in time, print every thread's stack and exit. That needs no Python to run."""
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)


def _monitor_until_input_closes() -> None:
    _postpone_death()
    # A service manager signals both processes at once, and this one waits to hear it from the server.
    # A terminal may suspend a background group for writing its log.
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGTTOU"):
            signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(GC_THRESHOLD)
    log_to_stderr()
    database_url, heartbeat_url = json.loads(sys.stdin.readline())
    with Platform(database_url) as platform:
        platform.monitor.start(heartbeat_url, alive=_postpone_death)
        logger.info("The monitor runs as process %d.", os.getpid())
        sys.stdin.read()
        platform.monitor.stop()


if __name__ == "__main__":
    try:
        _monitor_until_input_closes()
    except Exception:  # noqa: BLE001 - a driver's message may quote a URL with its password
        warn(traceback.format_exc())
        sys.exit(1)
