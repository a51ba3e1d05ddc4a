"""ManiSkill as the peer: one `physx_cpu` env in a process on each core, stepped with none of our code in the loop."""

import contextlib
import sys
from typing import Any

import torch

from manibench.cli.bench.timing import Stopwatch
from manibench.envs import SimulationError, UsageError
from manibench.envs.maniskill.hosts import ProcessHost, backend_arguments
from manibench.envs.utils.machine import usable_cores


class Peer:
    def __init__(self, env_id: str, steps_per_turn: int, **kwargs: Any) -> None:
        self.num_envs, self._steps_per_turn, self._elapsed = usable_cores(), steps_per_turn, 0
        kwargs |= backend_arguments(torch.device("cpu"))
        self._host = ProcessHost(env_id, [], kwargs, self.num_envs, self.num_envs)

    def take_turn(self, watch: Stopwatch, name: str) -> None:
        if self._elapsed >= self._host.description["max_episode_steps"]:
            self._host.call("reset", {"mask": torch.ones(self.num_envs, dtype=torch.bool)}, {})
            self._elapsed = 0
        with watch.timing(name, self.num_envs * self._steps_per_turn):
            self._host.call("step_randomly", None, self._steps_per_turn)
        self._elapsed += self._steps_per_turn

    def close(self) -> None:
        self._host.close()


def start_peer(stack: contextlib.ExitStack, env_id: str, steps_per_turn: int, **kwargs: Any) -> Peer | None:
    """None, with the reason, if ManiSkill cannot run. A turn should be long beside the message to each process."""
    try:
        return stack.enter_context(contextlib.closing(Peer(env_id, steps_per_turn, **kwargs)))
    except (UsageError, SimulationError) as error:
        print(f"ManiSkill is left out: {error}", file=sys.stderr)
        return None
