"""The rules for events, as SQL: who is in the experiment, and what becomes of each event.

Trino scans a table again for each mention of it, and may then find new files. So every query made here
mentions each table once.
"""

from collections.abc import Mapping
from datetime import datetime
from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

import sqlalchemy as sa

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.history import GAP_US, HISTORY_US
from quantab_platform.domain.ids import REVISION_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import duration_us, to_us
from quantab_platform.evidence.stored.cohort import NEVER, Span
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.dialects import Expression, count_if, double, only, quotient
from quantab_platform.evidence.warehouse.tables import SourceTable
from quantab_platform.ingest.fields import EARLIEST_US, MAX_AHEAD_US, MAX_VALUE
from quantab_platform.stats.options import FAILED, failed_value

EXCLUDED = -1
"""The arm of a user who saw several variants, or one that is not declared."""


class Fate(IntEnum):
    """What becomes of an event. HISTORY is the part of BEFORE_EXPOSURE that variance reduction reads."""

    COUNTED = 0
    HISTORY = 1
    UNREADABLE = 2
    MISSING_ID = 3
    NOT_EXPOSED = 4
    EXCLUDED_USER = 5
    BEFORE_EXPOSURE = 6
    PAUSED = 7
    UNUSABLE_TIME = 8
    AFTER_WINDOW = 9

    @property
    def reason(self) -> str:
        return (Fate.BEFORE_EXPOSURE if self is Fate.HISTORY else self).name.lower()


class Selection(NamedTuple):
    """A metric's events in one `segment`, from `start_us` and before `end_us`.

    `undated` adds those without a usable time, for the one statement that counts them.
    """

    metric: Metric
    segment: Mapping[str, str] = MappingProxyType({})
    start_us: int = -NEVER
    end_us: int = NEVER
    undated: bool = False


class Rules:
    """One window of one experiment. A usable time is from 1980 until a day ahead of `now`."""

    def __init__(self, warehouse: Warehouse, experiment: Experiment, window: Window, now: datetime) -> None:
        self.experiment = experiment
        self.span = Span.of(window)
        self.lookback_us = duration_us(experiment.lookback)
        self.now_us = to_us(now)
        self._latest_us = self.now_us + MAX_AHEAD_US
        self._dimensions = warehouse.source.events.dimensions
        self._exposures = SourceTable(warehouse, "exposures", warehouse.source.exposures)
        self._events = SourceTable(warehouse, "events", warehouse.source.events)
        self._text_ids = any(
            table.kind(experiment.id_column) != "number" for table in (self._exposures, self._events)
        )

    @property
    def dimensions(self) -> list[str]:
        return sorted(name.lower() for name in self._dimensions)

    def column(self, dimension: str) -> str:
        """The name of a dimension's column in `joined`."""
        self._events.dimension(dimension, self._dimensions)
        return f"dimension_{self.dimensions.index(dimension)}"

    def exposures(self, until_us: int | None = None) -> sa.Subquery:
        """The experiment's exposures: `unit`, `variant`, `time_us`, and whether they are `in_window`.

        Without `until_us` they include those that cannot be used, whose `time_us` is null.
        """
        table = self._exposures
        has_variant = table.text("variant") != ""
        usable = sa.and_(
            has_variant, table.during(EARLIEST_US, self._latest_us if until_us is None else until_us + 1)
        )
        time_us = sa.case((usable, table.time_us)) if until_us is None else table.time_us
        in_window = sa.and_(time_us >= self.span.start, time_us < self.span.end, ~self._paused(time_us))
        return (
            sa.select(
                self._unit(table).label("unit"),
                table.text("variant").label("variant"),
                time_us.label("time_us"),
                in_window.label("in_window"),
            )
            .where(table.text("experiment") == self.experiment.key, sa.true() if until_us is None else usable)
            .subquery()
        )

    def cohort(self, until_us: int) -> sa.Subquery:
        """A row for each user: their `arm`, whether they saw `several` variants, and their times."""
        row = self.exposures(until_us).c
        arms = {name: arm for arm, name in enumerate(self.experiment.variant_names)}
        arm = sa.case(arms, value=row.variant, else_=EXCLUDED)
        first, last = (only(extreme(arm), row.in_window) for extreme in (sa.func.min, sa.func.max))
        names = [only(extreme(row.variant), row.in_window) for extreme in (sa.func.min, sa.func.max)]
        entry_us = only(sa.func.min(row.time_us), row.in_window)
        return (
            sa.select(
                row.unit,
                sa.case((first == last, first), else_=EXCLUDED).label("arm"),
                (names[0] != names[1]).label("several"),
                entry_us.label("entry_us"),
                sa.func.min(row.time_us).label("first_ever_us"),
            )
            .where(row.unit.is_not(None))
            .group_by(row.unit)
            .having(entry_us.is_not(None))
            .subquery()
        )

    def joined(self, selection: Selection, since_us: int, until_us: int, history: bool = True) -> sa.Subquery:
        """The events from `since_us` on, each with its `fate`, given the exposures up to `until_us`.

        A user without events has one row, with a null `time_us`. An event of no known user has a null `arm`.
        """
        events, cohort = self._standing(selection, since_us), self.cohort(until_us)
        event, user = events.c, cohort.c
        opens_us, untouched_us = user.entry_us - self.lookback_us, user.first_ever_us - self.lookback_us
        in_history = sa.and_(
            event.time_us < untouched_us - GAP_US, event.time_us >= untouched_us - HISTORY_US
        )
        fates = [
            (event.time_us.is_(None), None),
            *([(event.time_us < EARLIEST_US, Fate.UNUSABLE_TIME)] if selection.undated else []),
            (event.value.is_(None), Fate.UNREADABLE),
            (event.unit.is_(None), Fate.MISSING_ID),
            (user.arm.is_(None), Fate.NOT_EXPOSED),
            (user.arm == EXCLUDED, Fate.EXCLUDED_USER),
            *([(in_history, Fate.HISTORY)] if history and self.experiment.variance_reduction else []),
            (event.time_us < opens_us, Fate.BEFORE_EXPOSURE),
            (self._paused(event.time_us), Fate.PAUSED),
        ]
        if window := selection.metric.window:
            fates.append((event.time_us >= user.entry_us + duration_us(window), Fate.AFTER_WINDOW))
        fate = sa.case(*((when, then and int(then)) for when, then in fates), else_=int(Fate.COUNTED))
        cap = double(MAX_VALUE if selection.metric.cap is None else selection.metric.cap)
        return (
            sa.select(
                user.unit,
                user.arm,
                opens_us.label("opens_us"),
                fate.label("fate"),
                sa.case((event.value > cap, cap), else_=event.value).label("value"),
                (event.value > cap).label("capped"),
                event.time_us,
                *(event[self.column(name)] for name in self.dimensions),
            )
            .select_from(events.join(cohort, event.unit == user.unit, full=True))
            .subquery()
        )

    def _standing(self, selection: Selection, since_us: int) -> sa.Subquery:
        """The metric's events, less those that were revised. `value` is null where it is no finite number."""
        table, metric = self._events, selection.metric
        since_us = max(since_us, selection.start_us)
        number = table.number("value")
        # NaN fails this test on both engines, though PostgreSQL sorts it above infinity.
        value = sa.case((sa.func.abs(number) <= double(MAX_VALUE), number))
        if (failed := failed_value(metric)) is not None:
            value = sa.case((number == double(float(metric.failure_value or 0)), double(failed)), else_=value)
        matches = [
            table.dimension(name, self._dimensions) == text
            for name, text in [*metric.where.items(), *selection.segment.items()]
        ]
        undated: Expression = sa.false()
        time_us = table.time_us
        if selection.undated:
            # With no value, such a row revises nothing. Its time may be infinite, and so is never converted.
            undated = table.outside(EARLIEST_US, self._latest_us)
            value, time_us = sa.case((~undated, value)), sa.case((~undated, time_us), else_=0)
        end_us = min(self.span.end, selection.end_us, self._latest_us)
        wanted = sa.and_(sa.or_(table.during(max(since_us, EARLIEST_US), end_us), undated), *matches)
        columns = [
            self._unit(table).label("unit"),
            value.label("value"),
            time_us.label("time_us"),
            *(table.dimension(name, self._dimensions).label(self.column(name)) for name in self.dimensions),
        ]
        query = sa.select(*columns).where(table.text("metric") == metric.stream)
        if not table.has("event_id"):
            return query.where(wanted).subquery()
        # A revision can move an event past the end or into another segment, so those filters come second.
        rows = (
            query.add_columns(wanted.label("wanted"), *self._versions_of())
            .where(sa.or_(table.during(max(since_us, EARLIEST_US), self._latest_us), undated))
            .subquery()
        )
        return _latest_versions(rows, [column.name for column in columns])

    def _versions_of(self) -> list[Expression]:
        """What the versions of an event share: `event_id`, with its `person`, or else its `device`."""
        table = self._events
        event_id, user = table.key("event_id"), table.key("user_id")
        person: Expression = user
        device: Expression = sa.cast(sa.null(), sa.String())
        if table.has("anonymous_id"):
            device = table.key("anonymous_id")
            on_device = sa.func.max(user).over(partition_by=[device, event_id])
            person = sa.func.coalesce(user, sa.case((device.is_not(None), on_device)))
        named = {"event_id": event_id, "person": person, "device": device, "logged_in": user.is_not(None)}
        return [column.label(name) for name, column in named.items()]

    def _unit(self, table: SourceTable) -> Expression:
        return table.key(self.experiment.id_column, as_text=self._text_ids)

    def _paused(self, time_us: Expression) -> Expression:
        return sa.or_(
            sa.false(), *(sa.and_(time_us >= start, time_us < end) for start, end in self.span.pauses)
        )


def _latest_versions(rows: sa.Subquery, names: list[str]) -> sa.Subquery:
    """The wanted rows that no readable one revises. With no order of arrival, the value breaks ties."""
    row = rows.c
    event = [row.event_id, row.person, sa.case((row.person.is_(None), row.device)), row.value.is_(None)]
    next_us = sa.func.lead(row.time_us).over(
        partition_by=event, order_by=[row.time_us, row.logged_in, row.value]
    )
    is_revised = row.event_id.is_not(None) & row.value.is_not(None) & (next_us - row.time_us <= REVISION_US)
    stands = sa.case((is_revised, False), else_=row.wanted).label("stands")
    judged = sa.select(*(row[name] for name in names), stands).subquery()
    return sa.select(*(judged.c[name] for name in names)).where(judged.c.stands).subquery()


def per_user(rows: sa.Subquery, metric: Metric, opens_us: tuple[int, int], history: bool) -> sa.Subquery:
    """Rows like those of `joined`, with one value now and one before for each user who opened in a span."""

    def total(fate: Fate) -> Expression:
        own = rows.c.fate == int(fate)
        if metric.per_user == "sum":
            return sa.func.coalesce(only(sa.func.sum(rows.c.value), own), double(0))
        return sa.cast(
            sa.func.least(count_if(own), 1) if metric.per_user == "any" else count_if(own), sa.Double()
        )

    keys = (rows.c.unit, rows.c.arm, rows.c.opens_us)
    users = (
        sa.select(*keys, total(Fate.COUNTED).label("now"), total(Fate.HISTORY).label("before"))
        .where(rows.c.arm >= 0, rows.c.opens_us >= opens_us[0], rows.c.opens_us < opens_us[1])
        .group_by(*keys)
        .subquery()
    )
    wanted = [(int(Fate.COUNTED),), (int(Fate.HISTORY),)][: 1 + history]
    fates = sa.values(sa.column("fate", sa.Integer()), name="fates").data(wanted)
    value = sa.case((fates.c.fate == int(Fate.COUNTED), users.c.now), else_=users.c.before)
    cap = double(FAILED if metric.cap is None else metric.cap)
    return (
        sa.select(
            *(users.c[key.name] for key in keys),
            fates.c.fate,
            sa.func.greatest(sa.func.least(value, cap), double(-FAILED), type_=sa.Double()).label("value"),
            (value > cap).label("capped"),
            users.c.opens_us.label("time_us"),
        )
        .join_from(users, fates, sa.true())
        .subquery()
    )


def thinned(rows: sa.Subquery, limit: int | None, past_limit: int | None) -> sa.Subquery:
    """The rows of users who count, less the events that `Reducer.thinned` takes from the busiest."""
    own = [rows.c.unit, rows.c.fate]
    ranked = (
        sa.select(
            rows,
            sa.func.count().over(partition_by=own).label("n"),
            sa.func.row_number().over(partition_by=own, order_by=rows.c.value).label("j"),
        )
        .where(rows.c.arm >= 0)
        .subquery()
    )
    n, j = ranked.c.n, ranked.c.j
    limits = {int(fate): most for fate, most in ((Fate.COUNTED, limit), (Fate.HISTORY, past_limit)) if most}
    most = sa.case(limits, value=ranked.c.fate, else_=n)
    after, before = (quotient(2 * rank * most + n, 2 * n) for rank in (j, j - 1))
    return sa.select(*(ranked.c[column.name] for column in rows.c)).where(after > before).subquery()
