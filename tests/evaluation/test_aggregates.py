import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robotstack.evaluation import aggregates
from robotstack.evaluation.aggregates import AGGREGATES, estimate

OURS, THEIRS = (
    np.random.RandomState(0).binomial(
        20, [[[0.2, 0.5, 0.6, 0.9, 0.4]], [[0.3, 0.4, 0.4, 0.8, 0.4]]], (2, 6, 5)
    )
    / 20
)
# What rliable 1.2.0 gives for these scores: the estimate, and its interval.
RLIABLE = {
    "IQM": (0.45625, 0.40625, 0.5),
    "mean": (0.48333333, 0.45166667, 0.51333333),
    "median": (0.46666667, 0.375, 0.53333333),
    "improvement": (0.56666667, 0.41944444, 0.71118056),
}


@pytest.mark.parametrize("name", [*AGGREGATES, "improvement"])
def test_agrees_with_rliable(name):
    value, *interval = RLIABLE[name]
    found = (
        estimate(AGGREGATES[name], OURS)
        if name in AGGREGATES
        else estimate(aggregates.improvement, OURS, THEIRS)
    )
    assert found.value == pytest.approx(value, abs=1e-6)
    assert found.interval == pytest.approx(interval, abs=0.01)


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 4))
def test_improvement_is_mann_whitney_s_share(seed, runs, tasks):
    ours, theirs = np.random.default_rng(seed).integers(0, 4, (2, runs, tasks)) / 3
    wins = stats.mannwhitneyu(ours, theirs, method="asymptotic").statistic
    assert aggregates.improvement(ours, theirs) == pytest.approx(wins.mean() / runs**2)


def test_resampling_stays_within_each_task():
    scores = np.array([[0.0, 0.9], [0.0, 1.0], [0.0, 0.8]])
    low, high = estimate(aggregates.mean, scores).interval
    assert 0.4 <= low < 0.45 < high <= 0.5


def test_gives_no_interval_that_it_cannot_know():
    assert estimate(aggregates.iqm, OURS[:2]).interval is None
    assert estimate(aggregates.iqm, np.ones((5, 3))).interval is None
    assert aggregates.burns_interval([0.1, 0.5]) is None
    assert (
        aggregates.correlation([1, 2], [1, 2]) is None
        and aggregates.correlation([1, 1, 1], [1, 2, 3]) is None
    )


def test_burns_s_interval_and_a_profile():
    half = 1.96 * 0.1 / 3**0.5
    assert aggregates.burns_interval([0.1, 0.2, 0.3]) == pytest.approx((0.2 - half, 0.2 + half))
    assert aggregates.share_above(0.5)(np.array([[0.5, 0.6], [0.1, 0.2]])) == 0.25


@pytest.mark.parametrize("pairs", [2, 4, 6])
def test_winning_every_pair_has_the_chance_of_so_many_coins(pairs):
    assert aggregates.paired_p_value(np.ones((pairs, 1)), np.zeros((pairs, 1))) == pytest.approx(2 / 2**pairs)
