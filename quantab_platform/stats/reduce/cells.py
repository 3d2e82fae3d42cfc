"""Events in memory, by the values of their dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.passes import chunks, rows_between
from quantab_platform.stats.reduce.protocol import MAX_CELLS, Floats, Ints, Pair, counted

# Up to this many codes, a comparison with each is quicker than `numpy.bincount`.
_FEW_CODES = 16


class Dimension(NamedTuple):
    """One dimension of some events: each event's value is `names[code]`."""

    names: Sequence[str]
    codes: NDArray[Any]

    def take(self, rows: NDArray[Any]) -> "Dimension":
        return Dimension(self.names, self.codes[rows])


Dimensions = Mapping[str, Dimension]


def take(dimensions: Dimensions, rows: NDArray[Any]) -> Dimensions:
    return {name: column.take(rows) for name, column in dimensions.items()}


@dataclass(frozen=True)
class Placed:
    """An arm's events in the columns of a `CellTable`: each event's is `columns[code]`."""

    codes: NDArray[Any]
    sizes: Ints
    """The events with each code."""
    columns: NDArray[np.uint8]
    width: int

    @cached_property
    def places(self) -> NDArray[np.uint8]:
        """Each event's column."""
        return np.concatenate([self.columns.take(self.codes[chunk]) for chunk in chunks(len(self.codes))])

    @property
    def events(self) -> Ints:
        return np.bincount(self.columns, self.sizes, self.width).astype(np.int64)

    def totals(self, values: Floats, threshold: float | None, step: float) -> Floats:
        """Sum a `Score` in each column."""
        sums = np.zeros(len(self.sizes))
        if threshold is None:
            for chunk in chunks(len(values)):
                sums += np.bincount(self.codes[chunk], values[chunk], len(sums))
        else:
            sums += _sizes(self.codes, len(sums), values <= threshold - step / 2)
            for rows in rows_between(values, threshold - step / 2, threshold + step / 2) if step else ():
                sums += np.bincount(self.codes[rows], counted(values[rows], threshold, step), len(sums))
        return np.asarray(np.bincount(self.columns, sums, self.width), np.float64)


def place(arms: Pair[Sequence[Dimension]]) -> tuple[list[tuple[str, ...]], Pair[Placed]]:
    """Cross the dimensions. Give the commonest cells, and the events' places among those or after them."""
    crossed = [(labels, codes, _sizes(codes, len(labels))) for labels, codes in map(_crossed, arms)]
    sizes: dict[tuple[str, ...], int] = {}
    for labels, _, own in crossed:
        for label, size in zip(labels, own.tolist(), strict=True):
            sizes[label] = sizes.get(label, 0) + size
    kept = sorted(filter(sizes.__getitem__, sizes), key=lambda label: (-sizes[label], label))[:MAX_CELLS]
    number = {label: index for index, label in enumerate(kept)}
    control, treatment = (
        Placed(
            codes, own, np.array([number.get(label, len(kept)) for label in labels], np.uint8), len(kept) + 1
        )
        for labels, codes, own in crossed
    )
    return kept, (control, treatment)


def _sizes(codes: NDArray[Any], size: int, among: NDArray[np.bool_] | None = None) -> Ints:
    """Count the events with each code, or only some of them."""
    sizes = np.zeros(size, np.int64)
    for chunk in chunks(len(codes)):
        if size > _FEW_CODES:
            sizes += np.bincount(
                codes[chunk].compress(among[chunk]) if among is not None else codes[chunk], minlength=size
            )
            continue
        part = codes[chunk].astype(np.uint8, copy=False)
        for code in range(size):
            sizes[code] += np.count_nonzero(part == code if among is None else (part == code) & among[chunk])
    return sizes


def _crossed(columns: Sequence[Dimension]) -> tuple[list[tuple[str, ...]], NDArray[Any]]:
    first, *others = columns
    labels: list[tuple[str, ...]] = [(name,) for name in first.names]
    codes = first.codes
    for column in others:
        width = len(column.names)
        pairs: user_codes.Ids = range(len(labels) * width)
        if len(pairs) <= MAX_CELLS:
            codes = codes.astype(np.uint8) * np.uint8(width) + column.codes.astype(np.uint8)
        else:
            encoded = user_codes.encode(codes.astype(np.int64) * width + column.codes)
            codes, pairs = encoded.codes, encoded.labels
        labels = [(*labels[pair // width], column.names[pair % width]) for pair in pairs]
    return labels, codes
