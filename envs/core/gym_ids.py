"""Makes `gymnasium.make("manibench/ID")` call our `make`."""

import gymnasium
from gymnasium.envs.registration import WrapperSpec

from manibench.envs.core.base import BatchedEnv
from manibench.envs.utils.errors import check_int


def register_with_gymnasium(env_id: str) -> None:
    if f"manibench/{env_id}" not in gymnasium.registry:
        gymnasium.register(
            f"manibench/{env_id}",
            entry_point="manibench.envs:make",
            kwargs={"env_id": env_id},
            order_enforce=False,
            disable_env_checker=True,
            additional_wrappers=(WrapperSpec("BatchedTimeLimit", f"{__name__}:absorb_time_limit", {}),),
        )


def absorb_time_limit(env: gymnasium.Env) -> gymnasium.Env:
    """`gymnasium.make(max_episode_steps=...)` adds a wrapper with one clock for all envs. Use the env's own clocks."""
    if not isinstance(env, gymnasium.wrappers.TimeLimit):
        return env
    inner, limit = env.unwrapped, check_int("max_episode_steps", env._max_episode_steps)
    assert isinstance(inner, BatchedEnv)
    inner.max_episode_steps = inner.env_kwargs["max_episode_steps"] = limit
    return env.env
