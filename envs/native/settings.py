"""Checks the arguments of `make` for one of our tasks, and fills in the task's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from manibench.envs.core.backend import Backend
from manibench.envs.core.modes import REWARD_MODES, ObsMode
from manibench.envs.physics.attachments import steps_needed
from manibench.envs.physics.model import ARENA_MB
from manibench.envs.scene.camera import Camera, configure_cameras
from manibench.envs.tasks.fields import build_task, check_no_maniskill_names, field_defaults
from manibench.envs.tasks.task import Task, all_sensors
from manibench.envs.utils.errors import UsageError, check_choice, check_int, check_mapping
from manibench.envs.world.randomization import check_randomization

_SHARED_ARGUMENTS = (
    "obs_mode", "reward_mode", "control_mode", "sensor_configs", "human_render_camera_configs", "sim_config",
    "reconfiguration_freq", "max_episode_steps", "randomization", "enable_shadow",
)  # fmt: skip

MEANINGLESS_ARGUMENTS = ("render_backend", "shader_dir", "viewer_camera_configs", "enhanced_determinism")
"""ManiSkill's arguments that change nothing here."""

MUJOCO_SIM_CONFIG = ("nconmax", "njmax", "deterministic", "arena_mb")
"""The keys of `sim_config` that are ours. `mujoco_cpu` reads the last, and `mujoco_warp` the others."""

DEFAULT_CONTROL_FREQ = 20

_ONLY_FALSE = ("parallel_in_single_scene",)
TASK_ARGUMENTS = (*_SHARED_ARGUMENTS, *MEANINGLESS_ARGUMENTS, *_ONLY_FALSE)
"""Those that every task takes."""

# The model is fitted to these values of ManiSkill's `sim_config`, so others are refused.
_FIXED_SIM_CONFIG: dict[str, dict[str, Any]] = {
    "scene_config": {
        "gravity": (0, 0, -9.81), "bounce_threshold": 2.0, "sleep_threshold": 0.005, "contact_offset": 0.02,
        "rest_offset": 0, "solver_position_iterations": 15, "solver_velocity_iterations": 1, "enable_pcm": True,
        "enable_tgs": True, "enable_ccd": False, "enable_enhanced_determinism": False,
        "enable_friction_every_iteration": True, "cpu_workers": 0,
    },
    "default_materials_config": {"static_friction": 0.3, "dynamic_friction": 0.3, "restitution": 0},
}  # fmt: skip


@dataclass(frozen=True)
class EnvSettings:
    backend: Backend
    num_envs: int
    num_threads: int
    obs_mode: str
    reward_mode: str
    control_mode: str
    render_mode: str | None
    sensors: tuple[Camera, ...]
    render_cameras: tuple[Camera, ...]
    enable_shadow: bool
    """Whether the sensors show shadows."""
    plain_views: bool
    """Whether the `render_cameras` do without their shadows and sky."""
    sim_freq: int
    control_freq: int
    max_episode_steps: int
    reconfiguration_freq: int
    nconmax: int
    njmax: int
    arena_mb: int
    deterministic: bool
    physics_freq: int
    randomization: dict[str, float]


def resolve(
    task_type: type[Task],
    arguments: Mapping[str, Any],
    backend: Backend,
    num_envs: int,
    num_threads: int,
    render_mode: str | None,
) -> tuple[Task, EnvSettings]:
    """`arguments` holds the arguments that were given and are not None."""
    check_no_maniskill_names(task_type, arguments)
    for name, value in arguments.items():
        check_choice("argument", name, (*field_defaults(task_type), *TASK_ARGUMENTS))
        if name in _ONLY_FALSE and value:
            raise UsageError(f"{name}={value!r} is not supported on the MuJoCo backends.")
    missing = [name for name in ("max_episode_steps", "sensors", "render_cameras") if not hasattr(task_type, name)]
    if missing := [*missing, *sorted(task_type.__abstractmethods__)]:
        raise UsageError(f"The task {task_type.__name__} must define {', '.join(missing)}.")
    task = build_task(task_type, arguments)
    obs_mode = arguments.get("obs_mode", "state")
    ObsMode.parse(obs_mode)
    control_modes = shared_control_modes(task)
    sim_config = check_mapping("sim_config", arguments.get("sim_config", {}))
    sim_freq, control_freq = _frequencies(sim_config)
    physics_freq = sim_freq * task.refinement
    physics_freq *= steps_needed(
        (*(robot.articulation for robot in task.robots()), *task.articulations()), physics_freq
    )
    views, reconfigures = "human_render_camera_configs", int(task.reconfigures())
    return task, EnvSettings(
        backend=backend,
        nconmax=check_int("sim_config nconmax", sim_config.get("nconmax", task.nconmax), 1, 10_000),
        njmax=check_int("sim_config njmax", sim_config.get("njmax", task.njmax), 1, 10_000),
        arena_mb=check_int("sim_config arena_mb", sim_config.get("arena_mb", ARENA_MB), 1, 1024),
        deterministic=_check_bool("sim_config deterministic", sim_config.get("deterministic", False)),
        num_envs=num_envs,
        num_threads=num_threads,
        obs_mode=obs_mode,
        reward_mode=_reward_mode(task, arguments.get("reward_mode")),
        control_mode=check_choice("control_mode", arguments.get("control_mode", control_modes[0]), control_modes),
        render_mode=render_mode,
        sensors=configure_cameras("sensor_configs", all_sensors(task), arguments.get("sensor_configs")),
        render_cameras=configure_cameras(views, task.render_cameras, arguments.get(views)),
        enable_shadow=_check_bool("enable_shadow", arguments.get("enable_shadow", False)),
        plain_views=arguments.get("enable_shadow") is False,
        sim_freq=sim_freq,
        physics_freq=physics_freq,
        control_freq=control_freq,
        max_episode_steps=check_int("max_episode_steps", arguments.get("max_episode_steps", task.max_episode_steps)),
        reconfiguration_freq=check_int("reconfiguration_freq", arguments.get("reconfiguration_freq", reconfigures), 0),
        randomization=check_randomization(arguments.get("randomization", False)),
    )


def shared_control_modes(task: Task) -> list[str]:
    """Those that all its robots have. The first is the default."""
    robots = task.robots()
    modes = [mode for mode in robots[0].control_modes if all(mode in robot.control_modes for robot in robots)]
    if not modes:
        each = {robot.uid: list(robot.control_modes) for robot in robots}
        raise UsageError(f"The robots of {type(task).__name__} need a name in common in their control_modes: {each}.")
    return modes


def _reward_mode(task: Task, given: Any) -> str:
    if given is None:
        return "normalized_dense" if task.has_dense_reward() else "none"
    if "dense" in check_choice("reward_mode", given, REWARD_MODES) and not task.has_dense_reward():
        raise UsageError(f"{type(task).__name__} has no dense reward. Use reward_mode 'sparse' or 'none'.")
    return given


def _check_bool(what: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{what} must be True or False, got {value!r}.")
    return value


def _frequencies(config: dict[str, Any]) -> tuple[int, int]:
    for key, value in config.items():
        known = ("sim_freq", "control_freq", *MUJOCO_SIM_CONFIG, "spacing", "gpu_memory_config", *_FIXED_SIM_CONFIG)
        check_choice("sim_config key", key, known)
        if key in _FIXED_SIM_CONFIG:
            fixed = _FIXED_SIM_CONFIG[key]
            for name, given in check_mapping(f"sim_config {key}", value).items():
                if not np.array_equal(given, fixed[check_choice(f"sim_config {key} key", name, fixed)]):
                    raise UsageError(f"sim_config {key}.{name} must stay {fixed[name]} on the MuJoCo backends.")
    sim_freq = check_int("sim_config sim_freq", config.get("sim_freq", 100), 20, 10_000)
    control_freq = check_int("sim_config control_freq", config.get("control_freq", DEFAULT_CONTROL_FREQ))
    if sim_freq % control_freq:
        raise UsageError(f"sim_config sim_freq ({sim_freq}) must be a multiple of control_freq ({control_freq}).")
    return sim_freq, control_freq
