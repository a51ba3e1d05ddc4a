"""What a run says about itself."""

import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.evaluation.scores import Evaluation
from manibench.baselines.policies.checkpoints import Checkpoint
from manibench.baselines.policies.record import MethodRecord
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.run_files import RUN_FORMAT_VERSION
from manibench.envs import BatchedEnv
from manibench.envs.rendering.rig import LIGHTING_VERSION
from manibench.envs.utils.assets import MANISKILL_VERSION, installed_maniskill

_version = functools.cache(importlib.metadata.version)  # Each call parses a package's whole README.


def package_versions() -> dict[str, str]:
    packages = ("manibench", "torch", "mujoco-core", "mujoco-warp", "warp-lang")
    maniskill = _version("mani-skill") if installed_maniskill() else MANISKILL_VERSION  # That of the robots' files.
    return {name: _version(name) for name in packages} | {"mani-skill": maniskill}


def provenance(env: BatchedEnv, preset: str, preset_version: int) -> dict[str, Any]:
    """What decides whether two results can be compared."""
    return {
        "sim_backend": env.sim_backend,
        "task_version": env.task_version,
        "lighting_version": LIGHTING_VERSION,
        "preset": preset,
        "preset_version": preset_version,
        "versions": package_versions(),
    }


def describe(config: RunConfig, record: MethodRecord, env: BatchedEnv, device: torch.device) -> dict[str, Any]:
    """The content of config.json, but for the provenance."""
    flags = dataclasses.asdict(config)
    del flags["own_flags"], flags["given_flags"]
    return {
        "format_version": RUN_FORMAT_VERSION,
        "config": flags | record.flags | {name: getattr(config, name) for name in config.derived},
        "given_flags": config.given_flags,
        "method_record": dataclasses.asdict(record),
        "env_kwargs": env.env_kwargs,
        "device": str(device),
        "sim_device": str(env.device),
        "ranks": ranks.count(),
    }


def describe_score(evaluation: Evaluation, checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    """The content of protocol.json, and of `manibench evaluate --json`."""
    return {
        "checkpoint": str(path),
        "step": checkpoint.step,
        "trained_with": checkpoint.provenance,
        "method_record": dataclasses.asdict(checkpoint.method),
        "simulator_state_in_training": checkpoint.spec.reads_simulator_state,
        "versions": package_versions(),
        **evaluation.as_json(),
    }


def summary(metrics: dict[str, float]) -> str:
    """An evaluation on one line."""
    names = [name for name in ("success_once", "success_at_end", "return") if name in metrics]
    return " ".join(f"{name}={metrics[name]:.3f}" for name in names) + f" over {metrics['episodes']} episodes"
