"""Runs each benchmark in a process of its own, and prints one table. Use an idle Linux machine."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path

TOPICS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
SIZES = ("small", "usual", "tenfold")
HEADERS = (
    "Work",
    "Size",
    "Data",
    "Time",
    "Baseline",
    "Its time",
    "Speed-up",
    "Target",
    "Peak MB (baseline's)",
    "Note",
)


def _module(topic):
    return import_module(f"tests.benchmarks.bench_{topic}")


def _cases(arguments):
    """Plain data at both sizes, and the other shapes at the usual one. Tenfold runs only if asked for."""
    for topic in arguments.topics or TOPICS:
        shapes = getattr(_module(topic), "SHAPES", ("plain", "ties", "active"))
        for size in arguments.size or getattr(_module(topic), "SIZES", SIZES[:2]):
            wanted = arguments.shape or (shapes if size == "usual" else ["plain"])
            yield from ((topic, size, shape) for shape in wanted if shape in shapes)


def _seconds(seconds):
    return (
        f"{seconds * 1000:.3g} ms"
        if seconds < 0.1
        else f"{seconds:,.2f} s"
        if seconds < 100
        else f"{seconds:,.0f} s"
    )


def _line(row, size, shape):
    ratio = f"{row.ratio:,.0f}×" if row.ratio >= 100 else f"{row.ratio:.2f}×"
    target = (
        "" if row.target is None else f"{row.target:.4g}× {'met' if row.ratio >= row.target else 'MISSED'}"
    )
    memory = "" if row.peak_mb is None else f"{row.peak_mb:,.0f}"
    memory += "" if row.baseline_peak_mb is None else f" ({row.baseline_peak_mb:,.0f})"
    cells = (
        row.work,
        size,
        shape,
        _seconds(row.seconds),
        row.baseline,
        _seconds(row.baseline_seconds),
        ratio,
        target,
        memory,
        row.note,
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument(
        "topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(TOPICS)}; all by default"
    )
    parser.add_argument("--size", action="append", choices=SIZES)
    parser.add_argument("--shape", action="append", help="plain, ties, active, crowded, batches or protocols")
    parser.add_argument("--folder", type=Path, help="keep the generated data here, for the next run")
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(unknown)}")
    print(f"| {' | '.join(HEADERS)} |\n{'|---' * len(HEADERS)}|", flush=True)
    missed, started = 0, time.monotonic()
    with nullcontext(arguments.folder) if arguments.folder else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for topic, size, shape in _cases(arguments):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for row in process.submit(_module(topic).run, size, shape, Path(folder).resolve()).result():
                    # The targets are set for large inputs. Small ones show the fixed costs.
                    held = replace(row, target=None) if size == "small" else row
                    print(_line(held, size, shape), flush=True)
                    missed += held.target is not None and held.ratio < held.target
            print(f"{(time.monotonic() - started) / 60:.1f} minutes so far", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
