"""What `compare` accepts, what it refuses, and how methods are found."""

import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.errors import InputError, UnsupportedError
from quantab_platform.stats import registry
from quantab_platform.stats.compare import compare
from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.results import Method, Result
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario

SAMPLES = Scenario(users=200, effect=0.2).draw(1)
IDS = {
    "list": lambda ids: ids.tolist(),
    "negative int16": lambda ids: (ids - 300).astype(np.int16),
    "sparse": lambda ids: ids * 10**15,
    "top of uint64": lambda ids: np.uint64(2**64 - 1) - ids.astype(np.uint64),
    "beyond 64 bits": lambda ids: [2**70 + int(user) for user in ids],
    "whole floats": lambda ids: ids.astype(float),
    "other floats": lambda ids: ids + 0.5,
    "fixed-width text": lambda ids: ids.astype(str),
    "NumPy strings": lambda ids: ids.astype(np.dtypes.StringDType()),
    "bytes": lambda ids: [b"\xff%d" % user for user in ids],
    "UUID": lambda ids: [uuid.UUID(int=int(user)) for user in ids],
    "numbers and their text": lambda ids: [str(u) if row % 2 else int(u) for row, u in enumerate(ids)],
    "pandas text": lambda ids: pd.Series(ids, index=ids[::-1]).astype("string"),
    "pandas nullable": lambda ids: pd.Series(ids, dtype="Int64"),
    "pandas categories": lambda ids: pd.Series(ids.astype(str), dtype="category"),
    "polars text": lambda ids: pl.Series(ids).cast(pl.String),
    "polars categories": lambda ids: pl.Series(ids).cast(pl.String).cast(pl.Categorical),
}


@pytest.mark.parametrize("kind", IDS)
def test_any_kind_of_id_gives_the_same_result(kind):
    result = compare(*(Sample(IDS[kind](sample.users), sample.values) for sample in SAMPLES))
    expected = compare(*SAMPLES)
    assert (result.control, result.treatment) == (expected.control, expected.treatment)
    assert result.p_value == pytest.approx(expected.p_value)


@pytest.mark.parametrize(
    "column", [list, tuple, pd.Series, pl.Series, lambda v: pd.Series(v, dtype="Float64")]
)
def test_any_kind_of_column_gives_the_same_result(column):
    assert compare(*(Sample(sample.users, column(sample.values)) for sample in SAMPLES)) == compare(*SAMPLES)


@pytest.mark.parametrize("treatment_kind", ["list", "fixed-width text", "whole floats"])
@pytest.mark.parametrize("control_kind", ["list", "polars text"])
@pytest.mark.parametrize("far", [300, 10**12])
def test_a_user_in_both_arms_is_refused(control_kind, treatment_kind, far):
    control = Sample(IDS[control_kind](np.array([5, 6, 7, 7])), range(4))
    treatment = Sample(IDS[treatment_kind](np.r_[7:300, far]), range(294))
    with pytest.raises(InputError, match=r"1 user id\(s\) are in both arms, such as '7'"):
        compare(control, treatment)


def test_ids_are_text():
    assert compare(Sample(["007", "07"], [1, 2]), Sample([7, 8], [1, 2])).control.users == 2


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9), min_size=1), st.booleans())
def test_codes_lead_back_to_their_ids(ids, as_text):
    ids = np.array(ids).astype(str) if as_text else np.array(ids)
    encoded = user_codes.encode(ids)
    assert user_codes.listed(encoded.labels)[encoded.codes].tolist() == ids.tolist()
    assert len(set(encoded.codes)) == len(set(ids))


@pytest.mark.parametrize(
    ("users", "values", "message"),
    [
        ([1, 2], [1.0], "2 user ids and 1 values"),
        ([1, 2], [1, float("nan")], "position 1 holds nan"),
        ([1, 2], [float("inf"), 1], "position 0 holds inf"),
        ([1, 2], [1, None], "position 1 holds nan"),
        ([1, 2], pl.Series([1, None]), "position 1 holds nan"),
        ([1, 2], [1, "slow"], "must all be numbers"),
        ([1, 2], np.array([1, 2], "timedelta64[ms]"), "Convert them"),
        ([1, 2], np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ([1, 2], [[1, 2], [3]], "must be flat"),
        ([1, 2], pd.DataFrame({"value": [1, 2]}), "one column"),
        ("ab", [1, 2], "must be a list"),
        ({1, 2}, [1, 2], "must be a list"),
        (["a", None], [1, 2], "id is missing"),
        (["a", float("nan")], [1, 2], "id is missing"),
        (["a", ""], [1, 2], "id is missing"),
        (pd.Series(["a", None], dtype="string"), [1, 2], "id is missing"),
        (pl.Series([1, None]), [1, 2], "position 1 is missing"),
        (np.array([1e17, 2e17]), [1, 2], "too large to be exact"),
        ([{}, {}], [1, 2], "single values"),
    ],
)
def test_bad_data_is_refused_with_its_cause(users, values, message):
    with pytest.raises(InputError, match=message):
        compare(Sample(users, values), SAMPLES[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistic": "p100"}, "between 0 and 100"),
        ({"statistic": 0.9}, "Use one like p50"),
        ({"method": "t-test"}, "Use one of: cluster-score"),
        ({"alpha": 0.95}, "alpha must be"),
        ({"alpha": "0.05"}, "alpha must be"),
        ({"horizon": "sequential"}, "'fixed' or 'anytime'"),
        ({"alternative": "larger"}, "alternative must be"),
        ({"step": -1}, "step must be"),
        ({"cap": float("nan")}, "cap must be"),
        ({"resamples": 10**9}, "resamples must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"planned_events": 0}, "planned_events must be"),
    ],
)
def test_bad_options_are_refused_with_the_rule(options, message):
    with pytest.raises(InputError, match=message):
        compare(*SAMPLES, **options)


def test_bare_values_are_not_a_sample():
    with pytest.raises(InputError, match=r"control must be a Sample\(users, values\); got list"):
        compare([1, 2], SAMPLES[1])


def test_a_method_that_cannot_handle_the_statistic_names_the_default():
    with pytest.raises(UnsupportedError, match="Use cluster-delta"):
        compare(*SAMPLES, "mean", method="cluster-score")


@pytest.mark.parametrize("statistic", ["p50", "mean", "over3000"])
def test_empty_arms_are_still_described(statistic):
    result = compare(Sample([], []), Sample([1, 1], [2000, 4000]), statistic)
    assert (result.status, result.control.estimate) == ("insufficient-data", None)
    assert result.treatment.estimate == (1 if statistic == "over3000" else 3000)
    assert compare(Sample([], []), Sample([], []), statistic).treatment.estimate is None


def test_a_result_cannot_be_built_without_its_method():
    result = compare(*SAMPLES)
    with pytest.raises(TypeError, match="method"):
        Result(statistic="p90", control=result.control, treatment=result.treatment, alpha=0.05)


def test_parameters_become_plain_json():
    method = Method("custom", parameters={"ranks": np.array([1, 2]), "limit": np.float64("inf")})
    assert method.to_dict()["parameters"] == {"ranks": [1, 2], "limit": None}


def test_another_package_can_add_a_method(tmp_path, monkeypatch, request):
    (tmp_path / "undecided.py").write_text(
        "from quantab_platform.stats.registry import MethodSpec\n"
        "from quantab_platform.stats.results import Insufficient\n"
        "spec = MethodSpec('undecided', lambda *_: Insufficient('It never knows.'), version=3)\n"
    )
    (info := tmp_path / "undecided-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: undecided\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[quantab.methods]\nundecided = undecided:spec\nbroken = absent:spec\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry._plugins.cache_clear()
    request.addfinalizer(registry._plugins.cache_clear)
    result = compare(*SAMPLES, method="undecided")
    assert (result.method.name, result.method.version, result.reason) == ("undecided", 3, "It never knows.")
    with pytest.raises(UnsupportedError, match="'broken' failed to load"):
        compare(*SAMPLES, method="broken")


def test_the_default_method_loads_no_heavy_library():
    program = (
        "import sys; from quantab_platform import Sample, compare;"
        "compare(Sample(range(99), range(99)), Sample(range(99, 198), range(99)), 'p50');"
        "print(sorted({'scipy', 'pandas', 'polars', 'sqlalchemy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_the_scenario_has_the_quantiles_that_it_states():
    scenario = Scenario(users=60_000, effect=0.1, shift=50, spread=1.2, tail=0.5)
    samples = scenario.draw(1)
    for level in (0.5, 0.9):
        found = [np.quantile(sample.values, level) for sample in samples]
        assert found == pytest.approx(scenario.quantiles(level), rel=0.02)
    assert len(samples[0]) / 60_000 == pytest.approx(4.46, rel=0.02)
    assert np.array_equal(scenario.draw(1)[1].values, samples[1].values)
