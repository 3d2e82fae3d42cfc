"""Times as people and spreadsheets spell them."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

from quantab_platform.domain.times import to_us
from quantab_platform.ingest.fields import standard_time_us

_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
# Only abbreviations with one meaning: CST, IST and BST each have several.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_CLOCK = re.compile(
    r"(?:^|[\sT:_])(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"(?:\s*(?P<half>[ap])\.?m\.?(?![a-z]))?"
    r"(?:\s*(?:UTC|GMT)?(?P<offset>[+-]\d\d?(?::?\d\d)?)(?:\s*\([^()]*\)|\[[^\[\]]*\]| [a-z]{3,4}$)?"
    r"|\s*(?P<zone>[a-z][a-z_/]*))?(?P<year>\s+\d{4})?$",
    re.IGNORECASE,
)
_ZONE_LIKE = re.compile("[A-Z]{1,3}T")
_TOKEN = re.compile(r"(\d+)(?:st|nd|rd|th)?|([^\W\d_]+)|[^\s,./-]", re.IGNORECASE)
_COMPACT = re.compile(r"(?P<day>(?:19|20)\d{6})(?P<time>\d{6})?")
_NUMBER = re.compile(r"\d+[.,]?\d*([eE]\+?\d\d?)?")
# Spreadsheets count days from here. The range is 1982 to 2091.
_SERIAL_EPOCH_US, _SERIAL_DAYS = to_us(datetime(1899, 12, 30, tzinfo=UTC)), range(30_000, 70_000)
_LONGEST = 100


def read_time_us(text: str, order: str) -> int | None:
    """The time that the text spells, or None. `order` is for dates like 03/04/2026: dmy, mdy or ymd."""
    if len(text) > _LONGEST:
        return None
    if _NUMBER.fullmatch(text):
        return _numeric(text.replace(",", "."))
    clock = _CLOCK.search(text)
    day = _day(text if clock is None else text[: clock.start()] + (clock["year"] or ""), order)
    if day is None:
        return standard_time_us(text) if text[:4].isdigit() else None
    try:
        return to_us(datetime.combine(day, time(tzinfo=UTC) if clock is None else _time_of_day(clock)))
    except (ValueError, KeyError, OSError, OverflowError):
        return None


def names_zone(label: str) -> bool:
    """Whether a label such as `CET` names a zone other than UTC, even one that is too unclear to be read."""
    noon_us = read_time_us(f"2026-01-01 12:00 {label}", "ymd")
    if noon_us is None:
        return bool(_ZONE_LIKE.fullmatch(label))
    return "/" in label or noon_us != read_time_us("2026-01-01 12:00", "ymd")


def _numeric(text: str) -> int | None:
    if compact := _COMPACT.fullmatch(text):
        return standard_time_us(f"{compact['day']}T{compact['time'] or '000000'}")
    if not _SERIAL_DAYS.start <= float(text) < _SERIAL_DAYS.stop:
        return standard_time_us(text)
    # Nine decimals of a day are needed to tell milliseconds apart.
    _, _, decimals = text.partition(".")
    step_us = 1_000 if len(decimals) >= 9 else 1_000_000
    return _SERIAL_EPOCH_US + round(float(text) * 86_400e6 / step_us) * step_us


def _time_of_day(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"] and hour <= 12:
        hour = hour % 12 + (12 if clock["half"].lower() == "p" else 0)
    microsecond = int((clock["fraction"] or "0")[:6].ljust(6, "0"))
    zone = _zone(clock["offset"], clock["zone"])
    return time(hour, int(clock["minute"]), int(clock["second"] or 0), microsecond, zone)


@lru_cache(maxsize=256)
def _zone(offset: str | None, name: str | None) -> tzinfo:
    if offset:
        digits = offset[1:].replace(":", "")
        hours, minutes = (digits[:-2], digits[-2:]) if len(digits) > 2 else (digits, "0")
        return timezone(int(f"{offset[0]}1") * timedelta(hours=int(hours), minutes=int(minutes)))
    if name and "/" in name:
        return ZoneInfo(name)
    return timezone(timedelta(hours=_ZONE_HOURS[(name or "UTC").upper()]))


@lru_cache(maxsize=4_096)
def _day(text: str, order: str) -> date | None:
    numbers, months = [], []
    for number, word in _TOKEN.findall(text.lower()):
        if number:
            numbers.append(number)
        elif len(word) >= 3 and (
            named := [at for at, name in enumerate(_MONTHS, 1) if name.startswith(word)]
        ):
            months += named
        elif word not in ("at", "of") and not (
            len(word) >= 3 and any(day.startswith(word) for day in _WEEKDAYS)
        ):
            return None
    if len(numbers) + len(months) != 3 or len(months) > 1:
        return None
    if len(numbers[0]) == 4:
        order = "ymd"
    elif order != "ymd" and (months or text.count(".") >= 2):
        # Nobody puts the month first in 04.03.2026.
        order = "dmy"
    if months:
        numbers.insert(1, str(months[0]))
    parts = dict(zip(order, numbers, strict=True))
    year = int(parts["y"])
    if len(parts["y"]) == 2:
        year += 2000 if year < 80 else 1900
    try:
        return date(year, int(parts["m"]), int(parts["d"])) if len(parts["y"]) in (2, 4) else None
    except (ValueError, OverflowError):
        return None
