"""What the speed measurements share."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

import torch
from gymnasium import spaces
from torch import Tensor

from manibench.envs import BatchedEnv


class Stopwatch:
    """Adds up each contender's turns. Taking turns makes drift in the machine's speed hit them alike."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._nanoseconds, self._counts = device, Counter[str](), Counter[str]()

    @contextlib.contextmanager
    def timing(self, name: str, count: int) -> Iterator[None]:
        self._wait()
        started = time.perf_counter_ns()
        yield
        self._wait()
        self._nanoseconds[name] += time.perf_counter_ns() - started
        self._counts[name] += count

    def rate(self, name: str) -> float:
        return 1e9 * self._counts[name] / self._nanoseconds[name]

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def warmed_up(env: BatchedEnv) -> BatchedEnv:
    """A first step may compile a kernel or capture a graph, which is no part of a step's cost."""
    env.step(next(random_actions(env, 1)))
    return env


def random_actions(env: BatchedEnv, steps: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        shape = (env.num_envs, spaces.flatdim(env.single_action_space))
        yield (torch.rand(shape, generator=generator) * 2 - 1).to(env.device)
