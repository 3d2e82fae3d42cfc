"""Counting who entered an experiment, in two passes over a source's exposures."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.times import to_us
from quantab_platform.evidence.protocol import MAX_UNKNOWN_VARIANTS, Exposed, bucketed
from quantab_platform.evidence.stored.cohort import NEVER
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.dialects import count_if, only
from quantab_platform.evidence.warehouse.rules import EXCLUDED, Rules
from quantab_platform.stats.reduce.protocol import Ints


def read_exposed(warehouse: Warehouse, rules: Rules) -> tuple[Exposed, int]:
    """Who entered, and the earliest entry of a user who counts, which is NEVER if nobody does."""
    exposed, any_unknown = _outline(warehouse, rules)
    if exposed.first_us is None or exposed.newest_us is None:
        return exposed, NEVER
    user, names = rules.cohort(exposed.newest_us).c, rules.experiment.variant_names
    groups: list[Any] = []

    def tally(width: int) -> tuple[Ints, Ints]:
        bucket = (user.entry_us - user.entry_us % width).label("bucket")
        users = sa.select(user.arm, user.several, user.entry_us, bucket).subquery().c
        keys = (users.bucket, users.arm, users.several)
        query = sa.select(
            *keys, sa.func.count().label("users"), sa.func.min(users.entry_us).label("first_us")
        )
        groups[:] = warehouse.fetch(query.group_by(*keys))
        sizes = Counter({(group.bucket, group.arm): group.users for group in groups if group.arm != EXCLUDED})
        starts = sorted({start for start, _ in sizes})
        table = [[sizes[start, arm] for arm in range(len(names))] for start in starts]
        return np.array(starts, np.int64), np.array(table, np.int64).reshape(-1, len(names))

    starts, entries, opened_us = bucketed(tally, exposed.first_us, exposed.newest_us)
    exposed = replace(
        exposed,
        users=dict(zip(names, entries.sum(axis=0).tolist(), strict=True)),
        entries=entries.tolist(),
        entry_starts_us=starts.tolist(),
        opened_us=opened_us,
        multiple=sum(group.users for group in groups if group.several),
        unknown=_unknown(warehouse, rules, exposed.newest_us) if any_unknown else {},
    )
    return exposed, min((group.first_us for group in groups if group.arm != EXCLUDED), default=NEVER)


def _outline(warehouse: Warehouse, rules: Rules) -> tuple[Exposed, bool]:
    """All that needs no grouping by user, and whether any variant is undeclared."""
    experiment, row = rules.experiment, rules.exposures().c
    counts = sa.and_(row.in_window, row.unit.is_not(None))
    stop_us = to_us(experiment.rolled_back_at) if experiment.rolled_back_at else NEVER
    late = sa.and_(row.time_us >= stop_us, row.variant != experiment.control)
    figures = {
        "missing_id": count_if(sa.and_(row.in_window, row.unit.is_(None))),
        "first_us": only(sa.func.min(row.time_us), counts),
        "newest_us": only(sa.func.max(row.time_us), counts),
        "after_stop": count_if(late),
        "newest_after_stop_us": only(sa.func.max(row.time_us), late),
    }
    unknown = count_if(sa.and_(counts, row.variant.not_in(experiment.variant_names)))
    unusable = (
        sa.func.count() - sa.func.count(row.time_us),
        count_if(row.variant.is_(None) | (row.variant == "")),
    )
    [(unknown_rows, skipped, nameless, *found)] = warehouse.fetch(
        sa.select(unknown, *unusable, *figures.values())
    )
    dropped = +Counter(missing_variant=nameless, unusable_time=skipped - nameless)
    nobody = dict.fromkeys(experiment.variant_names, 0)
    return Exposed(
        users=nobody, dropped=dict(dropped), **dict(zip(figures, found, strict=True))
    ), unknown_rows > 0


def _unknown(warehouse: Warehouse, rules: Rules, until_us: int) -> dict[str, int]:
    row = rules.exposures(until_us).c
    users = sa.func.count(row.unit.distinct()).label("users")
    query = (
        sa.select(row.variant, users)
        .where(row.in_window, row.unit.is_not(None), row.variant.not_in(rules.experiment.variant_names))
        .group_by(row.variant)
        .order_by(users.desc(), row.variant)
    )
    return dict(map(tuple, warehouse.fetch(query, MAX_UNKNOWN_VARIANTS)))
