import math
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.analysis.model import Standing
from quantab_platform.domain.guardrail import Guardrail, Tolerance
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.reporting.html.charts import Axis, Canvas
from quantab_platform.reporting.terminal.layout import columns
from quantab_platform.reporting.terminal.results import render_results
from quantab_platform.stats.methods.proportion import compare_proportions
from quantab_platform.stats.options import FAILED
from quantab_platform.stats.results import Arm, Interval, MassPoint, Method, Note, Result
from quantab_platform.words import numbers
from quantab_platform.words.sentences import describe, describe_reach, describe_standing, tone

LOAD = Metric(name="load", unit="ms")
RESULT = Result(
    metric="load",
    statistic="p90",
    control=Arm("control", 6000, 26755, 3506.1),
    treatment=Arm("lazy", 6000, 26729, 3632.0),
    difference=Interval(125.9, 10.7, 241.1),
    relative=Interval(0.036, 0.003, 0.070),
    p_value=0.032,
    alpha=0.05,
    method=Method("cluster-score"),
)
NO_NUMBERS = replace(RESULT, status="insufficient-data", difference=None, relative=None, p_value=None)
sizes = st.floats(-1e100, 1e100)


def changed(*bounds, **fields):
    return replace(RESULT, difference=Interval(*bounds), **fields)


@pytest.mark.parametrize(
    ("result", "metric", "expected_tone", "sentence"),
    [
        (RESULT, LOAD, "worse", "p90 is 126 ms slower, between 11 and 241 ms."),
        (changed(-125.9, -241.1, -10.7), LOAD, "better", "p90 is 126 ms faster, between 11 and 241 ms."),
        (
            changed(0.1259, 0.0107, 0.2411),
            replace(LOAD, unit="s"),
            "worse",
            "p90 is 0.13 s slower, between 0.01 and 0.24 s.",
        ),
        (
            RESULT,
            replace(LOAD, better="higher"),
            "better",
            "p90 is 126 ms longer (better), between 11 and 241 ms.",
        ),
        (RESULT, replace(LOAD, unit="kB"), "worse", "p90 is 126 kB higher (worse), between 11 and 241 kB."),
        (RESULT, None, "changed", "p90 is 126 higher, between 11 and 241."),
        (RESULT, Metric(name="revenue"), "changed", "p90 is 126 higher, between 11 and 241."),
        (changed(126, 0.3, 252), LOAD, "worse", "p90 is 126 ms slower, between 0.3 and 252 ms."),
        (changed(126, 11, math.inf), LOAD, "worse", "p90 is 126 ms slower, by at least 11 ms."),
        (
            changed(30, -20, 90, p_value=0.4),
            LOAD,
            "unclear",
            "p90 shows no clear change: between 20 ms faster and 90 ms slower.",
        ),
        (
            changed(30, -20, math.inf, p_value=0.4),
            LOAD,
            "unclear",
            "p90 shows no clear change: between 20 ms faster and any amount slower.",
        ),
        (
            replace(RESULT, p_value=0.06),
            LOAD,
            "unclear",
            "p90 shows no clear change: between 11 ms slower and 241 ms slower.",
        ),
        (
            replace(RESULT, statistic="mean"),
            LOAD,
            "worse",
            "The mean is 126 ms slower, between 11 and 241 ms.",
        ),
        (
            changed(0.0215, 0.004953, 0.038047, statistic="over3000"),
            LOAD,
            "worse",
            "The share of users above 3,000 ms is 2.15 points higher (worse), between 0.50 and 3.80 points.",
        ),
        (
            replace(NO_NUMBERS, reason="Too few users."),
            LOAD,
            "insufficient",
            "No verdict on p90. Too few users.",
        ),
        (
            replace(RESULT, method=Method("naive", unit="event", valid=False)),
            LOAD,
            "invalid",
            "No verdict on p90: naive assumes independent events, and these are not.",
        ),
        (
            RESULT.with_notes(Note("exploratory", "")),
            LOAD,
            "worse",
            "p90 is 126 ms slower, between 11 and 241 ms (exploratory).",
        ),
    ],
)
def test_a_result_in_a_sentence(result, metric, expected_tone, sentence):
    assert (tone(result, metric), describe(result, metric)) == (expected_tone, sentence)


def test_a_withheld_verdict_gives_neither_size_nor_direction():
    assert describe(RESULT, LOAD, withheld=True) == "No verdict on p90: the data cannot be trusted."


def test_a_sentence_that_stands_alone_names_metric_and_variant():
    assert describe(RESULT, LOAD, named=True).startswith("load p90 in lazy is 126 ms slower")


def test_more_timeouts_are_worse_although_the_quantile_cannot_move():
    point = MassPoint(30_000, "at-or-above", 0.04, 0.21, Interval(0.17, 0.15, 0.19), 1e-9)
    result = replace(NO_NUMBERS, mass_point=point)
    assert tone(result, LOAD) == "worse"
    assert "stuck at 30,000 ms" in describe(result, LOAD)
    assert "from 4.00% to 21.00%, a clear change" in describe(result, LOAD)
    assert "has reached the cap of 30,000 ms" in describe(replace(RESULT, mass_point=point), LOAD)


def standing(state, tolerance):
    guardrail = Guardrail(measure=Measure.parse("load:p90"), tolerance=Tolerance.parse(tolerance))
    relative = guardrail.tolerance.relative
    harm, detectable = (RESULT.relative, 0.083) if relative else (RESULT.difference, 315.2)
    return Standing(
        guardrail=guardrail, result=RESULT, state=state, harm=harm, detectable=detectable, relative=relative
    )


@pytest.mark.parametrize(
    ("state", "tolerance", "ending"),
    [
        ("watching", "5%", "within the 5% tolerance so far."),
        ("watching", "0.2s", "within the 0.2s tolerance so far."),
        ("watching", "0.1s", "it may be beyond the 0.1s tolerance, but that is not yet certain."),
        ("safe", "10%", "safely within the 10% tolerance."),
        ("breached", "5ms", "the 5ms guardrail is breached."),
    ],
)
def test_a_guardrail_is_set_against_its_tolerance(state, tolerance, ending):
    assert (
        describe_standing(standing(state, tolerance), LOAD)
        == f"p90 is 126 ms slower, between 11 and 241 ms; {ending}"
    )


def test_bad_data_withholds_every_state_but_a_breach():
    assert "tolerance" not in describe_standing(standing("watching", "5%"), LOAD, withheld=True)
    assert "is breached" in describe_standing(standing("breached", "5ms"), LOAD, withheld=True)


def test_a_breach_without_an_interval_opens_with_the_breach():
    gross = replace(
        standing("breached", "5%"), result=replace(NO_NUMBERS, reason="All timed out."), harm=None
    )
    assert describe_standing(gross, LOAD) == "The 5% guardrail on p90 is breached. All timed out."
    assert describe_standing(replace(gross, why="It sent nothing."), LOAD).endswith(
        "breached. It sent nothing."
    )


def test_an_undecided_guardrail_says_what_it_could_see():
    assert "8.3%" in describe_reach(standing("watching", "5%"), LOAD)
    assert "315 ms" in describe_reach(standing("watching", "200ms"), LOAD)
    assert describe_reach(standing("safe", "10%"), LOAD) is None


@given(sizes, st.none() | st.integers(0, 12))
def test_a_number_reads_back_close_and_keeps_its_sign(value, decimals):
    shown = float(numbers.number(value, decimals, signed=True).replace(",", ""))
    assert (shown > 0, shown < 0) == (value > 0, value < 0)
    assert shown == pytest.approx(value, rel=1e-3, abs=0 if decimals is None else 0.51 * 10**-decimals)


def test_neither_a_p_value_nor_a_level_is_rounded_to_certainty():
    assert [numbers.p_statement(p) for p in (0.0, 0.00057, 0.032)] == [
        "p < 0.0001",
        "p = 0.00057",
        "p = 0.032",
    ]
    assert [numbers.confidence(alpha) for alpha in (0.05, 0.025, 1e-6)] == ["95%", "97.5%", "99.9999%"]


@given(st.lists(sizes | st.just(math.inf), max_size=4))
def test_an_axis_holds_its_values_and_has_a_few_distinct_marks(values):
    axis = Axis.covering(values)
    assert all(0 <= axis.place(value) <= 100 for value in values if math.isfinite(value))
    assert 2 <= len(axis.ticks) <= 7
    assert len({tick.label for tick in axis.ticks}) == len(axis.ticks)


def test_a_band_is_broken_where_an_interval_is_missing():
    canvas, known = Canvas(Axis(0, 4), Axis(0, 10)), Interval(5, 0, 10)
    bands = [
        shape.path
        for shape in canvas.band([(0, known), (1, known), (2, None), (4, known)])
        if shape.style == "band"
    ]
    assert bands == ["M0 0L25 0L25 100L0 100Z", "M100 0L100 100Z"]


def test_a_block_fits_80_columns_and_names_its_method():
    text = render_results([RESULT.with_notes(Note("long", "word " * 60))])
    assert "+126 [+11, +241], p = 0.032" in text
    assert "cluster-score by user, fixed horizon, 95% interval" in text
    assert max(map(len, text.splitlines())) <= 80


def test_a_corrected_level_is_spelled_out_where_the_p_value_would_mislead():
    assert "p = 0.032 (needs p < 0.0125)" in render_results([replace(RESULT, alpha=0.0125)])


def test_two_counts_are_shown_as_shares_of_users():
    text = render_results([compare_proportions((1796, 6000), (1925, 6000))])
    assert "+2.15 points [+0.50, +3.80], z = 2.546, p = 0.011" in text
    assert "events" not in text


def test_names_cannot_steer_a_terminal():
    name = "[red]x\x1b[2J\nfake line"
    text = render_results([replace(RESULT, treatment=Arm(name, 1, 1, 1.0))])
    assert "\x1b" not in text
    assert r"[red]x\x1b[2J\nfake line" in text


@pytest.mark.parametrize(
    ("value", "side", "fact"),
    [
        (0, "above", "-4.00 points [-5.00, -3.00] in events above 0 ms"),
        (FAILED, "at-or-above", "-4.00 points [-5.00, -3.00] in failures"),
        (-FAILED, "above", "+4.00 points [+3.00, +5.00] in failures"),
    ],
)
def test_a_share_names_its_events_and_has_their_sign(value, side, fact):
    point = MassPoint(value, side, 0.5, 0.46, Interval(-0.04, -0.05, -0.03), 0.01)
    assert numbers.changes(replace(NO_NUMBERS, mass_point=point), LOAD) == [("share", f"{fact}, p = 0.010")]


def test_one_point_is_singular():
    changes = [numbers.Scale.share().change(size) for size in (0.01, -0.01, 0.015, 0.11)]
    assert changes == ["+1 point", "-1 point", "+1.5 points", "+11 points"]


def test_wide_characters_stay_aligned():
    assert columns([("日本", "1"), ("uk", "22")], right=(1,)) == ["日本   1", "uk    22"]


def test_terminal_output_loads_no_template_engine():
    code = "import sys, quantab_platform.reporting.terminal.results; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
