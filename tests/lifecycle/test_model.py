"""Random orders of everything that changes rows, against a plain list of what was ever delivered."""

import itertools
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from quantab_platform import Platform
from quantab_platform.store.blocks import blocks
from quantab_platform.store.database import Store
from quantab_platform.store.imports import imports
from quantab_platform.store.imports.undo import undo
from quantab_platform.store.tables import counter, metadata
from tests.support.data import START, Clock, add_events, add_exposures

users = st.sampled_from("abcde")
# Few users, ids and times, so that duplicates, revisions, ties and late rows are the usual case.
times = st.sampled_from([START + timedelta(hours=hours) for hours in (0, 1, 30, 55)])
events = st.lists(
    st.tuples(users, st.sampled_from("xy"), times, st.sampled_from([1.0, 2.5, 40.0])), min_size=1, max_size=6
)
exposures = st.lists(
    st.tuples(users, st.sampled_from(["control"] * 2 + ["treatment"] * 2 + ["typo"]), times),
    min_size=1,
    max_size=3,
)
_files = itertools.count()


class Machine(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        with closing(Store(url)) as store, store.write(create=True) as commit:
            for table in reversed(metadata.sorted_tables):
                if table is not counter:
                    commit.connection.execute(table.delete())
        self.platform = Platform(url, clock=Clock(START + timedelta(days=3)))
        self.platform.experiments.create("test", ["control", "treatment"], ["load:p50", "load:mean"])
        self.store = self.platform.store
        self.events, self.exposures, self.erased, self.live, self.analyses = [], [], set(), [], []

    def teardown(self):
        try:
            assert self.platform.db.check().ok
            for analysis in self.analyses[-3:]:
                assert self.platform.results.verify(analysis.id).confirmed
        finally:
            self.platform.close()

    def source(self, kind, as_file):
        if not as_file:
            return None
        with self.store.write() as commit:
            self.live.append(imports.begin(commit, kind, "file", str(next(_files))).id)
            imports.finish(commit, self.live[-1])
        return self.live[-1]

    @rule(rows=events, as_file=st.booleans())
    def send_events(self, rows, as_file):
        source = self.source("events", as_file)
        who, ids, when, values = zip(*rows, strict=True)
        add_events(self.store, "load", who, values, when, event_ids=ids, import_id=source)
        self.events += [(source, *row) for row in rows]

    @precondition(lambda self: self.events)
    @rule(count=st.integers(1, 6), as_file=st.booleans())
    def send_again(self, count, as_file):
        self.send_events([row[1:] for row in self.events[-count:]], as_file)

    @rule(rows=exposures, as_file=st.booleans())
    def send_exposures(self, rows, as_file):
        source = self.source("exposures", as_file)
        add_exposures(self.store, "test", *zip(*rows, strict=True), import_id=source)
        self.exposures += [(source, *row) for row in rows]

    @precondition(lambda self: self.live)
    @rule(position=st.integers(0, 9))
    def undo_an_import(self, position):
        undo(self.store, self.live.pop(position % len(self.live)))

    @precondition(lambda self: len(self.events) > 12 and len(self.erased) < 2)
    @rule(user=users)
    def erase(self, user):
        self.platform.users.erase(user)
        self.erased.add(user)
        self.analyses.clear()

    def expected(self):
        def counted(rows):
            return [row[1:] for row in rows if row[0] in (None, *self.live) and row[1] not in self.erased]

        standing = {
            (user, id_): (time, value)
            for user, id_, time, value in sorted(counted(self.events), key=lambda row: row[2])
        }
        arms = {"control": [], "treatment": [], "typo": []}
        for (user, _), (time, value) in standing.items():
            seen = [(at, variant) for who, variant, at in counted(self.exposures) if who == user]
            if len({variant for _, variant in seen}) == 1 and time >= min(seen)[0]:
                arms[seen[0][1]].append((user, value))
        return arms

    @invariant()
    def analysis_matches_the_reference(self):
        self.analyses.append(self.platform.analyze("test"))
        expected = self.expected()
        for result, summary in zip(self.analyses[-1].results, (np.median, np.mean), strict=True):
            for arm in (result.control, result.treatment):
                rows = expected[arm.variant]
                assert (arm.users, arm.events) == (len({user for user, _ in rows}), len(rows))
                assert arm.estimate == (
                    pytest.approx(summary([value for _, value in rows])) if rows else None
                )


def test_any_order_of_changes_gives_the_reference_analysis(database_url, monkeypatch):
    # Tiny limits make spilling, merging and purging happen within a few steps.
    for name, value in {"SPILL_ROWS": 8, "FAN_IN": 2, "MIN_RETRACTIONS": 3}.items():
        monkeypatch.setattr(blocks, name, value)
    run_state_machine_as_test(
        lambda: Machine(database_url), settings=settings(max_examples=12, stateful_step_count=30)
    )
