"""When an experiment's jobs run."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from quantab_platform.domain.text import check_text
from quantab_platform.domain.times import format_duration, parse_duration
from quantab_platform.errors import InputError

_CRON_FIELDS = 5
_SHORTEST = timedelta(seconds=1)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """An interval, or a five-field cron line in UTC. With neither, the job is switched off."""

    interval: timedelta | None = None
    cron: str | None = None

    @classmethod
    def parse(cls, text: "str | timedelta | Schedule") -> Self:
        line = format_duration(text) if isinstance(text, timedelta) else " ".join(str(text).lower().split())
        check_text("schedule", line)
        if line == "off":
            return cls()
        if len(line.split()) == _CRON_FIELDS:
            return cls(cron=line)
        try:
            interval = parse_duration(line.removeprefix("every "))
        except InputError:
            raise InputError(
                f"Cannot read the schedule {text!r}. Use an interval such as 15m, "
                "a cron line such as '0 6 * * mon-fri', or off."
            ) from None
        if interval < _SHORTEST:
            raise InputError(f"The interval {text!r} is too short. Use 1s or more, or off.")
        return cls(interval=interval)

    @property
    def enabled(self) -> bool:
        return self.interval is not None or self.cron is not None

    def __str__(self) -> str:
        return format_duration(self.interval) if self.interval else self.cron or "off"


DEFAULT_SCHEDULES = {
    "analysis": Schedule(interval=timedelta(hours=1)),
    "aa": Schedule(interval=timedelta(days=1)),
    "guardrails": Schedule(interval=timedelta(minutes=1)),
}
JOBS = tuple(DEFAULT_SCHEDULES)
