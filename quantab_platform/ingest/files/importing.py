"""One file into the store: staged and sorted, then committed in short chunks that a rerun takes up."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from quantab_platform.domain.batch import Kind, Reject
from quantab_platform.domain.codec import Document
from quantab_platform.domain.settings import DEFAULT_DIMENSIONS, MAX_DIMENSIONS
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import to_us
from quantab_platform.errors import InputError
from quantab_platform.ingest import numberless
from quantab_platform.ingest.files.layout import Layout, Wanted, listed, stand_ins
from quantab_platform.ingest.files.options import ReadOptions
from quantab_platform.ingest.files.staging import Input, OpenFile, Staged
from quantab_platform.ingest.files.units import scale_sql
from quantab_platform.ingest.files.workspace import Workspace, literal
from quantab_platform.ingest.metric_names import KnownMetrics
from quantab_platform.ingest.numberless import NO_VALUE, StreamUses
from quantab_platform.ingest.validator import FIELDS, Checked, Validator
from quantab_platform.ingest.writing import RowCounts, save
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.imports import imports

# Called with the rows done and the rows in all, which are not known while a file is being read.
Progress = Callable[[int, int | None], object]

SHOWN_REJECTS = 5
_NAME_THE_VALUE = "value: name its column with --column value=NAME"
_REQUIRED = {
    "events": ("user_id", "metric", "value", "timestamp"),
    "exposures": ("user_id", "experiment", "variant", "timestamp"),
}


@dataclass(frozen=True, kw_only=True)
class FileReport(Document):
    """What became of one file. `counts` include the `resumed` rows that an interrupted run had stored."""

    json_names = dict.fromkeys(("kind", "import_id", "counts"))

    source: str
    kind: Kind
    import_id: int
    counts: RowCounts
    resumed: int
    ignored_columns: Sequence[str]
    first_rejects: Sequence[Reject]
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return {"source": self.source, "import": self.import_id, **self.counts.to_dict(), **super().to_dict()}


def _earliest(rejects: Sequence[Reject]) -> list[Reject]:
    return sorted(rejects, key=lambda reject: reject.line)[:SHOWN_REJECTS]


class FileImport:
    """One file's load. Constructing it reads and sorts the whole file; only `run` changes the store."""

    def __init__(
        self, store: Store, space: Workspace, kind: Kind, given: Input, options: ReadOptions
    ) -> None:
        self._store, self._options = store, options
        self._kind: Kind = kind
        self._dimensions, known, self._uses = (
            _known(store, options) if kind == "events" else ((), KnownMetrics(), StreamUses())
        )
        self._file = OpenFile.open(space, given, Wanted(options, FIELDS[kind], self._dimensions, known))
        self._layout = self._find_layout()
        self._valueless = 0
        self._scale: str | None = None
        self._staged = self._stage() if self._layout.used else None
        self._rows = self._staged.size if self._staged else 0

    def _find_layout(self) -> Layout:
        header = self._file.table.header
        layout = header.layout()
        if self._file.is_empty_list():
            return layout
        # Whether the events need a value is known only once their metrics are.
        required = _REQUIRED[self._kind]
        if set(layout.missing(required)) - {"value"}:
            hints = {"value": f"{_NAME_THE_VALUE}, unless the events have no number"}
            header.require(layout, required, hints if "metric" in layout else None)
        if ("variant" in layout) == ("experiment" in layout):
            return layout
        if "experiment" in layout.constants:
            header.require(layout, ["variant"])
        hint = ["No exposures were recorded: add --experiment KEY to record each row's variant."]
        return replace(
            layout,
            fields={name: at for name, at in layout.fields.items() if name not in ("variant", "experiment")},
            notes=[*layout.notes, *(hint if "variant" in layout else ())],
        )

    def _stage(self) -> Staged:
        """Sort the rows as the store's key is, which also puts equal rows side by side to be numbered."""
        layout = self._layout = self._file.load(self._layout)
        for field in layout.constants.keys() & layout.fields.keys():
            self._rename_all(field)
        if self._kind == "events" and "value" not in layout:
            self._admit_numberless()
        self._scale = scale_sql(
            self._file.source.name, self._file.units(layout), self._file.wanted.known.unit
        )
        fields = [field for field in self._file.wanted.spellings if field in layout]
        user = f"coalesce({', '.join(field for field in ('user_id', 'anonymous_id') if field in layout)})"
        if self._kind == "exposures":
            return self._file.stage(fields, "experiment", user, "time_us")
        # Under a user id that stands for nobody, it is the anonymous id that makes rows equal.
        by_value = ["number"] if "value" in layout else []
        by_value += ["anonymous_id"] if "user_id" in layout and "anonymous_id" in layout else []
        if "event_id" not in layout:
            return self._file.stage(fields, "metric", user, "time_us", *by_value, scale=self._scale)
        unnamed = self._file.space.rows("SELECT 1 FROM cells WHERE event_id IS NULL LIMIT 1")
        # Rows that share an id and a time must stay in the file's order, whatever their values.
        by_value = [f"CASE WHEN event_id IS NULL THEN {key} END" for key in by_value if unnamed]
        return self._file.stage(fields, "metric", user, "event_id", "time_us", *by_value, scale=self._scale)

    def _admit_numberless(self) -> None:
        """Find the metrics that can do without a column of values, and refuse the file if there is none."""
        header, uses, names = self._file.table.header, self._uses, self._file.names("metric")
        undeclared = [name for name in names if not (uses.is_measured(name) or uses.is_counted(name))]
        presumed = set() if header.may_hide_value(self._layout) else set(undeclared)
        if presumed and self._store.revision() is not None:
            with self._store.read() as connection:
                presumed = {name for name in presumed if not numberless.has_numbers(connection, name)}
        self._uses = replace(uses, counted=uses.counted | presumed)
        if names and not any(map(self._uses.is_counted, names)):
            otherwise = "".join(f"; or, {numberless.advice(name)}" for name in undeclared[:1])
            header.require(self._layout, ["value"], {"value": _NAME_THE_VALUE + otherwise})

    def _rename_all(self, field: str) -> None:
        """Give every row the option's metric or experiment, unless a column shows that there are several."""
        file, given = self._file, self._layout.constants[field]
        names = file.names(field)
        if len({name.casefold() for name in names}) > 1:
            column = file.table.header.names[self._layout.fields[field][0]]
            raise InputError(
                f"{file.source.name} has more than one {field} in its column {listed([column])}: "
                f"{listed(names)}. --{field} would store them all as {given}. "
                f"Give --column {shell_word(f'{field}={column}')} in its place."
                + (" If the column is a dimension, add --dimension NAME." if field == "metric" else "")
            )
        file.space.run(f"UPDATE cells SET {field} = {literal(given)}")

    def run(self, progress: Progress) -> FileReport:
        source, now_us = self._file.source, to_us(self._store.now())
        first_us, last_us = self._staged.span(now_us) if self._staged else (None, None)
        fingerprint = self._fingerprint()
        with self._store.write(create=True) as commit:
            record = imports.begin(
                commit, self._kind, source.name, fingerprint, first_us=first_us, last_us=last_us
            )
        resumed = record.position if record.state == "running" else 0
        counts = RowCounts(**record.counts) if resumed else RowCounts()
        first_rejects: list[Reject] = []
        # Rows before the resumed position are checked again, since equal rows are numbered in order.
        chunks = self._checked(now_us)
        with ThreadPoolExecutor(1, "quantab-ingest") as helper:
            upcoming = helper.submit(next, chunks, None)
            while chunk := upcoming.result():
                position, checked = chunk
                first_rejects = _earliest([*first_rejects, *checked.rejects])
                with ExitStack() as transaction:
                    if position > resumed:
                        commit = transaction.enter_context(self._store.write())
                        counts += save(commit, [checked], record.id)[0]
                        imports.progress(commit, record.id, position, counts.to_dict())
                    # The next chunk is prepared while this one goes to disk. Any sooner, the two threads
                    # would only take the GIL from each other.
                    upcoming = helper.submit(next, chunks, None)
                progress(position, self._rows)
        with self._store.write() as commit:
            imports.finish(commit, record.id)
        return FileReport(
            source=source.name,
            kind=self._kind,
            import_id=record.id,
            counts=counts,
            resumed=resumed,
            ignored_columns=self._file.table.header.ignored(self._layout),
            first_rejects=first_rejects,
            notes=self._notes(),
        )

    def _checked(self, now_us: int) -> Iterator[tuple[int, Checked]]:
        salt = f":{self._file.source.digest[:16]}" if "timestamp" in self._layout.constants else ""
        # In a wide file, an empty cell says that there was no event.
        uses = None if self._layout.metrics else self._uses
        validator = Validator(self._kind, now_us=now_us, dimensions=self._dimensions, uses=uses, salt=salt)
        position = 0
        for rows in self._staged.rows() if self._staged else ():
            checked = validator.check(rows)
            position += len(rows.lines)
            yield position, self._without_gaps(checked) if self._layout.metrics else checked

    def _without_gaps(self, checked: Checked) -> Checked:
        """Thin out a wide file's rejects: an empty cell is no fault, and a faulty row is rejected once."""
        faults = [reject for reject in checked.rejects if reject.reason != NO_VALUE]
        self._valueless += len(checked.rejects) - len(faults)
        return replace(
            checked, rejects=list({(reject.line, reject.reason): reject for reject in faults}.values())
        )

    def _fingerprint(self) -> str:
        """The content, and everything that decides which rows are staged in which order."""
        layout, options = self._layout, self._options
        settings = [options.date_order, options.decimal, options.encoding, options.sheet]
        settings += [self._scale] if self._scale else []
        settings += map(str, layout.navigation)
        # A metric that now sorts sooner would lie among the rows that an interrupted load got through.
        settings += [new for old, new in self._file.respelt.items() if new < old]
        parts = [self._file.source.digest, layout.fields, layout.constants, layout.metrics, settings]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _notes(self) -> list[str]:
        layout = self._layout
        unused = [
            name for name in stand_ins(self._options) if name in layout.fields.keys() - layout.constants
        ]
        notes = [f"--{field} was not used: the file has that column." for field in unused]
        notes += [*layout.notes, *self._file.notes()]
        if "metric" not in layout.constants:
            notes += [f"Stored {old} as the metric {new}." for old, new in self._file.respelt.items()]
        if self._scale:
            notes.append("Values were converted from the file's unit to that of their metric.")
        if self._layout.metrics:
            notes.append(
                f"Read these columns as metrics: {', '.join(self._layout.metrics)}. "
                "To choose others, give --metric once for each."
            )
        if self._kind == "events" and "value" not in layout and self._rows:
            notes.append("The file has no column of values, so each event is stored with the value 1.")
        if self._valueless:
            notes.append(f"Rows with no value in any of those columns: {self._valueless:,}.")
        absent = [name for name in self._options.dimensions if name not in self._layout]
        if absent:
            notes.append(f"No column was found for --dimension {', '.join(absent)}.")
        return notes if self._rows else [*notes, "The file has no rows."]


def _known(store: Store, options: ReadOptions) -> tuple[tuple[str, ...], KnownMetrics, StreamUses]:
    """The dimensions to keep, the store's metrics, and what its definitions do with them."""
    dimensions: tuple[str, ...] = DEFAULT_DIMENSIONS
    known, uses = KnownMetrics(), StreamUses()
    if store.revision() is not None:
        with store.read() as connection:
            dimensions, experiments = definitions.dimensions(connection), definitions.experiments(connection)
            known, uses = KnownMetrics.read(connection, experiments), StreamUses.read(connection, experiments)
    mapped = [name for name in options.columns if name not in FIELDS["events"]]
    kept = tuple(dict.fromkeys((*dimensions, *options.dimensions, *mapped)))
    if len(kept) > MAX_DIMENSIONS:
        raise InputError(
            f"A store keeps at most {MAX_DIMENSIONS} dimensions. Give fewer --dimension options."
        )
    return kept, known, uses
