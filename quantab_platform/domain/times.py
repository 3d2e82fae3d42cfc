"""Times and durations. Every datetime is aware and in UTC; the store keeps integer microseconds."""

import re
from datetime import UTC, date, datetime, timedelta

from quantab_platform.errors import InputError

HOUR_US = 3_600_000_000
DAY_US = 24 * HOUR_US
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1, "ms": 0.001}
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,6})?) ?(ms|[wdhms]) ?")
# Keeps every sum of a time and a duration inside what `datetime` can hold.
_LONGEST = timedelta(days=36_500)
_YEARS = range(1970, 3000)


def to_us(moment: datetime) -> int:
    return duration_us(moment - _EPOCH)


def duration_us(duration: timedelta) -> int:
    return duration // _MICROSECOND


def from_us(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(microseconds))


def iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def optional_iso(moment: datetime | None) -> str | None:
    return None if moment is None else iso(moment)


def brief_time(moment: datetime) -> str:
    """A time to the second, for people."""
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def parse_time(text: str | date) -> datetime:
    """Read an ISO 8601 date or time. One without a zone is UTC."""
    try:
        moment = datetime.fromisoformat(str(text).strip().upper().removesuffix(" UTC"))
    except ValueError:
        raise InputError(
            f"Cannot read the time {text!r}. Write it like 2026-03-04 or 2026-03-04T09:30:00Z."
        ) from None
    if moment.year not in _YEARS:
        raise InputError(f"The time {text!r} must lie in the years {_YEARS[0]} to {_YEARS[-1]}.")
    return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)


def parse_duration(text: str | timedelta) -> timedelta:
    """Read a duration such as `90s`, `30m` or `1h30m`. Only zero may come without a unit."""
    if isinstance(text, timedelta):
        return text
    cleaned = str(text).strip().lower()
    if cleaned != "0" and (not cleaned or _PART.sub("", cleaned)):
        raise InputError(f"Cannot read the duration {text!r}. Write it like 45s, 30m, 1h30m, 14d or 2w.")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _PART.findall(cleaned))
    if seconds > _LONGEST.total_seconds():
        raise InputError(f"The duration {text!r} is too long. The limit is {_LONGEST.days}d.")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    """The text that `parse_duration` reads back as this duration."""
    minutes, seconds = divmod(duration.seconds, 60)
    hours, minutes = divmod(minutes, 60)
    exact_seconds = f"{seconds}.{duration.microseconds:06d}".rstrip("0").rstrip(".")
    parts = {"d": str(duration.days), "h": str(hours), "m": str(minutes), "s": exact_seconds}
    return "".join(amount + unit for unit, amount in parts.items() if amount != "0") or "0s"
