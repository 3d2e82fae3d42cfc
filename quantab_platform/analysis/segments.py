"""Where and when: results by segment and by day, whether they differ, and which segment carries a harm."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from quantab_platform.analysis.comparing import Comparer
from quantab_platform.analysis.context import Context
from quantab_platform.analysis.model import Segment, SegmentTest
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.times import DAY_US, from_us, to_us
from quantab_platform.evidence.protocol import Events
from quantab_platform.stats import heterogeneity, mix, multiplicity
from quantab_platform.stats.results import Note, Result
from quantab_platform.store import definitions

DAY = "day"
# More cells than this cannot be read, and would leave each too little of the error rate.
MAX_SEGMENTS = 20
MAX_DAYS = 60
Cells = dict[tuple[str, ...], Events]


def cells_of(context: Context, metric: Metric, events: Events) -> Cells:
    """The events of each segment that was asked for, under its values."""
    names = context.request.dimensions
    dimensions = [name for name in names if name != DAY]
    found: Cells = _by_dimensions(context, metric, events, dimensions) if dimensions else {(): events}
    if DAY not in names:
        return found
    place = names.index(DAY)
    return {
        (*values[:place], f"{from_us(day * DAY_US):%Y-%m-%d}", *values[place:]): part.during(
            day * DAY_US, (day + 1) * DAY_US
        )
        for values, part in found.items()
        for day in _days(context, metric, events)
    }


def _by_dimensions(context: Context, metric: Metric, events: Events, dimensions: Sequence[str]) -> Cells:
    cells, total = events.segments(dimensions, MAX_SEGMENTS)
    if total > len(cells):
        message = (
            f"{metric.name} has {total:,} values of {' and '.join(dimensions)}; "
            f"these are the {len(cells)} with most "
            f"events. Pick another with --where {dimensions[0]}=VALUE."
        )
        context.notes.append(Note("segments-left-out", message))
    for place, name in enumerate(dimensions):
        if cells and not any(values[place] for values in cells):
            kept = ", ".join(definitions.dimensions(context.connection))
            message = f"No {metric.name} event has a {name}. The dimensions kept are {kept}."
            context.notes.append(Note("dimension-unknown", message))
    return cells


def _days(context: Context, metric: Metric, events: Events) -> range:
    """The latest days that can have data, counted from the epoch in UTC."""
    exposed, request = context.evidence.exposed(), context.request
    seen = [int(arm.last_us[-1]) for arm in events.presence.values() if len(arm.last_us)]
    last_us = min(exposed.newest_us or 0, to_us(context.now)) if metric.per_user else max(seen, default=0)
    first = max(exposed.first_us or last_us + DAY_US, to_us(request.since) if request.since else 0) // DAY_US
    last = min(last_us, to_us(request.until) - 1 if request.until else last_us) // DAY_US
    note = Note("segments-left-out", f"These are the last {MAX_DAYS} days. Pick others with --until TIME.")
    if last - first >= MAX_DAYS and note not in context.notes:
        context.notes.append(note)
    return range(max(first, last - MAX_DAYS + 1), last + 1)


def compare_segments(
    compare: Comparer, groups: Sequence[tuple[Metric, Sequence[Measure], Cells]]
) -> tuple[list[Segment], list[SegmentTest]]:
    """Each segment's results, and for each comparison a test of whether they differ."""
    context, found = compare.context, defaultdict[tuple[str, ...], list[Result]](list)
    for metric, measures, cells in groups:
        for values in list(cells):
            found[values] += compare.results(metric, measures, cells.pop(values))
    across = defaultdict(list)
    for result in filter(
        heterogeneity.is_usable, (result for results in found.values() for result in results)
    ):
        across[f"{result.metric}:{result.statistic}", result.treatment.variant].append(result)
    options = multiplicity.correct(context.options(context.horizon), measures=max(len(across), 1))
    tests = [
        SegmentTest(
            measure=measure,
            variant=variant,
            segments=len(results),
            p_value=heterogeneity.differ(results, options),
            alpha=options.alpha,
        )
        for (measure, variant), results in across.items()
        if len(results) > 1
    ]
    return [_segment(context.request.dimensions, values, results) for values, results in found.items()], tests


def harmed(compare: Comparer, metric: Metric, events: Events, results: Sequence[Result]) -> Iterator[Segment]:
    """For each result that is worse, the segment that is harmed clearly more than the others, if any is."""
    context, sign = compare.context, 1 if metric.better == "lower" else -1
    for result in results:
        if not (result.significant and result.difference and sign * result.difference.estimate > 0):
            continue
        measure, treatment = Measure.parse(f"{result.metric}:{result.statistic}"), result.treatment.variant
        name, searched = events.reduce(
            treatment, partial(mix.likeliest_carrier, statistic=measure.statistic, sign=sign)
        )
        if name is None:
            continue
        within = replace(compare, family=compare.family.sliced([measure], searched))
        cells, _ = events.segments([name], MAX_SEGMENTS)
        found = {
            values: within.results(metric, [measure], part, [treatment])[0] for values, part in cells.items()
        }
        found = {values: each for values, each in found.items() if heterogeneity.is_usable(each)}
        if len(found) > 1:
            options = multiplicity.correct(context.options(context.horizon), measures=searched)
            p_values = heterogeneity.stands_out(list(found.values()), sign, options)
            p_value, values = min(zip(p_values, found, strict=True))
            if p_value < options.alpha and found[values].significant:
                yield _segment([name], values, [found[values].with_parameters(segments_searched=searched)])


def _segment(dimensions: Sequence[str], values: Sequence[str], results: Sequence[Result]) -> Segment:
    where = dict(zip(dimensions, values, strict=True))
    return Segment(
        dimension=",".join(dimensions), value=",".join(values), results=tuple(results), where=where
    )
