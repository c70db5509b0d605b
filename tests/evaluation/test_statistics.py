import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robotstack.core.loop import Outcome
from robotstack.evaluation.statistics import mean_interval, pooled_score, score, wilson_interval


@given(st.integers(0, 500), st.integers(0, 500))
def test_wilson_matches_scipy(successes, failures):
    episodes = max(1, successes + failures)
    expected = stats.binomtest(successes, episodes).proportion_ci(method="wilson")
    low, high = wilson_interval(successes, episodes)
    assert (low, high) == pytest.approx(tuple(expected)) and 0 <= low <= successes / episodes <= high <= 1


def test_the_mean_interval_matches_scipy():
    values = np.random.default_rng(0).normal(size=7).tolist()
    assert mean_interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert mean_interval([1.0]) is None


def test_a_task_without_success_is_scored_by_return():
    result = score([Outcome(5, total_reward=1.0), Outcome(5, total_reward=3.0)])
    assert (result.rate, result.ci95, result.value) == (None, None, 2.0)
    assert score([Outcome(5, False, False, 9.0)]).value == 0


def test_conditions_that_agree_on_every_start_count_as_one():
    def pooled(flags):
        return pooled_score([[Outcome(5, bool(flag), total_reward=flag) for flag in own] for own in flags])

    alike = pooled([[1] * 4] * 7 + [[0] * 4] * 3)
    assert (alike.successes, alike.episodes) == (28, 40) and alike.ci95 == pytest.approx(
        wilson_interval(7, 10)
    )
    assert alike.return_ci95 == pytest.approx(mean_interval([1] * 7 + [0] * 3))
    assert pooled([[1, 1, 1, 0]] * 9 + [[1, 1, 0, 0]]).ci95 == pytest.approx(wilson_interval(29, 40))
    assert pooled([[1] * 4] * 10).ci95 == pytest.approx(wilson_interval(10, 10))
