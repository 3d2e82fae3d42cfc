from datetime import UTC, datetime, timedelta

import pytest

from quantab_platform.catalog.schedules import next_due
from quantab_platform.domain.schedule import Schedule
from quantab_platform.errors import InputError

MONDAY = datetime(2026, 3, 2, 6, tzinfo=UTC)


def next_days(line, count):
    times = [MONDAY]
    for _ in range(count):
        times.append(next_due(Schedule.parse(line), times[-1]))
    return [time.day for time in times[1:]]


@pytest.mark.parametrize(
    ("line", "days"),
    [
        ("0 6 * * *", [3, 4, 5]),
        ("0 6 * * 0", [8, 15]),
        ("0 6 * * 7", [8, 15]),
        ("0 6 * * 1-5", [3, 4, 5, 6, 9]),
        ("0 6 * * SUN-tue", [3, 8, 9]),
        ("0 6 * * fri-sun", [6, 7, 8, 13]),
        ("0 6 * * */3", [4, 7, 8, 11]),
        ("0 6 4 * mon", [4, 9, 16]),
    ],
)
def test_cron_lines_mean_what_they_mean_in_crontab(line, days):
    assert next_days(line, len(days)) == days


def test_an_interval_counts_from_the_last_run_and_off_never_comes():
    assert next_due(Schedule.parse("every 90s"), MONDAY) == MONDAY + timedelta(seconds=90)
    assert next_due(Schedule.parse("off"), MONDAY) is None


@pytest.mark.parametrize(
    "line", ["61 * * * *", "0 6 * * 8", "0 6 * * 5-1", "0 0 30 2 *", "a b c d e", "*/0 * * * *"]
)
def test_a_cron_line_that_cannot_run_is_refused(line):
    with pytest.raises(InputError, match="Cannot use the cron line"):
        next_due(Schedule.parse(line), MONDAY)
