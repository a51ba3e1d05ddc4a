"""The envs of a run, wrapped for PPO."""

import math
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.networks.agent import AgentSpec, Inputs, policy_inputs
from manibench.baselines.runs.devices import cpu_threads, smaller_flags
from manibench.envs import BatchedEnv, UsageError, make
from manibench.envs.core.backend import Backend
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.machine import available_memory
from manibench.envs.utils.tensors import leaves
from manibench.envs.world.randomization import DEFAULT_AMOUNTS
from manibench.wrappers import ManiSkillVectorEnv, RecordEpisode
from manibench.wrappers.base import BatchedObservationWrapper


class AgentInputs(BatchedObservationWrapper):
    """Observations become an agent's `Inputs`."""

    def __init__(self, env: gymnasium.Env, config: Config) -> None:
        super().__init__(env)
        self._privileged, self._with_depth = config.privileged, config.include_depth
        self._derive_spaces()

    def observation(self, observation: Any) -> Inputs:
        inputs = policy_inputs(observation, self._with_depth)
        return inputs | ({"privileged": self.base_env.get_state_obs()} if self._privileged else {})


def make_env(config: Config, backend: Backend, num_envs: int, reconfiguration_freq: int | None) -> AgentInputs:
    kwargs = dict(config.env_kwargs)
    if (
        config.obs_mode == "rgb"
        and config.image_size is not None
        and isinstance(kwargs.get("sensor_configs", {}), dict)
    ):
        size = {"width": config.image_size, "height": config.image_size}
        kwargs["sensor_configs"] = size | kwargs.get("sensor_configs", {})
    if config.randomize and isinstance(amounts := kwargs.get("randomization", {}), dict):
        kwargs["randomization"] = DEFAULT_AMOUNTS | amounts
    env = make(
        config.env_id,
        num_envs=num_envs,
        obs_mode=config.obs_mode + "+depth" * config.include_depth,
        control_mode=config.control_mode,
        render_mode=config.render_mode,
        sim_backend=backend.name,
        device=backend.device,
        num_threads=cpu_threads(config),
        reconfiguration_freq=reconfiguration_freq,
        **kwargs,
    )
    try:
        if env.reward_mode == "none" and "reward_mode" not in kwargs and not config.evaluate:
            raise UsageError(
                f"{config.env_id} has no dense reward, in ManiSkill or here. To train on success alone, which PPO "
                "rarely finds by chance, add --env_kwargs reward_mode=sparse."
            )
        return AgentInputs(env, config)
    except BaseException:
        env.close()
        raise


def record(env: AgentInputs, config: Config, folder: Path, **options: Any) -> RecordEpisode:
    shown = range(min(env.num_envs, config.num_video_envs))
    fps = env.base_env.control_freq
    return RecordEpisode(
        env, folder, info_on_video=True, video_fps=fps, avoid_overwriting_video=True, env_idx=shown, **options
    )


def start_training_env(
    env: AgentInputs, config: Config, folder: Path | None, first_iteration: int = 0
) -> tuple[ManiSkillVectorEnv, Inputs]:
    """The env with auto-reset and, if asked for, training videos; and its first observation."""
    wrapped: gymnasium.Env = env
    if folder is not None and ranks.index() == 0 and config.capture_video and (every := config.save_train_video_freq):
        wrapped = record(
            env,
            config,
            folder / "train_videos",
            save_video_trigger=lambda step: (first_iteration + step // config.num_steps) % every == 0,
            max_steps_per_video=config.num_steps,
            save_on_reset=False,
        )
    vector = ManiSkillVectorEnv(
        wrapped,
        ignore_terminations=not config.partial_reset,
        record_metrics=True,
        recover=True,
        dump_dir=folder and folder / "diverged",
    )
    # Each rank takes its slice of the envs that one process would have.
    first, base = ranks.index() * env.num_envs, env.base_env
    observation, _ = vector.reset(seed=config.seed + first * SEED_STRIDE)
    if config.stagger_episodes:
        base.elapsed_steps.copy_((first + torch.arange(env.num_envs)) * base.max_episode_steps // config.num_envs)
    return vector, observation


def agent_spec(env: AgentInputs, config: Config) -> AgentSpec:
    spaces: Any = env.single_observation_space
    return AgentSpec(
        preset=config.preset,
        action_size=action_bounds(env.base_env).shape[1],
        state_size=spaces["state"].shape[0],
        image_shape=spaces["rgb"].shape if config.obs_mode == "rgb" else None,
        include_state=config.include_state or config.obs_mode == "state",
        privileged_size=spaces["privileged"].shape[0] if config.privileged else 0,
        gripper_velocities=_gripper_velocities(env.base_env),
        # With less, a cube that is lifted for the first time looks like nothing that the critic has seen.
        variance_floor=1e-3,
        encoder="keypoints",
        depth_channels=spaces["rgb"].shape[2] // 4 if config.include_depth else 0,
    )


def _gripper_velocities(env: BatchedEnv) -> tuple[int, ...]:
    """An observation begins with each robot's joint positions, velocities, and remembered targets."""
    if not isinstance(env, TaskEnv):
        return ()
    columns: list[int] = []
    start = 0
    for robot, controller in zip(env.world.robots, env.simulation.controllers.values(), strict=True):
        dof = len(robot.joints)
        columns += range(start + dof + robot.arm_dof, start + 2 * dof)
        start += 2 * dof + sum(target.shape[1] for target in leaves(controller.state))
    return tuple(columns)


def action_bounds(env: BatchedEnv) -> Tensor:
    """[2, action size]. Several robots' actions stand side by side."""
    space: Any = gymnasium.spaces.flatten_space(env.single_action_space)
    return torch.from_numpy(np.stack([space.low, space.high])).float()


def check_memory(spec: AgentSpec, config: Config, device: torch.device) -> None:
    """Refuse a rollout that cannot fit, before the training envs are built."""
    image = math.prod(spec.image_shape or (0,))
    sample = image + 4 * (spec.state_size + spec.privileged_size + 2 * spec.action_size + 12)
    # The env holds up to three batches of observations. A minibatch's images are also held as floats, with activations.
    needed = sample * (config.batch_size + 3 * config.num_envs) + config.minibatch_size * (16 * image + 20_000)
    if config.preset == "tuned" and not config.privileged and device.type != "cpu":
        needed += 64 * image * config.num_envs  # There, every pixel's scores are held at once.
    needed, free = needed // ranks.count(), available_memory(device)
    if needed > free:
        raise UsageError(
            f"A rollout of {config.batch_size:,} samples needs about {needed / 1e9:,.1f} GB on {device}, and "
            f"{free / 1e9:,.1f} GB is free. {smaller_flags(config)}"
        )
