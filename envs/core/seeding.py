"""Counter-based random numbers. Each one is a hash of (env seed, episode, draw) and of nothing else."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manibench.envs.utils.errors import UsageError, check_int
from manibench.envs.utils.poses import from_yaw

Seed = int | Sequence[int] | np.ndarray | Tensor

SEED_STRIDE = 2**32
MAX_SEED = 2**63 - 1


def expand_seed(seed: Seed, env_idx: Sequence[int], num_envs: int) -> list[int]:
    """The seeds of the envs `env_idx`.

    One integer s gives env i the seed s + i * 2**32: env 0 keeps s, and two seeds below 2**32 share no env. A list
    holds one seed for each index in `env_idx`, in that order; or else one for each of the `num_envs` envs.
    """
    given = seed.tolist() if isinstance(seed, np.ndarray | Tensor) else seed
    seeds = [check_int("seed", s, 0, MAX_SEED) for s in (given if isinstance(given, list | tuple | range) else [given])]
    if not isinstance(given, list | tuple | range):
        return [(seeds[0] + i * SEED_STRIDE) & MAX_SEED for i in env_idx]
    if len(seeds) == len(env_idx):
        return seeds
    if len(seeds) == num_envs:
        return [seeds[i] for i in env_idx]
    raise UsageError(f"Got {len(seeds)} seeds for {len(env_idx)} envs. Give one integer, or one seed for each env.")


class EpisodeRandom:
    """The draws of one episode in each env. They are computed in float64, so that devices agree in float32."""

    def __init__(self, seeds: Tensor, episodes: Tensor, stream: int = 0) -> None:
        """`seeds` and `episodes` are int64 [num_envs]. Each `stream` has draws of its own."""
        self._seeds = seeds
        self._episodes = episodes
        self._drawn = stream << 32

    def uniform(self, size: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """[num_envs, size]"""
        return (low + (high - low) * self._unit(size)).float()

    def in_box(self, low: Sequence[float], high: Sequence[float]) -> Tensor:
        """[num_envs, len(low)]: a point between two corners."""
        columns = zip(self._unit(len(low)).unbind(1), low, high, strict=True)
        return torch.stack([a + (b - a) * unit for unit, a, b in columns], dim=1).float()

    def yaw(self, low: float = 0.0, high: float = 2 * math.pi) -> Tensor:
        """Quaternions [num_envs, 4] that turn about z."""
        return from_yaw(low + (high - low) * self._unit(1)[:, 0]).float()

    def normal(self, size: int, std: float = 1.0) -> Tensor:
        """[num_envs, size] with mean 0, by inverting the normal distribution function."""
        return (std * math.sqrt(2) * torch.erfinv(2 * self._unit(size) - 1)).float()

    def integers(self, high: int) -> Tensor:
        """int64 [num_envs], from 0 up to but not including `high`."""
        return (self._unit(1)[:, 0] * high).long()

    def _unit(self, size: int) -> Tensor:
        """float64 [num_envs, size], strictly between 0 and 1."""
        units = self._draw(self._drawn, size)
        self._drawn += size
        return units

    def _draw(self, first: int, size: int) -> Tensor:
        draws = torch.arange(first, first + size, device=self._seeds.device)
        return (_shift_right(_mix(self._keys + draws * _GOLDEN_GAMMA), 12).double() + 0.5) / 2**52

    @functools.cached_property
    def _keys(self) -> Tensor:
        return _mix(_mix(self._seeds) + self._episodes)[:, None]


def _signed(value: int) -> int:
    return value - 2**64


_GOLDEN_GAMMA = _signed(0x9E3779B97F4A7C15)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    """One step of SplitMix64 (Steele, Lea and Flood, 2014; Vigna's constants) in wrapping int64 arithmetic."""
    x = x + _GOLDEN_GAMMA
    x = (x ^ _shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift_right(x, 31)
