"""Analysing an experiment: every measure and treatment, with segments and effect curves on request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from quantab_platform.analysis import health as health_checks
from quantab_platform.analysis.comparing import Comparer, methods_for
from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.family import analysis_family, own_measures
from quantab_platform.analysis.model import Analysis, Request, Segment, SegmentTest
from quantab_platform.analysis.outlook import outlook, sample_for
from quantab_platform.analysis.segments import Cells, cells_of, compare_segments, harmed
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import check_dimension
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import to_us
from quantab_platform.errors import InputError
from quantab_platform.evidence.protocol import EventCounts
from quantab_platform.evidence.stored.cohort import NEVER
from quantab_platform.stats.methods.resampling import choose_seed
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning.growth import Sampled
from quantab_platform.stats.reduce.protocol import Reducer, WithDimensions
from quantab_platform.stats.results import Result
from quantab_platform.store import analyses
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import users

_MOST_CROSSED = 3


def analyze(
    store: Store, key: str, request: Request, complete: Callable[[Context, Analysis], Analysis]
) -> Analysis:
    """Analyse an experiment, and store the analysis as `complete` returns it."""
    while True:
        with open_context(store, key, request) as context:
            erased = users.erased_since(context.connection, 0)
            analysis = complete(context, compute_in(context))
        with store.write() as commit:
            # A segment's name may hold an id that was erased meanwhile.
            if (
                not (analysis.segments or analysis.harmed)
                or users.erased_since(commit.connection, 0) == erased
            ):
                return save(commit, analysis)


def compute(
    store: Store, key: str, request: Request | None = None, earlier: Analysis | None = None
) -> Analysis:
    """An analysis that is not yet stored. With `earlier`, of the data as it stood for that one."""
    with open_context(store, key, request or Request(), earlier) as context:
        return compute_in(context, earlier)


def compute_in(context: Context, earlier: Analysis | None = None, known: Sequence[Measure] = ()) -> Analysis:
    """The caller has the whole window's results for the `known` measures, so they get only segments."""
    if context.request.seed is None and context.request.method is not None:
        context = replace(context, request=replace(context.request, seed=choose_seed(Options())))
    request = context.request
    measures = _measures(context)
    methods, usual = methods_for(request.method, measures), methods_for(None, measures)
    unusual = [each for each in measures if methods[each.statistic] != usual[each.statistic]]
    whole = analysis_family(context, measures).by_chosen_method(unusual)
    main = Comparer(context, whole.sliced(measures, len(measures)) if request.is_narrowed else whole, methods)
    as_declared = not (request.measures or request.is_narrowed or unusual)
    is_usual = as_declared and context.window.phase == context.experiment.phase_count
    found = _read(main, measures, known, is_usual)
    segments, tests = list[Segment](), list[SegmentTest]()
    if request.by:
        comparisons = sum(len(group) * len(cells) for _, group, cells in found.cells)
        segments, tests = compare_segments(
            replace(main, family=whole.sliced(measures, comparisons)), found.cells
        )
    own = (
        [each for each in found.results if not each.note("watched")] if as_declared else own_results(context)
    )
    health = health_checks.assess(context, found.counts, own)

    def marked(results: Sequence[Result]) -> tuple[Result, ...]:
        return tuple(
            health_checks.marked(each, health, context.metrics[str(each.metric)]) for each in results
        )

    # A gain at one percentile can hide harm at another, which must be known before it is shipped.
    is_promising = is_usual and any(_is_gain(context, each) for each in own)
    if not request.curves and (is_promising if earlier is None else earlier.curves):
        for metric, _ in context.by_metric(measures):
            found.curves += main.curves(metric, context.evidence.events(metric)) if has_curve(metric) else []
    analysis = context.analysis(
        "analysis" if is_usual else "exploratory",
        health,
        results=marked(found.results),
        segments=tuple(replace(segment, results=marked(segment.results)) for segment in segments),
        segment_tests=tuple(tests),
        harmed=tuple(found.harmed) if health.trustworthy else (),
        curves=tuple(found.curves),
        dimensions=tuple(sorted(found.dimensions)),
    )
    return replace(analysis, outlook=outlook(context, analysis, found.samples))


def has_curve(metric: Metric) -> bool:
    """A metric of 0s and 1s has no percentiles to speak of."""
    return metric.per_user != "any"


def _is_gain(context: Context, result: Result) -> bool:
    tested = result.mass_point if result.mass_point and result.mass_point.p_value < result.alpha else result
    if tested.difference is None or tested.p_value is None or tested.p_value >= result.alpha:
        return False
    return (tested.difference.estimate > 0) == (context.metrics[str(result.metric)].better == "higher")


def own_results(context: Context) -> list[Result]:
    """What the health check needs of a live A/A: its declared measures, compared as `analyze` does."""
    measures = own_measures(context.experiment) if context.experiment.live_aa else ()
    if not measures:
        return []
    compare = Comparer(context, analysis_family(context, measures), methods_for(None, measures))
    return [
        result
        for metric, group in context.by_metric(measures)
        for result in compare.results(metric, group, context.evidence.events(metric))
    ]


def _measures(context: Context) -> Sequence[Measure]:
    """The measures to compare, once the request is known to make sense."""
    request, experiment = context.request, context.experiment
    measures = [Measure.parse(text) for text in request.measures] or [
        *own_measures(experiment),
        *experiment.watch,
    ]
    if not measures:
        raise InputError(
            f"{experiment.key!r} has no metric. Add one with "
            f"`quantab experiment set {shell_word(experiment.key)} --metric page_load:p90`."
        )
    if len(request.dimensions) > _MOST_CROSSED:
        raise InputError(
            f"At most {_MOST_CROSSED} dimensions can be crossed. Narrow the others with --where."
        )
    for dimension in (*request.dimensions, *request.where, *request.within):
        check_dimension(dimension)
    return measures


def _filtered(context: Context, metric: Metric) -> Metric:
    for dimension, value in context.request.where.items():
        if metric.where.get(dimension, value) != value:
            raise InputError(
                f"The metric {metric.name!r} has only events with {dimension}={metric.where[dimension]}, "
                f"so none has {dimension}={value}. Choose other metrics with --metric."
            )
    where, within = {**metric.where, **context.request.where}, metric.within
    # Users without an event have no dimensions, so a per-user metric stays as it is.
    within = within if metric.per_user else tuple(dict.fromkeys((*within, *context.request.within)))
    return replace(metric, base=metric.stream, where=where, within=within) if where or within else metric


@dataclass
class _Findings:
    """What the metrics' events gave. `cells` are the segments that are still to be compared."""

    results: list[Result] = field(default_factory=list)
    counts: dict[str, EventCounts] = field(default_factory=dict)
    samples: dict[str, Sampled | None] = field(default_factory=dict)
    curves: list[dict[str, object]] = field(default_factory=list)
    dimensions: set[str] = field(default_factory=set)
    harmed: list[Segment] = field(default_factory=list)
    cells: list[tuple[Metric, Sequence[Measure], Cells]] = field(default_factory=list)


def _read(
    compare: Comparer, measures: Sequence[Measure], known: Sequence[Measure], is_usual: bool
) -> _Findings:
    """Read each metric's events once. Health is judged on all of them, before any --where or --since."""
    context, request, found = compare.context, compare.context.request, _Findings()
    for declared, group in context.by_metric(measures):
        if request.where:
            found.counts[declared.name] = context.evidence.events(declared).counts()
        metric = _filtered(context, declared)
        whole = events = context.evidence.events(metric)
        if request.since or request.until:
            start_us, end_us = (
                to_us(request.since) if request.since else -NEVER,
                to_us(request.until) if request.until else NEVER,
            )
            events = whole.during(start_us, end_us)
        unknown = [measure for measure in group if measure not in known]
        results = compare.results(metric, unknown, events) if unknown else []
        found.results += results
        found.harmed += harmed(compare, metric, events, results)
        found.curves += compare.curves(metric, events) if request.curves and has_curve(metric) else []
        if request.curves:
            found.dimensions.update(events.reduce(context.experiment.variant_names[-1], _dimensions))
        found.cells += [(metric, group, cells_of(context, metric, events))] if request.by else []
        if not request.where:
            found.counts[metric.name] = whole.counts()
        if is_usual:
            found.samples[metric.name] = sample_for(context, results, whole, found.counts[metric.name])
        del events, whole
    place = {str(measure): position for position, measure in enumerate(measures)}
    found.results.sort(key=lambda result: place[f"{result.metric}:{result.statistic}"])
    return found


def _dimensions(reducer: Reducer) -> Sequence[str]:
    return reducer.dimensions if isinstance(reducer, WithDimensions) else ()


def save(commit: Commit, analysis: Analysis, *, routine: bool = False) -> Analysis:
    """Store an analysis, for good unless it is `routine`, and return it with its id."""
    thresholds = [
        measure for measure in analysis.request.measures if Measure.parse(measure).statistic.kind == "over"
    ]
    analyses.note_tried(commit, analysis.experiment, thresholds)
    stored_id = analyses.insert(
        commit, analysis.experiment, analysis.kind, analysis.to_dict(), routine=routine
    )
    return replace(analysis, id=stored_id)
