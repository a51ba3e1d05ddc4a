"""`make`: from an id and ManiSkill's keyword arguments to a batched env."""

import sys
from typing import Any

import torch

from manibench.envs import footprint
from manibench.envs.backends import choose_backend
from manibench.envs.core.backend import Backend
from manibench.envs.core.base import BatchedEnv
from manibench.envs.core.modes import RENDER_MODES
from manibench.envs.maniskill.env import ManiSkillEnv
from manibench.envs.maniskill.hosts import Host, LocalHost, ProcessHost, backend_arguments
from manibench.envs.maniskill.registry import modules_for
from manibench.envs.native.checks import check_task
from manibench.envs.native.env import TaskEnv
from manibench.envs.native.idle_arguments import idle_arguments
from manibench.envs.native.settings import MEANINGLESS_ARGUMENTS, TASK_ARGUMENTS, resolve
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.fields import built_in_parameters, is_built_in
from manibench.envs.utils.errors import UsageError, check_choice, check_int, say_once
from manibench.envs.utils.machine import usable_cores
from manibench.envs.utils.memory import check_fits
from manibench.envs.utils.plain import plain

MAX_ENVS = 2**20
ARGUMENTS_OF_MAKE = ("num_envs", "render_mode", "sim_backend", "device", "num_threads", *TASK_ARGUMENTS)
"""Besides those of a particular task."""


@torch.inference_mode(False)  # Tensors that are made in that mode cannot be written outside it.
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
        env_id: one of our tasks, such as "PushCube-v1", or any that ManiSkill has registered.
        render_mode: what `render()` shows: "rgb_array", "sensors" or "all"; or with "human", a page in a browser.
        sim_backend: "mujoco_cpu", "mujoco_warp", ManiSkill's "physx_cpu" or "physx_cuda", or "auto": MuJoCo if we
            have the task, on a GPU if there is one that works.
        device: "cpu", "cuda" or "cuda:N", where the simulation and its tensors live.
        num_threads: threads, or on "physx_cpu" worker processes. By default, every core that the process may use.
        **kwargs: ManiSkill's `obs_mode`, `reward_mode`, `control_mode`, `robot_uids`, `sensor_configs`,
            `human_render_camera_configs`, `sim_config`, `reconfiguration_freq`, `max_episode_steps`, `enable_shadow`
            and the task's own arguments; and our `randomization`. None means the task's default.
    """
    env_id = str(env_id).removeprefix("manibench/")
    backend = choose_backend(env_id, sim_backend, device, kwargs.get("robot_uids"))
    num_envs = check_int("num_envs", num_envs, 1, MAX_ENVS)
    num_threads = usable_cores() if num_threads is None else check_int("num_threads", num_threads, 1, 1024)
    if render_mode is not None:
        check_choice("render_mode", render_mode, (*RENDER_MODES, "human"))
    if render_mode == "human" and backend.name.startswith("physx"):
        raise UsageError(
            f"The viewer needs a MuJoCo backend, and {env_id} would run on {backend.name}. Record a video."
        )
    arguments = {name: plain(value) for name, value in kwargs.items() if value is not None}
    defining = {name: value for name, value in arguments.items() if name not in MEANINGLESS_ARGUMENTS}
    env: BatchedEnv
    if backend.name.startswith("physx"):
        if sim_backend == "auto":
            what = f"{env_id} with {arguments['robot_uids']}" if env_id in TASKS else env_id
            print(f"manibench has not ported {what}, so ManiSkill simulates it, on {backend.name}.", file=sys.stderr)
        env = _make_maniskill(env_id, backend, num_envs, num_threads, render_mode, arguments)
    else:
        task, settings = resolve(TASKS[env_id], arguments, backend, num_envs, num_threads, render_mode)
        advice = "Lower num_envs, or the cameras' width and height in sensor_configs."
        check_fits(footprint.of_mujoco(settings), backend.device, advice)
        parameters = built_in_parameters(type(task))
        if not is_built_in(type(task)) or arguments.keys() & parameters.keys():
            check_task(task, settings)
        env = TaskEnv(task, settings)
        for warning in idle_arguments(arguments, env):
            say_once(f"Warning: {warning}.")
        defining = {name: value for name, value in plain(task).items() if name not in parameters} | defining
    modes = {"obs_mode": env.obs_mode, "reward_mode": env.reward_mode, "control_mode": env.control_mode}
    env.env_kwargs = {"env_id": env_id, **defining, **modes}
    return env


def _make_maniskill(
    env_id: str, backend: Backend, num_envs: int, workers: int, render_mode: str | None, arguments: dict[str, Any]
) -> BatchedEnv:
    kwargs = backend_arguments(backend.device) | arguments
    limit = kwargs.pop("max_episode_steps", None)
    if limit is not None:
        check_int("max_episode_steps", limit)
    if isinstance(kwargs.get("robot_uids"), list):
        kwargs["robot_uids"] = tuple(kwargs["robot_uids"])
    if backend.device.type == "cuda":
        host: Host = LocalHost(env_id, kwargs, num_envs)
    else:
        check_fits(footprint.of_physx_cpu(num_envs, workers), None, "Lower num_envs or num_threads.")
        host = ProcessHost(env_id, modules_for(env_id), kwargs, num_envs, workers)
    try:
        return ManiSkillEnv(host, backend, num_envs, render_mode, limit)
    except BaseException:
        host.close()
        raise
