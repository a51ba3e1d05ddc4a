"""Where a training run's time goes, and how near its update comes to the machine's matrix-multiply rate."""

import contextlib
import io
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from manibench.baselines import Config, configure, train
from manibench.baselines.algorithms.ppo.rollout import Collector
from manibench.baselines.algorithms.ppo.update import Learner
from manibench.baselines.evaluation.during_training import Evaluator
from manibench.cli.bench.launches import collector_and_learner
from manibench.cli.bench.processes import one_core_share, training_command
from manibench.cli.bench.timing import Stopwatch
from manibench.envs.core.backend import Backend
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.physics.mujoco_warp import MujocoWarp
from manibench.envs.rendering.rig import CameraRig
from manibench.wrappers import ManiSkillVectorEnv

_STAGES = {
    MujocoCpu.step.__qualname__: "physics",
    MujocoWarp.step.__qualname__: "physics",
    CameraRig.draw.__qualname__: "rendering",
    ManiSkillVectorEnv.step.__qualname__: "task",
    Collector.collect.__qualname__: "inference",
    Learner.update.__qualname__: "update",
    Evaluator.__call__.__qualname__: "evaluation",
}
_SAMPLE_SECONDS = 0.005
_MATRIX_SIZE, _PRODUCTS = 1024, 20


def measure_split(env_id: str, backend: Backend, obs_mode: str, **flags: Any) -> dict[str, Any]:
    """Over the README's run from its start to its first regular evaluation.

    The stages are those of the main thread, so on a GPU a stage has the time that it waits, not that of its kernels.
    """
    readme = {"num_envs": 1024} if obs_mode == "rgb" else {}
    place = {"env_id": env_id, "obs_mode": obs_mode, "sim_backend": backend.name, "device": str(backend.device)}
    usual = configure(**place | readme | flags)
    flags |= {"eval_freq": usual.eval_freq, "total_timesteps": usual.eval_freq * usual.batch_size}
    flags |= {"eval_untrained": False, "eval_at_train_success": None, "protocol_episodes": 0}

    with tempfile.TemporaryDirectory() as scratch:
        command = training_command(env_id, backend, obs_mode, Path(scratch) / "whole")
        one_core = one_core_share([*command, *map(_as_flag, flags.items())], Path(scratch) / "output.txt")
        config, quiet = configure(**place | readme | flags, run_dir=scratch), io.StringIO()
        with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet), _sampled_stages() as seconds:
            train(config)
    total = sum(seconds.values())
    shares = {f"{name}_%": 100 * seconds[name] / total for name in (*_STAGES.values(), "other")}
    achieved = update_operations(config, backend) * config.num_iterations / seconds["update"] / 1e9
    limit = matrix_multiply_rate(backend.device)
    rates = {"update_GFLOPS": achieved, "matmul_GFLOPS": limit, "ratio": achieved / limit}
    return {"observation": obs_mode, "seconds": total, **shares, "share_on_one_core": one_core, **rates}


def stage_of(frame: FrameType) -> str:
    """The innermost stage on the stack, except that an evaluation keeps all of its own time."""
    stages = [_STAGES.get(each.f_code.co_qualname) for each, _ in traceback.walk_stack(frame)]
    return "evaluation" if "evaluation" in stages else next(filter(None, stages), "other")


def update_operations(config: Config, backend: Backend) -> int:
    """The floating-point operations in the matrix products of one update."""
    with collector_and_learner(replace(config, cudagraphs=False), backend) as (collector, learner):
        rollout = collector.collect(config.num_steps)
    learner.stops_early = False
    with FlopCounterMode(display=False) as counter:
        learner.update(rollout, rollout.rewards)
    return counter.get_total_flops()


def matrix_multiply_rate(device: torch.device) -> float:
    """Billions of float32 operations a second, on all cores or on the GPU."""
    size = _MATRIX_SIZE * (4 if device.type == "cuda" else 1)
    matrix, watch = torch.ones(size, size, device=device), Stopwatch(device)
    for name in ("warming up", *["timed"] * _PRODUCTS):
        with watch.timing(name, 2 * size**3):
            matrix.mm(matrix)
    return watch.rate("timed") / 1e9


def _as_flag(setting: tuple[str, Any]) -> str:
    name, value = setting
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no_{name}"
    return f"--{name}={value}"


@contextlib.contextmanager
def _sampled_stages() -> Iterator[dict[str, float]]:
    """Yields the seconds that this thread spends in each stage, which another thread counts by looking at its stack."""
    seconds: dict[str, float] = defaultdict(float)
    watched, finished = threading.get_ident(), threading.Event()

    def sample() -> None:
        last = time.perf_counter()
        while not finished.wait(_SAMPLE_SECONDS):
            now = time.perf_counter()
            seconds[stage_of(sys._current_frames()[watched])] += now - last
            last = now

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield seconds
    finally:
        finished.set()
        sampler.join()
