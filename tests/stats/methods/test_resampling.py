"""The bootstrap's and the permutation test's kernels, against the plain algorithms on every event."""

import math
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from quantab_platform.stats.methods.bootstrap import method, poisson
from quantab_platform.stats.methods.bootstrap.permutation import Deck
from quantab_platform.stats.methods.bootstrap.poisson import Pool, exact_level
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario

SHAPES = {
    "continuous": Scenario(users=300),
    "ties": Scenario(users=300, step=100),
    "partly rounded": Scenario(users=300, step=100, rounded_users=0.5),
    "very active": Scenario(users=300, pareto=1.2),
    "tiny": Scenario(users=12),
}
shapes = pytest.mark.parametrize("scenario", SHAPES.values(), ids=SHAPES)
WHOLE = (-math.inf, math.inf)


def parts_below(values, threshold, step):
    return np.clip((threshold - values) / step + 0.5, 0, 1) if step else values <= threshold


def plain_quantile(values, level, step):
    low = high = np.quantile(values, level)
    if step:
        low, high = values.min() - step, values.max() + step
        for _ in range(42):
            middle = (low + high) / 2
            short = parts_below(values, middle, step).sum() < level * len(values) - 1e-7
            low, high = (middle, high) if short else (low, middle)
    return high


def plain_resample(sample, weights, level, step):
    return plain_quantile(np.repeat(sample.values, weights[sample.users]), level, step)


def pool_of_users(sample, level):
    """Every user a group of their own, so that a test can choose their weights."""
    exact, order, counts = exact_level(level), np.argsort(sample.values), np.bincount(sample.users)
    surplus = -counts * exact.numerator
    return Pool(exact, *WHOLE, sample.values[order], sample.users[order], np.ones_like(counts), surplus)


@shapes
@pytest.mark.parametrize("level", [0.5, 0.9, 0.333])
def test_the_same_weights_give_the_plain_quantile_or_no_answer(scenario, level):
    sample, step = scenario.draw(1)[0], scenario.step
    weights = np.random.default_rng(2).poisson(1, (scenario.users, 40))
    plain = np.array([plain_resample(sample, column, level, step) for column in weights.T])
    low, high = np.quantile(plain, [0.2, 0.8])

    for bounds in (WHOLE, (low - step / 2, high + step / 2)):
        pool, groups = pool_of_users(sample, level).narrow(*bounds)
        totals = np.zeros((len(pool.sizes), 40), np.int64)
        np.add.at(totals, groups, weights)
        singles = int(np.argmax(np.append(pool.sizes, 0) != 1))
        merged = poisson.Weights(totals[:singles].astype(np.uint8), totals[singles:])
        found = poisson.locate(pool, merged, step)
        answered = ~np.isnan(found)
        np.testing.assert_allclose(found[answered], plain[answered], rtol=1e-7)
        assert answered.all() if bounds == WHOLE else 0 < answered.sum() < 40


@shapes
@pytest.mark.parametrize("first_reach", [3.6, 0.5])
def test_resamples_have_the_plain_distribution_however_often_they_leave_the_window(
    scenario, first_reach, monkeypatch
):
    monkeypatch.setattr(method, "_FIRST_REACH", first_reach)
    monkeypatch.setattr(method, "_SECOND_REACH", 3 * first_reach)
    control, treatment = scenario.draw(3)
    reducer, rng = ArrayReducer.from_samples(control, treatment), np.random.default_rng(4)
    resamples = 200 if first_reach < 1 else 1500
    found = method.resampled_quantiles(reducer, 0.75, scenario.step, (0.03, 0.03), resamples, 5)[0]
    plain = [plain_resample(control, rng.poisson(1, scenario.users), 0.75, scenario.step) for _ in range(500)]

    assert not np.isnan(found).any()
    assert stats.ks_2samp(found.round(4), np.round(plain, 4), method="asymp").pvalue > 0.001


def test_a_wider_window_only_finishes_the_resamples_that_were_open():
    sample = Scenario(users=500).draw(6)[0]
    pool, (low, high) = pool_of_users(sample, 0.5), np.quantile(sample.values, [0.48, 0.52])
    narrow = poisson.resample(pool, [(low, high)], 0, 200, [7])
    wide = poisson.resample(pool, [(low, high), WHOLE], 0, 200, [7])

    left = np.isnan(narrow)
    assert 10 < left.sum() < 100
    np.testing.assert_array_equal(wide[~left], narrow[~left])
    # Drawn again, most would come back inside. A few do anyway, by interpolating across the window's edge.
    inside = sample.values[(sample.values >= low) & (sample.values <= high)]
    assert ((wide[left] < inside.min()) | (wide[left] > inside.max())).mean() > 0.7


def test_weights_are_independent_poisson():
    weights = poisson.draw(np.array([1] * 4000 + [7]), 128, np.random.default_rng(8))
    counts = np.bincount(np.minimum(weights.singles.ravel(), 5))
    expected = np.append(stats.poisson.pmf(range(5), 1), stats.poisson.sf(4, 1)) * counts.sum()

    assert stats.chisquare(counts, expected).pvalue > 0.001
    assert abs(np.corrcoef(weights.singles[:, ::2].ravel(), weights.singles[:, 1::2].ravel())[0, 1]) < 0.007
    assert weights.groups.mean() == pytest.approx(7, abs=0.8)


def test_a_total_is_shared_out_in_proportion_and_in_full():
    joined, sizes, rng = np.array([1, 0, 1, 1]), np.array([1, 4, 2, 5]), np.random.default_rng(9)
    shares = np.array([poisson.share_out(np.array([3, 8]), joined, sizes, rng) for _ in range(1500)])

    assert (shares[:, 1] == 3).all()
    assert (shares.sum(axis=1) == 11).all()
    np.testing.assert_allclose(shares.mean(axis=0), [1, 3, 2, 5], atol=0.12)
    np.testing.assert_allclose(shares.var(axis=0), [7 / 8, 0, 1.5, 15 / 8], rtol=0.15)


def test_shares_are_the_same_whether_drawn_together_or_one_by_one(monkeypatch):
    rng = np.random.default_rng(9)
    joined, sizes, totals = rng.geometric(0.05, 500), rng.integers(1, 50, 500), rng.integers(200, size=1000)
    found = []
    for few in (0, 12, 500):
        monkeypatch.setattr(poisson, "_FEW_DRAWS", few)
        found.append(poisson.share_out(totals, joined, sizes, np.random.default_rng(1)).tolist())

    assert found[0] == found[1] == found[2]
    assert np.bincount(joined, found[0])[joined].tolist() == totals[joined].tolist()


def test_memory_does_not_grow_with_resamples():
    reducer = ArrayReducer.from_samples(*Scenario(users=3000).draw(10))

    def peak(resamples):
        tracemalloc.start()
        method.resampled_quantiles(reducer, 0.5, 0, (0.008, 0.008), resamples, 1)
        method.deck(reducer, 0.5, 0).shuffle(resamples, np.random.default_rng(1))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(1)  # The first call builds the table of weights.
    assert peak(12_000) < peak(4000) + 8000 * 32  # A few doubles for each answer.


class PlainShuffle:
    """The permutation statistic from every event, at the pooled p75."""

    def __init__(self, scenario):
        control, treatment = scenario.draw(11)
        self.users = np.concatenate([control.users, treatment.users])
        self.values, self.step = np.concatenate([control.values, treatment.values]), scenario.step
        self.pivot = plain_quantile(self.values, 0.75, self.step)
        low, high = np.quantile(self.values, [0.65, 0.85])
        self.band = (low - self.step, high + self.step)
        self.labels = np.arange(2 * scenario.users) >= scenario.users

    def statistic(self, labels):
        residuals = np.bincount(self.users, parts_below(self.values, self.pivot, self.step) - 0.75)
        near = (self.values >= self.band[0]) & (self.values <= self.band[1])
        quantiles, variance = [], 0
        for arm in (~labels, labels):
            density = near[arm[self.users]].sum() or 1e-30
            quantiles.append(-residuals[arm].sum() / density)
            variance += np.square(residuals[arm]).sum() / density**2
        return (quantiles[1] - quantiles[0]) / math.sqrt(variance)

    def deck(self, labels):
        treated = labels[self.users]
        samples = (Sample(self.users[rows], self.values[rows]) for rows in (~treated, treated))
        bands = ArrayReducer.from_samples(*samples).window((self.band, self.band))
        return Deck.of(bands, self.pivot, 0.75, self.step)


@shapes
def test_the_same_shuffle_gives_the_plain_statistic(scenario):
    plain, rng = PlainShuffle(scenario), np.random.default_rng(12)
    # With ties, each user's count is rounded to 1/64 of an event.
    tolerance = 1 / 128 if plain.step else 1e-9
    for _ in range(10):
        labels = rng.permutation(plain.labels)
        deck = plain.deck(labels)
        assert deck.statistic(deck.treated) == pytest.approx(plain.statistic(labels), abs=tolerance)


@shapes
def test_shuffles_have_the_plain_distribution(scenario):
    plain, rng = PlainShuffle(scenario), np.random.default_rng(13)
    expected = [plain.statistic(rng.permutation(plain.labels)) for _ in range(1500)]

    assert stats.ks_2samp(plain.deck(plain.labels).shuffle(4000, rng), expected).pvalue > 0.001
