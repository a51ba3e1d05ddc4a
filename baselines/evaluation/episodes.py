"""The one loop in which a policy acts. Evaluation, demonstrations, the viewer and the parity checks all use it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Act = Callable[[Any], Any]
"""From a batch of observations to a batch of actions. If it has `reset(env_idx)`, that is called as episodes start."""


@dataclass(frozen=True)
class Step:
    action: Any
    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: dict[str, Any]


class Player:
    """A policy in a batched env, under any wrappers."""

    def __init__(self, env: Any, policy: Act) -> None:
        self._env = env
        self._policy = policy
        self.observation: Any = None

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """The arguments are those of the env's `reset`."""
        self.observation, _ = self._env.reset(seed=seed, options=options)
        self._start_episodes((options or {}).get("env_idx"))

    def steps(self) -> Iterator[Step]:
        """Play until the caller stops asking. It may call `reset` between two steps."""
        while True:
            with torch.no_grad():
                action = self._policy(self.observation)
            self.observation, reward, terminated, truncated, info = self._env.step(action)
            if "final_info" in info:  # A vector env has reset them.
                self._start_episodes(self._env.ended)
            yield Step(action, self.observation, reward, terminated, truncated, info)

    def _start_episodes(self, env_idx: Any) -> None:
        if (reset := getattr(self._policy, "reset", None)) is not None:
            reset(self._env.unwrapped.indices(env_idx))
