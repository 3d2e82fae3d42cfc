"""Evidence from a warehouse."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.source import Source
from quantab_platform.evidence.protocol import Events, Exposed
from quantab_platform.evidence.warehouse.connection import Warehouse, connect
from quantab_platform.evidence.warehouse.events import SourceEvents
from quantab_platform.evidence.warehouse.exposed import read_exposed
from quantab_platform.evidence.warehouse.rules import Fate, Rules, Selection


@contextmanager
def open_source(
    source: Source, experiment: Experiment, window: Window, now: datetime
) -> Iterator["SourceEvidence"]:
    with connect(source) as warehouse:
        yield SourceEvidence(warehouse, Rules(warehouse, experiment, window, now))


class SourceEvidence:
    def __init__(self, warehouse: Warehouse, rules: Rules) -> None:
        self._warehouse, self._rules = warehouse, rules
        self._exposed, self._first_entry_us = read_exposed(warehouse, rules)

    def exposed(self) -> Exposed:
        return self._exposed

    def events(self, metric: Metric) -> SourceEvents:
        return SourceEvents(
            self._warehouse, self._rules, self._exposed, self._first_entry_us, Selection(metric)
        )

    def segments(self, metric: Metric, dimension: str, limit: int) -> tuple[dict[str, Events], int]:
        whole = self.events(metric)
        row, events = whole.rows(False).c, sa.func.count().label("events")
        segment = row[self._rules.column(dimension)]
        query = (
            sa.select(segment.label("segment"), events, sa.func.count().over().label("segments"))
            .where(row.fate == int(Fate.COUNTED))
            .group_by(segment)
            .order_by(events.desc(), segment)
        )
        found = self._warehouse.fetch(query, limit)
        cells: dict[str, Events] = {}
        for cell in found:
            cells[cell.segment] = replace(
                whole, selection=Selection(metric, {dimension: cell.segment}), whole=whole
            )
        return cells, found[0].segments if found else 0

    def provenance(self) -> Mapping[str, Any]:
        warehouse = self._warehouse
        return {
            "kind": "warehouse",
            "name": warehouse.source.name,
            "engine": warehouse.engine,
            "statements": warehouse.statements,
            "rows_returned": warehouse.rows,
        }
