"""The parts of `manibench check-gpu`. `python -m` this with PART DEVICE FILE [TASK...] adds one's rows to the file."""

import json
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from manibench.baselines import configure
from manibench.baselines.runs.run_files import read_metrics
from manibench.cli.bench import describe_machine
from manibench.cli.bench.launches import collector_and_learner
from manibench.cli.bench.learning import first_solved
from manibench.cli.bench.processes import run_command, training_command
from manibench.cli.bench.scaling import measure_scaling
from manibench.cli.bench.stepping import measure_stepping
from manibench.cli.check_gpu.comparisons import compare_pictures, compare_with_cpu
from manibench.cli.check_gpu.compiling import TIMED_TASK, compile_kernels
from manibench.envs import self_test as gpu_self_test
from manibench.envs.backends import parse_device
from manibench.envs.core.backend import Backend

Rows = Iterator[dict[str, Any]]

_TASK, _README_ENVS, _SLOWEST_KERNELS = TIMED_TASK, 1024, 30
_EVALUATION_ENVS, _RATE_ENVS = 256, (1024, 4096, 16384)
_TINY_RUN = (
    "--num_envs=4", "--num_steps=4", "--total_timesteps=32", "--num_eval_envs=2", "--num_eval_steps=2",
    "--protocol_episodes=0", "--render_mode=sensors",
)  # fmt: skip


@dataclass(frozen=True)
class Setting:
    backend: Backend
    folder: Path
    tasks: Sequence[str]

    @property
    def is_rehearsal(self) -> bool:
        return self.backend.device.type == "cpu"


def compiling(setting: Setting) -> Rows:
    sizes = () if setting.is_rehearsal else sorted({_EVALUATION_ENVS, _README_ENVS, *_RATE_ENVS})

    def timed(task: str) -> dict[str, Any]:
        started = time.monotonic()
        compile_kernels(task, str(setting.backend.device), sizes)
        return {"task": task, "seconds": time.monotonic() - started}

    return _for_each_task(setting, timed)


def versions(setting: Setting) -> Rows:
    found = describe_machine(setting.backend) | {"torch's CUDA": torch.version.cuda}
    yield from ({"what": name, "is": value} for name, value in found.items())
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
        for line in subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines():
            yield {"what": "nvidia-smi", "is": line}


def self_test(setting: Setting) -> Rows:
    for what, (difference, limit) in gpu_self_test.measure(str(setting.backend.device)).items():
        yield {"what": what, "difference": difference, "limit": limit, "passed": difference <= limit}


def agreement(setting: Setting) -> Rows:
    return _for_each_task(setting, lambda task: compare_with_cpu(task, str(setting.backend.device)))


def pictures(setting: Setting) -> Rows:
    return _for_each_task(setting, lambda task: compare_pictures(task, setting.folder / f"{task}.png"))


def training(setting: Setting) -> Rows:
    """The README's command. Its log, metrics and videos stay."""
    folder = setting.folder / "run"
    command = training_command(_TASK, setting.backend, "rgb", folder)
    log = setting.folder / "run.log"
    peak = run_command([*command, *(_TINY_RUN if setting.is_rehearsal else ())], log)
    rows = read_metrics(folder)
    later_half = [row for row in rows[len(rows) // 2 :] if "time/update_time" in row]
    seconds = {name: sum(row[f"time/{name}_time"] for row in later_half) for name in ("rollout", "update")}
    yield {
        "seconds_to_90%": first_solved(rows).get("wall_time"),
        "seconds_in_all": rows[-1]["wall_time"],
        "training_steps_per_second": rows[0]["step"] * len(later_half) / sum(seconds.values()),
        "share_in_the_update": seconds["update"] / sum(seconds.values()),
        "success_once": rows[-1]["eval/success_once"],
        "peak_main_memory_GB": peak,
        "graphs_kept": not setting.is_rehearsal and "without CUDA graphs" not in log.read_text(),
        "passed": setting.is_rehearsal or bool(first_solved(rows)),
    }


def rates(setting: Setting) -> Rows:
    sizes, steps = ((2, 4), 2) if setting.is_rehearsal else (_RATE_ENVS, 50)
    for num_envs in sizes:
        for row in measure_stepping(_TASK, setting.backend, num_envs, steps, False, only=("rgb 64x64",)):
            yield {name: value for name, value in row.items() if name != "times_ManiSkill"}


def kernels(setting: Setting) -> Rows:
    """Over two iterations of the README's command. A rehearsal lists torch's operations on the CPU."""
    backend = setting.backend
    num_envs, iterations_before = (
        (4, 1) if setting.is_rehearsal else (_README_ENVS, 18)
    )  # No graph is then due a check.
    place = {"sim_backend": backend.name, "device": str(backend.device)}
    config = configure(env_id=_TASK, obs_mode="rgb", num_envs=num_envs, num_steps=4, **place)
    activity, where = (
        (ProfilerActivity.CPU, DeviceType.CPU) if setting.is_rehearsal else (ProfilerActivity.CUDA, DeviceType.CUDA)
    )
    with collector_and_learner(config, backend) as (collector, learner):

        def iterate(count: int) -> None:
            for _ in range(count):
                rollout = collector.collect(config.num_steps)
                learner.update(rollout, progress=0)["policy_loss"].item()

        iterate(iterations_before)
        with profile(activities=[activity]) as profiled:
            iterate(2)
    events = [event for event in profiled.key_averages() if event.device_type == where]
    times = [event.self_cpu_time_total if setting.is_rehearsal else event.self_device_time_total for event in events]
    for microseconds, event in sorted(zip(times, events, strict=True), key=lambda pair: -pair[0])[:_SLOWEST_KERNELS]:
        yield {
            "kernel": event.key[:80],
            "calls": event.count,
            "ms": microseconds / 1e3,
            "share": microseconds / sum(times),
        }


def threads(setting: Setting) -> Rows:
    cpu, num_envs = Backend("mujoco_cpu", torch.device("cpu")), 16 if setting.is_rehearsal else _README_ENVS
    yield from measure_scaling(_TASK, cpu, num_envs, 25, varied=("num_threads",))


def _for_each_task(setting: Setting, measure: Callable[[str], dict[str, Any]]) -> Rows:
    for task in setting.tasks:
        try:
            yield measure(task)
        except Exception as error:  # One task's failure is a finding, and the others may still work.
            traceback.print_exc()
            yield {"task": task, "passed": False, "error": " ".join(str(error).split())[:200]}


_PARTS = {
    part.__name__: part
    for part in (compiling, versions, self_test, agreement, pictures, training, rates, kernels, threads)
}

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait minutes for the compiler to return.
    part, device, file, *tasks = sys.argv[1:]
    with Path(file).open("w") as rows_file:
        for found in _PARTS[part](Setting(Backend("mujoco_warp", parse_device(device)), Path(file).parent, tasks)):
            print(json.dumps(found), file=rows_file, flush=True)
