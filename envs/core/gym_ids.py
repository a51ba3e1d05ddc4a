"""Gives `gymnasium.make` and `gymnasium.make_vec` the ids "manibench/ID"."""

import gymnasium
from gymnasium.envs.registration import WrapperSpec

from manibench.envs.core.base import BatchedEnv
from manibench.envs.utils.errors import check_int


class _OnlyForMake(tuple[WrapperSpec, ...]):
    """`make_vec` refuses a spec that has wrappers, and needs none. It reads a deep copy, and `make` the original."""

    def __deepcopy__(self, memo: object) -> tuple[()]:
        return ()


def register_with_gymnasium(env_id: str) -> None:
    if f"manibench/{env_id}" not in gymnasium.registry:
        gymnasium.register(
            f"manibench/{env_id}",
            entry_point="manibench.envs:make",
            vector_entry_point="manibench.wrappers.numpy_vector:NumpyVectorEnv",
            kwargs={"env_id": env_id},
            order_enforce=False,
            disable_env_checker=True,
            additional_wrappers=_OnlyForMake([WrapperSpec("BatchedTimeLimit", f"{__name__}:absorb_time_limit", {})]),
        )


def absorb_time_limit(env: gymnasium.Env) -> gymnasium.Env:
    """`gymnasium.make(max_episode_steps=...)` adds a wrapper with one clock for all envs. Use the env's own clocks."""
    if not isinstance(env, gymnasium.wrappers.TimeLimit):
        return env
    inner, limit = env.unwrapped, check_int("max_episode_steps", env._max_episode_steps)
    assert isinstance(inner, BatchedEnv)
    inner.max_episode_steps = inner.env_kwargs["max_episode_steps"] = limit
    return env.env
