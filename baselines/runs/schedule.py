"""When a run evaluates, and when it may stop."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from manibench.baselines.runs.config import RunConfig

SOLVED = 0.9
"""The `success_once` at which a task counts as solved."""

_EPISODES = 128
"""Training success is taken over the latest rollouts that ended this many episodes."""
_GAP = 0.1
"""An early evaluation waits until the run has grown by this share since the last one, and by an evaluation's steps."""


def is_good_enough(evaluation: Mapping[str, float], stop_at_success: float | None) -> bool:
    return stop_at_success is not None and evaluation.get("success_once", -1.0) >= stop_at_success


class EvaluationSchedule:
    """It reads only the rows of metrics.jsonl, and no clock, so a resumed run decides as an unbroken one does."""

    def __init__(self, config: RunConfig, steps_in_an_evaluation: int) -> None:
        self._config, self._shortest_gap = config, steps_in_an_evaluation
        self._goal = SOLVED if config.stop_at_success is None else config.stop_at_success
        self._reached_goal = False
        self._evaluated_at = 0
        self._recent: deque[tuple[int, float]] = deque()
        """Each rollout's episodes, and their `success_once`."""

    def note(self, row: Mapping[str, Any]) -> None:
        if "eval/episodes" in row:
            self._evaluated_at = row["step"]
            self._reached_goal |= row.get("eval/success_once", -1.0) >= self._goal
        if "train/success_once" in row:
            self._recent.append((row["train/episodes"], row["train/success_once"]))
            while self._episodes() - self._recent[0][0] >= _EPISODES:
                self._recent.popleft()

    def is_due(self, iterations_done: int) -> bool:
        config = self._config
        if iterations_done == 0:
            return config.eval_untrained
        regular = iterations_done % config.eval_freq == 0 or iterations_done == config.num_iterations
        return regular or self._is_promising(iterations_done * config.batch_size)

    def _is_promising(self, step: int) -> bool:
        threshold, episodes = self._config.eval_at_train_success, self._episodes()
        if threshold is None or self._reached_goal or episodes < _EPISODES:
            return False
        if step - self._evaluated_at < max(self._shortest_gap, _GAP * self._evaluated_at):
            return False
        return sum(count * rate for count, rate in self._recent) / episodes >= threshold

    def _episodes(self) -> int:
        return sum(count for count, _ in self._recent)
