"""Adds up episodes' metrics without waiting for the device."""

from collections import defaultdict

import torch
from torch import Tensor


class EpisodeTotals:
    """Adds up the vector env's `episode` metrics, without waiting for the device."""

    def __init__(self) -> None:
        self.count = 0
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, episode: dict[str, Tensor], env_idx: Tensor) -> None:
        self.count += len(env_idx)
        for name, values in episode.items():
            self._values[name].append(values[env_idx].float())

    def totals(self) -> dict[str, Tensor]:
        return {name: torch.cat(values).sum() for name, values in self._values.items()}


def to_numbers(scalars: dict[str, Tensor]) -> dict[str, float]:
    """Fetch tensors with one transfer from each device."""
    numbers: dict[str, float] = {}
    for device in {scalar.device for scalar in scalars.values()}:
        there = {name: scalar for name, scalar in scalars.items() if scalar.device == device}
        numbers |= zip(there, torch.stack(list(there.values())).tolist(), strict=True)
    return numbers
