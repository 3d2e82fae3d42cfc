"""Waiting between attempts, on a clock that may jump."""

from datetime import datetime, timedelta

# How far the clocks of two monitors may differ before it counts as a jump.
CLOCK_SKEW = timedelta(minutes=2)


def backoff(failures: int, first: timedelta, longest: timedelta) -> timedelta:
    return min(first * (1 << min(failures - 1, 20)), longest)


def jumped_back(moment: datetime, now: datetime) -> bool:
    """Whether a time that should be past lies ahead. Waiting for it would leave the store unwatched."""
    return moment > now + CLOCK_SKEW
