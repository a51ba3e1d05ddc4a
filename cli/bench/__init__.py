"""`manibench bench`"""

import contextlib
import json
import math
import platform
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from manibench.baselines.runs.description import package_versions
from manibench.cli.bench.encoders import measure_encoders
from manibench.cli.bench.experts import measure_experts
from manibench.cli.bench.launches import measure_launches
from manibench.cli.bench.learning import measure_learning, measure_recipe
from manibench.cli.bench.plots import Rows, draw_plots
from manibench.cli.bench.scaling import measure_scaling
from manibench.cli.bench.stepping import measure_stepping
from manibench.cli.bench.tasks import measure_cameras, measure_tasks
from manibench.cli.table import print_table
from manibench.envs import UsageError, import_tasks
from manibench.envs.backends import choose_backend
from manibench.envs.core.backend import Backend
from manibench.envs.tasks.registry import TASKS, check_task_id
from manibench.envs.utils.errors import check_choice, check_float, check_int
from manibench.envs.utils.files import atomic_path, check_writable
from manibench.envs.utils.machine import usable_cores

_TASK_STEPS, _CAMERA_STEPS, _EXPERT_EPISODES = 50, 15, 256


@dataclass(frozen=True)
class Options:
    """Measure speed, as ratios to a baseline in the same run. Close other programs first."""

    env_id: str = "PushCube-v1"
    """The task."""
    import_module: str | None = None
    """A module, or a .py file, that registers your own task, whose stepping is to be timed."""
    sim_backend: Literal["auto", "mujoco_cpu", "mujoco_warp"] = "auto"
    """The simulator."""
    device: str | None = None
    """cpu, cuda or cuda:N."""
    num_envs: int | None = None
    """Envs to step. By default 1,024, or 4,096 on a GPU."""
    steps: int = 200
    """Steps to time. With 0, that table and the counts of operations are left out."""
    maniskill: bool = True
    """Also time ManiSkill on physx_cpu, on all cores. It needs Vulkan."""
    all: bool = False
    """Turn on --scaling, --tasks, --encoders and --experts."""
    scaling: bool = False
    """Also vary the number of envs, the threads and the camera's size."""
    tasks: bool = False
    """Also time every task for 50 steps, and a wrist camera against a fixed one. It takes minutes."""
    encoders: bool = False
    """Also time PPO's update with each encoder, beside ManiSkill's network."""
    experts: bool = False
    """Also measure each scripted expert's success on 256 seeds. It takes minutes."""
    learn: tuple[Literal["state", "rgb"], ...] = ()
    """Also train from these observations, once for each seed. It takes minutes."""
    seeds: tuple[int, ...] = (9351, 4796, 1788)
    """The seeds to train with: ManiSkill's benchmark seeds."""
    recipe_seconds: float = 0
    """With --learn, also give ManiSkill's networks and recipe this long, on the first seed."""
    run_dir: Path = Path("runs/bench")
    """Where the training runs go."""
    json: Path | None = None
    """Also write the results to this file."""
    plot: Path | None = None
    """Also draw them in this .png, .svg or .pdf file."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    options = replace(options, env_id=check_task_id(options.env_id))
    backend = choose_backend(options.env_id, options.sim_backend, options.device)
    on_gpu = backend.device.type == "cuda"
    num_envs = (4096 if on_gpu else 1024) if options.num_envs is None else check_int("--num_envs", options.num_envs)
    _check(options)
    results: dict[str, Any] = {"format_version": 1, "machine": describe_machine(backend), "env_id": options.env_id}
    results["arguments"] = list(argv)
    print(", ".join(f"{name} {value}" for name, value in results["machine"].items()))
    try:
        for name, title, rows in _tables(options, backend, num_envs):
            results[name] = rows
            print_table(title, rows)
    finally:  # What was measured before a failure or a Ctrl-C is kept.
        if options.json is not None:
            with atomic_path(options.json) as scratch:
                scratch.write_text(json.dumps(results, indent=1) + "\n")
    if options.plot is not None:
        draw_plots(results, options.plot)


def _check(options: Options) -> None:
    check_int("--steps", options.steps, 0)
    if check_float("--recipe_seconds", options.recipe_seconds, 0) and not options.learn:
        raise UsageError("--recipe_seconds needs --learn, which it is compared with.")
    if not options.learn and (options.seeds, options.run_dir) != (Options.seeds, Options.run_dir):
        raise UsageError("--seeds and --run_dir are for training, so they need --learn.")
    if options.learn and not options.seeds:
        raise UsageError("--learn needs at least one of --seeds.")
    if options.learn and not TASKS[options.env_id].has_dense_reward():
        raise UsageError(f"{options.env_id} has no dense reward, so its training cannot be timed.")
    if options.learn and options.import_module is not None:
        raise UsageError("Training is timed only on the built-in tasks, so leave out --import_module.")
    if options.plot is not None:
        check_choice("--plot's suffix", options.plot.suffix, (".png", ".svg", ".pdf"))
    for path in filter(None, (options.json, options.plot)):
        check_writable(path)
        path.parent.mkdir(parents=True, exist_ok=True)


def _tables(options: Options, backend: Backend, num_envs: int) -> Iterator[tuple[str, str, Rows]]:
    """Each with its key in the JSON file, and its title."""
    task, peer = options.env_id, options.maniskill
    if options.steps:
        yield "stepping", f"{task}, random actions", measure_stepping(task, backend, num_envs, options.steps, peer)
        yield "launches", f"{task}, operations that Python starts", measure_launches(task, backend)
    if options.scaling or options.all:
        yield "scaling", f"{task}, by size", measure_scaling(task, backend, num_envs, _CAMERA_STEPS)
    if options.tasks or options.all:
        yield "tasks", "Each task from state, random actions", measure_tasks(backend, num_envs, _TASK_STEPS, peer)
        yield "cameras", "Drawing 128x128 images of StackCube-v1", measure_cameras(backend, num_envs, _CAMERA_STEPS)
    if options.encoders or options.all:
        yield "encoders", f"{task}, the update from 128x128 images", measure_encoders(task, backend, min(num_envs, 256))
    if options.experts or options.all:
        yield "experts", "Scripted experts", measure_experts(backend, min(num_envs, _EXPERT_EPISODES))
    if options.learn:
        runs = [
            measure_learning(task, backend, m, seed, options.run_dir) for m in options.learn for seed in options.seeds
        ]
        yield "learning", f"{task}, tuned preset, start-up and videos included", runs
    if options.recipe_seconds:
        recipes = []
        for mode in options.learn:
            ours = statistics.median(run["seconds_to_90%"] or math.inf for run in runs if run["observation"] == mode)
            arguments = (options.seeds[0], options.run_dir, options.recipe_seconds, ours)
            recipes.append(measure_recipe(task, backend, mode, *arguments))
        yield "maniskill_recipe", f"{task}, --preset maniskill. Short of 90 %, the ratio is a lower bound", recipes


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
