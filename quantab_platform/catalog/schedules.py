"""When a scheduled job is next due."""

import re
from datetime import datetime, timedelta

from cronsim import CronSim, CronSimError

from quantab_platform.domain.schedule import Schedule
from quantab_platform.errors import InputError

# cronsim numbers the name `sun` as 0, even at the end of a range such as `fri-sun`.
_UP_TO_SUNDAY = re.compile(r"(?<!sun)(?<!0)-sun")


def next_due(schedule: Schedule, after: datetime) -> datetime | None:
    """The first time after `after` at which the job runs, or None when it is switched off."""
    if schedule.cron is None:
        return None if schedule.interval is None else after + schedule.interval
    try:
        return next_by_cron(schedule.cron, after)
    except InputError:
        # Release 0.1.0 stored some malformed lines, and one of those must not halt every other job.
        return after + timedelta(hours=1)


def next_by_cron(line: str, after: datetime) -> datetime:
    """The first time after `after` that a cron line matches, by the rules of Debian's crontab."""
    try:
        return next(CronSim(_UP_TO_SUNDAY.sub("-7", line).replace("last", "l"), after))
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f"Cannot use the cron line {line!r}: {str(error).lower() or 'no date matches it'}. "
            "Its fields are minute, hour, day, month and weekday, as in '30 6 * * mon-fri'."
        ) from None
