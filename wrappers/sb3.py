"""A batched env for Stable-Baselines3, which the `sb3` extra installs."""

from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from manibench.envs import UsageError
from manibench.envs.core.seeding import expand_seed
from manibench.envs.utils.tensors import tree_map
from manibench.wrappers.base import find_wrapper
from manibench.wrappers.conventions import as_numpy, with_usual_names
from manibench.wrappers.single import CPUGymWrapper
from manibench.wrappers.vector import ManiSkillVectorEnv

__all__ = ["ManiSkillSB3VectorEnv"]


class ManiSkillSB3VectorEnv(VecEnv):
    """Stable-Baselines3's `VecEnv`, from a batched env in any of our wrappers but `ManiSkillVectorEnv`.

    When an env's episode ends, its info has the task's own entries, `terminal_observation`, `TimeLimit.truncated`,
    `is_success`, and as from a `Monitor` the `episode`'s `r` and `l`. At other steps it is empty. The actions of
    several robots lie side by side.

    Args:
        ignore_terminations: let episodes run to the time limit even after success.
    """

    def __init__(self, env: gymnasium.Env, ignore_terminations: bool = False) -> None:
        if not isinstance(env, gymnasium.Env) or find_wrapper(env, CPUGymWrapper) is not None:
            raise UsageError("ManiSkillSB3VectorEnv takes a batched env, without ManiSkillVectorEnv or CPUGymWrapper.")
        self._env = ManiSkillVectorEnv(env, ignore_terminations=ignore_terminations, record_metrics=True)
        self.base_env = self._env.base_env
        actions = gymnasium.spaces.flatten_space(self._env.single_action_space)
        super().__init__(self._env.num_envs, self._env.single_observation_space, actions)
        self.metadata["render_fps"] = env.metadata["render_fps"]

    def seed(self, seed: int | None = None) -> list[int | None]:
        """For the next `reset`. The envs get the seeds that our own `reset(seed=seed)` gives them."""
        first = super().seed(seed)[0]
        assert first is not None
        self._seeds = [*expand_seed(first, range(self.num_envs), self.num_envs)]
        return self._seeds

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if isinstance(options, list):
            raise UsageError("The envs are reset together, so set_options takes one dict for all of them.")
        super().set_options(options)

    def reset(self) -> VecEnvObs:
        seeds = None if self._seeds[0] is None else self._seeds
        observation, _ = self._env.reset(seed=seeds, options=self._options[0])
        self._reset_seeds()
        self._reset_options()
        return as_numpy(observation)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observation, reward, terminated, truncated, info = self._env.step(self._actions)
        reward, terminated, truncated = (as_numpy(each) for each in (reward, terminated, truncated))
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if len(ended := self._env.ended):
            final = with_usual_names(info["final_info"]) | {"terminal_observation": info["final_observation"]}
            rows = as_numpy(tree_map(lambda leaf: leaf[ended], final))
            for row, env in enumerate(ended.tolist()):
                infos[env] = tree_map(lambda leaf, row=row: leaf[row], rows)
                infos[env]["TimeLimit.truncated"] = bool(truncated[env] and not terminated[env])
        return as_numpy(observation), reward, terminated | truncated, infos

    def close(self) -> None:
        self._env.close()

    def get_images(self) -> list[np.ndarray]:
        """A frame for each env, or under a `RenderGrid` its one picture."""
        frames = as_numpy(self._env.render())
        return list(frames.reshape(-1, *frames.shape[-3:]))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The batch's one value, once for each env."""
        return [self._env.env.get_wrapper_attr(attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._check_all(indices)
        self._env.env.set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Calls the batch's method once, and gives its result for each env."""
        self._check_all(indices)
        return [self._env.call(method_name, *args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """It does a `Monitor`'s work itself."""
        is_wrapped = wrapper_class is Monitor or find_wrapper(self._env.env, wrapper_class) is not None
        return [is_wrapped for _ in self._get_indices(indices)]

    def _check_all(self, indices: VecEnvIndices) -> None:
        if sorted(self._get_indices(indices)) != list(range(self.num_envs)):
            raise UsageError(f"The envs are one object, so this applies to all of them, got indices={indices!r}.")
