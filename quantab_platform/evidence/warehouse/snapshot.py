"""The one statement that an answer rests on: all bands of all arms, from a single scan of each table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.times import DAY_US
from quantab_platform.evidence.warehouse.band import Band, Range
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.dialects import (
    Expression,
    Query,
    SortedArray,
    Within,
    bucket,
    by_arm,
    count_if,
    double,
)
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.ingest.fields import MAX_VALUE
from quantab_platform.stats.reduce.protocol import Activity, CovariateSums, Floats, MeanMoments, ValueWindow

# The rows that describe an arm as a whole are fetched as one more band, with this number and no values.
_TOTALS = -1
# The totals end with the users' excesses over the centre: their sum, sum of squares, least and most.
_EXCESSES = 4
# Trino's width_bucket refuses infinite edges.
_BEYOND = 2 * MAX_VALUE


def tenure_days(rows: sa.Subquery, end_us: int) -> Expression:
    """The time since entry, in `rows` grouped by user."""
    return sa.func.greatest(end_us - sa.func.min(rows.c.opens_us), 0) * double(1 / DAY_US)


@dataclass(frozen=True)
class Recipe:
    """One statistic's covariates: a user's residual at each of history's `thresholds`, times their tenure."""

    thresholds: tuple[float, ...]
    shares: tuple[float, ...]
    tenure_end_us: int

    def aggregates(self, rows: sa.Subquery) -> list[Expression]:
        """The covariates of `rows` grouped by user, before centring."""
        past = rows.c.fate == int(Fate.HISTORY)
        days = tenure_days(rows, self.tenure_end_us)
        return [
            (count_if(sa.and_(past, rows.c.value <= double(threshold))) - double(share) * count_if(past))
            * days
            for threshold, share in zip(self.thresholds, self.shares, strict=True)
        ]


@dataclass(frozen=True)
class BandPlan:
    """What to fetch. Sums of values are taken about each arm's `centres`, which keeps their precision."""

    fate: Fate
    centres: Sequence[float]
    bands: Mapping[int, Sequence[Range]]
    recipes: Sequence[Recipe]

    def columns(self, recipe: Recipe) -> range:
        """Where a recipe's covariates stand among all of them."""
        start = sum(len(earlier.shares) for earlier in self.recipes[: self.recipes.index(recipe)])
        return range(start, start + len(recipe.shares))

    @property
    def width(self) -> int:
        return sum(len(recipe.shares) for recipe in self.recipes)

    @property
    def products(self) -> list[tuple[int, int]]:
        return [
            pair for recipe in self.recipes for pair in combinations_with_replacement(self.columns(recipe), 2)
        ]


@dataclass(frozen=True)
class ArmSnapshot:
    """What one statement found of an arm. `covariates` are not centred yet, and count every exposed user."""

    activity: Activity
    mean: MeanMoments
    covariates: CovariateSums
    bands: list[Band]


@dataclass(frozen=True)
class Snapshot:
    """Every arm as one statement found it, with the plan that was fetched."""

    plan: BandPlan
    arms: list[ArmSnapshot]


class _Kind(NamedTuple):
    """A row of `_by_band`: the users of an arm who look alike in a band."""

    events: int
    below: int
    copies: int
    inside: Sequence[float]
    sums: Sequence[float]
    """Of each covariate. In the totals, also of their products, then the excesses that `_mean` takes."""


def read_snapshot(warehouse: Warehouse, rows: sa.Subquery, plan: BandPlan) -> Snapshot:
    kinds = defaultdict(list)
    for arm, band, events, below, copies, inside, *sums in warehouse.fetch(
        _by_band(_patterns(_users(rows, plan), plan), plan)
    ):
        kinds[arm, band].append(_Kind(events, below, copies, inside or [], sums))
    arms = []
    for arm, centre in enumerate(plan.centres):
        bands = [
            _band(kinds[arm, number], bounds, plan) for number, bounds in enumerate(plan.bands.get(arm, ()))
        ]
        arms.append(_arm(kinds[arm, _TOTALS], centre, plan, bands))
    return Snapshot(plan, arms)


def _users(rows: sa.Subquery, plan: BandPlan) -> sa.Subquery:
    """For each user: how many events lie below each band, and the values that lie inside any."""
    edges = {arm: sa.literal(_edges(bands)) for arm, bands in plan.bands.items() if bands}
    # Slot 2b is the gap below band b, and slot 2b + 1 is the band.
    slots = {arm: bucket(rows.c.value, bounds) for arm, bounds in edges.items()}
    own = rows.c.fate == int(plan.fate)
    centre = by_arm(rows.c.arm, dict(enumerate(map(double, plan.centres))))
    slotted = (
        sa.select(
            rows,
            sa.case((own, by_arm(rows.c.arm, slots) if slots else 0)).label("slot"),
            sa.case((own, rows.c.value - centre)).label("excess"),
        )
        .where(rows.c.arm >= 0)
        .subquery()
    )
    event = slotted.c
    covariates = [column for recipe in plan.recipes for column in recipe.aggregates(slotted)]
    return (
        sa.select(
            event.arm,
            sa.func.count(event.excess).label("n"),
            SortedArray(event.value, event.slot % 2 == 1).label("inside"),
            *(count_if(event.slot <= 2 * band).label(f"below_{band}") for band in range(_most_bands(plan))),
            sa.func.sum(event.excess).label("excess"),
            *(column.label(f"x_{index}") for index, column in enumerate(covariates)),
        )
        .group_by(event.unit, event.arm)
        .subquery()
    )


def _edges(bands: Sequence[Range]) -> list[float]:
    ends = chain.from_iterable((low, math.nextafter(high, math.inf)) for low, high in bands)
    return list(map(_finite, ends))


def _finite(end: float) -> float:
    return min(max(float(end), -_BEYOND), _BEYOND)


def _most_bands(plan: BandPlan) -> int:
    return max(map(len, plan.bands.values()), default=0)


def _patterns(users: sa.Subquery, plan: BandPlan) -> sa.Subquery:
    """Merge the users who look alike in every band, so that few rows are left to copy for each band."""
    user = users.c
    keys = [user.arm, user.n, user.inside, *(user[f"below_{band}"] for band in range(_most_bands(plan)))]
    x = [user[f"x_{index}"] for index in range(plan.width)]
    terms = [
        *x,
        *(x[first] * x[second] for first, second in plan.products),
        user.excess,
        user.excess * user.excess,
    ]
    return (
        sa.select(
            *keys,
            sa.func.count().label("copies"),
            *(sa.func.sum(term).label(f"sum_{index}") for index, term in enumerate(terms)),
            sa.func.min(user.excess).label("least"),
            sa.func.max(user.excess).label("most"),
        )
        .group_by(*keys)
        .subquery()
    )


def _by_band(patterns: sa.Subquery, plan: BandPlan) -> Query:
    """A row for each kind of user in each band: arm, band, n, below, copies, values, sums, least, most."""
    listed = [
        (arm, band, *map(_finite, bounds))
        for arm in range(len(plan.centres))
        for band, bounds in enumerate([(_BEYOND, _BEYOND), *plan.bands.get(arm, ())], _TOTALS)
    ]
    numbers = (sa.column(name, sa.Integer()) for name in ("arm", "band"))
    ends = (sa.column(name, sa.Double[float]()) for name in ("low", "high"))
    bands = sa.values(*numbers, *ends, name="bands").data(listed)
    pattern, is_totals = patterns.c, bands.c.band == _TOTALS
    belows = {band: pattern[f"below_{band}"] for band in range(_most_bands(plan))}
    sums = [column for column in pattern if column.name.startswith("sum_")]
    spread = (
        sa.select(
            pattern.arm,
            bands.c.band,
            pattern.n,
            sa.case({_TOTALS: 0, **belows}, value=bands.c.band).label("below"),
            Within(pattern.inside, bands.c.low, bands.c.high).label("inside"),
            pattern.copies,
            *sums[: plan.width],
            *(
                sa.case((is_totals, own)).label(own.name)
                for own in (*sums[plan.width :], pattern.least, pattern.most)
            ),
        )
        .join_from(patterns, bands, pattern.arm == bands.c.arm)
        .where(sa.or_(is_totals, pattern.n > 0))
        .subquery()
    )
    kind = spread.c
    return sa.select(
        kind.arm,
        kind.band,
        kind.n,
        kind.below,
        sa.cast(sa.func.sum(kind.copies), sa.BigInteger()),
        kind.inside,
        *(sa.func.sum(kind[column.name]) for column in sums),
        sa.func.min(kind.least),
        sa.func.max(kind.most),
    ).group_by(kind.arm, kind.band, kind.n, kind.below, kind.inside)


def _band(kinds: Sequence[_Kind], bounds: Range, plan: BandPlan) -> Band:
    # Engines return groups in any order, and a seed must meet the same users each time.
    kinds = sorted(kinds, key=lambda kind: (kind.events, kind.below, kind.inside))
    counts = np.array([(kind.events, kind.below, kind.copies) for kind in kinds], np.int64)
    events, below, copies = counts.reshape(-1, 3).T
    insides = [kind.inside for kind in kinds]
    values = np.fromiter(chain.from_iterable(insides), np.float64)
    owners = np.repeat(np.arange(len(kinds)), np.fromiter(map(len, insides), np.int64))
    order = np.argsort(values, kind="stable")
    covariates = np.array([kind.sums[: plan.width] for kind in kinds], np.float64).reshape(
        len(kinds), plan.width
    )
    return Band(*bounds, ValueWindow(events, below, copies, values[order], owners[order]), covariates)


def _arm(kinds: Sequence[_Kind], centre: float, plan: BandPlan, bands: list[Band]) -> ArmSnapshot:
    n, copies = np.array([(kind.events, kind.copies) for kind in kinds], np.int64).reshape(-1, 2).T
    sums = np.array([kind.sums for kind in kinds], np.float64).reshape(
        len(kinds), plan.width + len(plan.products) + _EXCESSES
    )
    x, products, excesses = np.split(sums, [plan.width, -_EXCESSES], axis=1)
    gram = np.zeros((plan.width, plan.width))
    for (first, second), total in zip(plan.products, products.sum(axis=0), strict=True):
        gram[first, second] = gram[second, first] = total
    covariates = CovariateSums(int(copies.sum()), x.sum(axis=0), n @ x, gram)
    measured = n > 0
    sizes, size_of = np.unique(n[measured], return_inverse=True)
    activity = Activity(sizes, np.bincount(size_of, copies[measured]).astype(np.int64))
    return ArmSnapshot(activity, _mean(activity, n[measured], excesses[measured], centre), covariates, bands)


def _mean(activity: Activity, n: Any, excesses: Floats, centre: float) -> MeanMoments:
    if not activity.events:
        return MeanMoments(0.0, 0.0, 0.0, 0.0)
    total, squares, least, most = excesses.T
    shift = float(total.sum()) / activity.events
    by_events = float(total @ n)
    return MeanMoments(
        centre + shift,
        max(float(squares.sum()) - 2 * shift * by_events + shift**2 * activity.squares, 0.0),
        by_events - shift * activity.squares,
        float(np.square(np.stack([least, most]) - shift * n).max()),
    )
