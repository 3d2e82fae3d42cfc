"""Every variant in a file or a table against its control, with no store."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import numpy as np

from quantab_platform.domain.batch import Reject
from quantab_platform.domain.codec import encode
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import shell_word, suggestion
from quantab_platform.errors import InputError
from quantab_platform.ingest import fields
from quantab_platform.ingest.files.layout import listed
from quantab_platform.ingest.files.options import ReadOptions, several
from quantab_platform.ingest.files.samples import Samples, read_samples
from quantab_platform.ingest.files.staging import Input
from quantab_platform.ingest.metric_names import usual_unit
from quantab_platform.stats import low_values, registry
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.failures import with_failures
from quantab_platform.stats.low_values import LowValues
from quantab_platform.stats.multiplicity import correct
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.results import Horizon, Note, Result
from quantab_platform.stats.sample import Sample

_EXPLORATORY = Note(
    "exploratory",
    "This threshold was not registered before the data was seen, so the result is exploratory.",
)


class LeftOutWarning(UserWarning):
    """A comparison left out rows that it could not read."""


class TableOptions(TypedDict, total=False):
    """The options for reading a table, named as on the command line."""

    columns: Mapping[str, str]
    row_per_user: bool
    decimal: str | None
    date_order: str | None
    encoding: str | None
    sheet: str | None


@dataclass(frozen=True)
class Comparison(Shown):
    """A table's results, with the default method's as `references` for any that assume independent events.

    `rejects` holds the first of the `rejected` rows.
    """

    source: str
    results: Sequence[Result]
    references: Sequence[Result]
    rejected: int
    rejects: Sequence[Reject]
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "results": encode([*self.results, *self.references]),
            "source": self.source,
            "rejected": self.rejected,
            "rejects": encode(self.rejects),
            "notes": list(self.notes),
        }


def compare_table(
    table: Input,
    statistics: str | Iterable[str] = "p90",
    *,
    user: object = None,
    variant: object = None,
    value: object = None,
    within: str | Iterable[str] = (),
    control: object = None,
    metric: str | None = None,
    experiment: str | None = None,
    method: str | Iterable[str] | None = None,
    alpha: float = 0.05,
    horizon: Horizon = "fixed",
    cap: float | None = None,
    step: float | None = None,
    failure_value: float | str | None = None,
    max_events_per_user: int | str | None = None,
    resamples: int = 1000,
    seed: int | None = None,
    **reading: Unpack[TableOptions],
) -> Comparison:
    """Compare each variant with the control, as `quantab compare` does. The table has a row for each event.

    Args:
        table: A file's path, or a pandas, Polars or Arrow table.
        statistics: Such as "p90", "mean" or "over3000".
        user, variant, value: The columns, unless they are `user_id`, `variant` and `value`.
        within: Columns at whose common mix the variants are compared.
        control: The control, unless it is named control.
        metric, experiment: The rows to use, if there are several metrics or experiments.
        failure_value: The value that marks a failure, which counts as worse than any measurement. "none" says
            that zero and negative values are real.
        reading: How to read the table, as for `Platform.ingest`.

    The other arguments are those of `compare`.

    Raises:
        InputError: An argument or the table cannot be used, or a user is in two variants.

    Warns:
        LeftOutWarning: Some rows could not be read. The result lists them in `rejects`.
    """
    planned = _plan(several(statistics) or ["p90"], several(method))
    dimensions = tuple(
        dict.fromkeys(re.sub(r"\W+", "_", str(name).lower()).strip("_") for name in several(within))
    )
    options = Options(alpha=alpha, horizon=horizon, cap=cap, step=step, resamples=resamples, seed=seed)
    declared = _declared(failure_value=failure_value, max_events_per_user=max_events_per_user)
    named = {"user_id": user, "variant": variant, "value": value}
    reading["columns"] = {
        **reading.get("columns", {}),
        **{field: str(name) for field, name in named.items() if name is not None},
    }
    how = ReadOptions(metrics=several(metric), experiment=experiment, dimensions=dimensions, **reading)
    if len(how.metrics) > 1:
        raise InputError("Compare one metric at a time.")
    samples = read_samples(table, how)
    unit = samples.unit or usual_unit(samples.metric or str(how.columns.get("value")))
    values = Metric(name="value", unit=unit, cap=cap, step=step, **declared)
    options = replace(options.of(values), within=dimensions)
    found = _compare(_judged(samples, values), _control(samples, control), planned, options)
    if found.rejected:
        first = found.rejects[0]
        message = (
            f"Unreadable rows left out: {found.rejected:,}, such as line {first.line:,}: {first.reason}."
        )
        warnings.warn(message, LeftOutWarning, stacklevel=2)
    return found


def _declared(**options: object) -> dict[str, Any]:
    """The options that a metric's definition takes too, read as it reads them."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return {}
    # Pydantic is slow to import.
    from quantab_platform.catalog import spec

    return spec.read(Metric, given)


def _judged(samples: Samples, metric: Metric) -> Samples:
    """The samples with their failures made the worst, and a note on any that may be in disguise."""
    arms = {
        name: Sample(arm.users, with_failures(arm.values, metric), dimensions=arm.dimensions)
        for name, arm in samples.by_variant.items()
    }
    lows = {name: LowValues.of(arm.users, arm.values) for name, arm in arms.items()}
    users = {name: user_codes.compact(arm.users)[1] for name, arm in arms.items()}
    found = low_values.problems(metric, users, lows, "add --failure-value {}".format)
    return replace(samples, by_variant=arms, notes=[*(note.message for note in found), *samples.notes])


def _plan(statistics: Sequence[str], methods: Sequence[str]) -> list[tuple[Statistic, str]]:
    """Each statistic with each method, checked before any file is read."""
    parsed = map(Statistic.parse, statistics)
    names: Sequence[str | None] = methods or [None]
    return list(dict.fromkeys((each, registry.choose(each, name).name) for each in parsed for name in names))


def _compare(
    samples: Samples, control: str, planned: Sequence[tuple[Statistic, str]], options: Options
) -> Comparison:
    treatments = [name for name in samples.by_variant if name != control]
    thresholds = len({statistic for statistic, _ in planned if statistic.kind == "over"})
    independent = [statistic for statistic, method in planned if registry.get(method).independent]
    beside = [pair for pair in _plan(list(map(str, independent)), ()) if pair not in planned]
    results, references = list[Result](), list[Result]()
    for treatment in treatments:
        arms = samples.by_variant[control], samples.by_variant[treatment]
        reducer = ArrayReducer.from_samples(*arms, cap=options.cap)
        for statistic, method in (*planned, *beside):
            is_proxy = statistic.kind == "over"
            # Several treatments or thresholds are several tries at one question, so they share its alpha.
            corrected = correct(options, variants=len(treatments), measures=thresholds if is_proxy else 1)
            result = compare_reduced(
                reducer, statistic, corrected, method, samples.metric, (control, treatment)
            )
            found = results if (statistic, method) in planned else references
            found.append(result.with_notes(_EXPLORATORY) if is_proxy else result)
    return Comparison(samples.source, results, references, samples.rejected, samples.rejects, samples.notes)


def _control(samples: Samples, given: object) -> str:
    names = list(samples.by_variant)
    # A frame's variants may be numbers or booleans, of Python or of NumPy.
    chosen = fields.label_text(given.item() if isinstance(given, np.generic) else given)
    if len(names) < 2:
        raise InputError(
            f"{samples.source} has only the variant {names[0]!r}, so there is nothing to compare. "
            "Check the file, or name another column with --variant NAME."
        )
    by_case = {name.casefold(): name for name in names}
    if len(by_case) < len(names):
        odd = next(name for name in names if by_case[name.casefold()] != name)
        raise InputError(
            f"{samples.source} has both {odd!r} and {by_case[odd.casefold()]!r} as variants. "
            "Spell them one way."
        )
    if control := by_case.get((chosen or "control").casefold()):
        return control
    raise InputError(
        f"{samples.source} has no variant named {chosen or 'control'!r}.{suggestion(chosen or '', names)} "
        f"It has: {listed(names)}. Name the control, as in --control {shell_word(names[0])}."
    )
