"""What files and requests need to know of a store's metrics: their names, and which are measurements."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import KNOWN_UNITS, Metric
from quantab_platform.ingest.numberless import PAGE_METRICS
from quantab_platform.store import definitions
from quantab_platform.store.events import streams

WEB_VITALS = ("lcp", "inp", "cls", "fcp", "ttfb")
UNAWAITED_NAVIGATIONS = ("back-forward-cache", "soft-navigation", "prerender")
# What follows a boolean in a measurement's cell, so that the rules reject it and show why.
AMONG_MEASUREMENTS = " (among measurements)"


def usual_unit(name: str) -> str:
    """The unit of a metric that quantab's own senders give, or "" for any other."""
    return "ms" if name.lower() in PAGE_METRICS and name.lower() != "cls" else KNOWN_UNITS.get(name, "")


@dataclass(frozen=True)
class KnownMetrics:
    """The streams that a store's definitions mention, and the `other` names that it uses."""

    defined: Mapping[str, Metric] = field(default_factory=dict)
    other: Collection[str] = ()

    @classmethod
    def read(
        cls, connection: Connection, experiments: Iterable[Experiment], other: Collection[str] = ()
    ) -> Self:
        named = (each.metric for one in experiments for each in one.all_measures)
        metrics = definitions.metrics_with(connection, named).values()
        # A derived metric may have a unit of its own.
        defined = {each.stream: definitions.metric(connection, each.stream) for each in metrics}
        stored = [stream.name for stream in streams.listing(connection, "events") if stream.rows]
        return cls(defined, [name for name in (*stored, *other) if name.lower() in WEB_VITALS])

    def unit(self, name: str) -> str:
        return self.defined[name].unit if name in self.defined else KNOWN_UNITS.get(name, "")

    def spelt(self, name: str, preferred: Collection[str] = ()) -> str:
        """The name to store under. A web vital has the store's case, a `preferred` one, or else lower case.

        Their library says `LCP`, and our script `lcp`. A store that has both keeps them apart.
        """
        lower = name.lower()
        if lower not in WEB_VITALS or name in self.defined or name in self.other:
            return name
        return next(
            (each for each in (*self.defined, *self.other, *preferred) if each.lower() == lower), lower
        )

    def is_measurement(self, name: str) -> bool:
        """Whether `false` would be a failure here, and not a 0 that makes its variant look fast."""
        if name.lower() in PAGE_METRICS or usual_unit(name):
            return True
        return name in self.defined and self.defined[name].is_time_or_size


def is_unawaited_ttfb(metric: object, navigation: object) -> bool:
    """Whether a web vital is the TTFB of a page for which nobody waited. Its 0 lowers percentiles."""
    is_ttfb = isinstance(metric, str) and metric.lower() == "ttfb"
    return is_ttfb and navigation in UNAWAITED_NAVIGATIONS
