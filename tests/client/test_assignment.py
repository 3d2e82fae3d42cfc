import pytest
from growthbook import Experiment, GrowthBook
from growthbook.core import gbhash
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from quantab_platform.client.assignment import Split, bucket


def split(weights, coverage=1.0, key="lazy-images"):
    names = tuple(f"v{index}" for index in range(len(weights)))
    shares = tuple(weight / sum(weights) for weight in weights)
    return Split(key=key, variants=names, weights=shares, coverage=coverage, id="user_id", phase=1)


@pytest.mark.parametrize(
    ("seed", "unit", "expected"),
    [("seed", "a", 0.0505), ("seed", "b", 0.2696), ("foo", "ab", 0.2575), ("foo", "def", 0.2019)],
)
def test_published_vectors(seed, unit, expected):
    assert bucket(seed, unit) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(), st.text())
def test_hash_equals_growthbooks_for_any_text(seed, unit):
    assert bucket(seed, unit) == gbhash(seed, unit, 2)


@pytest.mark.parametrize("coverage", [0.02, 0.37, 1.0])
@pytest.mark.parametrize("weights", [(1, 1), (90, 10), (1, 1, 1), (5, 3, 1, 1)])
def test_variants_equal_those_of_growthbooks_sdk(weights, coverage):
    ours = split(weights, coverage)
    theirs = Experiment(
        key=ours.key,
        variations=list(ours.variants),
        weights=list(ours.weights),
        coverage=coverage,
        hashVersion=2,
    )
    sdk = GrowthBook()
    for user in [*map(str, range(400)), "007", "Zoë", "用户", "😀"]:
        sdk.set_attributes({"id": user})
        result = sdk.run(theirs)
        assert ours.choose(user) == (result.value if result.inExperiment else None)


def test_a_ramp_moves_nobody():
    before, after = split((2, 1, 1), 0.1), split((2, 1, 1), 0.6)
    entered = {user: before.choose(user) for user in map(str, range(5000)) if before.choose(user)}
    assert 400 < len(entered) < 600
    assert all(after.choose(user) == variant for user, variant in entered.items())


def test_shares_follow_the_weights():
    experiment = split((6, 3, 1))
    chosen = [experiment.choose(f"user-{number}") for number in range(20_000)]
    counts = [chosen.count(variant) for variant in experiment.variants]
    assert chisquare(counts, [12_000, 6000, 2000]).pvalue > 0.001
