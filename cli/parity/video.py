"""Both simulators in one video."""

import contextlib
from pathlib import Path

import torch

from manibench.cli.parity.episodes import Episodes
from manibench.envs import BatchedEnv
from manibench.envs.files import atomic_path
from manibench.envs.tensors import tree_map
from manibench.wrappers import RenderGrid
from manibench.wrappers.video import VideoWriter


def write_side_by_side(path: Path, ours: BatchedEnv, theirs: BatchedEnv, episodes: Episodes) -> None:
    """Replay the first episode's actions in each simulator, ours on the left."""
    grids, count = [RenderGrid(env, env_idx=[0], captions=True) for env in (ours, theirs)], ours.num_envs
    for grid in grids:
        grid.reset(
            options={"reset_to_env_states": {"env_states": tree_map(lambda leaf: leaf[:count], episodes.states[0])}}
        )
    frame = torch.cat([grid.render() for grid in grids], dim=1)
    with (
        atomic_path(path) as scratch,
        contextlib.closing(VideoWriter(scratch, len(frame), frame.shape[1], ours.control_freq)) as video,
    ):
        video.write(frame.numpy())
        for action in episodes.actions:
            for grid in grids:
                grid.step(action[:count])
            video.write(torch.cat([grid.render() for grid in grids], dim=1).numpy())
