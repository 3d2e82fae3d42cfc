"""Start-up: `quantab --help` against the least that a typer program can be."""

import sys

from tests.benchmarks.harness import QUANTAB, Row, measure_process

SIZES = ("usual",)
SHAPES = ("plain",)
ONE_COMMAND = '''
import typer

app = typer.Typer()


@app.command()
def greet(name: str):
    """Say hello."""
    print(f"Hello {name}")


app()
'''
REPEATS = 11


def run(size, shape, folder):
    """No data is read, so the size and the shape make no difference."""
    program = folder / "one_command.py"
    program.write_text(ONE_COMMAND)
    ours = measure_process([QUANTAB, "--help"], REPEATS)
    baseline = measure_process([sys.executable, program, "--help"], REPEATS)
    return [
        Row(
            work="`quantab --help`",
            baseline="a one-command typer program's `--help`",
            seconds=ours.seconds,
            baseline_seconds=baseline.seconds,
            target=1 / 1.5,
            peak_mb=ours.peak_mb,
            baseline_peak_mb=baseline.peak_mb,
        )
    ]
