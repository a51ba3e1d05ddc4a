"""Adds up episodes' metrics without waiting for the device."""

import torch
from torch import Tensor

from manibench.baselines import ranks


class EpisodeTotals:
    """Adds up the vector env's `episode` metrics, without waiting for the device."""

    def __init__(self) -> None:
        self.count = 0
        self._added: list[tuple[dict[str, Tensor], Tensor]] = []

    def add(self, episode: dict[str, Tensor], env_idx: Tensor) -> None:
        self.count += len(env_idx)
        self._added.append((episode, env_idx))

    def totals(self) -> dict[str, Tensor]:
        """The rows are picked here, for all steps together, which takes the fewest operations."""
        if not self._added:
            return {}
        num_envs = len(self._added[0][0]["return"])
        rows = torch.cat([step * num_envs + env_idx for step, (_, env_idx) in enumerate(self._added)])
        names = self._added[0][0]
        return {name: torch.cat([episode[name] for episode, _ in self._added])[rows].float().sum() for name in names}

    def means(self, over_ranks: bool = False) -> dict[str, float]:
        """With the number of `episodes`; or nothing, if none ended."""
        own = ranks.to_numbers(self.totals()) | {"episodes": self.count}
        parts = [part for part in (ranks.gather(own) if over_ranks else [own]) if part["episodes"]]
        if not parts:
            return {}
        count = sum(part["episodes"] for part in parts)
        return {name: sum(part[name] for part in parts) / count for name in parts[0]} | {"episodes": count}
