"""Which comparisons share an experiment's error rate, and which were chosen with sight of the data."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantab_platform.analysis.context import Context
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.times import to_us
from quantab_platform.stats.results import Note
from quantab_platform.store import analyses, definitions
from quantab_platform.store.events import streams


@dataclass(frozen=True)
class Family:
    """The `size` measures that share an error rate, and why each of the `exploratory` ones is so."""

    size: int
    exploratory: dict[Measure, str]

    def notes(self, measure: Measure) -> list[Note]:
        why = self.exploratory.get(measure)
        return (
            [Note("exploratory", f"Exploratory: {why}. Confirm what it shows in a new experiment.")]
            if why
            else []
        )

    def sliced(self, measures: Sequence[Measure], comparisons: int) -> "Family":
        """The family with so many more comparisons of these measures, each on a slice of the events."""
        return Family(
            self.size + comparisons, dict.fromkeys(measures, "this segment was chosen after the data was in")
        )


def own_measures(experiment: Experiment) -> tuple[Measure, ...]:
    """What `analyze` reports: the experiment's measures or, failing those, its guardrails'."""
    return experiment.measures or experiment.all_measures


def family(context: Context, asked: Sequence[Measure], declared: Sequence[Measure]) -> Family:
    """The declared measures, those asked for now, and every other threshold that was ever tried."""
    key, connection = context.experiment.key, context.connection
    registered = definitions.measure_commits(connection, key, context.as_of)
    tried = set(map(Measure.parse, analyses.tried(connection, key, context.as_of)))
    thresholds = {measure for measure in (*registered, *tried, *asked) if measure.statistic.kind == "over"}
    late = thresholds - _registered_before_data(context, registered)
    dropped = thresholds.difference(context.experiment.all_measures)
    exploratory = {}
    for measure in asked:
        if measure in late:
            exploratory[measure] = "this threshold was not registered before the experiment had data"
        elif measure not in context.experiment.all_measures:
            exploratory[measure] = "this measure is not one of the experiment's"
    return Family(len({*declared, *asked, *late, *dropped}), exploratory)


def _registered_before_data(context: Context, registered: dict[Measure, int]) -> set[Measure]:
    key, connection = context.experiment.key, context.connection
    if context.experiment.source is None:
        exposures = streams.find(connection, "exposures", key)
        return {
            measure
            for measure, commit in registered.items()
            if exposures is None or commit < exposures.first_commit
        }
    # A warehouse does not say when its rows arrived, so the first exposure's own time has to serve.
    first_us = context.evidence.exposed().first_us
    versions = definitions.history(connection, "experiment", key)
    early = {
        version.commit_number
        for version in versions
        if first_us is None or to_us(version.changed_at) <= first_us
    }
    return {measure for measure, commit in registered.items() if commit in early}
