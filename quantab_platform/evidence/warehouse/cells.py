"""Events in a warehouse, by the values of their dimensions. Each answer takes a statement of its own."""

from collections.abc import Mapping, Sequence

import numpy as np
import sqlalchemy as sa

from quantab_platform.evidence.warehouse.dialects import Expression, by_arm, count_if, double, only
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.evidence.warehouse.session import Session
from quantab_platform.evidence.warehouse.sketch import bins
from quantab_platform.stats.reduce.distribution import Distribution, scaled
from quantab_platform.stats.reduce.protocol import MAX_CELLS, CellTable, Floats, MeanMoments, Pair, Score

# Values that are not whole come back in cells this fine, so a reweighted quantile is right to 0.01%.
_FINENESS = 10_000


def counted(value: Expression, threshold: Expression, step: float) -> Expression:
    """The part of an event that counts as at or below a threshold, as `protocol.counted` gives it."""
    if not step:
        return sa.case((value <= threshold, double(1)), else_=double(0))
    part = (threshold - value) / double(step) + double(0.5)
    return sa.func.least(sa.func.greatest(part, double(0)), double(1), type_=sa.Double())


class SqlCells:
    """The `WithDimensions` of two arms in a session, whose rows have each dimension in one of `columns`."""

    def __init__(self, session: Session, columns: Mapping[str, str], arms: Pair[int]) -> None:
        self._session, self._columns, self._arms = session, columns, arms

    @property
    def dimensions(self) -> list[str]:
        return list(self._columns)

    def cells(self, dimensions: Sequence[str], score: Score) -> CellTable:
        event = self._events(score).c
        keys = [event[self._columns[name]] for name in dimensions]
        own = [count_if(event.arm == arm) for arm in self._arms]
        own += [
            sa.func.coalesce(only(sa.func.sum(event.score), event.arm == arm), double(0))
            for arm in self._arms
        ]
        query = sa.select(*own, *(sa.func.sum(each).over() for each in own), *keys).group_by(*keys)
        largest = query.order_by(sa.func.count().desc(), *keys).limit(MAX_CELLS).subquery()
        # A rehearsal gets one cell, and so goes on as if there were no dimensions.
        found = self._session.aside((self._arms, *dimensions, score), sa.select(largest)) or []
        labels = [tuple(row[-len(keys) :]) for row in found]
        sums = np.array([row[: -len(keys)] for row in found], np.float64).reshape(-1, 2 * len(own))
        listed, everything = np.hsplit(sums, 2)
        others = everything[0] - listed.sum(axis=0) if found else np.array([1.0, 1.0, 0.0, 0.0])
        events, totals = np.vstack([listed, others]).T.reshape(2, 2, -1)
        return CellTable(tuple(dimensions), labels, events.astype(np.int64), totals)

    def cell_moments(
        self, table: CellTable, score: Score, slopes: Floats, offsets: Floats
    ) -> Pair[MeanMoments]:
        events = self._events(score)
        term = self._by_cell(events, table, slopes) * events.c.score - self._by_cell(events, table, offsets)
        by_user = sa.select(events.c.arm, sa.func.count().label("n"), sa.func.sum(term).label("total"))
        user = by_user.group_by(events.c.unit, events.c.arm).subquery().c
        terms = (user.n, user.n * user.n, user.total, user.total * user.total, user.total * user.n)
        query = sa.select(user.arm, *map(sa.func.sum, terms), sa.func.max(user.total * user.total))
        question = (self._arms, table.dimensions, score, slopes.tobytes(), offsets.tobytes())
        found = {
            arm: map(float, sums) for arm, *sums in self._session.answer(question, query.group_by(user.arm))
        }
        return _centred(*found[self._arms[0]]), _centred(*found[self._arms[1]])

    def reweighted(self, table: CellTable, weights: Floats) -> Pair[Distribution]:
        events = self._events(Score())
        cells = bins(events.c.score, self._session.current.sketch.centre, _FINENESS)
        weight = self._by_cell(events, table, weights).label("weight")
        event = sa.select(events.c.arm, events.c.score, weight, *cells).subquery().c
        query = sa.select(
            event.arm, sa.func.min(event.score), sa.func.max(event.score), sa.func.sum(event.weight)
        )
        question = (self._arms, table.dimensions, weights.tobytes())
        found = self._session.answer(question, query.group_by(event.arm, event.cell, event.whole))
        arms, lows, highs, totals = np.array(list(map(tuple, found)), np.float64).T

        def answer(arm: int) -> Distribution:
            values, halves = np.concatenate([lows[arms == arm], highs[arms == arm]]), totals[arms == arm] / 2
            order, size = np.argsort(values), int(table.events[arm].sum())
            shares = scaled(np.tile(halves, 2)[order], 2 * halves.sum(), size)
            return Distribution(values[order][shares > 0], shares[shares > 0], events=size)

        return answer(self._arms[0]), answer(self._arms[1])

    def _events(self, score: Score) -> sa.Subquery:
        rows = self._session.current.rows(False)
        value: Expression = rows.c.value
        if score.thresholds is not None:
            thresholds = dict(zip(self._arms, map(double, score.thresholds), strict=True))
            value = counted(value, by_arm(rows.c.arm, thresholds), score.step)
        query = sa.select(rows, value.label("score"))
        return query.where(rows.c.fate == int(Fate.COUNTED), rows.c.arm.in_(self._arms)).subquery()

    def _by_cell(self, events: sa.Subquery, table: CellTable, numbers: Floats) -> Expression:
        """Each event's entry in a table by arm and cell."""
        columns = [events.c[self._columns[name]] for name in table.dimensions]

        def lookup(row: list[float]) -> Expression:
            *listed, other = row
            cases = [
                (
                    sa.and_(*(column == text for column, text in zip(columns, label, strict=True))),
                    double(number),
                )
                for label, number in zip(table.labels, listed, strict=True)
                if number != other
            ]
            return sa.case(*cases, else_=double(other)) if cases else double(other)

        return by_arm(events.c.arm, dict(zip(self._arms, map(lookup, numbers.tolist()), strict=True)))


def _centred(
    events: float, event_squares: float, total: float, squares: float, by_events: float, largest: float
) -> MeanMoments:
    mean = total / events
    centred = max(squares - 2 * mean * by_events + mean**2 * event_squares, 0.0)
    return MeanMoments(mean, centred, by_events - mean * event_squares, largest)
