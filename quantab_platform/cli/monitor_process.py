"""The monitor of `quantab serve`, which is a child process. Running this module is being that child.

In threads of the server, its jobs would hold the interpreter's lock while requests wait for their commit.
The child lives until its standard input closes, which the system sees to even if the server is killed.
"""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from quantab_platform.cli.common import GC_THRESHOLD, log_to_stderr, warn
from quantab_platform.monitoring.alerts.senders import Heartbeat
from quantab_platform.platform import Platform

logger = logging.getLogger("quantab_platform.monitor")

_RESTART_SECONDS = 2.0
_POLL_SECONDS = 0.2
# Time to wait for its jobs, and then for the store to take the unfinished ones back.
_STOP_SECONDS = 36.0


@contextmanager
def monitoring(platform: Platform, heartbeat_url: str | None) -> Iterator[None]:
    """Keep a monitor running on the platform's store until the block ends."""
    Heartbeat(heartbeat_url)  # A wrong URL stops the server now, and not the child time after time.
    # Either may hold a password, so they stay off the command line.
    settings = json.dumps([platform.store.engine.url.render_as_string(hide_password=False), heartbeat_url])
    stopping = threading.Event()

    def supervise() -> None:
        while not stopping.is_set():
            try:
                cause = _run_child(settings, stopping)
            except OSError as error:
                cause = str(error)
            if not stopping.is_set():
                logger.error("The monitor is down (%s). It starts again in %g s.", cause, _RESTART_SECONDS)
                stopping.wait(_RESTART_SECONDS)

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
        # Ctrl-C is for the server, which answers its requests first.
        start_new_session=True,
    ) as child:
        assert child.stdin is not None
        child.stdin.write(f"{settings}\n".encode())
        while child.poll() is None and not stopping.wait(_POLL_SECONDS):
            pass
        child.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
        child.kill()
    return f"signal {-child.returncode}" if child.returncode < 0 else f"exit code {child.returncode}"


def _monitor_until_input_closes() -> None:
    # A service manager signals both processes at once, and this one waits to hear it from the server.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(GC_THRESHOLD)
    log_to_stderr()
    database_url, heartbeat_url = json.loads(sys.stdin.readline())
    with Platform(database_url) as platform:
        platform.monitor.start(heartbeat_url)
        logger.info("The monitor runs as process %d.", os.getpid())
        sys.stdin.read()
        platform.monitor.stop()


if __name__ == "__main__":
    try:
        _monitor_until_input_closes()
    except Exception:  # noqa: BLE001 - a driver's message may quote a URL with its password
        warn(traceback.format_exc())
        sys.exit(1)
