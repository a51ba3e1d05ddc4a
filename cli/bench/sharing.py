"""How much of its speed a training run keeps when it shares the machine."""

import contextlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from manibench.baselines.runs.run_files import read_metrics
from manibench.cli.bench.processes import run_command, training_command
from manibench.envs.core.backend import Backend

_STEPS = 61_440


def measure_sharing(env_id: str, backend: Backend, obs_mode: str, steps: int = _STEPS) -> dict[str, Any]:
    """The README's run for `steps` and one evaluation, from its first iteration on: alone, then in company."""

    def speed() -> float:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "run"
            flags = [f"--total_timesteps={steps}", f"--eval_freq={steps}", "--eval_at_train_success=None"]
            command = [*training_command(env_id, backend, obs_mode, folder), *flags, "--no_eval_untrained"]
            command.append("--protocol_episodes=0")
            run_command(command, Path(scratch) / "output.txt")
            first, *_, last = read_metrics(folder)
            return (last["step"] - first["step"]) / (last["wall_time"] - first["wall_time"])

    alone = speed()
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(busy.kill)
        beside_busy = speed()
    with ThreadPoolExecutor(2) as pool:
        twins = [pool.submit(speed) for _ in range(2)]
        beside_twin = min(twin.result() for twin in twins)
    return {
        "observation": obs_mode,
        "steps_per_second_alone": alone,
        "kept_beside_a_busy_process": beside_busy / alone,
        "kept_beside_a_second_run": beside_twin / alone,
    }
