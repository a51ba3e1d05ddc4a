"""Cuts a batch's steps into each env's episodes."""

import sys
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
import torch

from manibench.data.trajectories.writer import TrajectoryWriter
from manibench.envs import UsageError
from manibench.envs.utils.memory import available_memory
from manibench.envs.utils.tensors import leaves, tree_map
from manibench.wrappers.base import BatchedWrapper, find_wrapper
from manibench.wrappers.single import CPUGymWrapper


class EpisodeBuffer(BatchedWrapper):
    """Holds the steps of the episodes that are under way, and nothing older."""

    def __init__(
        self, env: gymnasium.Env, writer: TrajectoryWriter, successes_only: bool = False, left_out: Collection[str] = ()
    ) -> None:
        super().__init__(env)
        self._base, self.writer = self.base_env, writer
        self._successes_only, self._left_out = successes_only, left_out
        self._unbatched = find_wrapper(env, CPUGymWrapper) is not None
        self._steps: deque[dict[str, Any]] = deque()
        self._lengths = np.zeros(self._base.num_envs, np.int64)
        self._first: dict[str, Any] = {}
        self._at_reset: dict[str, Any] | None = None
        self.notes: Sequence[Mapping[str, Any]] = ()
        """For each env, anything more that its episode's entry is to have under "manibench"."""

    def warn_if_too_large(self) -> None:
        base = self._base
        size = base.max_episode_steps * sum(leaf.nbytes for leaf in leaves(base._init_raw_obs))
        if size > (free := available_memory()):
            print(
                f"Warning: RecordEpisode holds up to {size / 1e9:,.1f} GB of observations until the episodes end, and "
                f"{free / 1e9:,.1f} GB is free. For videos alone, pass save_trajectory=False.",
                file=sys.stderr,
            )

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed, options)
        self._at_reset = self._moment(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the env, and keep what happened."""
        if action is None:
            raise UsageError("A trajectory needs an action at every step, got None. Or pass save_trajectory=False.")
        if not self._lengths.all():
            self._begin()
        observation, reward, terminated, truncated, info = result = super().step(action)
        count, space = self._base.num_envs, cast(Any, self._base.single_action_space)
        parts = [action[name] for name in space] if isinstance(action, Mapping) else [action]
        actions = np.concatenate([_copy(part).reshape(count, -1) for part in parts], axis=1, dtype=np.float32)
        outcomes = {"terminated": terminated, "truncated": truncated, "rewards": _copy(reward).astype(np.float32)}
        outcomes |= {key: info[key] for key in ("success", "fail") if key in info}
        step = self._moment(observation) | {"actions": actions}
        step |= {key: _copy(value).reshape(count) for key, value in outcomes.items()}
        if "label" in info:  # What the action would have been without its noise.
            step |= {"actions": _copy(info["label"]), "executed_actions": actions}
        self._steps.append({key: value for key, value in step.items() if key not in self._left_out})
        self._lengths += 1
        self._at_reset = None
        return result

    def finish(self, envs: np.ndarray, save: bool = True, lengths: np.ndarray | None = None) -> None:
        """End these envs' episodes, and write those that have steps. `lengths` [num_envs] cuts them short."""
        held = list(self._steps)
        for env in dict.fromkeys(envs.tolist() if save else ()):
            steps = held[len(held) - self._lengths[env] :][: None if lengths is None else lengths[env]]
            if steps and (not self._successes_only or ("success" in steps[-1] and steps[-1]["success"][env])):
                self._write(env, steps)
            self._lengths[env] = 0  # At once, so that an interrupt cannot have it written again.
        self._lengths[envs] = 0
        self.writer.commit()
        for _ in range(len(self._steps) - self._lengths.max()):
            self._steps.popleft()

    def _begin(self) -> None:
        """Keep the start of the episodes that have no step yet. Their state may have been set since the reset."""
        start, state, fresh = self._at_reset, tree_map(_copy, self._base.get_state_dict()), self._lengths == 0
        if start is None or not all(leaves(tree_map(np.array_equal, start["env_states"], state))):
            start = self._moment(self.get_obs())
        start["seeds"] = _copy(self._base.episode_seeds())
        start["first_step"] = _copy(self._base.elapsed_steps)
        self._first = self._first or start
        tree_map(lambda kept, new: kept.__setitem__(fresh, new[fresh]), self._first, start)

    def _moment(self, observation: Any) -> dict[str, Any]:
        batched = tree_map(lambda leaf: _copy(leaf)[None] if self._unbatched else _copy(leaf), observation)
        return {"obs": batched, "env_states": tree_map(_copy, self._base.get_state_dict())}

    def _write(self, env: int, steps: list[dict[str, Any]]) -> None:
        arrays = {}
        for key in steps[0]:
            rows = [source[key] for source in (self._first, *steps) if key in source]
            arrays[key] = tree_map(lambda *batches: np.array([batch[env] for batch in batches]), *rows)
        seed, episode, short_seed = self._first["seeds"][env].tolist()
        ours = {"seed": seed, "episode": episode, **(self.notes[env] if self.notes else {})}
        if first_step := int(self._first["first_step"][env]):
            ours["first_step"] = first_step
        entry: dict[str, Any] = {
            "episode_seed": short_seed,
            "control_mode": self._base.control_mode,
            "elapsed_steps": len(steps),
            "reset_kwargs": {},
            **{key: bool(arrays[key][-1]) for key in ("success", "fail") if key in arrays},
            "manibench": ours,
        }
        self.writer.add(arrays, entry)


def _copy(value: Any) -> np.ndarray:
    return np.array(value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value)
