"""What the user can say about a file that the file does not say itself."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from quantab_platform.domain.settings import check_dimension
from quantab_platform.domain.text import check_choice, check_name
from quantab_platform.errors import InputError
from quantab_platform.ingest.validator import FIELDS

DATE_ORDERS = ("dmy", "mdy", "ymd")
DECIMAL_MARKS = ("point", "comma")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options for reading one file.

    `metrics`, `experiment` and `timestamp` stand in for missing columns, though in a wide file `metrics`
    names the columns to read. `columns` maps our name for a field or a dimension to the file's. With
    `row_per_user`, each row of a file without ids is a user of its own.
    """

    metrics: tuple[str, ...] = ()
    experiment: str | None = None
    timestamp: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()
    row_per_user: bool = False
    date_order: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        # A frame's columns may be named by numbers.
        object.__setattr__(self, "columns", {ours: str(theirs) for ours, theirs in self.columns.items()})
        for metric in self.metrics:
            check_name("metric", metric)
        if self.experiment is not None:
            check_name("experiment", self.experiment)
        for name in (*self.dimensions, *(name for name in self.columns if name not in FIELDS["events"])):
            check_dimension(name)
        if self.date_order is not None:
            check_choice("--date-order", self.date_order, DATE_ORDERS)
        if self.decimal is not None:
            check_choice("--decimal", self.decimal, DECIMAL_MARKS)
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise InputError(
                    f"Unknown --encoding {self.encoding!r}. Use a name such as utf-8, cp1250 or shift_jis."
                ) from None


def several(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """An option that takes one name or a list of them."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names or ()))
