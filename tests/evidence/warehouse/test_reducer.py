"""Any question of the Reducer protocol, not only those that our methods ask, gets the arrays' answer."""

from dataclasses import asdict

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from quantab_platform.analysis.context import open_evidence
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.scenario import Scenario
from tests.evidence.warehouse.twins import KEY, NOW, assert_close, frames

LEVELS = st.lists(st.floats(0, 1), max_size=3)
VALUES = st.floats(-2000, 6000) | st.sampled_from([-400.0, 0.0, 400.0])
THRESHOLDS = st.lists(VALUES, max_size=3)
STEPS = st.sampled_from([0.0, 1.0, 400.0])
BOUNDS = st.tuples(VALUES | st.just(-np.inf), VALUES | st.just(np.inf)).map(sorted)


def users_of(window):
    """A window as a count of users by all that it says about them, whichever kinds were merged."""
    insides = [[] for _ in window.copies]
    for kind, value in zip(window.kinds.tolist(), window.values.tolist(), strict=True):
        insides[kind].append(value)
    users = {}
    for *kind, inside, copies in zip(window.events, window.below, insides, window.copies, strict=True):
        key = (*map(int, kind), *inside)
        assert inside or key not in users
        users[key] = users.get(key, 0) + int(copies)
    return users


def plain(answer):
    if isinstance(answer, tuple | list):
        return [plain(part) for part in answer]
    if hasattr(answer, "__dataclass_fields__"):
        return {name: plain(part) for name, part in asdict(answer).items()}
    # Residuals that cancel leave rounding error in place of 0.
    return (np.asarray(answer, np.float64) + 1).tolist()


def test_random_questions(twins):
    events, exposures = frames(Scenario(users=2500, step=400, rounded_users=0.3))
    twins.load(events.with_columns(value=pl.col("value") - 1200), exposures)
    twins.create(["load:p50"])

    def ask(platform, work):
        with platform.store.read() as connection:
            experiment = platform.experiments.get(KEY)
            with open_evidence(connection, experiment, experiment.window(), NOW) as evidence:
                return evidence.events(Metric(name="load")).reduce("treatment", work)

    @settings(max_examples=6)
    @given(
        st.tuples(LEVELS, LEVELS),
        st.tuples(THRESHOLDS, THRESHOLDS),
        STEPS,
        BOUNDS,
        st.none() | st.integers(1, 9),
    )
    def check(levels, thresholds, step, bounds, limit):
        def work(whole):
            reducer = whole if limit is None else whole.thinned(limit)
            answers = [
                reducer.activity(),
                reducer.quantiles(levels, step),
                reducer.pooled_quantiles(levels[0], step),
                reducer.moments(thresholds, 0.3, step),
                reducer.user_counts(thresholds),
                [(mean.mean, mean.squares, mean.by_events, mean.largest) for mean in reducer.mean_moments()],
                reducer.common_values(-900.0, 3000.0, origin=-0.3, width=0.9, least=12),
            ]
            return plain(answers), list(map(users_of, reducer.window((bounds, bounds))))

        expected, found = twins.both(lambda platform: ask(platform, work))
        assert_close(found, expected)

    check()
