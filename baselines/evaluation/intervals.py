"""95 % intervals. SciPy is imported late, as it takes most of a second, which a run's start need not wait for."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    """A success rate and its interval, from 0 to 1."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.0%} ({self.low:.0%} to {self.high:.0%})"


def wilson_interval(rate: float, trials: int) -> tuple[float, float]:
    import scipy.stats

    low, high = scipy.stats.binomtest(round(rate * trials), trials).proportion_ci(method="wilson")
    return float(low), float(high)


def student_interval(strata: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """Of the mean of the strata's means, with Welch and Satterthwaite's degrees of freedom.

    With one stratum that is Student's interval. A stratum of one value adds no spread. If all are such, it is None.
    """
    import scipy.stats

    parts = [(statistics.variance(each) / len(each), len(each) - 1) for each in strata if len(each) > 1]
    if not parts:
        return None
    mean, variance = statistics.fmean(map(statistics.fmean, strata)), sum(part for part, _ in parts)
    if variance == 0:
        return mean, mean
    freedom = 1 / sum((part / variance) ** 2 / own_freedom for part, own_freedom in parts)
    low, high = scipy.stats.t.interval(0.95, freedom, mean, variance**0.5 / len(strata))
    return float(low), float(high)


def over_seeds(rates: Sequence[Sequence[float]], episodes: int) -> Estimate:
    """A method's mean rate over some tasks, from each task's rate with each training seed.

    The interval is `student_interval`. All seeds are scored on the same episodes, whose own error their spread does
    not show, so it is widened to hold Wilson's for that many `episodes` of all the tasks together.
    """
    mean = statistics.fmean(map(statistics.fmean, rates))
    lows, highs = zip(wilson_interval(mean, episodes), student_interval(rates) or (mean, mean), strict=True)
    return Estimate(mean, max(0.0, min(lows)), min(1.0, max(highs)))
