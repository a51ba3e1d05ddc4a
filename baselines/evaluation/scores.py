"""What the protocol reports."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manibench.baselines.evaluation.departures import MODES
from manibench.baselines.evaluation.intervals import Estimate, student_interval, wilson_interval
from manibench.envs.utils.files import write_json

RESULTS_FORMAT_VERSION = 2
RATES = ("success_once", "success_at_end")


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
    """Each with one row. They are kept only if asked for."""


@dataclass(frozen=True)
class Evaluation:
    """A policy's score, from `evaluate`. Printing it gives its success rates and its return."""

    episodes: list[Outcome]
    """In the order of their seeds."""
    departures: list[str]
    """How the task, its robot, its cameras or the episodes differed from the protocol's, in words."""
    env_kwargs: dict[str, Any]
    sim_backend: str
    task_version: int | str
    seed: int
    failed_parity: str | None = None
    """The checks of `manibench parity` that the task fails on this backend, if any."""
    name: str | None = None
    """The one that was given, by which `manibench report` lists the score."""
    chunk_steps: int | None = None
    """As given to `evaluate`."""

    def __repr__(self) -> str:
        means, intervals = self.means, self.intervals
        rates = [f"{rate} {Estimate(means[rate], *intervals[rate])}" for rate in RATES]
        return "\n".join([self.title, ", ".join([*rates, f"return {self.mean_return:.2f}"]), *self.caveats])

    @property
    def title(self) -> str:
        """The task, the backend, the modes and the number of episodes."""
        modes = ", ".join(str(self.env_kwargs[name]) for name in MODES)
        where = f"{self.env_kwargs['env_id']} on {self.sim_backend} ({modes})"
        return f"{where}: {len(self.episodes)} episodes, with 95 % intervals"

    @property
    def caveats(self) -> list[str]:
        """The `departures` and `failed_parity`, as sentences to print beside the score."""
        return caveats(self.departures, self.failed_parity)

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
    def intervals(self) -> dict[str, tuple[Any, Any]]:
        """95 % intervals: Wilson's for `success_once` and `success_at_end`, and Student's for `return`."""
        count = len(self.episodes)
        return {
            "success_once": wilson_interval(self.success_once, count),
            "success_at_end": wilson_interval(self.success_at_end, count),
            "return": student_interval([[outcome.episode_return for outcome in self.episodes]]) or (None, None),
        }

    def as_json(self) -> dict[str, Any]:
        """docs/formats.md describes it."""
        means = self.means
        return {
            "format_version": RESULTS_FORMAT_VERSION,
            "name": self.name,
            "env_kwargs": self.env_kwargs,
            "sim_backend": self.sim_backend,
            "task_version": self.task_version,
            "seed": self.seed,
            "departures": self.departures,
            "failed_parity": self.failed_parity,
            "chunk_steps": self.chunk_steps,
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `manibench report` reads."""
        write_json(Path(path), self.as_json())


def caveats(departures: Sequence[str], failed_parity: str | None) -> list[str]:
    """The sentences that go beside a score."""
    found = [f"This departs from the protocol: {'; '.join(departures)}."] if departures else []
    if failed_parity:
        found.append(f"This task fails checks of parity with ManiSkill: {failed_parity}.")
    return found
