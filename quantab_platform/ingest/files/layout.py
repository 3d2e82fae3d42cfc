"""Which of a file's columns holds each field, dimension and metric."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from quantab_platform.domain.text import printable, shell_word, suggestion
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.options import ReadOptions

Role = Literal["id", "value", "other"]

# Tried in turn, when the file has no column of the field's own name.
_ALIASES = {
    "user_id": ("user",),
    "experiment": ("experiment_key", "experiment_id"),
    "variant": ("variant_id", "variation", "variation_id"),
    "metric": ("metric_name",),
    "value": ("metric_value",),
    "timestamp": ("datetime", "ts", "date", "time"),
}
_IDS = ("user_id", "anonymous_id", "event_id", "metric", "experiment", "variant")
_COMMON_METRICS = ("page_load", "lcp", "inp", "cls", "fcp", "ttfb")
_STAND_INS = {
    "metric": "--metric NAME",
    "experiment": "--experiment KEY",
    "timestamp": "--timestamp 2026-03-04T09:30:00Z",
}
_UNIT = re.compile(r"(?<=\w)\s*(\([^()]*\)|\[[^\[\]]*\])\s*$")
_LISTED_COLUMNS = 20


def plain(name: str) -> str:
    """A column's name without case, spacing or unit: `User ID` is `user_id`, and `Value (ms)` is `value`."""
    return "".join(filter(str.isalnum, _UNIT.sub("", name[:200].strip()).casefold())) or name


class Wanted:
    """The columns worth reading: those that may hold one of the fields, dimensions or known metrics."""

    def __init__(
        self,
        options: ReadOptions,
        fields: Iterable[str],
        dimensions: Iterable[str] = (),
        metrics: Iterable[str] = (),
    ) -> None:
        self.options = options
        self.spellings = {name: self._spellings(name) for name in (*fields, *dimensions)}
        known = options.metrics or (*metrics, *_COMMON_METRICS)
        # Of two metrics that one column could name, the earlier is taken.
        self.metrics = {plain(name): name for name in reversed(known)} if "value" in self.spellings else {}
        self._names = {plain(name) for names in self.spellings.values() for name in names} | set(self.metrics)
        self._ids = {plain(name) for field in _IDS for name in self.spellings.get(field, ())}
        self._values = {*map(plain, self.spellings.get("value", ())), *self.metrics}
        for name in options.columns.keys() - self.spellings.keys():
            raise InputError(
                f"--column cannot map {name!r} here.{suggestion(name, self.spellings)} "
                f"It maps: {', '.join(self.spellings)}. Put our name first, as in --column user_id=visitor."
            )

    def _spellings(self, name: str) -> tuple[str, ...]:
        if name in self.options.columns:
            return (self.options.columns[name],)
        return (name,) if name in stand_ins(self.options) else (name, *_ALIASES.get(name, ()))

    def __contains__(self, column: str) -> bool:
        return plain(column) in self._names

    def role(self, column: str) -> Role:
        name = plain(column)
        return "id" if name in self._ids else "value" if name in self._values else "other"

    def score(self, row: Sequence[str]) -> int:
        """How much a row looks like the header."""
        return len(self._names.intersection(map(plain, row)))


@dataclass(frozen=True)
class Layout:
    """Where each field lies in a header. It has several positions when JSON rows spell its key differently.

    `metrics` is filled for a wide file, which has a column for each metric and none named `value`.
    `time_of_day` goes with a `timestamp` that holds only the date.
    """

    fields: Mapping[str, Sequence[int]]
    constants: Mapping[str, str]
    metrics: Mapping[str, Sequence[int]]
    time_of_day: Sequence[int]
    notes: Sequence[str]

    def __contains__(self, field: str) -> bool:
        return (
            field in self.fields
            or field in self.constants
            or (bool(self.metrics) and field in ("metric", "value"))
        )

    @property
    def used(self) -> list[int]:
        groups = (*self.fields.values(), *self.metrics.values(), self.time_of_day)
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
    """A file's column names. With `merges`, names that differ only in spelling are one column."""

    def __init__(self, source: str, names: Sequence[str], *, merges: bool = False) -> None:
        self.source = source
        self.names = [name.strip() for name in names]
        self._plain = list(map(plain, self.names))
        self.merges = merges

    def layout(self, wanted: Wanted) -> Layout:
        options = wanted.options
        fields = {field: self._mapped(field, name) for field, name in options.columns.items()}
        for field, spellings in wanted.spellings.items():
            # Beside an anonymous id, `user` is as likely a person's name.
            tried = (
                spellings[:1] if field == "user_id" and plain("anonymous_id") in self._plain else spellings
            )
            for spelling in () if field in fields else tried:
                if found := self._find(spelling, fields.values()):
                    fields[field] = found
                    break
        is_date = "timestamp" in fields and self._plain[fields["timestamp"][0]] == "date"
        time_of_day = self._find("time", fields.values()) if is_date else []
        is_wide = "value" not in fields and "metric" not in fields
        metrics = self._metrics(wanted, [*fields.values(), time_of_day]) if is_wide else {}
        given = {field: text for field, text in stand_ins(options).items() if field in wanted.spellings}
        constants = {field: text for field, text in given.items() if field not in fields}
        if metrics:
            constants.pop("metric", None)
        elif len(options.metrics) > 1:
            raise InputError(
                f"Several --metric options name the columns of a wide file, but {self.source} has a column "
                "for metric or value, or none of those names. Give --metric once at most. " + self.described()
            )
        notes = [f"--{field} was not used: the file has that column." for field in given if field in fields]
        notes += [
            f"Read {field} from the column {printable(self.names[at])}."
            for field, (at, *_) in fields.items()
            if field not in options.columns and self._plain[at] != plain(field)
        ]
        return Layout(fields, constants, metrics, time_of_day, notes)

    def require(self, layout: Layout, fields: Iterable[str], hints: Mapping[str, str] | None = None) -> None:
        """Fail, naming every option that is needed, unless the layout has the fields."""
        missing = [field for field in fields if field not in layout]
        if "anonymous_id" in layout and "user_id" in missing:
            missing.remove("user_id")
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
        used = set(layout.used)
        return [name for position, name in enumerate(self.names) if name and position not in used]

    def described(self) -> str:
        return f"Its header reads: {listed(self.names) or 'nothing'}."

    def _cure(self, field: str) -> str:
        stand_in = f", or give one for every row with {_STAND_INS[field]}" if field in _STAND_INS else ""
        return f"{field}: name its column with --column {field}=NAME{stand_in}"

    def _mapped(self, field: str, name: str) -> list[int]:
        if found := self._find(name, ()):
            return found
        raise InputError(
            f"{self.source} has no column {shell_word(name)} to read {field} from."
            f"{suggestion(name, self.names)} {self.described()}"
        )

    def _metrics(self, wanted: Wanted, taken: Collection[Sequence[int]]) -> dict[str, list[int]]:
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
        if self.merges:
            spelt = [at for at in alike if at not in exact and not _UNIT.search(self.names[at])]
            if exact or spelt:
                return exact + spelt
        if len(exact or alike) > 1:
            raise InputError(
                f"{self.source} has more than one column for {printable(name)}: "
                f"{listed(self.names[at] for at in exact or alike)}. "
                "Rename or remove the others, or pick one by its exact name with --column."
            )
        return exact or alike
