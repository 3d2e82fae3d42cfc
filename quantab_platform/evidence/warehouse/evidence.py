"""Evidence from a warehouse."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.source import Source
from quantab_platform.evidence.protocol import Exposed
from quantab_platform.evidence.warehouse.connection import Warehouse, connect
from quantab_platform.evidence.warehouse.events import SourceEvents
from quantab_platform.evidence.warehouse.exposed import read_exposed
from quantab_platform.evidence.warehouse.rules import Rules, Selection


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

    def provenance(self) -> Mapping[str, Any]:
        warehouse = self._warehouse
        return {
            "kind": "warehouse",
            "name": warehouse.source.name,
            "engine": warehouse.engine,
            "statements": warehouse.statements,
            "rows_returned": warehouse.rows,
        }
