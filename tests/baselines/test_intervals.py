"""The intervals over seeds, by simulation and against SciPy's tests."""

import numpy as np
import pytest
import scipy.stats

from manibench.baselines.evaluation.intervals import over_seeds, student_interval


def coverage(seeds, tasks, spread, trials=1000):
    """Each seed's true rate is normal around its task's, and is measured on 256 episodes."""
    generator, means = np.random.default_rng(0), np.linspace(0.4, 0.6, tasks + 2)[1:-1]
    rates = generator.binomial(256, generator.normal(means[:, None], spread, (trials, tasks, seeds)).clip(0, 1)) / 256
    return np.mean([low <= 0.5 <= high for _, low, high in (over_seeds(each.tolist(), 256 * tasks) for each in rates)])


@pytest.mark.parametrize("seeds", [2, 3])
def test_about_95_in_100_intervals_hold_the_true_mean(seeds):
    assert 0.93 <= coverage(seeds, tasks=1, spread=0.15) <= 0.98


@pytest.mark.parametrize("seeds", [2, 3])
def test_over_several_tasks_they_err_on_the_wide_side(seeds):
    assert 0.95 <= coverage(seeds, tasks=4, spread=0.15) < 1


def test_seeds_that_agree_keep_the_error_of_their_episodes():
    assert over_seeds([[1.0, 1.0, 1.0]], 256) == pytest.approx((1, 256 / (256 + 1.959964**2), 1))


def test_two_tasks_have_welchs_interval():
    first, second = np.array([0.2, 0.5, 0.4]), np.array([0.9, 0.8])
    of_the_sum = scipy.stats.ttest_ind(first, -second, equal_var=False).confidence_interval()
    assert student_interval([first.tolist(), second.tolist()]) == pytest.approx(np.divide(of_the_sum, 2))
