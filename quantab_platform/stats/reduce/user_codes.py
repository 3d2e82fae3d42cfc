"""User ids of any type to small integer codes, by hashing and never by sorting."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import compress, count
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.errors import InputError
from quantab_platform.stats.reduce.passes import chunks
from quantab_platform.stats.reduce.protocol import Pair

Codes = NDArray[np.int32]
Ids = NDArray[Any] | range


@dataclass(frozen=True)
class Encoded:
    """User ids as small integer codes.

    `labels[codes[j]]` is the j-th id, as an integer or as text. Some labels may go unused.
    """

    codes: Codes
    labels: Ids


def encode(ids: NDArray[Any]) -> Encoded:
    if not len(ids):
        return Encoded(np.empty(0, np.int32), np.empty(0, np.int64))
    if ids.dtype.kind not in "iu":
        return _encode_objects(ids.tolist())
    codes, low, high = np.empty(len(ids), np.int32), int(ids[0]), int(ids[0])
    # One reading of the ids finds their range and keeps their low bits, which are all that a code needs.
    for chunk in chunks(len(ids)):
        low, high = min(low, int(ids[chunk].min())), max(high, int(ids[chunk].max()))
        if high - low >= min(2 * len(ids), 2**31) or high >= 2**63 - 1:
            return _encode_sparse(ids)
        codes[chunk] = ids[chunk]
    codes -= np.int64(low).astype(np.int32)
    return Encoded(codes, range(low, high + 1))


def joined(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Concatenate ids without letting NumPy turn integers into floats."""
    exact = first.dtype.kind == second.dtype.kind
    return np.concatenate([first, second], dtype=None if exact else object)


def listed(labels: Ids) -> NDArray[Any]:
    return np.arange(labels.start, labels.stop) if isinstance(labels, range) else labels


def shared(labels: Pair[Ids], used: Pair[NDArray[np.bool_]]) -> list[str]:
    """List the labels that both arms use."""
    first, second = labels
    if isinstance(first, range) and isinstance(second, range):
        start = max(first.start, second.start)
        size = max(min(first.stop, second.stop) - start, 0)
        both = used[0][start - first.start :][:size] & used[1][start - second.start :][:size]
        return [str(start + index) for index in np.flatnonzero(both).tolist()]
    first, second = listed(first)[used[0]], listed(second)[used[1]]
    union = encode(joined(first, second))
    return [str(union.labels[code]) for code in np.flatnonzero(np.bincount(union.codes) > 1).tolist()]


def mix(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble integers with the SplitMix64 finaliser, a bijection."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def _encode_sparse(ids: NDArray[Any]) -> Encoded:
    """A vectorised hash table. Ids that lose their slot to another try again under a new hash."""
    keys = ids.astype(np.uint64)
    codes = np.empty(len(ids), np.int32)
    rows: NDArray[np.intp] | None = None
    found: list[NDArray[np.uint64]] = []
    while len(keys):
        bits = len(keys).bit_length()
        factor = mix(np.array([len(found)], np.uint64)) | np.uint64(1)
        slots = ((keys * factor) >> np.uint64(64 - bits)).view(np.int64)
        table, used = np.empty(1 << bits, np.uint64), np.zeros(1 << bits, bool)
        table[slots], used[slots] = keys, True
        numbers = np.cumsum(used, dtype=np.int32) + np.int32(sum(map(len, found)) - 1)
        codes[slice(None) if rows is None else rows] = numbers[slots]
        found.append(table.compress(used))
        lost = np.flatnonzero(table[slots] != keys)
        keys, rows = keys[lost], lost if rows is None else rows[lost]
    return Encoded(codes, np.concatenate(found).astype(ids.dtype))


def _encode_objects(ids: list[Any]) -> Encoded:
    try:
        return _encode_text(ids)
    except TypeError:
        numbers: defaultdict[Any, int] = defaultdict(count().__next__)
    try:
        codes = np.fromiter(map(numbers.__getitem__, ids), np.int32, len(ids))
    except TypeError as error:
        raise InputError(f"User ids must be single values such as text or integers ({error}).") from error
    # Ids are text, so 7 and "7" are one user.
    texts = _encode_text([as_text(label) for label in numbers])
    return Encoded(texts.codes[codes], texts.labels)


def _encode_text(ids: list[str]) -> Encoded:
    """Go by Python's 64-bit keyed hash, which is several times faster than filling a large dict.

    Among ten million users the chance that any two share a hash is three in a million.
    """
    hashes = np.fromiter(map(str.__hash__, ids), np.int64, len(ids))
    if (hashes == hash("")).any():
        raise InputError("A user id is missing. Remove the rows without one: they are not one user.")
    encoded = _encode_sparse(hashes)
    # The hash differs between processes, so number users by a row of theirs to keep sums in one order.
    rows = np.empty(len(encoded.labels), np.int64)
    rows[encoded.codes] = np.arange(len(ids))
    chosen = np.zeros(len(ids), bool)
    chosen[rows] = True
    codes = (np.cumsum(chosen, dtype=np.int32) - 1)[rows][encoded.codes]
    return Encoded(codes, np.fromiter(compress(ids, chosen.tobytes()), object, len(rows)))


def as_text(label: Any) -> str:
    """Give an id or a label as text, which is empty for a missing one."""
    if label is None or type(label).__name__ in ("NAType", "NaTType") or label != label:
        return ""
    if isinstance(label, bytes):
        return label.decode(errors="surrogateescape")
    if isinstance(label, Real) and label % 1 == 0:
        return str(int(label))  # type: ignore[call-overload]
    return str(label)


def compact(keys: NDArray[Any]) -> tuple[Codes, int]:
    """Close the gaps between dense integer keys, keeping their order. Give the codes and their number."""
    if not len(keys):
        return keys.astype(np.int32), 0
    keys = keys - keys.min()
    present = np.zeros(keys.max() + 1, bool)
    present[keys] = True
    numbers = np.cumsum(present, dtype=np.int32) - np.int32(1)
    return numbers.take(keys), int(numbers[-1]) + 1
