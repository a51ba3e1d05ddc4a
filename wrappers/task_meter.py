"""Watches the task from beneath a user's wrappers."""

from typing import Any

import gymnasium
import torch

from manibench.wrappers.base import BatchedWrapper


class TaskMeter(BatchedWrapper):
    """Counts the task's own steps, and can hide its terminations.

    A wrapper such as `ActionRepeatWrapper` takes several steps in one, and stops following an episode that terminates.
    So where episodes go on past success, it must not be told of the success.
    """

    def __init__(self, env: gymnasium.Env, ignore_terminations: bool) -> None:
        super().__init__(env)
        self.ignore_terminations = ignore_terminations
        self.steps = 0

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        self.steps += 1
        if self.ignore_terminations:
            terminated = torch.zeros_like(terminated)
        return observation, reward, terminated, truncated, info
