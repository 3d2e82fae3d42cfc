import json

import numpy as np
import pytest
from typer.testing import CliRunner

from quantab_platform import Sample, compare
from quantab_platform.cli.main import app

RNG = np.random.default_rng(5)
USERS = np.repeat(np.arange(300), 4)
ARMS = {
    name: Sample(
        USERS + 1000 * number, np.round(RNG.lognormal(RNG.normal(7, 0.6, 300)[USERS], 0.3) * scale, 2)
    )
    for number, (name, scale) in enumerate({"control": 1, "b": 1.3, "c": 1}.items())
}


def lines(*names, end=""):
    return "".join(
        f"{user},{name},{value}{end}\n"
        for name in names
        for user, value in zip(ARMS[name].users, ARMS[name].values, strict=True)
    )


FILE = "user_id,variant,value\n" + lines("b", "control")


def run(content, *options):
    return CliRunner().invoke(app, ["compare", "-", *options], input=content, catch_exceptions=False)


def results(content, *options):
    return json.loads(run(content, *options, "--json").stdout)["results"]


def test_the_numbers_are_those_of_the_python_function_and_of_numpy():
    found = results(FILE, "--statistic", "p50", "--statistic", "mean", "--alpha", "0.1")

    for result, statistic in zip(found, ("p50", "mean"), strict=True):
        expected = compare(ARMS["control"], ARMS["b"], statistic, alpha=0.1)
        assert result["difference"] == pytest.approx(expected.difference.to_dict())
        assert result["p_value"] == pytest.approx(expected.p_value)
    assert found[0]["treatment"] == {
        "variant": "b",
        "users": 300,
        "events": 1200,
        "estimate": np.median(ARMS["b"].values),
    }


def test_other_names_and_spellings_give_the_same_result():
    content = "Title\nVisitor;Arm;Load\n" + lines("b", "control").replace(",", ";").replace(".", ",").replace(
        "control", "old"
    )

    found = results(content, "--user", "visitor", "--variant", "arm", "--value", "load", "--control", "old")

    assert found[0]["difference"] == results(FILE)[0]["difference"]


def test_treatments_and_thresholds_share_alpha_and_thresholds_are_exploratory():
    statistics = [f"--statistic={name}" for name in ("p90", "over2000", "over3000")]

    found = results(FILE + lines("c"), *statistics)

    assert [(each["treatment"]["variant"], each["alpha"]) for each in found] == [
        (variant, alpha) for variant in "bc" for alpha in (0.025, 0.0125, 0.0125)
    ]
    assert ["exploratory" in [note["code"] for note in each["notes"]] for each in found[:3]] == [
        False,
        True,
        True,
    ]


def test_a_method_for_independent_events_is_shown_beside_the_default():
    naive, default = results(FILE, "--method", "naive")

    assert (naive["method"]["name"], naive["method"]["valid"]) == ("naive", False)
    assert naive["method"]["parameters"]["design_effect"] > 1.5
    assert default == results(FILE)[0]
    assert "design effect" in run(FILE, "--method", "naive").stdout


def test_a_seed_repeats_a_bootstrap():
    first, second = (
        results(FILE, "--method", "bootstrap", "--seed", "3", "--resamples", "200") for _ in range(2)
    )

    assert first == second
    assert {"seed": 3, "resamples": 200}.items() <= first[0]["method"]["parameters"].items()


def test_unreadable_rows_are_listed_and_change_the_exit_code():
    done = run(FILE + "u,b,slow\nu,,5\n", "--json")

    document = json.loads(done.stdout)
    assert (done.exit_code, document["rejected"], document["results"]) == (3, 2, results(FILE))
    assert "line 2,402: value 'slow' is not a number" in done.stderr
    assert document["rejects"][1] == {"line": 2403, "reason": "variant is missing"}


def test_one_metric_is_picked_from_a_long_or_a_wide_file():
    long = "user_id,variant,value,metric\n" + lines("b", "control", end=",lcp") + "1,control,5,inp\n"
    wide = "user_id,variant,lcp,inp\n" + lines("b", "control", end=",") + "1,control,,5\n"

    for content in (long, wide):
        assert "--metric lcp" in run(content).stderr
        assert results(content, "--metric", "lcp") == [results(FILE)[0] | {"metric": "lcp"}]
        assert run(content, "--metric", "lcp").exit_code == 0


@pytest.mark.parametrize("column", ["name", "what", "metric_name"])
def test_a_metric_is_picked_from_a_column_of_any_name(column):
    content = f"user_id,variant,value,{column}\n1,control,5,CLS\n" + lines("b", "control", end=",LCP")

    assert "--metric lcp" in run(content).stderr
    for name in ("LCP", "lcp"):
        assert results(content, "--metric", name) == [results(FILE)[0] | {"metric": name}]


@pytest.mark.parametrize("field", ["metric", "experiment"])
def test_an_option_that_picks_no_rows_never_pools_them(field):
    content = "user_id,variant,value,kind\n" + lines("c", end=",cart") + lines("b", "control", end=",pay")

    refused = run(content, f"--{field}", "checkout")
    (picked,) = results(content, f"--{field}", "pay", "--column", f"{field}=kind")

    assert (refused.exit_code, f"If one of kind holds it, add --column {field}=" in refused.stderr) == (
        1,
        True,
    )
    assert picked["difference"] == results(FILE, f"--{field}", "pay")[0]["difference"]


def test_saved_web_vitals_count_once_each():
    def vital(user, name, value):
        inner = {"name": "CLS", "value": value, "delta": 0.1, "id": f"v4-1772357400000-{user}"}
        return json.dumps({"flag": name, **inner}) + "\n"

    reports = [(user, user % 2 == 1, value + user) for user in range(40) for value in (0.5, 1)]
    content = "".join(vital(*report) for report in reports)

    (result,) = results(content, "--variant=flag", "--control=false", "--row-per-user", "--statistic=mean")

    assert result["control"] == {"variant": "false", "users": 20, "events": 20, "estimate": 20}


def test_values_in_several_units_are_compared_in_the_commonest():
    content = "user_id,variant,value,unit\n" + lines("b", "control", end=",ms") + "x,b,1.84,s\n"

    assert results(content, "--statistic=mean") == results(FILE + "x,b,1840\n", "--statistic=mean")
    assert "Values are in ms." in run(content).stdout


def test_rows_without_ids_are_users_only_when_that_is_said():
    rows = [line.partition(",")[2] for line in lines("b", "control").splitlines(keepends=True)]
    content = "variant,value\n" + "".join(rows)
    numbered = "user_id,variant,value\n" + "".join(f"{number},{row}" for number, row in enumerate(rows))

    assert "--row-per-user" in run(content).stderr
    assert results(content, "--row-per-user") == results(numbered)
    assert results(FILE, "--row-per-user") == results(FILE)


def test_a_changed_mix_of_pages_is_noted_as_the_python_function_notes_it():
    rng, samples, rows = np.random.default_rng(1), [], []
    for number, (name, share) in enumerate({"control": 0.2, "b": 0.7}.items()):
        is_slow = rng.random(len(USERS)) < share
        users, values = USERS + 1000 * number, np.round(rng.lognormal(7 + is_slow, 0.3), 2)
        pages = ["/" + "x" * 2000, *np.where(is_slow, "/cart", "/")[1:]]
        samples.append(Sample(users, values, dimensions={"page": [None, *pages[1:]]}))
        rows += [f"{u},{name},{v}, {p}?n={v}\n" for u, v, p in zip(users, values, pages, strict=True)]

    (found,) = results("user_id,variant,value,Page\n" + "".join(rows))

    assert "mix-changed" in [note["code"] for note in found["notes"]]
    expected = compare(*samples, "p90").like_for_like.difference.to_dict()
    assert found["like_for_like"]["difference"] == pytest.approx(expected)


def test_a_row_of_no_metric_is_not_pooled_with_the_others():
    content = "user_id,variant,value,metric\n" + lines("b", "control", end=",lcp") + "1,control,5,\n"

    assert json.loads(run(content, "--json").stdout)["rejects"] == [
        {"line": 2402, "reason": "metric is missing"}
    ]


def test_the_latest_revision_of_an_event_stands():
    revisions = "x,b,1,e,2026-03-02\nx,b,2,e,2026-03-01\nx,b,bad,e,2026-03-03\n"
    content = "user_id,variant,value,event_id,timestamp\n" + lines("b", "control", end=",,") + revisions

    assert results(content, "--statistic", "mean") == results(FILE + "x,b,1\n", "--statistic", "mean")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (FILE + "1000,control,5\n", [], "more than one variant: 1 of 600, such as '1000'"),
        (FILE.replace("control", "a"), [], "--control a"),
        (FILE, ["--control", "contrl"], "Did you mean 'control'?"),
        (FILE + "x,Control,5\n", [], "Spell them one way"),
        ("user_id,variant,value\n" + lines("b"), [], "only the variant 'b'"),
        ("user_id,variant,value\n", [], "only a header"),
        ("user_id,variant,ms\n", [], "--value NAME"),
        ("user_id,variant,value\n" + "".join(f"{n},{n},1\n" for n in range(101)), [], "101 variants"),
        (FILE, ["--statistic", "p100"], "between 0 and 100"),
        (FILE, ["--method", "magic"], "Unknown method"),
        (FILE, ["--alpha", "5"], "alpha must be"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_what_cannot_be_compared_gets_a_message(content, options, message):
    done = run(content, *options)

    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.stderr


def test_too_little_data_is_said_and_is_no_failure():
    (result,) = results("user_id,variant,value\n1,control,1\n2,b,2\n")

    assert (result["status"], result["p_value"]) == ("insufficient-data", None)


def test_proportions_gives_the_worked_example():
    def proportions(*arguments):
        return CliRunner().invoke(app, ["proportions", *arguments], catch_exceptions=False)

    (result,) = json.loads(proportions("1796/6000", "1,925/6,000", "--json").stdout)["results"]

    assert result["p_value"] == pytest.approx(0.01090, abs=5e-6)
    assert result["difference"] == pytest.approx(
        {"estimate": 0.0215, "low": 0.004953, "high": 0.038047}, abs=1e-6
    )
    assert "two-proportion" in proportions("1796/6000", "1925/6000").stdout
    assert [proportions(bad, "1/2").exit_code for bad in ("30%", "3/2")] == [2, 1]


def test_a_limit_on_a_users_events_is_that_of_the_python_function():
    for limit in (2, "off"):
        expected = compare(ARMS["control"], ARMS["b"], max_events_per_user=limit)
        (found,) = results(FILE, "--max-events-per-user", str(limit))
        assert found["difference"] == pytest.approx(expected.difference.to_dict())
    assert '"auto" or "off"' in run(FILE, "--max-events-per-user", "few").stderr


def test_failures_count_as_the_worst_values_and_are_pointed_out_until_declared():
    content = FILE + "".join(f"failed{n},b,-1\n" for n in range(100))

    (found,) = results(content, "--statistic", "p50", "--failure-value", "-1")

    assert found["treatment"]["estimate"] == pytest.approx(np.median([*ARMS["b"].values, *[np.inf] * 100]))
    assert "differs by variant (b 25.0%, control 0.0%)" in run(content).stdout
    assert "add --failure-value -1" in run(content).stdout
    for declared in ("-1", "none"):
        assert "--failure-value" not in run(content, "--failure-value", declared).stdout


@pytest.mark.parametrize(("column", "warns"), [("value (ms)", True), ("lcp", True), ("value", False)])
def test_negative_values_are_suspect_in_a_time(column, warns):
    content = FILE.replace("value", column) + "".join(
        f"odd{n},{('b', 'control')[n % 2]},-{n}\n" for n in range(1, 7)
    )

    assert ("6 users sent a negative value" in run(content).stdout) == warns


@pytest.mark.parametrize(
    ("column", "last"),
    [("name", "1,control,5,LCP\n"), ("what", "1,control,5,LCP\n" * 3000)],
    ids=["one", "most"],
)
def test_metrics_that_show_only_far_down_the_file_are_not_pooled(column, last):
    content = f"user_id,variant,value,{column}\n" + lines("b", "control", end=",cart_time") + last

    assert "more than one metric" in run(content).stderr
    assert results(content, "--metric", "cart_time") == [results(FILE)[0] | {"metric": "cart_time"}]
