"""Comparing each treatment with control on one metric's events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantab_platform.analysis.context import Context
from quantab_platform.analysis.family import Family
from quantab_platform.domain.history import HISTORY_DAYS
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import UnsupportedError
from quantab_platform.evidence.protocol import Events
from quantab_platform.stats import multiplicity, registry
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.results import Horizon, Note, Result


def corrected(context: Context, horizon: Horizon, comparisons: int) -> Options:
    """Options for one of so many comparisons of each treatment with control."""
    treatments = len(context.experiment.variants) - 1
    return multiplicity.correct(
        context.options(horizon), variants=treatments, measures=comparisons, phases=context.window.phase
    )


def methods_for(method: str | None, measures: Sequence[Measure]) -> dict[Statistic, str]:
    if method is not None and registry.get(method).independent:
        raise UnsupportedError(
            f"The method {method} assumes that events are independent, so it cannot decide an experiment. "
            "Leave --method out, or see it beside the default with `quantab compare`."
        )
    return registry.assign(method, [measure.statistic for measure in measures])


def with_history_window(result: Result) -> Result:
    """Record how much history was read, which a method cannot know."""
    if "variance_reduction" not in result.method.parameters:
        return result
    return result.with_parameters(history_window_days=HISTORY_DAYS)


@dataclass(frozen=True)
class Comparer:
    """Compares measures by their methods, at the level that their family leaves each."""

    context: Context
    family: Family
    methods: Mapping[Statistic, str]

    def options(self, metric: Metric, measure: Measure | None = None) -> Options:
        size = len(self.context.experiment.watch) if measure in self.family.watched else self.family.size
        return corrected(self.context, self.context.horizon, size).of(metric)

    def results(
        self, metric: Metric, measures: Sequence[Measure], events: Events, treatments: Sequence[str] = ()
    ) -> list[Result]:
        return [
            result
            for treatment in treatments or self.context.experiment.variant_names[1:]
            for result in events.reduce(treatment, partial(self._compare, metric, measures, treatment))
        ]

    def curves(self, metric: Metric, events: Events) -> list[dict[str, Any]]:
        from quantab_platform.stats.curve import effect_curve

        control, *treatments = self.context.experiment.variant_names
        work = partial(effect_curve, options=self.options(metric))
        try:
            found = {treatment: events.reduce(treatment, work) for treatment in treatments}
        except UnsupportedError as error:
            self.context.notes.append(
                Note("curve-unavailable", f"No effect curve for {metric.name}. {error}")
            )
            return []
        return [
            {"metric": metric.name, "variants": [control, treatment], **curve.to_dict()}
            for treatment, curve in found.items()
        ]

    def _compare(
        self, metric: Metric, measures: Sequence[Measure], treatment: str, reducer: Reducer
    ) -> list[Result]:
        variants = (self.context.experiment.control, treatment)
        results = []
        for measure in measures:
            method, options = self.methods[measure.statistic], self.options(metric, measure)
            result = compare_reduced(reducer, measure.statistic, options, method, metric.name, variants)
            results.append(with_history_window(result).with_notes(*self.family.notes(measure)))
        return results
