"""Both simulators in one video."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.data.video import write_video
from manibench.envs import BatchedEnv
from manibench.wrappers import RenderGrid


def write_side_by_side(
    path: Path, ours: BatchedEnv, theirs: BatchedEnv, start: dict[str, Any], actions: list[Tensor]
) -> None:
    """Replay the actions in each simulator, ours on the left."""
    grids = [RenderGrid(env, env_idx=[0], captions=True) for env in (ours, theirs)]

    def frames() -> Iterator[Tensor]:
        for action in (None, *actions):
            for grid in grids:
                if action is None:
                    grid.reset(options={"reset_to_env_states": {"env_states": start}})
                else:
                    grid.step(action)
            yield torch.cat([grid.render() for grid in grids], dim=1)

    write_video(path, frames(), ours.control_freq)
