"""Gives `gymnasium.make` and `gymnasium.make_vec` two ids for each task.

"manibench/ID" follows ManiSkill, with batched tensors. "manibench-numpy/ID" follows Gymnasium, with one plain env.
"""

import gymnasium
from gymnasium.envs.registration import WrapperSpec

from manibench.envs.core.base import BatchedEnv
from manibench.envs.utils.errors import check_int


class _OnlyForMake(tuple[WrapperSpec, ...]):
    """`make_vec` needs no wrappers for our batched env, and refuses a spec whose `len` shows any. `make` slices it."""

    def __len__(self) -> int:
        return 0

    def __deepcopy__(self, memo: object) -> "_OnlyForMake":
        return self


_TIME_LIMIT = WrapperSpec("BatchedTimeLimit", f"{__name__}:absorb_time_limit", {})
_UNBATCHED = WrapperSpec("CPUGymWrapper", "manibench.wrappers.single:CPUGymWrapper", {})
_NAMESPACES = {
    "manibench": ("NumpyVectorEnv", [_TIME_LIMIT]),
    "manibench-numpy": ("with_next_step_resets", [_TIME_LIMIT, _UNBATCHED]),
}


def register_with_gymnasium(env_id: str) -> None:
    for namespace, (vector_env, wrappers) in _NAMESPACES.items():
        if f"{namespace}/{env_id}" not in gymnasium.registry:
            gymnasium.register(
                f"{namespace}/{env_id}",
                entry_point="manibench.envs:make",
                vector_entry_point=f"manibench.wrappers.numpy_vector:{vector_env}",
                kwargs={"env_id": env_id},
                order_enforce=False,
                disable_env_checker=True,
                additional_wrappers=_OnlyForMake(wrappers),
            )


def absorb_time_limit(env: gymnasium.Env) -> gymnasium.Env:
    """`gymnasium.make(max_episode_steps=...)` adds a wrapper with one clock for all envs. Use the env's own clocks."""
    if not isinstance(env, gymnasium.wrappers.TimeLimit):
        return env
    inner, limit = env.unwrapped, check_int("max_episode_steps", env._max_episode_steps)
    assert isinstance(inner, BatchedEnv)
    inner.max_episode_steps = inner.env_kwargs["max_episode_steps"] = limit
    if inner.spec is not None:  # So that `gymnasium.make(env.spec)` keeps it.
        inner.spec.kwargs["max_episode_steps"] = limit
    return env.env
