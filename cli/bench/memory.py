"""Whether memory stays flat over long use, and grows in line with the batch. Each probe has its own process."""

import contextlib
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

from manibench.envs import SimulationError, make
from manibench.wrappers import ManiSkillVectorEnv, RecordEpisode

_TASK = "PegInsertionSide-v1"
"""It has geometry to redraw, and a wrist camera."""
_REPEATS = {"resets with reconfiguration": 10_000, "recorded evaluations": 100, "make and close": 200}
_BATCHES = (1024, 2048, 5120, 10_240)
_SMALL = {"width": 64, "height": 64}


def measure_leaks() -> list[dict[str, Any]]:
    return [{"what": name, **_in_own_process(name, count)} for name, count in _REPEATS.items()]


def measure_growth() -> list[dict[str, Any]]:
    """Each batch's memory beyond that of a single env."""
    single, *sizes = (_in_own_process("batch", count) for count in (1, *_BATCHES))
    return [row | {"kB_per_env": 1000 * (row["MB"] - single["MB"]) / (row["envs"] - 1)} for row in sizes]


def _in_own_process(name: str, count: int) -> dict[str, Any]:
    process = subprocess.run([sys.executable, "-m", __name__, name, str(count)], capture_output=True, text=True)
    if process.returncode:
        raise SimulationError(f"The memory probe failed: {process.stderr.strip().splitlines()[-1:]}")
    return json.loads(process.stdout)


def _megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def _leak(name: str, count: int) -> dict[str, Any]:
    """From after a tenth as many repeats, by when the caches are warm, to the end."""
    process = psutil.Process()
    with _work(name) as repeat:  # Libraries start pools of their own on first use.
        repeat()
    threads = process.num_threads()
    with _work(name) as repeat:
        for _ in range(count // 10):
            repeat()
        before = _megabytes()
        for _ in range(count):
            repeat()
        after = _megabytes()
    left = {"threads_left": process.num_threads() - threads, "children_left": len(process.children())}
    return {"repeats": count, "MB_before": before, "MB_after": after, "ratio": after / before, **left}


@contextlib.contextmanager
def _work(name: str) -> Iterator[Callable[[], object]]:
    arguments: dict[str, Any] = {"num_envs": 16, "sim_backend": "mujoco_cpu", "sensor_configs": _SMALL}
    if name == "make and close":
        yield lambda: make(_TASK, obs_mode="rgb", **arguments).close()
    elif name == "resets with reconfiguration":
        with make(_TASK, **arguments) as env:
            yield lambda: env.reset(options={"reconfigure": True})
    else:
        base = make(_TASK, obs_mode="rgb", render_mode="sensors", max_episode_steps=20, **arguments)
        with tempfile.TemporaryDirectory() as folder:
            recorder = RecordEpisode(base, folder, save_trajectory=True, max_steps_per_video=20, env_idx=[0, 1])
            with contextlib.closing(ManiSkillVectorEnv(recorder, ignore_terminations=True)) as vector:
                yield lambda: [vector.step(torch.zeros(16, 8)) and None for _ in range(20)]


def _batch(count: int) -> dict[str, Any]:
    with make(_TASK, num_envs=count, sim_backend="mujoco_cpu") as env:
        env.step(torch.zeros(count, 8))
        used = _megabytes()
    return {"envs": count, "MB": used}


if __name__ == "__main__":
    print(json.dumps(_batch(int(sys.argv[2])) if sys.argv[1] == "batch" else _leak(sys.argv[1], int(sys.argv[2]))))
