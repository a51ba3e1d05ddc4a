"""Wrappers for going through recorded episodes again."""

from typing import Any

import torch
from torch import Tensor

from manibench.envs.native.env import TaskEnv
from manibench.wrappers.base import BatchedWrapper


class FollowStates(BatchedWrapper):
    """Each step ends in `next_state`."""

    next_state: dict[str, Any]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        env, state = self.base_env, self.next_state
        # ManiSkill records no contact forces, and `is_grasped` needs them. They come from taking the step here.
        if isinstance(env, TaskEnv) and env.world.scene.contact_sensors and "contacts" not in state:
            env.simulation.step(action.to(env.device), undo_failures=True)
            state = state | {"contacts": env.get_state_dict()["contacts"]}
        elif not isinstance(env, TaskEnv):
            env.step(action)
            env.elapsed_steps -= 1
        env.set_state_dict(state)
        env.elapsed_steps += 1
        observation, info = env.get_obs(), env.evaluate()
        terminated = info.get("success", torch.zeros_like(env.faults, dtype=torch.bool)) | info.get("fail", False)
        reward = env.get_reward(observation, action.to(env.device), info)
        return observation, reward, terminated, env.elapsed_steps >= env.max_episode_steps, info


class ActionLabels(BatchedWrapper):
    """A `RecordEpisode` around it saves `label` as each step's action, and the real one as its executed action."""

    label: Tensor

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, info | {"label": self.label}
