"""Rows as arrays, and the bytes that a column block keeps them in."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from quantab_platform.stats.reduce.passes import stable_order

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

_ARRAYS = ("users", "times", "amounts", "anonymous", "serials")
FIELDS = (*_ARRAYS, "labels")

# Base, scale, count and bytes an entry. A width of 0 means that every entry is the base.
_HEADER = struct.Struct("<qqiB3x")
_FLOATS = 255
_LENGTH = struct.Struct("<I")
_UNREAD: NDArray[Any] = np.empty(0, np.int64)


@dataclass(frozen=True)
class Labels:
    """One dimension, or the variant: each row's text is `names[code]`, and None where it has none."""

    names: list[str | None]
    codes: NDArray[np.integer]

    @classmethod
    def of(cls, texts: Sequence[str | None]) -> Self:
        places = {text: code for code, text in enumerate(dict.fromkeys(texts))}
        return cls(list(places), np.fromiter(map(places.__getitem__, texts), np.int64, len(texts)))

    def renumbered(self, known: dict[Any, int], missing: str | None = None) -> NDArray[np.integer]:
        """Each row's number in `known`, which gains the new texts. A row with none goes by `missing`."""
        found = [known.setdefault(missing if text is None else text, len(known)) for text in self.names]
        return np.array(found, np.min_scalar_type(len(known))).take(self.codes)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Rows of one stream. A user key of 0 means none. Columns that were not asked for are empty."""

    times: Integers
    users: Integers = field(default_factory=lambda: _UNREAD)
    amounts: Floats = field(default_factory=lambda: _UNREAD)
    anonymous: Integers = field(default_factory=lambda: _UNREAD)
    serials: Integers = field(default_factory=lambda: _UNREAD)
    labels: Mapping[str, Labels] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: NDArray[np.intp]) -> "Columns":
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return Columns(
            **{name: array.take(rows) for name, array in arrays.items() if len(array)},
            labels={
                name: Labels(column.names, column.codes.take(rows)) for name, column in self.labels.items()
            },
        )

    def label(self, name: str) -> Labels:
        return self.labels.get(name) or Labels([None], np.zeros(len(self), np.uint8))

    def pack(self) -> dict[str, bytes]:
        return {
            "users": pack_integers(self.users),
            "times": pack_integers(self.times, scales=(1_000_000, 1_000)),
            "amounts": _pack_floats(self.amounts),
            "anonymous": pack_integers(self.anonymous),
            "serials": pack_integers(self.serials),
            "labels": _pack_labels(self.labels),
        }

    @classmethod
    def unpack(cls, blobs: Mapping[str, bytes]) -> Self:
        readers = {"amounts": _unpack_floats, "labels": _unpack_labels}
        arrays: dict[str, Any] = {
            name: readers.get(name, unpack_integers)(blob) for name, blob in blobs.items()
        }
        return cls(**arrays)


def concatenate(parts: Sequence[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    labels = {}
    for name in dict.fromkeys(name for part in parts for name in part.labels):
        places: dict[str | None, int] = {}
        codes = [part.label(name).renumbered(places) for part in parts]
        labels[name] = Labels(list(places), np.concatenate(codes))
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS}
    return Columns(**arrays, labels=labels)


def groups(keys: Integers) -> list[tuple[int, NDArray[np.intp]]]:
    """Each distinct key with its rows, which keep their order."""
    if not len(keys):
        return []
    least, most = int(keys.min()), int(keys.max())
    if least == most:
        return [(least, np.arange(len(keys)))]
    order = stable_order(keys - least)
    parts = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [(int(keys[rows[0]]), rows) for rows in parts]


def pack_integers(values: Integers, scales: Sequence[int] = ()) -> bytes:
    """Offsets from the smallest value, in the largest of `scales` that is exact and the fewest bytes."""
    base, top = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if base == top:
        return _HEADER.pack(base, 1, len(values), 0)
    offsets = values - base
    scale = next((s for s in scales if (top - base) % s == 0 and not (offsets % s).any()), 1)
    width = next(width for width in (1, 2, 4, 8) if (top - base) // scale < 256**width)
    narrow = (offsets // scale if scale > 1 else offsets).astype(f"<u{width}")
    return _HEADER.pack(base, scale, len(values), width) + narrow.tobytes()


def unpack_integers(blob: bytes) -> Integers:
    base, scale, count, width = _HEADER.unpack_from(blob)
    if not width:
        return np.full(count, base, np.int64)
    values = np.frombuffer(blob, f"<u{width}", count, _HEADER.size).astype(np.int64)
    if scale > 1:
        values *= scale
    values += base
    return values


def _pack_floats(values: Floats) -> bytes:
    if (np.abs(values) < 2**31).all() and (values == np.rint(values)).all():
        return pack_integers(values.astype(np.int64))
    return _HEADER.pack(0, 1, len(values), _FLOATS) + values.astype("<f8", copy=False).tobytes()


def _unpack_floats(blob: bytes) -> Floats:
    *_, count, width = _HEADER.unpack_from(blob)
    if width == _FLOATS:
        return np.frombuffer(blob, "<f8", count, _HEADER.size)
    return unpack_integers(blob).astype(np.float64)


def _pack_labels(labels: Mapping[str, Labels]) -> bytes:
    index, parts, start = {}, [], 0
    for name, column in labels.items():
        # Only the texts still in use are kept, so nothing of an erased row stays behind.
        used = np.bincount(column.codes, minlength=len(column.names)) > 0
        index[name] = (start, [column.names[code] for code in np.flatnonzero(used).tolist()])
        parts.append(pack_integers((np.cumsum(used) - 1).take(column.codes)))
        start += len(parts[-1])
    header = orjson.dumps(index)
    return b"".join([_LENGTH.pack(len(header)), header, *parts])


def _unpack_labels(blob: bytes) -> dict[str, Labels]:
    (length,) = _LENGTH.unpack_from(blob)
    end = _LENGTH.size + length
    index = orjson.loads(blob[_LENGTH.size : end])
    return {name: Labels(names, _unpack_codes(blob, end + start)) for name, (start, names) in index.items()}


def _unpack_codes(blob: bytes, start: int) -> NDArray[np.integer]:
    """Codes count from 0, so they can be used as they lie."""
    *_, count, width = _HEADER.unpack_from(blob, start)
    if not width:
        return np.zeros(count, np.uint8)
    return np.frombuffer(blob, f"<u{width}", count, start + _HEADER.size)
