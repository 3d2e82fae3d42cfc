"""Analysing an experiment: every measure and treatment, with segments and effect curves on request."""

from collections.abc import Sequence
from dataclasses import replace

from quantab_platform.analysis import health as health_checks
from quantab_platform.analysis.comparing import Comparer, corrected, methods_for
from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.family import Family, analysis_family, own_measures
from quantab_platform.analysis.model import Analysis, Request, Segment
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import check_dimension
from quantab_platform.domain.text import shell_word
from quantab_platform.errors import InputError
from quantab_platform.evidence.protocol import EventCounts
from quantab_platform.stats.methods.resampling import choose_seed
from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Note, Result
from quantab_platform.store import analyses, definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import users

# More cells than this cannot be read, and would leave each too little of the error rate.
MAX_SEGMENTS = 20


def analyze(store: Store, key: str, request: Request | None = None) -> Analysis:
    """Analyse an experiment, and store the analysis."""
    while True:
        with store.read() as connection:
            erased = users.erased_since(connection, 0)
        analysis = compute(store, key, request)
        with store.write() as commit:
            # A segment's name may hold an id that was erased meanwhile.
            if not analysis.segments or users.erased_since(commit.connection, 0) == erased:
                return save(commit, analysis)


def compute(
    store: Store, key: str, request: Request | None = None, earlier: Analysis | None = None
) -> Analysis:
    """An analysis that is not yet stored. With `earlier`, of the data as it stood for that one."""
    request = request or Request()
    if request.seed is None and request.method is not None:
        request = replace(request, seed=choose_seed(Options()))
    with open_context(store, key, request, earlier) as context:
        measures = _measures(context)
        methods, usual = methods_for(request.method, measures), methods_for(None, measures)
        unusual = [each for each in measures if methods[each.statistic] != usual[each.statistic]]
        whole = analysis_family(context, measures).by_chosen_method(unusual)
        main = whole.sliced(measures, len(measures)) if request.where else whole
        results, counts, curves = _whole(
            context, measures, _comparer(context, main, measures, request.method)
        )
        segments = _segments(context, measures, whole) if request.by else []
        as_declared = not (request.measures or request.where or unusual)
        own = results if as_declared else own_results(context)
        health = health_checks.assess(context, counts, own)

        def marked(found: Sequence[Result]) -> tuple[Result, ...]:
            return tuple(health_checks.marked(result, health) for result in found)

        latest = context.window.phase == context.experiment.phase_count
        return context.analysis(
            "analysis" if as_declared and latest else "exploratory",
            health,
            results=marked(results),
            segments=tuple(replace(segment, results=marked(segment.results)) for segment in segments),
            curves=tuple(curves),
        )


def _comparer(context: Context, members: Family, measures: Sequence[Measure], method: str | None) -> Comparer:
    return Comparer(
        context, corrected(context, context.horizon, members.size), members, methods_for(method, measures)
    )


def own_results(context: Context) -> list[Result]:
    """What the health check needs of a live A/A: its declared measures, compared as `analyze` does."""
    measures = own_measures(context.experiment) if context.experiment.live_aa else ()
    if not measures:
        return []
    compare = _comparer(context, analysis_family(context, measures), measures, None)
    return [
        result
        for metric, group in context.by_metric(measures)
        for result in compare.results(metric, group, context.evidence.events(metric))
    ]


def _measures(context: Context) -> Sequence[Measure]:
    """The measures to compare, once the request is known to make sense."""
    request, experiment = context.request, context.experiment
    measures = [Measure.parse(text) for text in request.measures] or own_measures(experiment)
    if not measures:
        raise InputError(
            f"{experiment.key!r} has no metric. Add one with "
            f"`quantab experiment set {shell_word(experiment.key)} --metric page_load:p90`."
        )
    for dimension in filter(None, (request.by, *request.where)):
        check_dimension(dimension)
    return measures


def _filtered(context: Context, metric: Metric) -> Metric:
    for dimension, value in context.request.where.items():
        if metric.where.get(dimension, value) != value:
            raise InputError(
                f"The metric {metric.name!r} has only events with {dimension}={metric.where[dimension]}, "
                f"so none has {dimension}={value}. Choose other metrics with --metric."
            )
    where = {**metric.where, **context.request.where}
    return replace(metric, base=metric.stream, where=where) if where else metric


def _whole(
    context: Context, measures: Sequence[Measure], compare: Comparer
) -> tuple[list[Result], dict[str, EventCounts], list[dict[str, object]]]:
    """One metric's events are in memory at a time. Health is judged on them before any --where."""
    results, counts, curves = [], {}, []
    for metric, group in context.by_metric(measures):
        if context.request.where:
            counts[metric.name] = context.evidence.events(metric).counts()
        events = context.evidence.events(_filtered(context, metric))
        results += compare.results(metric, group, events)
        curves += compare.curves(metric, events) if context.request.curves else []
        if not context.request.where:
            counts[metric.name] = events.counts()
        del events
    place = {str(measure): position for position, measure in enumerate(measures)}
    return sorted(results, key=lambda result: place[f"{result.metric}:{result.statistic}"]), counts, curves


def _segments(context: Context, measures: Sequence[Measure], whole: Family) -> list[Segment]:
    dimension, groups, notes = str(context.request.by), [], context.notes
    for metric, group in context.by_metric(measures):
        cells, total = context.evidence.segments(_filtered(context, metric), dimension, MAX_SEGMENTS)
        groups.append((metric, group, cells))
        if total > len(cells):
            message = (
                f"{metric.name} has {total:,} values of {dimension}; "
                f"these are the {len(cells)} with most events."
            )
            notes.append(Note("segments-left-out", f"{message} Pick another with --where {dimension}=VALUE."))
        elif cells and not any(cells):
            kept = ", ".join(definitions.dimensions(context.connection))
            message = f"No {metric.name} event has a {dimension}. The dimensions kept are {kept}."
            notes.append(Note("dimension-unknown", message))
    sliced = whole.sliced(measures, sum(len(group) * len(cells) for _, group, cells in groups))
    compare = _comparer(context, sliced, measures, context.request.method)
    found: dict[str, list[Result]] = {}
    for metric, group, cells in groups:
        for value in list(cells):
            found.setdefault(value, []).extend(compare.results(metric, group, cells.pop(value)))
    return [
        Segment(dimension=dimension, value=value, results=tuple(results)) for value, results in found.items()
    ]


def save(commit: Commit, analysis: Analysis) -> Analysis:
    """Store an analysis for good, and return it with its id."""
    thresholds = [
        measure for measure in analysis.request.measures if Measure.parse(measure).statistic.kind == "over"
    ]
    analyses.note_tried(commit, analysis.experiment, thresholds)
    return replace(
        analysis, id=analyses.insert(commit, analysis.experiment, analysis.kind, analysis.to_dict())
    )
