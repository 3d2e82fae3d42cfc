"""Start Trino, run the warehouse tests on it, time one large experiment, and stop it again."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.evidence.warehouse.lakes import TRINO_FOLDER, TRINO_URL
from tests.trino import cluster, scale

TESTS = Path(__file__).parents[1] / "evidence" / "warehouse"
SELECTIONS = {
    "quick": "default_methods or which_revision or bootstrap or like_for_like or same_view or one_user",
    "all": "",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.trino", description=__doc__)
    parser.add_argument("--tests", choices=[*SELECTIONS, "none"], default="quick", help="which tests to run")
    parser.add_argument("--events", type=int, default=50_000_000, help="the experiment's size; 0 skips it")
    parser.add_argument("--step", type=float, default=1, help="round its values to this; 0 does not round")
    arguments = parser.parse_args()
    # Unwinding is what stops the two servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="quantab-trino-") as folder, cluster.running(Path(folder)) as url:
        print(f"Trino is up after {time.monotonic() - started:.0f} s, on {os.cpu_count()} cores", flush=True)
        if arguments.tests != "none":
            command = [sys.executable, "-m", "pytest", "-q", TESTS, "-k", SELECTIONS[arguments.tests]]
            environment = {**os.environ, TRINO_URL: url, TRINO_FOLDER: folder}
            if failed := subprocess.run(command, env=environment).returncode:
                return failed
        if arguments.events:
            scale.run(url, Path(folder), arguments.events, arguments.step)
    print(f"Trino is stopped. {time.monotonic() - started:.0f} s in all")
    return 0


if __name__ == "__main__":
    sys.exit(main())
