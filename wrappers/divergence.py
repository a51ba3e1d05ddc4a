"""Finds the envs that have gone bad, and saves what it takes to see it happen again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manibench.envs import BatchedEnv
from manibench.envs.physics.base import RECOVERABLE, Fault
from manibench.envs.utils.tensors import leaves, tree_map

MOST_DUMPS = 20


def flag_divergence(env: BatchedEnv, observation: Any, reward: Tensor) -> Tensor:
    """bool [num_envs]: the envs that a reset must mend. A reward or an observation that is not finite counts too."""
    sums = [leaf.reshape(len(leaf), -1).sum(dim=1) for leaf in leaves(observation) if leaf.is_floating_point()]
    finite = torch.stack([reward, *sums]).sum(dim=0).abs() < torch.inf
    torch.where(finite, env.faults, env.faults | int(Fault.DIVERGED), out=env.faults)
    return (env.faults & RECOVERABLE) != 0


def save_dumps(env: BatchedEnv, action: Any, folder: Path) -> None:
    """For each of `env.diverged`, a trajectory of one step: the action, from the state that the env was left in."""
    from manibench.data.trajectories.writer import TrajectoryWriter, describe_recording, is_taken

    state, seeds = env.get_state_dict(), env.episode_seeds().tolist()
    parts = [action[name] for name in env.single_action_space] if isinstance(action, Mapping) else [action]  # type: ignore[attr-defined]
    still = torch.zeros(env.num_envs, 0)
    actions = torch.cat([still if a is None else torch.as_tensor(a).reshape(env.num_envs, -1).cpu() for a in parts], 1)
    for index in env.diverged.tolist()[: max(0, MOST_DUMPS - len(list(folder.glob("*.h5"))))]:
        seed, episode, short_seed = seeds[index]
        path = folder / f"seed{seed}_episode{episode}_step{int(env.elapsed_steps[index])}.h5"
        if is_taken(path):  # A resumed run has come by here before.
            continue
        arrays = {
            "actions": actions[[index]].float().numpy(),
            "env_states": tree_map(lambda rows, index=index: rows[[index, index]].cpu().numpy(), state),
            "terminated": np.array([False]),
            "truncated": np.array([True]),
        }
        writer = TrajectoryWriter(path, describe_recording(env, source_type="divergence"))
        entry = {"episode_seed": short_seed, "control_mode": env.control_mode, "elapsed_steps": 1, "reset_kwargs": {}}
        writer.add(arrays, entry)
        writer.finish()
