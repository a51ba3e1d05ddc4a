"""What the wrappers share."""

from collections.abc import Iterator
from typing import Any, cast

import gymnasium
import torch
from gymnasium import spaces

from manibench.envs import BatchedEnv
from manibench.envs.core.absent import AbsentAttributes


class BatchedWrapper(gymnasium.Wrapper, AbsentAttributes):
    """A Gymnasium wrapper that passes on the attributes of a batched env, which Gymnasium 1 no longer does."""

    @property
    def base_env(self) -> BatchedEnv:
        return cast(BatchedEnv, self.env.unwrapped)

    @property
    def num_envs(self) -> int:
        return self.base_env.num_envs

    @property
    def device(self) -> torch.device:
        return self.base_env.device

    @property
    def single_observation_space(self) -> spaces.Space:
        return self.env.get_wrapper_attr("single_observation_space")

    @property
    def single_action_space(self) -> spaces.Space:
        return self.env.get_wrapper_attr("single_action_space")

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self.env.step(action)

    def get_obs(self) -> Any:
        """The current observation, as this wrapper would return it."""
        return current_observation(self.env)


class BatchedObservationWrapper(BatchedWrapper):
    """Changes observations with `observation`. A subclass calls `_derive_spaces` once that method can run."""

    def observation(self, observation: Any) -> Any:
        raise NotImplementedError

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed, options)
        return self.observation(observation), info

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return self.observation(observation), reward, terminated, truncated, info

    def get_obs(self) -> Any:
        return self.observation(super().get_obs())

    def _derive_spaces(self) -> None:
        """As in ManiSkill, the base env's spaces change too: scripts read them through `unwrapped`."""
        self.base_env.update_obs_space(self.get_obs())


def current_observation(env: gymnasium.Env) -> Any:
    """What `env` would return now, through Gymnasium's own observation wrappers as well as ours."""
    if isinstance(env, BatchedEnv | BatchedWrapper):
        return env.get_obs()
    inner = current_observation(cast(gymnasium.Wrapper, env).env)
    return env.observation(inner) if isinstance(env, gymnasium.ObservationWrapper) else inner


def wrappers_of(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    """The wrappers around the task, outermost first."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def find_wrapper(env: gymnasium.Env, kind: type) -> Any:
    """The outermost wrapper of that kind, or None."""
    return next((wrapper for wrapper in wrappers_of(env) if isinstance(wrapper, kind)), None)
