"""Wrappers that span several steps."""

import functools
from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.envs.utils.errors import check_int
from manibench.envs.utils.memory import check_fits
from manibench.envs.utils.tensors import leaves, tree_map
from manibench.wrappers.base import BatchedWrapper


class FrameStack(BatchedWrapper):
    """Each observation tensor becomes the last `num_stack` of them, oldest first: [num_envs, num_stack, ...].

    A reset fills the stack of each env that it resets, and so does setting an env's state. `lz4_compress` is
    ManiSkill's, and has no effect there either.
    """

    def __init__(self, env: gymnasium.Env, num_stack: int, lz4_compress: bool = False) -> None:
        super().__init__(env)
        self.num_stack = check_int("num_stack", num_stack)
        observation = super().get_obs()
        needs = {f"{num_stack:,} stacked observations": 3 * num_stack * sum(x.nbytes for x in leaves(observation))}
        check_fits(needs, self.device, "Lower num_stack or num_envs.")
        self._frames = [observation] * num_stack
        self._edits_seen = self.base_env.state_edits
        self.base_env.update_obs_space(self.get_obs())

    def get_obs(self) -> Any:
        self._follow_edits()
        return tree_map(lambda *frames: torch.stack(frames, dim=1), *self._frames)

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed, options)
        self._fill(self.base_env.mask_of((options or {}).get("env_idx")), observation)
        return self.get_obs(), info

    def state_dict(self) -> dict[int, Any]:
        """What a resumed run needs."""
        self._follow_edits()
        return dict(enumerate(self._frames))

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._frames = [tree_map(lambda leaf: leaf.to(self.device), frame) for frame in state.values()]
        self._edits_seen = self.base_env.state_edits

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._follow_edits()
        observation, reward, terminated, truncated, info = super().step(action)
        self._frames = [*self._frames[1:], observation]
        self._edits_seen = self.base_env.state_edits  # A wrapper inside may set the state as part of its step.
        return self.get_obs(), reward, terminated, truncated, info

    def _follow_edits(self) -> None:
        if self._edits_seen != self.base_env.state_edits:
            self._fill(self.base_env.edited_since(self._edits_seen), super().get_obs())
            self._edits_seen = self.base_env.state_edits

    def _fill(self, mask: Tensor, observation: Any) -> None:
        self._frames = [tree_map(functools.partial(_choose, mask), observation, frame) for frame in self._frames]


class ActionRepeatWrapper(BatchedWrapper):
    """Takes each action `repeat` times and adds up the rewards.

    An env whose episode ends on the way reports that step, though it is simulated for as long as the others are.
    `metadata["render_fps"]` is the rate of this wrapper's steps.
    """

    def __init__(self, env: gymnasium.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = check_int("repeat", repeat)
        self.metadata = {**env.metadata, "render_fps": env.metadata["render_fps"] / self.repeat}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        kept = self._step(action)
        for _ in range(self.repeat - 1):
            if (done := kept["terminated"] | kept["truncated"]).all():
                break
            new = self._step(action)
            new["reward"] = kept["reward"] + new["reward"]
            if "reward_terms" in new["info"]:
                new["info"]["reward_terms"] = tree_map(
                    torch.add, kept["info"]["reward_terms"], new["info"]["reward_terms"]
                )
            kept = tree_map(lambda old, latest, done=done: _choose(done, old, latest), kept, new)
        return kept["observation"], kept["reward"], kept["terminated"], kept["truncated"], kept["info"]

    def _step(self, action: Any) -> dict[str, Any]:
        return dict(
            zip(("observation", "reward", "terminated", "truncated", "info"), super().step(action), strict=True)
        )


def _choose(mask: Tensor, chosen: Any, otherwise: Any) -> Any:
    if not isinstance(chosen, Tensor):
        return otherwise
    return torch.where(mask.view(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)
