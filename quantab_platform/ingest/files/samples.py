"""A file's or a table's values, by variant."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.batch import Reject
from quantab_platform.domain.ids import NOBODY, R_NULL, REVISION_US
from quantab_platform.domain.settings import DEFAULT_DIMENSIONS
from quantab_platform.domain.text import printable, shell_word, suggestion
from quantab_platform.errors import InputError
from quantab_platform.ingest import fields
from quantab_platform.ingest.files.layout import ROW_PER_USER, Layout, Wanted, listed, plain
from quantab_platform.ingest.files.options import ReadOptions
from quantab_platform.ingest.files.staging import Input, OpenFile, Staged, name_of
from quantab_platform.ingest.files.units import scale_sql
from quantab_platform.ingest.files.workspace import literal, open_workspace
from quantab_platform.ingest.validator import FIELDS, VISITOR_MARK, Column, RowChecker
from quantab_platform.stats.reduce import cells
from quantab_platform.stats.reduce.cells import Dimension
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
    unit: str
    by_variant: Mapping[str, Sample]
    rejected: int
    rejects: Sequence[Reject]
    notes: Sequence[str]


def read_samples(given: Input, options: ReadOptions) -> Samples:
    """Read `user_id`, `variant`, `value` and dimensions. The metric and experiment pick rows."""
    dimensions = list(dict.fromkeys((*DEFAULT_DIMENSIONS, *options.dimensions)))
    with open_workspace(name_of(given)) as space:
        file = OpenFile.open(space, given, Wanted(options, FIELDS["events"], dimensions))
        header = file.table.header
        layout = header.layout()
        header.require(layout, _HINTS, _HINTS)
        for absent in (name for name in options.dimensions if name not in layout):
            raise header.lacks("--within", absent)
        layout = file.load(layout)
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
        dimensions = [name for name in dimensions if name in layout]
        staged = file.stage([*ids, "variant", "value", *dimensions], scale=scale)
        by_variant, rejected, rejects = _collect(staged, ids, dimensions)
    return Samples(
        staged.source, metric, units[0].unit if units else "", by_variant, rejected, rejects, notes
    )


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


def _collect(
    staged: Staged, ids: Sequence[str], dimensions: Sequence[str]
) -> tuple[dict[str, Sample], int, list[Reject]]:
    """Each variant's sample, and the number and the first of the rejected rows."""
    users = _labelled(staged, ids, lambda checker: checker.users()[2])
    variants = _labelled(staged, ["variant"], _variants)
    values = staged.values()
    sound = np.abs(values) <= fields.MAX_VALUE
    for column in (users, variants):
        sound &= np.array([bool(name) for name in column.names], bool)[column.codes]
    rejects = _settle(staged, sound, values)
    if not sound.any():
        cause = f"line {rejects[0].line:,}: {rejects[0].reason}" if rejects else "there is only a header"
        raise InputError(f"{staged.source} has no row that can be compared ({cause}).")
    users, variants, values = _kept(users, sound), _kept(variants, sound), values[sound]
    if len(variants.names) > MAX_VARIANTS:
        raise InputError(
            f"{staged.source} has {len(variants.names):,} variants, and the limit is {MAX_VARIANTS}. "
            "Name the right column with --variant NAME."
        )
    _require_one_variant_each(staged.source, users.codes, variants.codes, users.names, variants.names)
    # An unreadable dimension is a missing one, and its row still counts.
    labelled = {
        name: _kept(
            _labelled(
                staged, [name], partial(RowChecker.column, field=name, rule=fields.dimension_rule(name))
            ),
            sound,
        )
        for name in dimensions
    }
    arms = {name: variants.codes == variants.names.index(name) for name in sorted(variants.names)}
    by_variant = {
        name: Sample(users.codes[arm], values[arm], dimensions=cells.take(labelled, arm))
        for name, arm in arms.items()
    }
    return by_variant, staged.size - len(values), rejects


def _variants(checker: RowChecker) -> Column:
    return checker.require("variant", checker.column("variant", fields.VARIANT))


def _labelled(staged: Staged, names: Sequence[str], read: Callable[[RowChecker], Column]) -> Dimension:
    """What the rules make of some fields, or "" where they fail. Each different cell is read only once."""
    parts, numbers = staged.distinct(names)
    known: dict[str, int] = defaultdict(count().__next__)
    codes: list[int] = []
    for rows in parts:
        labels = read(checker := RowChecker(rows))
        codes += (known["" if at in checker.faults else label or ""] for at, label in enumerate(labels))
    return Dimension(list(known), np.array(codes, np.int64)[numbers])


def _settle(staged: Staged, sound: NDArray[np.bool_], values: NDArray[np.float64]) -> list[Reject]:
    """Put the rows that are not plainly `sound` to the rules. Mark those that pass, and list others."""
    doubtful = ~sound
    places, rejects = iter(np.flatnonzero(doubtful).tolist()), list[Reject]()
    for rows in staged.rows(doubtful):
        checker = RowChecker(rows)
        user_ids, anonymous_ids, _ = checker.users()
        _variants(checker)
        for at, value in enumerate(checker.column("value", fields.VALUE)):
            place = next(places)
            if at not in checker.faults:
                sound[place], values[place] = True, value
        if len(rejects) < LISTED_REJECTS:
            rejects += checker.rejects(user_ids, anonymous_ids)
    return rejects[:LISTED_REJECTS]


def _kept(column: Dimension, rows: NDArray[np.bool_]) -> Dimension:
    """These rows, with their names numbered as they first appear, so that a seed gives the same draws."""
    codes = column.codes[rows]
    first = np.full(len(column.names), len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    order = np.argsort(first)
    names = [column.names[at] for at in order[: np.count_nonzero(first < len(codes))].tolist()]
    return Dimension(names, np.argsort(order)[codes])


def _require_one_variant_each(
    source: str,
    users: NDArray[np.int64],
    variants: NDArray[np.int64],
    ids: Sequence[str],
    names: Sequence[str],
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
