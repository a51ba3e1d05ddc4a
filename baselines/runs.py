"""A run's folder, and what it says about itself."""

import dataclasses
import importlib.metadata
import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.agent import AgentSpec
from manibench.baselines.config import Config
from manibench.baselines.presets import PRESET_VERSIONS
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.randomization import check_randomization

RUN_FORMAT_VERSION = 1
"""Of config.json and metrics.jsonl together."""

_RUN_FILES = ("config.json", "metrics.jsonl", "*ckpt*.pt", "events.out.*", "videos", "train_videos")


def check_run_name(config: Config) -> None:
    """Raise if `--exp_name` leaves the runs folder, or names a folder that already holds a run."""
    if config.exp_name is None:
        return
    name, root = config.exp_name, Path(config.run_dir)
    if not name.strip() or not name.isprintable() or root.resolve() not in (root / name).resolve().parents:
        raise UsageError(f"--exp_name {name!r} must name a folder inside {root}. To write elsewhere, use --run_dir.")
    if any(any((root / name).glob(pattern)) for pattern in _RUN_FILES):
        raise UsageError(f"{root / name} already holds a run. Choose another --exp_name, or move that folder away.")


def claim_folder(config: Config, description: dict[str, Any]) -> Path:
    """Make the run's folder. Creating config.json is the claim, so two runs that start together cannot share one."""
    default = f"{config.env_id.replace('/', '-')}__ppo_{config.obs_mode}__{config.seed}__{int(time.time())}"
    for attempt in itertools.count(1):
        folder = Path(config.run_dir) / (config.exp_name or (default if attempt == 1 else f"{default}-{attempt}"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot create {folder} ({error.strerror}). Check --run_dir and --exp_name.") from error
        try:
            with (folder / "config.json").open("x", encoding="utf-8") as file:
                json.dump(description, file, indent=2, default=str)
            break
        except FileExistsError:
            check_run_name(config)
    return folder


def package_versions() -> dict[str, str]:
    packages = ("manibench", "torch", "mujoco-core", "mujoco-warp", "warp-lang", "mani-skill")
    return {name: importlib.metadata.version(name) for name in packages}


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
        differences.append("critic and auxiliary loss: they read simulator state in training (--no_privileged)")
    if env.env_kwargs.get("randomization"):
        differences.append(f"domain randomisation: {check_randomization(env.env_kwargs['randomization'])}")
    if config.stagger_episodes:
        differences.append("first episodes: cut short to stagger the envs (--no_stagger_episodes)")
    lines += ["Differences from ManiSkill's baseline:", *(f"  {difference}" for difference in differences or ["none"])]
    if config.num_eval_steps is not None and config.num_eval_steps < env.max_episode_steps:
        lines.append(f"Evaluation sees only {config.num_eval_steps} of an episode's {env.max_episode_steps} steps.")
    return "\n".join(lines)
