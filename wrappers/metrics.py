"""ManiSkill's episode metrics."""

from typing import Any

import torch
from torch import Tensor


class EpisodeMetrics:
    """Running totals for each env. With `whole_episodes`, the outcome at the last step is reported too."""

    def __init__(self, num_envs: int, device: torch.device, whole_episodes: bool) -> None:
        dtypes = {
            "success_once": torch.bool,
            "fail_once": torch.bool,
            "return": torch.float32,
            "episode_len": torch.int32,
        }
        self.totals = {name: torch.zeros(num_envs, dtype=dtype, device=device) for name, dtype in dtypes.items()}
        self._whole_episodes = whole_episodes

    def reset(self, mask: Tensor) -> None:
        for total in self.totals.values():
            total.masked_fill_(mask, 0)

    def record(self, reward: Tensor, info: dict[str, Any]) -> dict[str, Tensor]:
        """Add one step, and return `info["episode"]`."""
        totals, episode = self.totals, {}
        totals["return"] += reward
        totals["episode_len"] += 1
        for outcome in ("success", "fail"):
            if outcome in info:
                episode[f"{outcome}_once"] = totals[f"{outcome}_once"].logical_or_(info[outcome]).clone()
                if self._whole_episodes:
                    episode[f"{outcome}_at_end"] = info[outcome].clone()
        sums = {name: totals[name].clone() for name in ("return", "episode_len")}
        return episode | sums | {"reward": sums["return"] / sums["episode_len"]}
