"""What a run says about itself."""

import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.presets import PRESET_VERSIONS
from manibench.baselines.networks.agent import AgentSpec
from manibench.baselines.runs.run_files import RUN_FORMAT_VERSION
from manibench.envs import BatchedEnv
from manibench.envs.world.randomization import check_randomization

_version = functools.cache(importlib.metadata.version)  # Each call parses a package's whole README.


def package_versions() -> dict[str, str]:
    packages = ("manibench", "torch", "mujoco-core", "mujoco-warp", "warp-lang", "mani-skill")
    return {name: _version(name) for name in packages}


def provenance(config: Config, env: BatchedEnv) -> dict[str, Any]:
    """What decides whether two results can be compared."""
    return {
        "sim_backend": env.sim_backend,
        "task_version": env.task_version,
        "preset": config.preset,
        "preset_version": PRESET_VERSIONS[config.preset],
        "versions": package_versions(),
    }


def describe(config: Config, env: BatchedEnv, device: torch.device) -> dict[str, Any]:
    """The content of config.json."""
    sizes = {name: getattr(config, name) for name in ("batch_size", "minibatch_size", "num_iterations")}
    return {
        "format_version": RUN_FORMAT_VERSION,
        "config": dataclasses.asdict(config) | sizes,
        "env_kwargs": env.env_kwargs,
        "device": str(device),
        "sim_device": str(env.device),
        "ranks": ranks.count(),
        **provenance(config, env),
    }


def introduction(config: Config, env: BatchedEnv, spec: AgentSpec, device: torch.device, folder: Path) -> str:
    """What the run resolved to, how it differs from ManiSkill's, and which flags restore that."""
    shown = (
        "num_envs", "num_steps", "num_minibatches", "update_epochs", "total_timesteps", "learning_rate", "anneal_lr",
        "gamma", "gae_lambda", "target_kl", "partial_reset", "num_eval_envs", "eval_freq", "seed",
    )  # fmt: skip
    lines = [
        f"{config.env_id} from {config.obs_mode}, preset {config.preset}, "
        f"simulated by {env.sim_backend} on {env.device}, "
        f"learning on {device}{f' x {ranks.count()} ranks' if ranks.count() > 1 else ''}, writing to {folder}",
        "  " + " ".join(f"{name}={getattr(config, name)}" for name in shown),
        f"  {config.num_iterations:,} iterations, batch {config.batch_size:,}, minibatch {config.minibatch_size:,}",
    ]
    if env.sim_backend.startswith("physx") and config.sim_backend == "auto":
        lines.append(f"manibench has not ported {config.env_id}, so ManiSkill simulates it.")
    differences = []
    if not env.sim_backend.startswith("physx"):
        differences.append("engine: MuJoCo and our rasterizer (--sim_backend physx_cuda or physx_cpu runs ManiSkill's)")
    if config.preset == "tuned":
        differences.append("network and PPO settings: our own (--preset maniskill restores ManiSkill's)")
    if spec.image_shape is not None and "sensor_configs" in env.env_kwargs:
        height, width, _ = spec.image_shape
        differences.append(f"images: {width}x{height} (--image_size None restores the task's cameras)")
    if config.privileged:
        differences.append(
            "NOT from pixels alone: the simulator's state trains the encoder and the critic (--no_privileged)"
        )
    if env.env_kwargs.get("randomization"):
        differences.append(f"domain randomisation: {check_randomization(env.env_kwargs['randomization'])}")
    if config.stagger_episodes:
        differences.append("first episodes: cut short to stagger the envs (--no_stagger_episodes)")
    lines += ["Differences from ManiSkill's baseline:", *(f"  {difference}" for difference in differences or ["none"])]
    if config.num_eval_steps is not None and config.num_eval_steps < env.max_episode_steps:
        lines.append(f"Evaluation sees only {config.num_eval_steps} of an episode's {env.max_episode_steps} steps.")
    return "\n".join(lines)
