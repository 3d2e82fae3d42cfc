"""Events in memory, by the values of their dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.passes import Bits, chunks, for_both, packed, pieces, tally
from quantab_platform.stats.reduce.protocol import MAX_CELLS, Floats, Ints, Pair, counted

# Up to this many codes, a bit for each event and code is small, and quicker to count than the codes.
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


class _Coded:
    """An arm's events by their cell, which is `labels[code]`."""

    def __init__(self, columns: Sequence[Dimension]) -> None:
        self.labels, self.codes = _crossed(columns)
        self._bits = None
        if len(self.labels) <= _FEW_CODES:
            codes = self.codes.astype(np.uint8, copy=False)
            self._bits = [packed(codes == code) for code in range(len(self.labels))]
        self.sizes = self.count(packed(np.ones(len(self.codes), bool)))

    def count(self, among: Bits) -> Ints:
        """Count the marked events with each code."""
        if self._bits is not None:
            return np.array([np.bitwise_count(bits & among).sum() for bits in self._bits], np.int64)
        marks = np.unpackbits(among.view(np.uint8), count=len(self.codes)).view(bool)
        marked = map(np.compress, pieces(marks), pieces(self.codes))
        return tally(marked, len(self.labels), len(marks)).astype(np.int64)


@dataclass(frozen=True)
class Placed:
    """An arm's events in the columns of a `CellTable`: each event's is `columns[code]`."""

    coded: _Coded
    columns: NDArray[np.uint8]
    width: int

    @cached_property
    def places(self) -> NDArray[np.uint8]:
        """Each event's column."""
        return np.concatenate([*map(self.columns.take, pieces(self.coded.codes))])

    @property
    def events(self) -> Ints:
        return np.bincount(self.columns, self.coded.sizes, self.width).astype(np.int64)

    def totals(self, arm: ArmColumns, threshold: float | None, step: float) -> Floats:
        """Sum a `Score` in each column."""
        values, codes, sums = arm.values, self.coded.codes, np.zeros(len(self.columns))
        if threshold is None:
            for chunk in chunks(len(values)):
                sums += np.bincount(codes[chunk], values[chunk], len(sums))
        else:
            sums += self.coded.count(arm.bits_at_or_below(threshold - step / 2))
            for rows in arm.rows_between(threshold - step / 2, threshold + step / 2) if step else ():
                sums += np.bincount(codes[rows], counted(values[rows], threshold, step), len(sums))
        return np.asarray(np.bincount(self.columns, sums, self.width), np.float64)


def place(arms: Pair[Sequence[Dimension]]) -> tuple[list[tuple[str, ...]], Pair[Placed]]:
    """Cross the dimensions. Give the commonest cells, and the events' places among those or after them."""
    coded = for_both(lambda arm: _Coded(arms[arm]), len(arms[0][0].codes) + len(arms[1][0].codes))
    sizes: dict[tuple[str, ...], int] = {}
    for arm in coded:
        for label, size in zip(arm.labels, arm.sizes.tolist(), strict=True):
            sizes[label] = sizes.get(label, 0) + size
    kept = sorted(filter(sizes.__getitem__, sizes), key=lambda label: (-sizes[label], label))[:MAX_CELLS]
    number = {label: index for index, label in enumerate(kept)}
    control, treatment = (
        Placed(arm, np.array([number.get(label, len(kept)) for label in arm.labels], np.uint8), len(kept) + 1)
        for arm in coded
    )
    return kept, (control, treatment)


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
