"""Runs `manibench` in a process of its own, and measures its memory."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from manibench.envs import SimulationError
from manibench.envs.core.backend import Backend

_POLL_SECONDS = 0.2


def training_command(env_id: str, backend: Backend, obs_mode: str, folder: Path) -> list[str]:
    """The arguments of `manibench` for the README's run, into `folder`."""
    script = ["ppo"] if obs_mode == "state" else ["ppo-rgb", "--num_envs=1024"]
    place = [f"--sim_backend={backend.name}", f"--device={backend.device}"]
    return [*script, f"--env_id={env_id}", *place, f"--run_dir={folder.parent}", f"--exp_name={folder.name}"]


def run_command(arguments: Sequence[str], log: Path, enough: Callable[[], bool] = lambda: False) -> float:
    """Run `manibench` to its end, or until `enough`. Returns the peak gigabytes of it and its children together."""
    command = [sys.executable, "-m", "manibench.cli", *arguments]
    peak = 0
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while process.poll() is None:
                peak = max(peak, _resident_bytes(process.pid))
                if enough():
                    return peak / 1e9
                time.sleep(_POLL_SECONDS)
        finally:
            process.terminate()  # It does nothing to a process that has ended.
    if process.returncode:
        raise SimulationError(f"Training failed; {log} ends with: {log.read_text().strip().splitlines()[-1:]}")
    return peak / 1e9


def _resident_bytes(pid: int) -> int:
    """The memory of a process and its children together, or 0 if one of them ends meanwhile."""
    try:
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    except psutil.Error:
        return 0
