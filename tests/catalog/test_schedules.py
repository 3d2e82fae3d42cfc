from datetime import UTC, datetime, timedelta

import pytest

from quantab_platform.catalog.schedules import next_by_cron, next_due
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
        ("0 6 * * sun-sun", [8, 15]),
        ("0 6 * * mon-5/2", [4, 6, 9]),
        ("0 6 4 * mon", [4, 9, 16]),
        ("0 6 */2 * mon", [9, 23]),
        ("0 6 last * *", [31, 30]),
        ("0 */24 * * *", [3, 4]),
    ],
)
def test_cron_lines_mean_what_they_mean_in_crontab(line, days):
    assert next_days(line, len(days)) == days


@pytest.mark.parametrize(
    ("field", "months"),
    [
        ("jan-dec/3", [4, 7, 10, 1]),
        ("jan-6", [4, 5, 6, 1]),
        ("feb/5", [7, 12, 2]),
        ("MAY,9-oct", [5, 9, 10, 5]),
    ],
)
def test_months_may_be_named_in_ranges_and_steps(field, months):
    times = [MONDAY]
    for _ in months:
        times.append(next_due(Schedule.parse(f"0 6 1 {field} *"), times[-1]))
    assert [time.month for time in times[1:]] == months


def test_a_malformed_line_that_was_stored_earlier_runs_hourly():
    assert next_due(Schedule(cron="0 6 1 nov-2 *"), MONDAY) == MONDAY + timedelta(hours=1)


def test_an_interval_counts_from_the_last_run_and_off_never_comes():
    assert next_due(Schedule.parse("every 90s"), MONDAY) == MONDAY + timedelta(seconds=90)
    assert next_due(Schedule.parse("off"), MONDAY) is None


@pytest.mark.parametrize(
    "line",
    ["61 * * * *", "0 6 * * 8", "0 6 * * 5-1", "0 0 30 2 *", "a b c d e", "*/0 * * * *", "0 6 1 nov-2 *"],
)
def test_a_cron_line_that_cannot_run_is_refused(line):
    with pytest.raises(InputError, match="Cannot use the cron line"):
        next_by_cron(line, MONDAY)
