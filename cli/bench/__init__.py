"""`manibench bench`"""

import contextlib
import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from manibench.baselines.runs import package_versions
from manibench.cli.bench.learning import measure_learning
from manibench.cli.bench.memory import measure_growth, measure_leaks
from manibench.cli.bench.stepping import measure_stepping
from manibench.cli.bench.tasks import measure_cameras, measure_tasks
from manibench.cli.table import print_table
from manibench.envs.backends import Backend, choose_backend
from manibench.envs.errors import check_choice, check_int
from manibench.envs.machine import usable_cores
from manibench.envs.tasks import TASKS

_TASK_STEPS, _CAMERA_STEPS = 50, 15


@dataclass(frozen=True)
class Options:
    """Measure speed, as ratios to a baseline in the same run. Close other programs first."""

    env_id: str = "PushCube-v1"
    """The task."""
    sim_backend: Literal["auto", "mujoco_cpu", "mujoco_warp"] = "auto"
    """The simulator."""
    device: str | None = None
    """cpu, cuda or cuda:N."""
    num_envs: int | None = None
    """Envs to step. By default 1,024, or 4,096 on a GPU."""
    steps: int = 200
    """Steps to time. With 0, that table is left out."""
    maniskill: bool = True
    """Also time ManiSkill on physx_cpu, on all cores. It needs Vulkan."""
    tasks: bool = False
    """Also time every task for 50 steps, and a wrist camera against a fixed one. It takes minutes."""
    memory: bool = False
    """Also look for leaks, and measure memory by the number of envs, on mujoco_cpu. It takes minutes."""
    learn: tuple[Literal["state", "rgb"], ...] = ()
    """Also train from these observations, once for each seed. It takes minutes."""
    seeds: tuple[int, ...] = (9351, 4796, 1788)
    """The seeds to train with: ManiSkill's benchmark seeds."""
    run_dir: Path = Path("runs/bench")
    """Where the training runs go."""
    json: Path | None = None
    """Also write the results to this file."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    backend = choose_backend(check_choice("--env_id", options.env_id, TASKS), options.sim_backend, options.device)
    on_gpu = backend.device.type == "cuda"
    num_envs = (4096 if on_gpu else 1024) if options.num_envs is None else check_int("--num_envs", options.num_envs)
    check_int("--steps", options.steps, 0)
    if options.json is not None:
        options.json.touch()  # Fail now, not after the measurements.
    results: dict[str, Any] = {"format_version": 1, "machine": describe_machine(backend)}
    print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))
    if options.steps:
        results["stepping"] = measure_stepping(options.env_id, backend, num_envs, options.steps, options.maniskill)
        print_table(f"{options.env_id}, random actions", results["stepping"])
    if options.tasks:
        results["tasks"] = measure_tasks(backend, num_envs, _TASK_STEPS, options.maniskill)
        print_table("Each task from state, random actions", results["tasks"])
        results["cameras"] = measure_cameras(backend, num_envs, _CAMERA_STEPS)
        print_table("Drawing 128x128 images of StackCube-v1", results["cameras"])
    if options.memory:
        results["leaks"], results["memory_by_envs"] = measure_leaks(), measure_growth()
        print_table("Memory over long use", results["leaks"])
        print_table("Memory by the number of envs", results["memory_by_envs"])
    if options.learn:
        runs = [(mode, seed) for mode in options.learn for seed in options.seeds]
        results["learning"] = [measure_learning(options.env_id, backend, *run, options.run_dir) for run in runs]
        print_table(f"{options.env_id}, tuned preset, start-up and videos included", results["learning"])
    if options.json is not None:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


def describe_machine(backend: Backend) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    gpu = {"gpu": torch.cuda.get_device_name(backend.device)} if backend.device.type == "cuda" else {}
    versions = {"sim_backend": backend.name, **gpu, **package_versions()}
    return {
        "cpu": cpu,
        "cores": usable_cores(),
        "os": platform.system(),
        "python": platform.python_version(),
        **versions,
    }
