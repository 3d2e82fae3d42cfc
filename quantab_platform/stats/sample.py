"""One arm's events as a caller gives them, checked and turned into arrays."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.errors import InputError
from quantab_platform.stats.reduce.cells import Dimension
from quantab_platform.stats.reduce.passes import extremes
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.reduce.user_codes import as_text

# Squares of sums of such values still fit a double.
LARGEST_VALUE = 1e100


class _Events:
    def __init__(self, users: Any, values: Any) -> None:
        self.users: NDArray[Any] = _ids(users)
        self.values: Floats = _values(values)
        if len(self.users) != len(self.values):
            raise InputError(
                f"Got {len(self.users):,} user ids and {len(self.values):,} values. "
                "Give one id for each value, repeating it for each of a user's events."
            )

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} events>"


class History(_Events):
    """An arm's events from before each user's exposure, which the variant cannot have affected.

    Include the users who were exposed and then sent nothing, if they have history.
    """


class Sample(_Events):
    """One arm's events: `values[j]` was measured for `users[j]`.

    Both are array-likes of equal length (lists, NumPy, pandas, Polars), in any order. Ids may be integers,
    text, bytes or UUIDs. Arrays are not copied, so leave them unchanged while the sample is in use.
    `history` lets the default method remove the variance that it explains. `dimensions` has a column for each
    trait of the events, such as the page, by which a change of mix is noticed.
    """

    def __init__(
        self,
        users: Any,
        values: Any,
        *,
        history: History | None = None,
        dimensions: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(users, values)
        self.dimensions = {
            name: _dimension(name, data, len(self)) for name, data in (dimensions or {}).items()
        }
        if history is not None and not isinstance(history, History):
            raise InputError(f"history must be a History(users, values); got {type(history).__name__}.")
        self.history = history


def _column(data: Any, name: str, dtype: type | None = None) -> NDArray[Any]:
    if isinstance(data, str | bytes | Mapping | Set) or not hasattr(data, "__len__"):
        raise InputError(f"{name} must be a list, array or column; got {type(data).__name__}.")
    if np.ma.is_masked(data):
        raise InputError(f"{name} has masked entries. Remove those rows from both users and values.")
    try:
        column = np.asarray(data, dtype=dtype)
    except ValueError as error:
        raise InputError(f"{name} must be flat, with one entry for each event.") from error
    if column.ndim != 1:
        raise InputError(f"{name} must be one column, with one entry for each event; got {column.shape}.")
    return column


def _ids(data: Any) -> NDArray[Any]:
    # NumPy would turn a list of huge integers into floats, and a NaN among text into "nan".
    plain = isinstance(data, list | tuple)
    ids = _column(data, "users", object if plain else None)
    if plain and set(map(type, data)) == {int} and min(data) >= -(2**63) and max(data) < 2**63:
        return ids.astype(np.int64)
    if ids.dtype.kind in "fmM" and (missing := np.isnan(ids)).any():
        raise InputError(f"The user id at position {missing.argmax()} is missing. Remove rows without one.")
    if ids.dtype.kind == "f" and len(ids):
        if np.abs(ids).max() > 2 ** (np.finfo(ids.dtype).nmant + 1):
            raise InputError(
                "The user ids are floats too large to be exact, so different users may have been merged. "
                "Read that column as text or as integers."
            )
        if (ids == np.floor(ids)).all():
            return ids.astype(np.int64)
    return ids


def _dimension(name: str, data: Any, events: int) -> Dimension:
    if isinstance(data, Dimension):
        return data
    cells = _column(data, f"The dimension {name!r}", object).tolist()
    if len(cells) != events:
        raise InputError(f"The dimension {name!r} has {len(cells):,} entries for {events:,} events.")
    numbers: dict[str, int] = {}
    try:
        known = {cell: numbers.setdefault(as_text(cell), len(numbers)) for cell in dict.fromkeys(cells)}
    except TypeError as error:
        raise InputError(f"The dimension {name!r} must hold single values such as text ({error}).") from error
    return Dimension(list(numbers), np.fromiter(map(known.__getitem__, cells), np.int32, events))


def _values(data: Any) -> Floats:
    column = _column(data, "values")
    if column.dtype.kind in "mMc":
        raise InputError(f"values must be real numbers, not {column.dtype}. Convert them, to ms for example.")
    try:
        values = np.ascontiguousarray(column, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"values must all be numbers ({error}). Remove or convert the others.") from error
    if len(values) and not all(abs(end) <= LARGEST_VALUE for end in extremes(values)):
        bad = ~(np.abs(values) <= LARGEST_VALUE)
        raise InputError(
            f"values must be finite and at most {LARGEST_VALUE:g} in size, but position {bad.argmax()} holds "
            f"{values[bad.argmax()]} ({bad.sum():,} such in all). Remove rows with no measurement, and give "
            "a timeout its time limit."
        )
    return values
