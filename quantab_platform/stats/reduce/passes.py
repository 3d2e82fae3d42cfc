"""Passes over events in memory: a chunk at a time, and both arms side by side."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.protocol import Floats, Pair

T = TypeVar("T")
U = TypeVar("U")
Bits = NDArray[np.uint64]
Rows = slice | NDArray[np.intp]

# Below this many events a thread costs more than it saves.
_THREADED_EVENTS = 300_000
# A pass takes this many events at a time, so that its temporaries stay in the cache.
_CHUNK = 1 << 18
# NumPy finds marks by a loop that branches on each, unless over a tenth are set. From this share up to that
# one, it is up to four times quicker to add some marks at the end and drop them again.
_FEW_MARKS = 0.02


def is_worth_a_thread(events: int) -> bool:
    return events >= _THREADED_EVENTS


def side_by_side(first: Callable[[], T], second: Callable[[], U], events: int) -> tuple[T, U]:
    """Do two pieces of work, at once when they are large: NumPy releases the GIL."""
    if not is_worth_a_thread(events):
        return first(), second()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(second)
        return first(), other.result()


def for_both(work: Callable[[int], T], events: int) -> Pair[T]:
    """Run `work` for arms 0 and 1."""
    return side_by_side(lambda: work(0), lambda: work(1), events)


def for_each(work: Callable[[int], T], arms: int, events: int) -> list[T]:
    """Run `work` for any number of arms, on two threads at most."""
    halves = for_both(lambda half: [work(arm) for arm in range(half, arms, 2)], events)
    return [halves[arm % 2][arm // 2] for arm in range(arms)]


def chunks(events: int) -> Iterator[slice]:
    """Cut the rows into chunks, of which there is at least one."""
    return (slice(start, start + _CHUNK) for start in range(0, events or 1, _CHUNK))


def rows_where(marks: Callable[[slice], NDArray[np.bool_]], events: int) -> Iterator[NDArray[np.intp]]:
    for chunk in chunks(events):
        found = marks(chunk)
        count = np.count_nonzero(found)
        if _FEW_MARKS * len(found) < count <= len(found) // 10:
            found = np.concatenate([found, np.ones(len(found) // 8 - count, bool)])
        rows = found.nonzero()[0][:count]
        rows += chunk.start
        yield rows


def rows_between(values: Floats, low: float, high: float) -> Iterator[NDArray[np.intp]]:
    """Find the events with low < value ≤ high, a chunk at a time."""

    def marks(chunk: slice) -> NDArray[np.bool_]:
        found = values[chunk] <= high if low == -math.inf else values[chunk] > low
        if -math.inf < low and high < math.inf:
            found &= values[chunk] <= high
        return found

    return rows_where(marks, len(values))


def pieces(column: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (column[chunk] for chunk in chunks(len(column)))


def marked(marks: NDArray[np.bool_], *columns: NDArray[Any]) -> list[NDArray[Any]]:
    """Give each column's marked entries, without listing all of their rows at once."""
    found, start = [np.empty(np.count_nonzero(marks), column.dtype) for column in columns], 0
    for rows in rows_where(marks.__getitem__, len(marks)):
        for column, kept in zip(columns, found, strict=True):
            column.take(rows, out=kept[start : start + len(rows)], mode="wrap")
        start += len(rows)
    return found


def packed(marks: NDArray[np.bool_]) -> Bits:
    """Give a bit for each mark, in whole words."""
    bits = np.packbits(marks)
    return np.concatenate([bits, np.zeros(-len(bits) % 8, np.uint8)]).view(np.uint64)


def stable_order(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Give the order of keys from 0. NumPy sorts those of one or two bytes by radix, in linear time."""
    return keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")


def extremes(column: NDArray[Any]) -> tuple[Any, Any]:
    """Give the least and the greatest of some numbers, reading them from memory once. A NaN is both."""
    least, greatest = np.array([(piece.min(), piece.max()) for piece in pieces(column)]).T
    return least.min().item(), greatest.max().item()


def tally(parts: Iterable[NDArray[Any]], size: int, most: int) -> NDArray[Any]:
    """Count codes below `size`, in the narrowest type that holds `most`, so as to stay in the cache."""
    counts = np.zeros(size, np.min_scalar_type(most))
    for codes in parts:
        np.add.at(counts, codes.astype(np.intp, copy=False), counts.dtype.type(1))
    return counts


def dot(first: NDArray[Any], second: NDArray[Any]) -> float:
    # BLAS would start threads of its own, which spin against ours.
    return float(np.einsum("i,i->", first, second))
