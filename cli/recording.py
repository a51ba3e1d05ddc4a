"""What the commands that record trajectories share."""

from typing import Any

from manibench.envs import BatchedEnv, make
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.memory import available_memory, check_fits
from manibench.envs.utils.tensors import leaves, merged

_MOST_ENVS, _MOST_PHYSX_CPU_ENVS, _MOST_BYTES = 256, 8, 2 << 30


def observation_arguments(
    arguments: dict[str, Any], obs_mode: str | None, control_mode: str | None, image_size: int | None
) -> dict[str, Any]:
    """The arguments of `make`, with those flags that were given."""
    modes = {name: mode for name, mode in (("obs_mode", obs_mode), ("control_mode", control_mode)) if mode is not None}
    if image_size is None:
        return arguments | modes
    size = dict.fromkeys(("width", "height"), check_int("--image_size", image_size))
    named = {name: size for name, value in arguments.get("sensor_configs", {}).items() if isinstance(value, dict)}
    return merged(arguments | modes, {"sensor_configs": size | named})


def say_how_maniskill_replays(env: BatchedEnv) -> None:
    if env.sim_backend.startswith("mujoco"):
        print("For ManiSkill's replay_trajectory, add --use_first_env_state: its seeds start other episodes than ours.")


def envs_that_fit(arguments: dict[str, Any], wanted: int | None, episodes: int, steps: int | None = None) -> int:
    """An episode is held in memory until it ends."""
    if wanted is not None:
        check_int("--num_envs", wanted)
    with make(**arguments) as env:
        episode_bytes = (steps or env.max_episode_steps) * sum(leaf.nbytes for leaf in leaves(env.get_obs()))
        most = _MOST_PHYSX_CPU_ENVS if env.sim_backend == "physx_cpu" else _MOST_ENVS
    fitting = max(1, min(_MOST_BYTES, available_memory() // 2) // max(1, episode_bytes))
    num_envs = min(episodes, wanted or min(most, fitting))
    needs = {f"the observations of {num_envs:,} episodes": num_envs * episode_bytes}
    check_fits(needs, None, "Lower --num_envs or --image_size.")
    return num_envs
