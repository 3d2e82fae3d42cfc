"""Which comparisons share an experiment's error rate, and which were chosen with sight of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantab_platform.analysis.context import Context
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Measure
from quantab_platform.stats.results import Note
from quantab_platform.store import analyses

_WATCHED = Note("watched", "Watched: it can warn of harm, but it does not make the case for shipping.")


@dataclass(frozen=True)
class Family:
    """The `size` measures that share an error rate, and why each of the `exploratory` ones is so.

    The `watched` ones share another error rate among themselves.
    """

    size: int
    exploratory: dict[Measure, str]
    watched: tuple[Measure, ...] = ()

    def notes(self, measure: Measure) -> list[Note]:
        if measure in self.watched:
            return [_WATCHED]
        why = self.exploratory.get(measure)
        return (
            [Note("exploratory", f"Exploratory: {why}. Confirm what it shows in a new experiment.")]
            if why
            else []
        )

    def by_chosen_method(self, measures: Sequence[Measure]) -> "Family":
        """The family in which these measures are compared by another method than their default."""
        why = "this method was chosen in place of the default"
        return replace(self, exploratory=dict.fromkeys(measures, why) | self.exploratory)

    def sliced(self, measures: Sequence[Measure], comparisons: int) -> "Family":
        """The family with so many more comparisons of these measures, each on a slice of the events."""
        return Family(
            self.size + comparisons, dict.fromkeys(measures, "this segment was chosen after the data was in")
        )


def own_measures(experiment: Experiment) -> tuple[Measure, ...]:
    """The measures that decide: the experiment's or, failing those, its guardrails'."""
    return experiment.measures or tuple(
        each for each in experiment.all_measures if each not in experiment.watch
    )


def family(context: Context, asked: Sequence[Measure], declared: Sequence[Measure]) -> Family:
    """The declared measures, those asked for now, and every other threshold that was ever tried.

    That is all for guardrails: a late one on a percentile or a mean protects users, and claims no finding.
    """
    choices, present = context.choices, context.experiment.all_measures
    registered = _named(choices.blind + choices.informed)
    tried = map(Measure.parse, analyses.tried(context.connection, context.experiment.key, context.as_of))
    registered -= {*context.experiment.watch}
    thresholds = {measure for measure in (*registered, *tried, *asked) if measure.statistic.kind == "over"}
    late = thresholds - _named(choices.blind)
    exploratory = {}
    for measure in asked:
        if measure in late:
            exploratory[measure] = "this threshold was not registered before the experiment had data"
        elif measure not in present:
            exploratory[measure] = "this measure is not one of the experiment's"
    return Family(len({*declared, *asked, *late, *thresholds.difference(present)}), exploratory)


def analysis_family(context: Context, asked: Sequence[Measure]) -> Family:
    """The family of an analysis. Every measure that was the experiment's own while it had data counts."""
    blind, informed = context.choices.blind, context.choices.informed
    seen = _own(blind[-1:] + informed)
    watched = tuple(each for each in asked if each in context.experiment.watch)
    found = family(context, [each for each in asked if each not in watched], list(seen))
    # Data is often loaded first, so the first version is taken on trust.
    trusted = blind or informed[:1]
    planned = _own(trusted) | (_named(trusted) - seen)
    late = dict.fromkeys(set(asked) - planned, "this measure was chosen after the experiment had data")
    return Family(max(found.size, 1), late | found.exploratory, watched)


def _named(versions: Sequence[Experiment]) -> set[Measure]:
    return {measure for version in versions for measure in version.all_measures}


def _own(versions: Sequence[Experiment]) -> set[Measure]:
    return {measure for version in versions for measure in own_measures(version)}
