"""The envs of a run, in its method's wrappers."""

from typing import Any

from manibench.baselines.networks.agent import AgentSpec
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.policies.method import Wrap, unwrapped
from manibench.baselines.runs.config import RunConfig, TaskSettings
from manibench.baselines.runs.devices import cpu_threads
from manibench.envs import UsageError, make
from manibench.envs.core.backend import Backend
from manibench.envs.world.randomization import with_randomize_flag
from manibench.wrappers.task_meter import TaskMeter


def make_env(
    config: RunConfig,
    backend: Backend,
    num_envs: int,
    reconfiguration_freq: int | None,
    wrap: Wrap = unwrapped,
    spec: AgentSpec | None = None,
) -> AgentInputs:
    """From the inside out: the task, a `TaskMeter`, the method's wrappers, and `AgentInputs`, for any given `spec`."""
    env = make(
        **_task_arguments(config),
        num_envs=num_envs,
        render_mode=config.render_mode,
        sim_backend=backend.name,
        device=backend.device,
        num_threads=cpu_threads(config),
        reconfiguration_freq=reconfiguration_freq,
    )
    try:
        wrapped = wrap(TaskMeter(env, ignore_terminations=False))
        if getattr(wrapped, "unwrapped", None) is not env:
            raise UsageError(f"A method's wrap must return the env that it is given, in wrappers, got {wrapped!r}.")
        return AgentInputs(wrapped, with_depth=config.include_depth, privileged=config.privileged, spec=spec)
    except BaseException:
        env.close()
        raise


def _task_arguments(settings: TaskSettings) -> dict[str, Any]:
    arguments = with_randomize_flag(settings.env_kwargs) if settings.randomize else dict(settings.env_kwargs)
    cameras = arguments.get("sensor_configs", {})
    if settings.obs_mode == "rgb" and settings.image_size is not None and isinstance(cameras, dict):
        arguments["sensor_configs"] = {"width": settings.image_size, "height": settings.image_size} | cameras
    obs_mode = "rgb+depth" if settings.include_depth else settings.obs_mode
    return {"env_id": settings.env_id, "obs_mode": obs_mode, "control_mode": settings.control_mode, **arguments}
