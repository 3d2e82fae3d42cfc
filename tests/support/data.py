"""Filling a store from arrays, through the real write path."""

import itertools
from datetime import UTC, datetime

import numpy as np

from quantab_platform.domain.batch import Batch
from quantab_platform.domain.times import to_us
from quantab_platform.store.events import write

START = datetime(2026, 3, 2, tzinfo=UTC)
CHUNK = 20_000
_event_numbers = itertools.count()


class Clock:
    """A clock that moves only when told."""

    def __init__(self, now):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, step):
        self.now += step


def _column(values, count):
    if isinstance(values, datetime):
        values = to_us(values)
    if values is None or np.isscalar(values):
        return [values] * count
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return [to_us(value) if isinstance(value, datetime) else value for value in values]


def _ids(values, count):
    return [
        value if value is None or isinstance(value, str) else f"u{value}" for value in _column(values, count)
    ]


def _write(store, kind, name, users, anonymous, identities, times, values, labels, import_id):
    count = len(identities)
    columns = {
        "names": [name] * count,
        "user_ids": _ids(users, count),
        "anonymous_ids": None if anonymous is None else _ids(anonymous, count),
        "identities": identities,
        "times_us": _column(times, count),
        "values": None if values is None else [float(value) for value in _column(values, count)],
    }
    labels = {label: _column(texts, count) for label, texts in labels.items()}
    outcomes = []
    for start in range(0, count, CHUNK):
        part = slice(start, start + CHUNK)
        chunk = {field: column and column[part] for field, column in columns.items()}
        batch = Batch(kind=kind, **chunk, labels={label: texts[part] for label, texts in labels.items()})
        with store.write(create=True) as commit:
            outcomes += write.write(commit, batch, import_id)
    return outcomes


def add_events(
    store, metric, users, values, times=START, *, event_ids=None, anonymous=None, import_id=None, **dimensions
):
    """Integer users become "u7". Times are datetimes or microseconds. A single value stands for every row."""
    count = len(anonymous if users is None else users)
    identities = (
        list(event_ids) if event_ids is not None else [f"e{next(_event_numbers)}" for _ in range(count)]
    )
    return _write(store, "events", metric, users, anonymous, identities, times, values, dimensions, import_id)


def add_exposures(store, experiment, users, variants, times=START, *, anonymous=None, import_id=None):
    count = len(anonymous if users is None else users)
    parts = zip(_column(variants, count), _column(times, count), _ids(anonymous, count), strict=True)
    identities = [f"{variant}:{time}:{other}" for variant, time, other in parts]
    return _write(
        store,
        "exposures",
        experiment,
        users,
        anonymous,
        identities,
        times,
        None,
        {"variant": variants},
        import_id,
    )


def values_of(platform, user, **which):
    return sorted(event["value"] for event in platform.users.export(user, **which).events)
