import numpy as np
import pytest
from scipy import stats

from robotstack.evaluation import aggregates
from robotstack.evaluation.shared_starts import Sample, estimate, mean_estimate, p_value


def test_the_error_is_that_of_a_two_way_analysis_of_variance():
    random = np.random.default_rng(0)
    table = random.normal(size=(4, 1)) + random.normal(size=(1, 9)) + random.normal(size=(4, 9))
    rows, columns = table.mean(1, keepdims=True), table.mean(0, keepdims=True)
    residual = ((table - rows - columns + table.mean()) ** 2).sum() / (3 * 8)
    expected = rows.var(ddof=1) / 4 + columns.var(ddof=1) / 9 - residual / 36
    assert Sample.of(table[:, None, None]).error()[0] ** 2 == pytest.approx(expected)


def test_seeds_that_agree_on_every_start_are_no_surer_than_one():
    starts = np.array([1.0] * 6 + [0.0] * 4)
    sample = Sample.of(np.broadcast_to(starts, (8, 1, 3, 10)))
    student = stats.ttest_1samp(starts, 0).confidence_interval()
    assert mean_estimate(sample).interval == pytest.approx(tuple(student))
    low, high = estimate(aggregates.iqm, sample, draws=2000).interval
    assert 0.45 < high - low < 0.85


def test_luck_with_one_start_is_not_taken_for_skill():
    lucky, other = (Sample.of(np.broadcast_to(np.arange(10) < wins, (8, 1, 1, 10)) * 1.0) for wins in (6, 5))
    assert aggregates.paired_p_value(lucky.scores, other.scores) < 0.01 and p_value(lucky, other) > 0.3
