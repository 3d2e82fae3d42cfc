"""A quick, seeded part of the study, and checks of the study's own shortcuts."""

import numpy as np
import pytest
from scipy import stats

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.options import Options
from tests.calibration import many_looks
from tests.calibration.__main__ import all_cells, main
from tests.calibration.study import Limits

CELLS = {cell.key: cell for cell in all_cells()}
QUICK = {
    "Events taken as independent: 6,000 users an arm": 100,
    "False positives: 100 users an arm": 60,
    "Coverage: half the spread, 90/10": 150,
    "False alarms over many looks: a fixed population": 60,
    "Variance reduction: six, 100 users an arm": 150,
    "Results withheld: a cap that 28% of events reach": 30,
}


@pytest.mark.parametrize(("key", "runs"), QUICK.items(), ids=QUICK)
def test_the_first_runs_of_a_cell_hold(key, runs):
    assert [figure for figure in CELLS[key].run(runs) if not figure["holds"]] == []


def test_every_kind_of_cell_gives_outcomes():
    one_of_each = {
        (cell.table, getattr(cell.trial, "func", cell.trial)): cell for cell in reversed(CELLS.values())
    }
    assert all(list(cell.trial(np.random.default_rng(1))) for cell in one_of_each.values())


def test_a_rate_fails_only_beyond_simulation_error():
    def holds(hits):
        return Limits(0.035, 0.05).judge([True] * hits + [False] * (2000 - hits))[1]

    assert [holds(hits) for hits in (40, 50, 130, 135)] == [False, True, True, False]


@pytest.mark.parametrize("draw", many_looks.DRAWS.values(), ids=many_looks.DRAWS)
@pytest.mark.parametrize("name", ["p50", "p90", "mean", "over3000"])
def test_the_real_z_stays_within_the_margin_of_the_cheap_ones(draw, name):
    stream, statistic = draw(np.random.default_rng(2), harm=0), Statistic.parse(name)
    looks = stream.looks(1000)[np.geomspace(1, 999, 30).astype(int)]
    for events, z, margin in zip(looks, *stream.running_z(statistic, looks), strict=True):
        result = compare_reduced(stream.reducer(events), statistic, Options())
        real = stats.norm.isf((result.p_value or 1) / 2)
        assert real < abs(z) + margin
        if statistic.kind == "quantile":
            assert real < abs(stream.score_z(statistic.parameter, events)) + many_looks.SLACK


def test_the_command_splits_a_file_and_resumes_from_finished_cells(tmp_path, capsys):
    rng, data = np.random.default_rng(3), tmp_path / "visits.csv"
    data.write_text(
        "user_id,value\n" + "".join(f"u{rng.integers(400)},{rng.random()}\n" for _ in range(1500))
    )
    arguments = ["--data", str(data), "--only", "real data", "--runs", "20", "--folder", str(tmp_path)]

    assert main(arguments) == 0
    first = capsys.readouterr()
    assert main(arguments) == 0
    second = capsys.readouterr()

    assert "| visits | p90 |" in first.out
    assert (second.out, second.err) == (first.out, "")
