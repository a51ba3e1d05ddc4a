"""Where a training run's time goes, and how near its update comes to the machine's matrix-multiply rate."""

import contextlib
import io
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from manibench.baselines import Config, configure, train
from manibench.baselines.evaluation import Evaluator
from manibench.baselines.rollout import Collector
from manibench.baselines.update import Learner
from manibench.cli.bench.timing import Stopwatch
from manibench.envs.backends import Backend
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.physics.mujoco_warp import MujocoWarp
from manibench.envs.rendering.rig import CameraRig
from manibench.wrappers import ManiSkillVectorEnv

_STAGES = (
    ("physics", MujocoCpu, "step"),
    ("physics", MujocoWarp, "step"),
    ("rendering", CameraRig, "draw"),
    ("task", ManiSkillVectorEnv, "step"),
    ("inference", Collector, "collect"),
    ("update", Learner, "update"),
    ("evaluation", Evaluator, "__call__"),
)
"""Time goes to the innermost of these calls, except that an evaluation keeps all of its own."""
_MATRIX_SIZE, _PRODUCTS = 1024, 20


def measure_split(env_id: str, backend: Backend, obs_mode: str, **flags: Any) -> dict[str, Any]:
    """Over the README's run from its start to its first regular evaluation."""
    flags = ({"num_envs": 1024} if obs_mode == "rgb" else {}) | flags
    flags |= {"env_id": env_id, "obs_mode": obs_mode, "sim_backend": backend.name, "device": str(backend.device)}
    usual, ledger, counter = configure(**flags), _Ledger(backend.device), FlopCounterMode(display=False)
    flags |= {"eval_untrained": False, "eval_freq": usual.eval_freq}

    update = Learner.update

    def counted(*arguments: Any) -> Any:
        with counter:
            return update(*arguments)

    with mock.patch.object(Learner, "update", counted):  # Counting is slow, so it has a run of its own.
        _train(flags | {"total_timesteps": usual.batch_size, "num_eval_steps": 1})
    with contextlib.ExitStack() as stack:
        for name, owner, method in _STAGES:
            stack.enter_context(mock.patch.object(owner, method, ledger.entry(name)(getattr(owner, method))))
        with ledger.entry("other"):
            config = _train(flags | {"total_timesteps": usual.eval_freq * usual.batch_size})
    total = sum(ledger.seconds.values())
    shares = {f"{name}_%": 100 * ledger.seconds[name] / total for name in (*(stage[0] for stage in _STAGES), "other")}
    achieved = counter.get_total_flops() * config.num_iterations / ledger.seconds["update"] / 1e9
    limit = matrix_multiply_rate(backend.device)
    rates = {"update_GFLOPS": achieved, "matmul_GFLOPS": limit, "ratio": achieved / limit}
    return {"observation": obs_mode, "seconds": total, **shares, **rates}


def matrix_multiply_rate(device: torch.device) -> float:
    """Billions of float32 operations a second, on all cores or on the GPU."""
    size = _MATRIX_SIZE * (4 if device.type == "cuda" else 1)
    matrix, watch = torch.ones(size, size, device=device), Stopwatch(device)
    for name in ("warming up", *["timed"] * _PRODUCTS):
        with watch.timing(name, 2 * size**3):
            matrix.mm(matrix)
    return watch.rate("timed") / 1e9


def _train(flags: dict[str, Any]) -> Config:
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        train(config := configure(**flags, run_dir=folder))
    return config


class _Ledger:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device, self._since = device, time.perf_counter()
        self._open: list[str] = []

    @contextlib.contextmanager
    def entry(self, name: str) -> Iterator[None]:
        self._settle()
        self._open.append("evaluation" if "evaluation" in self._open else name)
        try:
            yield
        finally:
            self._settle()
            self._open.pop()

    def _settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        since, self._since = self._since, time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += self._since - since
