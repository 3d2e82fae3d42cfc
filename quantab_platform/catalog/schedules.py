"""When a scheduled job is next due."""

import re
from datetime import UTC, datetime, timedelta

from quantab_platform.domain.schedule import Schedule
from quantab_platform.errors import InputError

_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun")
_WEEKDAY_RANGE = re.compile(r"(?:\*|(?P<first>[0-7])(?:-(?P<last>[0-7]))?)(?:/(?P<step>[1-7]))?")


def next_due(schedule: Schedule, after: datetime) -> datetime | None:
    """The first time after `after` at which the job runs, or None when it is switched off."""
    if schedule.cron is None:
        return None if schedule.interval is None else after + schedule.interval
    try:
        return _next_by_cron(schedule.cron, after)
    except ValueError as error:
        raise InputError(
            f"Cannot use the cron line {schedule.cron!r}: {error}. "
            "Its fields are minute, hour, day, month and weekday, as in '30 6 * * mon-fri'."
        ) from None


def _next_by_cron(line: str, after: datetime) -> datetime:
    from apscheduler.triggers.cron import CronTrigger

    minute, hour, day, month, weekday = line.split()
    days = [{"day": day}, {"day_of_week": _spell_out(weekday)}]
    # crontab runs when either day field matches, unless one starts with `*`. APScheduler always wants both.
    alternatives = [days[0] | days[1]] if "*" in (day[0], weekday[0]) else days
    triggers = [CronTrigger(minute=minute, hour=hour, month=month, timezone=UTC, **on) for on in alternatives]
    times = [trigger.get_next_fire_time(None, after + timedelta(microseconds=1)) for trigger in triggers]
    due: datetime | None = min(filter(None, times), default=None)
    if due is None:
        raise ValueError("no date matches it")
    return due


def _spell_out(weekdays: str) -> str:
    """Name every day, because APScheduler counts from Monday and crontab from Sunday."""
    numbered = re.sub("[a-z]+", lambda name: _weekday_number(name[0]), weekdays.replace("-sun", "-7"))
    names: list[str] = []
    for part in numbered.split(","):
        match = _WEEKDAY_RANGE.fullmatch(part)
        if match is None:
            raise ValueError(f"{weekdays!r} does not name weekdays")
        first = int(match["first"] or 0)
        last = int(match["last"] or (first if match["first"] and not match["step"] else 7))
        if last < first:
            raise ValueError(f"the weekdays {weekdays!r} run backwards")
        names += _WEEKDAYS[first : last + 1 : int(match["step"] or 1)]
    return ",".join(dict.fromkeys(names))


def _weekday_number(name: str) -> str:
    return str(_WEEKDAYS.index(name)) if name in _WEEKDAYS else name
