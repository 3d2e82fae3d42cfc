"""Every variant in a file against its control, with no store."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.batch import Reject, select_rows
from quantab_platform.domain.codec import encode
from quantab_platform.domain.ids import NOBODY, R_NULL, REVISION_US
from quantab_platform.domain.settings import DEFAULT_DIMENSIONS
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import printable, shell_word, suggestion
from quantab_platform.errors import InputError
from quantab_platform.ingest import fields
from quantab_platform.ingest.files.input_file import display_name
from quantab_platform.ingest.files.layout import ROW_PER_USER, Layout, Wanted, listed, plain
from quantab_platform.ingest.files.options import ReadOptions
from quantab_platform.ingest.files.staging import OpenFile, Staged
from quantab_platform.ingest.files.units import scale_sql
from quantab_platform.ingest.files.workspace import literal, open_workspace
from quantab_platform.ingest.validator import FIELDS, VISITOR_MARK, RowChecker
from quantab_platform.stats import registry
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.multiplicity import correct
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce import cells
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.results import Note, Result
from quantab_platform.stats.sample import Sample

MAX_VARIANTS = 100
LISTED_REJECTS = 1_000
_HINTS = {
    "user_id": f"user_id: name its column with --user NAME{ROW_PER_USER}",
    "variant": "variant: name its column with --variant NAME",
    "value": "value: name its column with --value NAME",
}


@dataclass(frozen=True)
class Samples:
    """A file's values by variant. `rejects` holds the first of the `rejected` rows."""

    source: str
    metric: str | None
    by_variant: Mapping[str, Sample]
    rejected: int
    rejects: Sequence[Reject]
    notes: Sequence[str]


def read_samples(path: str | Path, options: ReadOptions) -> Samples:
    """Read `user_id`, `variant`, `value` and default dimensions. The metric and experiment pick rows."""
    with open_workspace(display_name(path)) as space:
        file = OpenFile.open(space, path, Wanted(options, FIELDS["events"], DEFAULT_DIMENSIONS))
        header = file.table.header
        layout = header.layout()
        header.require(layout, _HINTS, _HINTS)
        file.load(layout)
        _keep_one(file, layout, "experiment", options.experiment)
        metric = _keep_one(file, layout, "metric", options.metrics[0] if options.metrics else None)
        if layout.metrics:
            space.run("DELETE FROM cells WHERE value IS NULL AND fault IS NULL")
        # As in the store, the anonymous id stands in where there is no other.
        ids = [field for field in ("user_id", "anonymous_id") if field in layout]
        notes = [*layout.notes, *file.notes(), *_drop_revised(file, layout, ids)]
        notes += [
            f"--{field} picked rows by the column {listed([header.names[at]])}."
            for field, (at, *_) in layout.fields.items()
            if field in layout.constants
        ]
        units = file.units(layout)
        scale = scale_sql(file.source.name, units, lambda metric: units[0].unit)
        notes += [f"Values are in {commonest.unit}." for commonest in units[:1]]
        dimensions = [name for name in DEFAULT_DIMENSIONS if name in layout]
        staged = file.stage([*ids, "variant", "value", *dimensions], scale=scale)
        return _collect(staged, dimensions, metric, notes)


def _keep_one(file: OpenFile, layout: Layout, field: str, chosen: str | None) -> str | None:
    """Keep the rows of one metric or experiment, and name it. Values of several must never be pooled."""
    if field not in layout:
        return None
    if field in layout.constants and field not in layout.fields:
        _require_nothing_to_pick(file, layout, field)
    names = file.names(field)
    if chosen is None and len(names) > 1:
        raise InputError(
            f"{file.source.name} holds more than one {field}: {listed(names)}. "
            f"Pick one, as in --{field} {shell_word(names[0][:200])}."
        )
    if names:
        file.space.run(
            f"UPDATE cells SET fault = '{field} is missing' WHERE {field} IS NULL AND fault IS NULL"
        )
    if chosen is None:
        return printable(names[0][:200]) if names else None
    alike = [name for name in names if name.casefold() == chosen.casefold()]
    picked = alike[0] if len(alike) == 1 else chosen
    if picked not in names:
        raise InputError(
            f"{file.source.name} has no {field} {chosen!r}.{suggestion(chosen, names)} "
            f"It has: {listed(names) or 'none'}."
        )
    file.space.run(f"DELETE FROM cells WHERE {field} <> {literal(picked)}")
    return chosen


def _require_nothing_to_pick(file: OpenFile, layout: Layout, field: str) -> None:
    """An option that picks no rows is a mere title, which is safe only if no column could tell them apart."""
    header = file.table.header
    unread = header.ignored(layout)
    of_values = [plain(header.names[at]) for at in layout.fields.get("value", ())]
    if unread and plain(layout.constants[field]) not in of_values:
        raise InputError(
            f"{file.source.name} has no column for {field}, so --{field} would pick no rows. If one of "
            f"{listed(unread)} holds it, add --column {field}=NAME. "
            f"If all rows are of one {field}, leave out --{field}."
        )


def _drop_revised(file: OpenFile, layout: Layout, ids: list[str]) -> list[str]:
    """Drop the readable rows that a later one revises, as the store would."""
    repeats = "SELECT 1 FROM cells WHERE event_id IS NOT NULL GROUP BY event_id HAVING count(*) > 1 LIMIT 1"
    if "event_id" not in layout or not file.space.rows(repeats):
        return []
    timed = "timestamp" in layout
    rows = file.typed([*ids, "variant", "event_id", "value", *(["timestamp"] if timed else [])])
    nobody = ", ".join(map(literal, sorted(NOBODY | {R_NULL} if len(ids) > 1 else NOBODY)))
    person, device = (
        f"CASE WHEN {field} NOT IN ({nobody}) THEN {field} END" if field in ids else "NULL"
        for field in ("user_id", "anonymous_id")
    )

    # Without times, the rows' own order is the order of events.
    order = "at_us NULLS FIRST, person IS NOT NULL, position" if timed else "position"

    def is_followed(owner: str, condition: str = "true") -> str:
        window = f"(PARTITION BY {owner}, variant, event_id ORDER BY {order})"
        return (
            f"({owner} IS NOT NULL AND lead(position) OVER {window} IS NOT NULL AND "
            f"coalesce(lead(at_us) OVER {window} - at_us, 0) <= {REVISION_US} AND {condition.format(window)})"
        )

    across_a_login = is_followed("device", "(person IS NULL OR lead(person) OVER {} IS NULL)")
    (dropped,) = file.space.row(
        f"""DELETE FROM cells WHERE position IN (SELECT position FROM (
            SELECT *, {person} AS person, {device} AS device, {"time_us" if timed else 0} AS at_us
            FROM ({rows}) WHERE event_id IS NOT NULL AND isfinite(number)
        ) QUALIFY {is_followed("person")} OR {across_a_login})"""
    )
    return [f"Rows replaced by a later one with the same user and event_id: {dropped:,}."] if dropped else []


def _collect(staged: Staged, dimensions: Sequence[str], metric: str | None, notes: list[str]) -> Samples:
    user_codes: dict[str, int] = defaultdict(count().__next__)
    variant_codes: dict[str, int] = defaultdict(count().__next__)
    label_codes: dict[str, dict[str | None, int]] = {
        name: defaultdict(count().__next__) for name in dimensions
    }
    parts, rejected, rejects = [], 0, list[Reject]()
    for rows in staged:
        checker = RowChecker(rows)
        user_ids, anonymous_ids, owners = checker.users()
        columns = {
            "users": owners,
            "variants": checker.require("variant", checker.column("variant", fields.VARIANT)),
            "values": checker.column("value", fields.VALUE),
        }
        # Dimensions only explain a result, so an unreadable one is missing and its row still counts.
        columns |= {name: RowChecker(rows).column(name, fields.dimension_rule(name)) for name in dimensions}
        rejected += len(checker.faults)
        if checker.faults and len(rejects) < LISTED_REJECTS:
            rejects += checker.rejects(user_ids, anonymous_ids)
        kept = select_rows(columns, checker.sound())
        users = np.fromiter(map(user_codes.__getitem__, kept["users"]), np.int64)
        variants = np.fromiter(map(variant_codes.__getitem__, kept["variants"]), np.int32)
        labels = [
            np.fromiter(map(label_codes[name].__getitem__, kept[name]), np.int32) for name in dimensions
        ]
        parts.append((users, variants, np.array(kept["values"], np.float64), *labels))
    if not variant_codes:
        cause = f"line {rejects[0].line:,}: {rejects[0].reason}" if rejects else "there is only a header"
        raise InputError(f"{staged.source} has no row that can be compared ({cause}).")
    if len(variant_codes) > MAX_VARIANTS:
        raise InputError(
            f"{staged.source} has {len(variant_codes):,} variants, and the limit is {MAX_VARIANTS}. "
            "Name the right column with --variant NAME."
        )
    users, variants, values, *labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    _require_one_variant_each(staged.source, users, variants, list(user_codes), list(variant_codes))
    arms = {name: variants == code for name, code in sorted(variant_codes.items())}
    labelled = {
        name: cells.Dimension([label or "" for label in label_codes[name]], codes)
        for name, codes in zip(dimensions, labels, strict=True)
    }
    by_variant = {
        name: Sample(users[arm], values[arm], dimensions=cells.take(labelled, arm))
        for name, arm in arms.items()
    }
    return Samples(staged.source, metric, by_variant, rejected, rejects[:LISTED_REJECTS], notes)


def _require_one_variant_each(
    source: str, users: NDArray[np.int64], variants: NDArray[np.int32], ids: list[str], names: list[str]
) -> None:
    last = np.empty(len(ids), np.int32)
    last[users] = variants
    crossed = np.flatnonzero(last[users] != variants)
    if len(crossed):
        row = crossed[0]
        user = ids[users[row]].removesuffix(VISITOR_MARK)
        raise InputError(
            f"{source} has users in more than one variant: {len(np.unique(users[crossed])):,} of "
            f"{len(ids):,}, such as {fields.quoted(user)} in both {names[variants[row]]!r} and "
            f"{names[last[users[row]]]!r}. Check that --user names the randomized id. Otherwise remove those "
            "users, or use `quantab ingest` and `quantab analyze`, which leave them out and count them."
        )


_EXPLORATORY = Note(
    "exploratory",
    "This threshold was not registered before the data was seen, so the result is exploratory.",
)


@dataclass(frozen=True)
class Comparison(Shown):
    """A file's results, with the default method's as `references` for any that assume independent events."""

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


def plan(statistics: Sequence[str], methods: Sequence[str]) -> list[tuple[Statistic, str]]:
    """Each statistic with each method, checked before any file is read."""
    parsed = map(Statistic.parse, statistics)
    names: Sequence[str | None] = methods or [None]
    return list(dict.fromkeys((each, registry.choose(each, name).name) for each in parsed for name in names))


def compare_samples(
    samples: Samples, control: str | None, planned: Sequence[tuple[Statistic, str]], options: Options
) -> Comparison:
    control = _control(samples, control)
    treatments = [name for name in samples.by_variant if name != control]
    thresholds = len({statistic for statistic, _ in planned if statistic.kind == "over"})
    independent = [statistic for statistic, method in planned if registry.get(method).independent]
    beside = [pair for pair in plan(list(map(str, independent)), ()) if pair not in planned]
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


def _control(samples: Samples, chosen: str | None) -> str:
    names = list(samples.by_variant)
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
