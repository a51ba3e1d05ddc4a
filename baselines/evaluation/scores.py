"""What the protocol reports."""

import statistics
from dataclasses import dataclass, field
from typing import Any

RESULTS_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    """One episode."""

    seed: int
    success_once: bool
    success_at_end: bool
    episode_return: float
    diverged: bool
    """Such an episode counts as a failure."""
    steps_to_success: int | None
    states: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Each with one row. They are kept only for an episode that never succeeded, and only if asked for."""


@dataclass(frozen=True)
class Evaluation:
    """A policy's score, from `evaluate`."""

    episodes: list[Outcome] = field(repr=False)
    """In the order of their seeds."""
    departures: list[str]
    """How the task differed from the protocol's, in words. Scores with different departures cannot be compared."""
    env_kwargs: dict[str, Any]
    sim_backend: str
    task_version: int | str
    seed: int

    @property
    def success_once(self) -> float:
        """The share of the episodes that succeeded at some step."""
        return statistics.fmean(outcome.success_once for outcome in self.episodes)

    @property
    def success_at_end(self) -> float:
        """The share that succeeded at their last step."""
        return statistics.fmean(outcome.success_at_end for outcome in self.episodes)

    @property
    def mean_return(self) -> float:
        """In the task's own reward, whatever a wrapper makes of it."""
        return statistics.fmean(outcome.episode_return for outcome in self.episodes)

    @property
    def means(self) -> dict[str, float]:
        """`success_once`, `success_at_end` and `return`."""
        return {"success_once": self.success_once, "success_at_end": self.success_at_end, "return": self.mean_return}

    @property
    def intervals(self) -> dict[str, tuple[float | None, float | None]]:
        """95 % intervals: Wilson's for `success_once` and `success_at_end`, and Student's for `return`."""
        count = len(self.episodes)
        return {
            "success_once": wilson_interval(round(count * self.success_once), count),
            "success_at_end": wilson_interval(round(count * self.success_at_end), count),
            "return": student_interval([outcome.episode_return for outcome in self.episodes]) or (None, None),
        }

    def as_json(self) -> dict[str, Any]:
        """docs/formats.md describes it."""
        means = self.means
        return {
            "format_version": RESULTS_FORMAT_VERSION,
            "env_kwargs": self.env_kwargs,
            "sim_backend": self.sim_backend,
            "task_version": self.task_version,
            "seed": self.seed,
            "departures": self.departures,
            "diverged": sum(outcome.diverged for outcome in self.episodes),
            **{name: {"mean": means[name], "low": low, "high": high} for name, (low, high) in self.intervals.items()},
            "episodes": [
                {
                    "seed": outcome.seed,
                    "success_once": outcome.success_once,
                    "success_at_end": outcome.success_at_end,
                    "return": outcome.episode_return,
                }
                for outcome in self.episodes
            ],
        }


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    import scipy.stats  # It takes most of a second, which a run's start need not wait for.

    low, high = scipy.stats.binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def student_interval(values: list[float]) -> tuple[float, float] | None:
    """Of their mean. One value has none."""
    import scipy.stats

    if len(values) < 2:
        return None
    mean = statistics.fmean(values)
    margin = float(scipy.stats.t.ppf(0.975, len(values) - 1)) * statistics.stdev(values) / len(values) ** 0.5
    return mean - margin, mean + margin
