"""ManiSkill as the peer: one `physx_cpu` env in a process on each core, stepped with none of our code in the loop."""

from typing import Any

import torch

from manibench.envs.machine import usable_cores
from manibench.envs.maniskill.hosts import ProcessHost, backend_arguments


class Peer:
    def __init__(self, env_id: str, steps_per_turn: int, **kwargs: Any) -> None:
        self.num_envs, self._steps_per_turn, self._elapsed = usable_cores(), steps_per_turn, 0
        kwargs |= backend_arguments(torch.device("cpu"))
        self._host = ProcessHost(env_id, [], kwargs, self.num_envs, self.num_envs)
        self.env_steps_per_turn = self.num_envs * steps_per_turn

    def reset_if_due(self) -> None:
        if self._elapsed >= self._host.description["max_episode_steps"]:
            self._host.call("reset", {"mask": torch.ones(self.num_envs, dtype=torch.bool)}, {})
            self._elapsed = 0

    def take_turn(self) -> None:
        self._host.call("step_randomly", None, self._steps_per_turn)
        self._elapsed += self._steps_per_turn

    def close(self) -> None:
        self._host.close()
