"""Recorded episodes side by side, as tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError
from manibench.envs.core.seeding import MAX_SEED
from manibench.envs.utils.errors import check_int, check_mapping
from manibench.envs.utils.tensors import leaves, tree_map


@dataclass(frozen=True)
class Batch:
    """An episode that is shorter than the longest repeats its last step, and the last one fills the spare envs."""

    ids: list[int]
    seeds: list[int]
    """ManiSkill's, of 32 bits."""
    origins: Tensor
    """int64 [num_envs, 3]: our seed, the episode since that seed, and the step at which its recording began."""
    lengths: Tensor
    """[num_envs], with 0 for the spare envs."""
    actions: Tensor
    """[steps, num_envs, size]: as they were executed."""
    labels: Tensor
    """The same, but without any noise that was added."""
    states: dict[str, Any]
    """Each [steps + 1, num_envs, n]."""

    def state(self, step: int) -> dict[str, Any]:
        return tree_map(lambda rows: rows[step], self.states)


def load_batch(file: TrajectoryFile, episodes: list[int], num_envs: int) -> Batch:
    """`episodes` are places in `file.episodes`."""
    entries, spare = [file.episodes[index] for index in episodes], num_envs - len(episodes)
    longest, loaded = max(entry["elapsed_steps"] for entry in entries), []
    for index, entry in zip(episodes, entries, strict=True):
        name, steps = f"traj_{entry['episode_id']}", entry["elapsed_steps"]
        actions, executed, states = file.read_all(index, ["actions", "executed_actions", "env_states"])
        if actions is None or not isinstance(states, Mapping):
            raise UsageError(f"{name} has no actions or no env_states. Record it with record_env_state=True.")
        if any(len(a) != steps for a in leaves(actions)) or any(len(rows) != steps + 1 for rows in leaves(states)):
            raise UsageError(f"{name} should have {steps} actions and {steps + 1} states, as its .json says.")
        if entry.get("control_mode") != file.episodes[0].get("control_mode"):
            raise UsageError(f"{name} has another control mode than the first episode.")
        joined = np.concatenate([part.reshape(steps, -1) for part in leaves(actions)], axis=1)
        if executed is not None and np.shape(executed) != joined.shape:
            raise UsageError(f"{name} should have executed_actions of shape {list(joined.shape)}.")
        arrays = {
            "actions": joined if executed is None else executed,
            "labels": joined,
            "states": {key: group for key, group in states.items() if any(True for _ in leaves(group))},
        }
        loaded.append(tree_map(lambda a, n=longest - steps: np.concatenate([a, a[-1:].repeat(n, 0)]), arrays))
    try:
        stacked = tree_map(
            lambda *each: torch.from_numpy(np.stack(each, axis=1)).float(), *loaded, *loaded[-1:] * spare
        )
    except (KeyError, ValueError, IndexError, TypeError) as error:
        raise UsageError(f"its episodes differ in their names or shapes: {error!r}.") from error
    of_each_env = entries + entries[-1:] * spare
    seeds, origins = [_short_seed(entry) for entry in of_each_env], torch.tensor([*map(_origin, of_each_env)])
    lengths = torch.tensor([entry["elapsed_steps"] for entry in entries] + [0] * spare)
    return Batch([entry["episode_id"] for entry in entries], seeds, origins, lengths, **stacked)


def _short_seed(entry: dict[str, Any]) -> int:
    """Some betas of ManiSkill wrote every env's seed. What a replay takes from a seed, it checks against the states."""
    seed = entry.get("episode_seed") or 0
    return check_int("episode_seed", seed[0] if isinstance(seed, list) else seed, 0, 2**32 - 1)


def _origin(entry: dict[str, Any]) -> list[int]:
    ours = check_mapping("an episode's manibench", entry.get("manibench", {}))
    seed = check_int("seed", ours.get("seed", _short_seed(entry)), 0, MAX_SEED)
    return [seed, *(check_int(key, ours.get(key, 0), 0) for key in ("episode", "first_step"))]
