"""Run the calibration study, and print its tables as Markdown. Exits 1 if a figure fails its limit."""

import argparse
import hashlib
import json
import sys
import time
from pathlib import Path

from quantab_platform import stats
from tests.calibration import guardrails, many_looks, single_look
from tests.calibration.study import RUNS, markdown

TESTS = Path(__file__).parents[1]


def all_cells(files=(), runs=None):
    return [
        *single_look.false_positive_cells(),
        *single_look.hard_cells(),
        *(single_look.real_data_cell(path, runs or RUNS) for path in files),
        *single_look.coverage_cells(),
        *many_looks.cells(),
        *guardrails.cells(),
        *single_look.history_cells(),
        *single_look.measure_cells(),
        *single_look.certainty_cells(),
        *single_look.planning_cells(),
    ]


def fingerprint(files):
    """Saved figures are reused only for the code and data that gave them."""
    folders = (Path(stats.__file__).parents[1], TESTS / "calibration")
    sources = [
        *sorted(path for folder in folders for path in folder.rglob("*.py")),
        TESTS / "support/traffic.py",
        TESTS / "support/production.py",
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in (*sources, *files))).hexdigest()


def figures_of(cell, runs, folder, version):
    path = folder / f"{hashlib.sha256(f'{version} {cell.key} {runs}'.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        started = time.process_time()
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(cell.run(runs)))
        draft.replace(path)
        print(f"{time.process_time() - started:6.1f} s  {cell.key}", file=sys.stderr)
    return json.loads(path.read_text())


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.calibration", description=__doc__)
    parser.add_argument(
        "--data", type=Path, nargs="+", default=[], metavar="CSV", help=single_look.real_data_cell.__doc__
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the cells whose table or name has this text"
    )
    parser.add_argument("--runs", type=int, help="runs for each cell (default: 2,000 or more)")
    parser.add_argument(
        "--folder", type=Path, default=TESTS.parent / "build/calibration", help="keeps finished cells"
    )
    options = parser.parse_args(arguments)
    cells = [
        cell for cell in all_cells(options.data, options.runs) if options.only.lower() in cell.key.lower()
    ]
    if not cells:
        parser.error(f"no cell matches {options.only!r}")
    if missing := [str(path) for path in options.data if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    version = fingerprint(options.data)
    results = [(cell, figures_of(cell, options.runs, options.folder, version)) for cell in cells]
    print(markdown(results))
    return int(not all(figure["holds"] for _, figures in results for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
