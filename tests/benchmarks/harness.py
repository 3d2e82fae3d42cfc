"""What every benchmark shares: a row of the table, and how time and memory are measured."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ENOUGH_SECONDS = 8
QUANTAB = str(Path(sys.executable).with_name("quantab"))


@dataclass(frozen=True)
class Row:
    """`target` is the least acceptable speed-up: 2 for twice as fast, 0.25 for at most 4 times the time."""

    work: str
    baseline: str
    seconds: float
    baseline_seconds: float
    target: float | None
    peak_mb: float | None = None
    baseline_peak_mb: float | None = None
    note: str = ""

    @property
    def ratio(self):
        return self.baseline_seconds / self.seconds


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mb: float
    value: object = None


def _rounds(repeats, times):
    """Up to `repeats` rounds; fewer once they have taken so long that noise matters little."""
    while len(times) < repeats and sum(times) < ENOUGH_SECONDS:
        yield


def status_mb(field, pid="self"):
    """VmRSS (resident now) or VmHWM (its peak) of a process, on Linux."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(work, repeats=3, before=lambda: None):
    """The median time of calling `work`, and the most memory that a call added to this process."""
    times, peaks = [], []
    for _ in _rounds(repeats, times):
        before()
        Path("/proc/self/clear_refs").write_text("5")
        resident, started = status_mb("VmRSS"), time.perf_counter()
        value = work()
        times.append(time.perf_counter() - started)
        peaks.append(status_mb("VmHWM") - resident)
    return Measured(statistics.median(times), max(peaks), value)


# A child's peak memory starts at its parent's size, so a small process in between does the launching.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds = time.perf_counter() - started
with open(sys.argv[1], "w") as figures:
    print(seconds, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status), file=figures)
"""


def measure_process(command, repeats=3, before=lambda: None, exit_codes=(0,)):
    """The median time of a command from a cold process, its peak memory, and its standard output."""
    times, peaks = [], []
    for _ in _rounds(repeats, times):
        before()
        with tempfile.NamedTemporaryFile("r") as figures:
            launch = [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *map(os.fspath, command)]
            done = subprocess.run(launch, capture_output=True, text=True, check=True)
            seconds, peak, code = map(float, figures.read().split())
        if code not in exit_codes:
            raise RuntimeError(f"{command} exited {code:.0f}: {done.stderr}")
        times.append(seconds)
        peaks.append(peak)
    return Measured(statistics.median(times), max(peaks), done.stdout)
