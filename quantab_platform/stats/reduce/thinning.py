"""Which events stay when the busiest users are thinned, found by one sort of those users' events."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.ordering import Scale
from quantab_platform.stats.reduce.passes import chunks
from quantab_platform.stats.reduce.protocol import Floats, Ints
from quantab_platform.stats.reduce.user_codes import Codes

_SAMPLED = 1000


def kept(users: Codes, values: Floats, counts: NDArray[Any], limit: int) -> NDArray[np.bool_]:
    """Mark the events that `Reducer.thinned` keeps. Of a user's equal values, the earlier row ranks first."""
    [busy] = (counts > limit).nonzero()
    if not len(busy):
        return np.ones(len(users), bool)
    n, row_bits = counts[busy].astype(np.int64)[:, None], len(users).bit_length()
    owners = _numbered(users, busy, len(counts))
    keep: NDArray[np.bool_] = owners == 0
    keys = _keys(owners, values, int(n.sum()), len(busy).bit_length(), row_bits)
    del owners
    keys.sort()
    # The k-th event to stay is the ⌈(2k − 1)·n / (2·limit)⌉-th of its user's.
    places = np.arange(1, 2 * limit, 2) * n
    places += 2 * limit * (n.cumsum(axis=0) - n) - 1
    places //= 2 * limit
    keep[_rows_at(places.ravel(), keys, (1 << row_bits) - 1, values)] = True
    return keep


def _numbered(users: Codes, busy: Ints, size: int) -> NDArray[Any]:
    """Give each event its user's number among the busy ones, from 1, or else 0."""
    numbers = np.zeros(size, np.min_scalar_type(len(busy)))
    numbers[busy] = np.arange(1, len(busy) + 1)
    owners = np.empty(len(users), numbers.dtype)
    # Any other work in this pass would push the table out of the cache.
    for chunk in chunks(len(users)):
        numbers.take(users[chunk], out=owners[chunk], mode="wrap")
    return owners


def _keys(owners: NDArray[Any], values: Floats, count: int, owner_bits: int, row_bits: int) -> Ints:
    """Give a word for each event that has an owner: that number, the value's bucket, and the row."""
    keys, start, value_bits = np.empty(count, np.int64), 0, 63 - owner_bits - row_bits
    scale = Scale(np.sort(values[:: len(values) // _SAMPLED + 1]), value_bits - 1)
    for chunk in chunks(len(owners)):
        [rows] = (owners[chunk] != 0).nonzero()
        rows += chunk.start
        part = keys[start : (start := start + len(rows))]
        np.left_shift(owners.take(rows, mode="wrap"), value_bits, out=part, dtype=np.int64)
        part |= scale.buckets(values.take(rows, mode="wrap"))
        part <<= row_bits
        part |= rows
    return keys


def _rows_at(places: Ints, keys: Ints, row_mask: int, values: Floats) -> Ints:
    """Give the rows at some rising places among sorted keys. Among keys of one bucket, values decide."""
    found = keys.take(places)
    # The first and the last key meet themselves, which does no harm.
    unsure = keys.take(places - 1, mode="clip") ^ found <= row_mask
    unsure |= keys.take(places + 1, mode="clip") ^ found <= row_mask
    runs = found[unsure] | row_mask
    runs = runs[np.diff(runs, prepend=-1) != 0]
    starts, stops = keys.searchsorted(runs - row_mask), keys.searchsorted(runs, "right")
    sizes = stops - starts
    close = np.repeat(stops - sizes.cumsum(), sizes) + np.arange(sizes.sum())
    # A stable sort is quick on what is nearly in order. Complex numbers sort by their real part first.
    exact, rows = np.empty(len(close), np.complex128), keys.take(close) & row_mask
    exact.real, exact.imag = np.repeat(starts, sizes), values.take(rows)
    found &= row_mask
    found[unsure] = rows.take(exact.argsort(kind="stable").take(close.searchsorted(places[unsure])))
    return found
