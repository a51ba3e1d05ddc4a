"""A replay buffer that stores each observation once, and images as bytes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.networks.agent import Inputs
from manibench.baselines.runs.run import Run
from manibench.envs.utils.memory import check_fits


@dataclass(frozen=True)
class Transitions:
    """n steps. The observations are as the env gave them, so they need `Agent.prepare`."""

    observations: Inputs
    actions: Tensor
    """[n, action_size]"""
    rewards: Tensor
    """[n]"""
    next_observations: Inputs
    """Those that the steps really led to, before any reset."""
    failed: Tensor
    """bool [n]: the episode terminated there without success."""


class ReplayBuffer:
    """The latest `capacity` observations of a `TrainingEnv`, on the learner's device. Give it to `Run.keep_large`.

    A row holds an observation and the step that led to it. An episode's first observation has a row with no step.
    """

    def __init__(self, run: Run, capacity: int, num_envs: int) -> None:
        """It raises at once if it would not fit in memory when it is full."""
        spec, self._device, self._generator = run.agent.spec, run.device, run.generator
        kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = {"state": ((spec.state_size,), torch.float32)}
        if spec.image_shape is not None:
            kinds["rgb"] = (spec.image_shape, torch.uint8)
        self._observed = list(kinds)
        kinds |= {
            "action": ((spec.action_size,), torch.float32),
            "reward": ((), torch.float32),
            "failed": ((), torch.bool),
            "previous": ((), torch.int64),  # The number of the row from which the step began; or -1, for no step.
        }
        needed = capacity * sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values())
        check_fits({f"a replay buffer of {capacity:,} steps": needed}, run.device, run.config.memory_advice)
        self._columns = {
            name: torch.empty(capacity, *shape, dtype=dtype, device=run.device)
            for name, (shape, dtype) in kinds.items()
        }
        self._capacity = capacity
        self._added = 0
        """Rows are numbered in the order in which they came. Row i is stored at i modulo the capacity."""
        self._latest = torch.full((num_envs,), -1, device=run.device)
        """The number of each env's newest row."""

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def start(self, observation: Inputs, envs: Tensor | slice = slice(None)) -> None:
        """These envs begin an episode with their rows of `observation`."""
        rows = {name: observation[name][envs] for name in self._observed}
        count = len(rows["state"])
        for name in self._columns.keys() - rows.keys():
            rows[name] = self._columns[name].new_full((count, *self._columns[name].shape[1:]), -1)
        self._latest[envs] = self._append(rows)

    def add(self, actions: Tensor, outcome: tuple[Any, ...], ended: Tensor) -> None:
        """`outcome` is what the env's `step` returned, and `ended` the indices of the envs that it reset.

        A step in which an env diverged is never sampled.
        """
        observation, reward, terminated, _, info = outcome
        reached, final_info = info.get("final_observation", observation), info.get("final_info", info)
        failed = terminated & ~final_info.get("success", torch.zeros_like(terminated))
        previous = self._latest.masked_fill(final_info["diverged"].to(self._device), -1)
        step = {"action": actions, "reward": reward, "failed": failed, "previous": previous}
        self._latest = self._append({name: reached[name] for name in self._observed} | step)
        if len(ended):
            self.start(observation, ended)

    def draw(self, batches: int, size: int) -> Tensor:
        """[batches, size]: places of steps, uniformly and with replacement. They hold until the next `add`."""
        is_whole = self._columns["previous"][: len(self)] >= self._added - len(self)
        places = torch.multinomial(is_whole.float(), batches * size, replacement=True, generator=self._generator)
        return places.view(batches, size)

    def transitions(self, places: Tensor) -> Transitions:
        """From one row of what `draw` returned."""
        after = {name: column.index_select(0, places) for name, column in self._columns.items()}
        earlier = after["previous"] % self._capacity
        return Transitions(
            observations={name: self._columns[name].index_select(0, earlier) for name in self._observed},
            actions=after["action"],
            rewards=after["reward"],
            next_observations={name: after[name] for name in self._observed},
            failed=after["failed"],
        )

    def state_dict(self) -> dict[str, Any]:
        # torch.save would write all the storage behind a slice, but NumPy's view of one brings only its own bytes.
        columns = {name: torch.from_numpy(each[: len(self)].cpu().numpy()) for name, each in self._columns.items()}
        return {"columns": columns, "added": self._added, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added, self._latest = state["added"], state["latest"].to(self._device, copy=True)
        for name, column in self._columns.items():
            column[: len(self)] = state["columns"][name]

    def _append(self, rows: dict[str, Tensor]) -> Tensor:
        """Returns their numbers."""
        numbers = torch.arange(self._added, self._added + len(rows["state"]), device=self._device)
        for name, column in self._columns.items():
            column.index_copy_(0, numbers % self._capacity, rows[name].to(column))
        self._added += len(numbers)
        return numbers
