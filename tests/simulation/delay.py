"""How much later the monitor sees a breach than it would by looking in full every time."""

from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np

from quantab_platform import Platform
from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring.jobs import pacing
from tests.support.data import Clock
from tests.support.live import GLANCED, Live
from tests.support.production import Production, moment

USERS, HOURS, MINUTES = 6000, 120, 6


def run(seed):
    """The share of users by which it is late, and the share of minutes that were only glanced at.

    None if the harm shows at the first look, or never.
    """
    pacing.FEWEST_ROWS = 0
    seen, clock = Production.draw(np.random.default_rng(seed), USERS, HOURS), Clock(moment(0))
    with TemporaryDirectory() as folder, Platform(f"sqlite:///{folder}/store.db", clock=clock) as platform:
        live, due, done = Live(platform, clock, seen.slower(1.07, seen.treated), "0%"), None, []
        while live.state != "breached" and live.hour < HOURS:
            done.append(live.tick(MINUTES))
            in_full = evaluate(platform.store, "test").standings[0] if done[-1] == GLANCED else live
            if due is None and in_full.state == "breached":
                due = np.count_nonzero(seen.entry < live.hour)
    return due and (np.count_nonzero(seen.entry < live.hour) / due - 1, done.count(GLANCED) / len(done))


def report(runs):
    with ProcessPoolExecutor() as pool:
        late, glanced = np.array([*filter(None, pool.map(run, range(runs)))]).T
    print("\n| Breaches | At the same look | The latest, in users | Glances |\n|--:|--:|--:|--:|")
    print(f"| {len(late)} | {np.count_nonzero(late == 0)} | {late.max():.2%} | {glanced.mean():.0%} |")
