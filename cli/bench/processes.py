"""Measurements of whole processes: their memory, and how long they take to start."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import psutil

from manibench.baselines.runs.run_files import read_metrics
from manibench.envs import SimulationError
from manibench.envs.core.backend import Backend


def training_command(env_id: str, backend: Backend, obs_mode: str, folder: Path) -> list[str]:
    """The arguments of `manibench` for the README's run, into `folder`."""
    script = ["ppo"] if obs_mode == "state" else ["ppo-rgb", "--num_envs=1024"]
    place = [f"--sim_backend={backend.name}", f"--device={backend.device}"]
    return [*script, f"--env_id={env_id}", *place, f"--run_dir={folder.parent}", f"--exp_name={folder.name}"]


def watch_command(arguments: Sequence[str], log: Path, interval: float) -> Generator[list[psutil.Process], None, None]:
    """Run `manibench`, and yield its processes every `interval` seconds. Closing the iterator stops it."""
    command = [sys.executable, "-m", "manibench.cli", *arguments]
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    yield [process, *process.children(recursive=True)]
                time.sleep(interval)
        finally:
            if process.poll() is None:
                process.terminate()
    if process.returncode:
        raise SimulationError(f"Training failed; {log} ends with: {log.read_text().strip().splitlines()[-1:]}")


def run_command(arguments: Sequence[str], log: Path, enough: Callable[[], bool] = lambda: False) -> float:
    """Run `manibench` to its end, or until `enough`. Returns the peak gigabytes of it and its children together."""
    peak = 0
    with contextlib.closing(watch_command(arguments, log, interval=0.2)) as watched:
        for processes in watched:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in processes))
            if enough():
                break
    return peak / 1e9


def one_core_share(arguments: Sequence[str], log: Path) -> float | None:
    """The share of the command's time, start-up included, in which at most one of its threads can run.

    Only Linux gives each thread's status.
    """
    if not psutil.LINUX:
        return None
    counts = []
    for processes in watch_command(arguments, log, interval=0.02):
        with contextlib.suppress(psutil.Error):
            threads = [psutil.Process(thread.id) for each in processes for thread in each.threads()]
            counts.append(sum(thread.status() == psutil.STATUS_RUNNING for thread in threads))
    return statistics.fmean(count <= 1 for count in counts)


def measure_startup(env_id: str, backend: Backend) -> list[dict[str, Any]]:
    """From the command to the end of an evaluation of one step, without video. A first try warms the caches."""
    rows = []
    for obs_mode in ("state", "rgb"):
        for _ in range(2):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch) / "run"
                flags = ["--eval_untrained", "--num_eval_steps=1", "--no_capture_video"]
                run_command(
                    [*training_command(env_id, backend, obs_mode, folder), *flags],
                    Path(scratch) / "output.txt",
                    lambda folder=folder: bool(read_metrics(folder)),  # type: ignore[misc]
                )
                seconds = read_metrics(folder)[0]["wall_time"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        ratio = seconds / (time.perf_counter() - started)
        rows.append({"observation": obs_mode, "seconds_to_first_step": seconds, "times_importing_torch": ratio})
    return rows
