"""Both simulators in one video."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.envs import BatchedEnv
from manibench.envs.files import atomic_path
from manibench.wrappers import RenderGrid
from manibench.wrappers.video import VideoWriter


def write_side_by_side(
    path: Path, ours: BatchedEnv, theirs: BatchedEnv, start: dict[str, Any], actions: list[Tensor]
) -> None:
    """Replay the actions in each simulator, ours on the left."""
    grids = [RenderGrid(env, env_idx=[0], captions=True) for env in (ours, theirs)]
    for grid in grids:
        grid.reset(options={"reset_to_env_states": {"env_states": start}})
    frame = torch.cat([grid.render() for grid in grids], dim=1)
    with (
        atomic_path(path) as scratch,
        contextlib.closing(VideoWriter(scratch, len(frame), frame.shape[1], ours.control_freq)) as video,
    ):
        video.write(frame.numpy())
        for action in actions:
            for grid in grids:
                grid.step(action)
            video.write(torch.cat([grid.render() for grid in grids], dim=1).numpy())
