"""`make`: from an id and ManiSkill's keyword arguments to a batched env."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from manibench.envs.base import BatchedEnv
from manibench.envs.errors import UsageError, check_choice, check_int
from manibench.envs.machine import available_memory, usable_cores
from manibench.envs.modes import ObsMode
from manibench.envs.settings import MEANINGLESS_ARGUMENTS, EnvSettings, resolve
from manibench.envs.task_env import TaskEnv
from manibench.envs.tasks import TASKS

SIM_BACKENDS = ("auto", "mujoco_cpu")
MAX_ENVS = 2**20


def make(
    env_id: str,
    *,
    num_envs: int = 1,
    render_mode: str | None = None,
    sim_backend: str = "auto",
    device: str | torch.device | None = None,
    num_threads: int | None = None,
    **kwargs: Any,
) -> BatchedEnv:
    """Build `num_envs` copies of a task.

    Args:
        env_id: such as "PushCube-v1".
        render_mode: what `render()` shows: "rgb_array", "sensors" or "all".
        sim_backend: "auto" or "mujoco_cpu".
        device: where the env's tensors live. It follows from the backend.
        num_threads: for physics and rendering. By default, every core that the process may use.
        **kwargs: ManiSkill's `obs_mode`, `reward_mode`, `control_mode`, `robot_uids`, `sensor_configs`,
            `human_render_camera_configs`, `sim_config`, `reconfiguration_freq`, `max_episode_steps` and the task's
            own arguments. None means the task's default.
    """
    env_id = check_choice("env_id", str(env_id).removeprefix("manibench/"), TASKS)
    num_envs = check_int("num_envs", num_envs, 1, MAX_ENVS)
    num_threads = usable_cores() if num_threads is None else check_int("num_threads", num_threads, 1, 1024)
    check_choice("sim_backend", sim_backend, SIM_BACKENDS)
    if device is not None and str(device) != "cpu":
        raise UsageError(f"device={str(device)!r} is not available: mujoco_cpu simulates on the CPU.")
    arguments = {name: _plain(value) for name, value in kwargs.items() if value is not None}
    task, settings = resolve(
        TASKS[env_id], arguments, num_envs=num_envs, num_threads=num_threads, render_mode=render_mode
    )
    _check_images_fit(settings)
    env = TaskEnv(task, settings)
    modes = {"obs_mode": env.obs_mode, "reward_mode": env.reward_mode, "control_mode": env.control_mode}
    defining = {name: value for name, value in arguments.items() if name not in MEANINGLESS_ARGUMENTS}
    env.env_kwargs = {"env_id": env_id, **dataclasses.asdict(task), **defining, **modes}
    return env


def _plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars, which a checkpoint or a JSON file can hold."""
    if hasattr(value, "p") and hasattr(value, "q"):
        return np.concatenate([np.ravel(_plain(value.p)), np.ravel(_plain(value.q))]).tolist()
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def _check_images_fit(settings: EnvSettings) -> None:
    per_pixel = sum(3 if kind == "rgb" else 2 for kind in ObsMode.parse(settings.obs_mode).images)
    needed = settings.num_envs * per_pixel * sum(camera.width * camera.height for camera in settings.sensors)
    if 2 * needed > (available := available_memory()):
        raise UsageError(
            f"Two observations of {settings.num_envs} envs need {2 * needed / 1e9:.1f} GB, and "
            f"{available / 1e9:.1f} GB is free. Lower num_envs, or the cameras' width and height in sensor_configs."
        )
