"""Finds the arguments of `make` that are accepted, so that ManiSkill's scripts run, and that change nothing."""

from collections.abc import Mapping
from typing import Any

from manibench.envs.native.env import TaskEnv
from manibench.envs.native.settings import MEANINGLESS_ARGUMENTS
from manibench.envs.world.randomization import check_randomization, keys_without_effect

_ALWAYS_TRUE_HERE = "enhanced_determinism"
_IDLE_SIM_CONFIG = {
    "mujoco_cpu": ("spacing", "gpu_memory_config", "nconmax", "njmax"),
    "mujoco_warp": ("spacing", "gpu_memory_config", "arena_mb"),
}


def idle_arguments(arguments: Mapping[str, Any], env: TaskEnv) -> list[str]:
    """A few words on each."""
    names = [name for name in MEANINGLESS_ARGUMENTS if name in arguments and name != _ALWAYS_TRUE_HERE]
    names += [
        f"sim_config {key}" for key in arguments.get("sim_config", ()) if key in _IDLE_SIM_CONFIG[env.sim_backend]
    ]
    for name in ("sensor_configs", "human_render_camera_configs"):
        cameras = arguments.get(name, {})
        if any(isinstance(each, Mapping) and "shader_pack" in each for each in (cameras, *cameras.values())):
            names.append(f"{name} shader_pack")
    found = [f"{name} has no effect on {env.sim_backend}" for name in names]
    lacking, amounts = keys_without_effect(env.world), check_randomization(arguments.get("randomization", False))
    return found + [f"randomization {key} has no effect without {lacking[key]}" for key in amounts if key in lacking]
