"""Events in memory, by the values of their dimensions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.protocol import MAX_CELLS, Floats, Pair

Places = NDArray[np.uint8]
_LOW_BYTE = np.uint64(0xFF)


class Dimension(NamedTuple):
    """One dimension of some events: each event's value is `names[code]`."""

    names: Sequence[str]
    codes: NDArray[Any]

    def take(self, rows: NDArray[Any]) -> "Dimension":
        return Dimension(self.names, self.codes[rows])


Dimensions = Mapping[str, Dimension]


def take(dimensions: Dimensions, rows: NDArray[Any]) -> Dimensions:
    return {name: column.take(rows) for name, column in dimensions.items()}


def place(arms: Pair[Sequence[Dimension]]) -> tuple[list[tuple[str, ...]], Pair[Places]]:
    """Cross the dimensions. Give the commonest cells, and each event's place among those or after them."""
    crossed = [_crossed(columns) for columns in arms]
    sizes: dict[tuple[str, ...], int] = {}
    for labels, codes in crossed:
        for label, size in zip(labels, np.bincount(codes, minlength=len(labels)).tolist(), strict=True):
            sizes[label] = sizes.get(label, 0) + size
    kept = sorted(filter(sizes.__getitem__, sizes), key=lambda label: (-sizes[label], label))[:MAX_CELLS]
    number = {label: index for index, label in enumerate(kept)}
    control, treatment = (
        np.array([number.get(label, len(kept)) for label in labels], np.uint8).take(codes)
        for labels, codes in crossed
    )
    return kept, (control, treatment)


def in_order(values: Floats, places: Places) -> Places:
    """Give the places in rising order of their values.

    Sorting values is ten times as fast as sorting indices, so each place rides in its value's last byte.
    """
    packed = (values + 0.0).view(np.uint64) & ~_LOW_BYTE | places
    packed.view(np.float64).sort()
    return packed.astype(np.uint8)


def _crossed(columns: Sequence[Dimension]) -> tuple[list[tuple[str, ...]], NDArray[Any]]:
    first, *others = columns
    labels: list[tuple[str, ...]] = [(name,) for name in first.names]
    codes = first.codes
    for column in others:
        width = len(column.names)
        pairs = user_codes.encode(codes.astype(np.int64) * width + column.codes)
        labels = [(*labels[pair // width], column.names[pair % width]) for pair in pairs.labels]
        codes = pairs.codes
    return labels, codes
