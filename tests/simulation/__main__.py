"""How often a guardrail pages for nothing, and how soon for real harm: `python -m tests.simulation`."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from scipy.stats import binomtest

from tests.simulation import delay
from tests.simulation.traffic import LOOKS, Setting, run

# In each the true harm equals the tolerance, which is the hardest case that must not breach.
HARMLESS = (
    Setting(name="New and returning users, tolerance 0%"),
    Setting(name="A fixed population that keeps returning, tolerance 0%", users=2000, arrival=5),
    Setting(name="A ramp from 2% to 100%, tolerance 0%", ramp=True),
    Setting(name="5% slower, tolerance 5%", effect=0.05, tolerance="5%"),
)
HARMFUL = (
    Setting(name="10% slower, tolerance 0%", users=40_000, effect=0.1),
    Setting(name="10% slower, tolerance 5%", users=40_000, effect=0.1, tolerance="5%"),
)
PER_STORE = 10
PROMISE = 0.05


def run_in_new_store(setting, seeds):
    with TemporaryDirectory() as folder:
        return run(f"sqlite:///{folder}/quantab.db", setting, seeds)


def simulate(setting, runs):
    """Each setting has seeds of its own. The stores run side by side, one on each core."""
    first = 100_000 * (HARMLESS + HARMFUL).index(setting)
    seeds = range(first, first + runs)
    groups = [seeds[start : start + PER_STORE] for start in range(0, runs, PER_STORE)]
    endings = []
    with ProcessPoolExecutor() as pool:
        for group in pool.map(partial(run_in_new_store, setting), groups):
            endings += group
            print(f"{setting.name}: {len(endings)} of {runs}", file=sys.stderr)
    return endings


def report_harmless(name, endings):
    breaches = sum(ending.look is not None for ending in endings)
    low, high = binomtest(breaches, len(endings)).proportion_ci()
    others = sum(bool(ending.other_alerts) for ending in endings)
    rate = f"{breaches / len(endings):.1%} ({low:.1%} to {high:.1%})"
    print(f"| {name} | {len(endings)} | {breaches} | {rate} | {others} |", flush=True)
    return breaches / len(endings)


def report_harmful(name, endings):
    def by(share, field):
        """Runs that were never caught count as later than all the others."""
        values = [getattr(ending, field) if ending.look else np.inf for ending in endings]
        return f"{np.quantile(values, share, method='inverted_cdf'):,.0f}"

    caught = sum(ending.look is not None for ending in endings)
    half, most = (f"look {by(share, 'look')}, {by(share, 'users')} users" for share in (0.5, 0.9))
    print(f"| {name} | {len(endings)} | {caught} | {half} | {most} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--harmless", type=int, default=100, help="experiments in each harmless setting")
    parser.add_argument("--harmful", type=int, default=40, help="experiments in each harmful setting")
    parser.add_argument("--paced", type=int, default=60, help="experiments for the delay that glances cause")
    options = parser.parse_args()
    print(f"| Harmless, {LOOKS} looks | Experiments | Breached | Rate (95% interval) | With another alert |")
    print("|---|--:|--:|---|--:|")
    everything = []
    for setting in HARMLESS:
        everything += (endings := simulate(setting, options.harmless))
        report_harmless(setting.name, endings)
    rate = report_harmless("All", everything)
    print("\n| Harmful | Experiments | Caught | Half by | Nine in ten by |\n|---|--:|--:|---|---|")
    for setting in HARMFUL:
        report_harmful(setting.name, simulate(setting, options.harmful))
    delay.report(options.paced)
    return rate > PROMISE


if __name__ == "__main__":
    sys.exit(main())
