"""Which of a file's columns holds each field, dimension and metric."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from quantab_platform.domain.text import printable, shell_word, suggestion
from quantab_platform.errors import InputError
from quantab_platform.ingest.files import nested
from quantab_platform.ingest.files.options import ReadOptions
from quantab_platform.ingest.files.units import is_unit, named_unit, split_label
from quantab_platform.ingest.metric_names import KnownMetrics
from quantab_platform.ingest.numberless import PAGE_METRICS, may_hold_value

Role = Literal["id", "variant", "value", "time", "other"]
Positions = Mapping[str, Sequence[int]]

# Tried in turn, when the file has no column of the field's own name.
_ALIASES = {
    "user_id": ("user",),
    "experiment": ("experiment_key", "experiment_id"),
    "variant": ("variant_id", "variation", "variation_id"),
    "metric": ("metric_name",),
    "value": ("metric_value",),
    "timestamp": ("datetime", "ts", "date", "time"),
}
_ROLES: dict[str, Role] = {
    "timestamp": "time",
    "value": "value",
    "variant": "variant",
    **dict.fromkeys(("user_id", "anonymous_id", "event_id", "metric", "experiment"), "id"),
}
_STAND_INS = {
    "metric": "--metric NAME",
    "experiment": "--experiment KEY",
    "timestamp": "--timestamp 2026-03-04T09:30:00Z",
}
ROW_PER_USER = ", or add --row-per-user if no user has more than one row"
# What the web-vitals library gives as the `id` of a measurement, and the keys that it puts beside it.
_VITALS_ID = re.compile(r"v\d+-\d+(-\d+)?")
_VITALS_KEYS = {"delta", "navigationtype"}
# What the columns that name rows are usually called.
NAMING = {
    "experiment": re.compile("exp|test|flag|feature|campaign|key|name"),
    "metric": re.compile("metric|measure|vital|kpi|^(event|entry)?(name|type|kind|key)?$"),
}
_ROWS_TO_A_UNIT = 20
_NESTED_COLUMNS = 200
_LISTED_COLUMNS = 20


def plain(name: str) -> str:
    """A column's name without case, spacing or unit: `User ID` is `user_id`, and `Value (ms)` is `value`."""
    return "".join(filter(str.isalnum, split_label(name[:200].strip())[0].casefold())) or name


def _leaf(name: str) -> str:
    return plain(name.rpartition(".")[2])


class Wanted:
    """The columns worth reading: those that may hold one of the fields, dimensions or known metrics."""

    def __init__(
        self,
        options: ReadOptions,
        fields: Iterable[str],
        dimensions: Iterable[str] = (),
        known: KnownMetrics | None = None,
    ) -> None:
        self.options, self.known = options, known or KnownMetrics()
        self.spellings = {name: self._spellings(name) for name in (*fields, *dimensions)}
        usual = (*self.known.defined, *PAGE_METRICS)
        self._metric_names = set(map(plain, (*options.metrics, *usual)))
        named = list(map(self.spelt, options.metrics or usual))
        # Of two metrics that one column could name, the earlier is taken.
        self.metrics = {plain(name): name for name in reversed(named)} if "value" in self.spellings else {}
        self._names = {plain(name) for names in self.spellings.values() for name in names} | set(self.metrics)
        self._roles: dict[str, Role] = dict.fromkeys(self.metrics, "value")
        for field, role in _ROLES.items():
            self._roles |= dict.fromkeys(map(plain, self.spellings.get(field, ())), role)
        for name in options.columns.keys() - self.spellings.keys():
            raise InputError(
                f"--column cannot map {name!r} here.{suggestion(name, self.spellings)} "
                f"It maps: {', '.join(self.spellings)}. Put our name first, as in --column user_id=visitor."
            )

    def _spellings(self, name: str) -> tuple[str, ...]:
        if name in self.options.columns:
            return (self.options.columns[name],)
        is_given = name == "timestamp" and self.options.timestamp is not None
        return (name,) if is_given else (name, *_ALIASES.get(name, ()))

    def __contains__(self, column: str) -> bool:
        return plain(column) in self._names

    def is_metric(self, name: str) -> bool:
        return plain(name) in self._metric_names

    def spelt(self, metric: str) -> str:
        return self.known.spelt(metric, self.options.metrics)

    def names_rows(self, field: str, column: str, texts: Mapping[str, int]) -> bool:
        """Whether a column with these counts of texts names each row's metric, or its experiment."""
        given, leaf = stand_ins(self.options).get(field), _leaf(column)
        holds_given = given is not None and given.casefold() in map(str.casefold, texts)
        if field == "experiment":
            # An experiment is often named after a page or a step, which other columns hold.
            return holds_given and bool(NAMING[field].search(leaf))
        if "value" not in self.spellings:
            return False
        metrics = sum(count for text, count in texts.items() if self.is_metric(text))
        return (
            holds_given or 2 * metrics > sum(texts.values()) or bool(metrics and NAMING[field].search(leaf))
        )

    def may_name_rows(self, field: str, column: str, top: Sequence[object]) -> bool:
        """Whether `names_rows` could hold once all of a column is read, given its top cells."""
        if not ("value" in self.spellings if field == "metric" else self.options.experiment):
            return False
        cells = [cell for cell in top if cell not in (None, "")]
        if not all(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in cells):
            return False
        # Ids, times and addresses seldom repeat, and reading them all would only slow a load.
        repeats = 2 * len(set(cells)) < len(cells)
        return bool(NAMING[field].search(_leaf(column))) or (field == "metric" and repeats)

    def role(self, column: str) -> Role:
        return self._roles.get(plain(column), "other")

    def score(self, row: Sequence[str]) -> int:
        """How much a row looks like the header."""
        return len(self._names.intersection(map(plain, row)))


@dataclass(frozen=True)
class Layout:
    """Where each field lies in a header. It has several positions when JSON rows spell its key differently.

    `metrics` is filled for a wide file, which has a column for each metric and none named `value`.
    `time_of_day` goes with a `timestamp` that holds only the date. A field is among both `fields` and
    `constants` when an option gives it, and a column of another name seems to hold it too.

    `units` has the unit that a column's name states: under its metric, or under None for `value`.
    With `has_units_row`, the first row states them instead. `unit_column` states one for each row.
    `zone` is what the name of the times' column has in brackets. `navigation` says how a page was reached.
    """

    fields: Positions
    constants: Mapping[str, str]
    metrics: Positions
    time_of_day: Sequence[int]
    units: Mapping[str | None, str]
    has_units_row: bool
    unit_column: Sequence[int]
    zone: str
    navigation: Sequence[int]
    row_per_user: bool
    notes: Sequence[str]

    def __contains__(self, field: str) -> bool:
        return (
            field in self.fields
            or field in self.constants
            or (self.row_per_user and field == "user_id")
            or (bool(self.metrics) and field in ("metric", "value"))
        )

    def missing(self, fields: Iterable[str]) -> list[str]:
        """Those of the fields that it lacks. An anonymous id does for a user's."""
        absent = [field for field in fields if field not in self]
        return [field for field in absent if field != "user_id" or "anonymous_id" not in self]

    @property
    def used(self) -> list[int]:
        aids = (self.time_of_day, self.unit_column, self.navigation)
        groups = (*self.fields.values(), *self.metrics.values(), *aids)
        return sorted({position for group in groups for position in group})


def stand_ins(options: ReadOptions) -> dict[str, str]:
    metric = options.metrics[0] if options.metrics else None
    given = {"metric": metric, "experiment": options.experiment, "timestamp": options.timestamp}
    return {field: text for field, text in given.items() if text is not None}


def listed(columns: Iterable[str]) -> str:
    names = [printable(name[:60]) for name in columns if name]
    more = len(names) - _LISTED_COLUMNS
    return ", ".join(names[:_LISTED_COLUMNS]) + (f" and {more:,} more" if more > 0 else "")


class Header:
    """A file's column names, with its `top` rows. With `merges`, names spelt differently are one column.

    The file's own `width` columns are followed by the nested cells of any that `--column` reaches into.
    `paths` has the position of each one's parent, and the path within that. `durations` are the columns of
    that type, which their reader gives in ms.
    """

    def __init__(
        self,
        source: str,
        names: Sequence[str],
        top: Sequence[Sequence[object]],
        wanted: Wanted,
        *,
        merges: bool = False,
    ) -> None:
        self.source, self.merges, self.width = source, merges, len(names)
        self._top, self._wanted = top, wanted
        self.names = [name.strip() for name in names]
        self.paths: dict[int, tuple[int, str]] = {}
        self.durations: Collection[int] = ()
        for name in wanted.options.columns.values():
            parents = [at for at in range(self.width) if name.startswith(f"{self.names[at]}.")]
            if parents and name not in self.names:
                self._unnest(parents[0], name)
        self._plain = list(map(plain, self.names))
        self._parents = sorted({parent for parent, _ in self.paths.values()})

    def _unnest(self, parent: int, named: str) -> None:
        """Add a nested cell as a column, and those beside it, which may be its metric or its id."""
        for name in [named, *self._inner_names([parent])[:_NESTED_COLUMNS]]:
            if name not in self.names:
                self.paths[len(self.names)] = parent, name[len(self.names[parent]) + 1 :]
                self.names.append(name)

    def cells(self, rows: Iterable[Sequence[object]], at: int) -> list[object]:
        """A column of rows that are at least as wide as the file's header."""
        if at in self.paths:
            parent, path = self.paths[at]
            return [nested.inside(row[parent], path) for row in rows]
        return [row[at] for row in rows]

    def layout(self) -> Layout:
        options, fields = self._wanted.options, self._named_fields()
        is_date = "timestamp" in fields and self._plain[fields["timestamp"][0]] == "date"
        time_of_day = self._find("time", fields.values()) if is_date else []
        is_wide = "value" not in fields and "metric" not in fields
        metrics = self._metrics([*fields.values(), time_of_day]) if is_wide else {}
        taken = set(chain(time_of_day, *fields.values(), *metrics.values()))
        telltales = list(self.telltales())
        # This column may be a dimension as well.
        navigation = [at for field, at in telltales if field == "navigation"]
        taken.update(navigation)
        for field, at in telltales:
            if at not in taken and not self._is_settled(field, fields, metrics):
                fields[field] = [at]
                taken.add(at)
        unit_column = fields.pop("row unit", [])
        own = [field for field, (at, *_) in fields.items() if self._plain[at] == plain(field)]
        constants = {
            field: self._wanted.spelt(text) if field == "metric" else text
            for field, text in stand_ins(options).items()
            if field in self._wanted.spellings and field not in (*own, *options.columns)
        }
        if metrics:
            constants.pop("metric", None)
        elif len(options.metrics) > 1:
            raise InputError(
                f"Several --metric options name the columns of a wide file, but {self.source} has a column "
                "for metric or value, or none of those names. Give --metric once at most. " + self.described()
            )
        notes = [
            self._read_from(field, at)
            for field, (at, *_) in fields.items()
            if field not in (*own, *options.columns, *constants)
        ]
        valued: dict[str | None, int] = {metric: at for metric, (at, *_) in metrics.items()}
        valued |= {None: fields["value"][0]} if "value" in fields else {}
        under_header = self._units_row(valued)
        timed = {metric: "ms" for metric, at in valued.items() if at in self.durations}
        has_ids = "user_id" in fields or "anonymous_id" in fields
        if options.row_per_user and has_ids:
            notes.append("--row-per-user was not used: the file has a column of ids.")
        return Layout(
            fields=fields,
            constants=constants,
            metrics=metrics,
            time_of_day=time_of_day,
            units=self._named_units(valued) | under_header | timed,
            has_units_row=bool(under_header),
            unit_column=[] if timed else unit_column,
            zone=self._zone([*time_of_day, *fields.get("timestamp", ())]),
            navigation=navigation,
            row_per_user=options.row_per_user and not has_ids,
            notes=notes,
        )

    def telltales(self) -> Iterator[tuple[str, int]]:
        """Columns that show what they hold without being named for a field: what that is, and where."""
        wanted = self._wanted
        leaves = list(map(_leaf, self.names))
        has_vitals = "name" in leaves and not _VITALS_KEYS.isdisjoint(leaves)
        for at, name in enumerate(leaves):
            cells = [cell for cell in self.cells(self._top, at) if cell not in (None, "")]
            texts = [cell.strip() for cell in cells if isinstance(cell, str)]
            yield from (
                (field, at) for field in NAMING if wanted.names_rows(field, self.names[at], Counter(texts))
            )
            if "value" not in wanted.spellings:
                continue
            if (name == "id" and has_vitals) or (
                name.endswith("id") and _mostly(_VITALS_ID.fullmatch, texts)
            ):
                yield "event_id", at
            # The top rows may all be of a metric without a unit. Ids of randomized units seldom repeat so.
            is_uniform = len(texts) == len(cells) and len(set(texts)) <= len(texts) // _ROWS_TO_A_UNIT
            if name in ("unit", "units") and (is_uniform or any(map(is_unit, texts))):
                yield "row unit", at
            if name == "navigationtype":
                yield "navigation", at

    def suspects(self) -> Iterator[tuple[str, int]]:
        """Columns that may turn out, below the top rows, to name each row's metric or experiment."""
        for field in (field for field in NAMING if plain(field) not in self._plain):
            for at, name in enumerate(self.names):
                if self._wanted.may_name_rows(field, name, self.cells(self._top, at)):
                    yield field, at

    def open_suspects(self, layout: Layout) -> list[tuple[str, int]]:
        """The `suspects` that the layout leaves unread, for the fields that it has no column for."""
        taken = {*layout.used, *self._parents}
        return [
            (field, at)
            for field, at in self.suspects()
            if at not in taken and not self._is_settled(field, layout.fields, layout.metrics)
        ]

    def with_column(self, layout: Layout, field: str, at: int) -> Layout:
        notes = [] if field in layout.constants else [self._read_from(field, at)]
        return replace(layout, fields={**layout.fields, field: [at]}, notes=[*layout.notes, *notes])

    def _is_settled(self, field: str, fields: Positions, metrics: Positions) -> bool:
        """Whether a field needs no column. Values under a metric's own name are all of that metric."""
        is_named = (
            self._wanted.is_metric(self.names[fields["value"][0]]) if "value" in fields else bool(metrics)
        )
        return field in fields or (field == "metric" and is_named)

    def _read_from(self, field: str, at: int) -> str:
        return f"Read {field} from the column {printable(self.names[at])}."

    def _named_fields(self) -> dict[str, list[int]]:
        fields = {field: self._mapped(field, name) for field, name in self._wanted.options.columns.items()}
        for field, spellings in self._wanted.spellings.items():
            # Beside an anonymous id, `user` is as likely a person's name.
            tried = (
                spellings[:1] if field == "user_id" and plain("anonymous_id") in self._plain else spellings
            )
            for spelling in () if field in fields else tried:
                if found := self._find(spelling, [*fields.values(), self._parents]):
                    fields[field] = found
                    break
        return fields

    def _named_units(self, valued: Mapping[str | None, int]) -> dict[str | None, str]:
        # The option may add the unit that the file leaves out, as in value="taken (s)".
        given = named_unit(self._wanted.options.columns.get("value", ""))
        return {
            metric: unit for metric, at in valued.items() if (unit := named_unit(self.names[at]) or given)
        }

    def _units_row(self, valued: Mapping[str | None, int]) -> dict[str | None, str]:
        """The units in a row under the header that has no numbers."""
        first = self._top[:1]
        if any(mark.isdigit() for row in first for mark in str(row)):
            return {}
        cells = {
            metric: str(cell).strip("()[] ")
            for metric, at in valued.items()
            for cell in self.cells(first, at)
        }
        return {metric: text for metric, text in cells.items() if is_unit(text)}

    def _zone(self, positions: Sequence[int]) -> str:
        return next(filter(None, (split_label(self.names[at][:200])[1] for at in positions)), "")

    def require(self, layout: Layout, fields: Iterable[str], hints: Mapping[str, str] | None = None) -> None:
        """Fail, naming every option that is needed, unless the layout has the fields."""
        missing = layout.missing(fields)
        if not missing:
            return
        cures = [(hints or {}).get(field) or self._cure(field) for field in missing]
        if hints is None and {"metric", "value"} <= set(missing):
            cures.append("if each metric has its own column, name them as in --metric lcp --metric inp")
        raise InputError(
            f"{self.source} has no column for {', '.join(missing)}. {self.described()}\n"
            + "\n".join(f"  {cure}" for cure in cures)
        )

    def ignored(self, layout: Layout) -> list[str]:
        used = {*layout.used, *self._parents}
        return [name for position, name in enumerate(self.names) if name and position not in used]

    def may_hide_value(self, layout: Layout) -> bool:
        """Whether a column that the layout leaves out could be the value."""
        unused = {at for at in range(self.width) if self.names[at]}.difference(layout.used)
        return any(may_hold_value(self.cells(self._top, at)) for at in unused)

    def described(self) -> str:
        inner = listed(self._inner_names(range(self.width)))
        names = listed(self.names[: self.width]) or "nothing"
        return f"Its header reads: {names}." + (f" Nested in those: {inner}." if inner else "")

    def lacks(self, field: str, name: str) -> InputError:
        names = [*self.names[: self.width], *self._inner_names(range(self.width))]
        return InputError(
            f"{self.source} has no column {shell_word(name)} to read {field} from."
            f"{suggestion(name, names)} {self.described()}"
        )

    def _inner_names(self, parents: Iterable[int]) -> list[str]:
        found = (nested.paths(self.names[at], row[at]) for at in parents for row in self._top)
        return list(dict.fromkeys(chain.from_iterable(found)))

    def _cure(self, field: str) -> str:
        stand_in = f", or give one for every row with {_STAND_INS[field]}" if field in _STAND_INS else ""
        if field == "user_id" and "value" in self._wanted.spellings:
            stand_in = ROW_PER_USER
        return f"{field}: name its column with --column {field}=NAME{stand_in}"

    def _mapped(self, field: str, name: str) -> list[int]:
        if found := self._find(name, ()):
            return found
        raise self.lacks(field, name)

    def _metrics(self, taken: Collection[Sequence[int]]) -> dict[str, list[int]]:
        wanted = self._wanted
        found = {
            name: columns for name in sorted(wanted.metrics.values()) if (columns := self._find(name, taken))
        }
        for name in wanted.options.metrics if found else ():
            self._mapped("a metric", name)
        return found

    def _find(self, name: str, taken: Collection[Sequence[int]]) -> list[int]:
        key = plain(name)
        alike = [
            at for at, other in enumerate(self._plain) if other == key and not any(at in t for t in taken)
        ]
        exact = [at for at in alike if self.names[at] == name]
        if self.merges and name not in (self.names[at] for at in self.paths):
            spelt = [at for at in alike if at not in exact and not split_label(self.names[at][:200])[1]]
            if exact or spelt:
                return exact + spelt
        if len(exact or alike) > 1:
            raise InputError(
                f"{self.source} has more than one column for {printable(name)}: "
                f"{listed(self.names[at] for at in exact or alike)}. "
                "Rename or remove the others, or pick one by its exact name with --column."
            )
        return exact or alike


def _mostly(test: Callable[[str], object], texts: Sequence[str]) -> bool:
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)
