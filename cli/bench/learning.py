"""Time to learn a task, through the real command."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from manibench.baselines import Policy, load_policy
from manibench.cli.report.groups import SOLVED
from manibench.envs import SimulationError, make
from manibench.envs.backends import Backend

_UNSEEN_SEED, _EPISODES = 4_000_000_007, 256


def measure_learning(env_id: str, backend: Backend, obs_mode: str, seed: int, run_dir: Path) -> dict[str, Any]:
    """Train in a new process with the README's flags, then test the final policy on yet other episodes."""
    run_dir.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{obs_mode}-{seed}-", dir=run_dir))
    script = ["ppo"] if obs_mode == "state" else ["ppo-rgb", "--num_envs=1024"]
    flags = [f"--env_id={env_id}", f"--seed={seed}", f"--run_dir={run_dir}", f"--exp_name={folder.name}"]
    flags += [f"--sim_backend={backend.name}", f"--device={backend.device}"]
    peak_bytes = _run([sys.executable, "-m", "manibench.cli", *script, *flags], folder / "output.txt")
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    solved: dict[str, float] = next((row for row in rows if row.get("eval/success_once", 0) >= SOLVED), {})
    policy = load_policy(folder / "final_ckpt.pt")
    once, at_end = success_rates(policy)
    return {
        "observation": obs_mode,
        "seed": seed,
        "seconds_to_90%": solved.get("wall_time"),
        "steps_to_90%": solved.get("step"),
        "seconds_in_all": rows[-1]["wall_time"],
        "peak_GB": peak_bytes / 1e9,
        "success_once": once,
        "success_at_end": at_end,
        "with_another_env's_image": success_rates(policy, swap_images=True)[0] if obs_mode == "rgb" else None,
    }


def success_rates(policy: Policy, swap_images: bool = False) -> tuple[float, float]:
    """`success_once` and `success_at_end`. With `swap_images`, each env's policy sees its neighbour's cameras."""
    with make(**policy.env_kwargs, num_envs=_EPISODES, sim_backend="mujoco_cpu") as env:
        observation, info = env.reset(seed=_UNSEEN_SEED)
        once = torch.zeros_like(info["success"])
        for _ in range(env.max_episode_steps):
            for camera in observation["sensor_data"].values() if swap_images else ():
                camera["rgb"] = camera["rgb"].roll(1, dims=0)
            observation, *_, info = env.step(policy(observation))
            once |= info["success"]
    return once.float().mean().item(), info["success"].float().mean().item()


def _run(command: list[str], log: Path) -> int:
    """Returns the peak memory of the process and its children together, sampled five times a second."""
    peak = 0
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (watched, *watched.children(recursive=True))))
            time.sleep(0.2)
    if process.returncode:
        raise SimulationError(f"Training failed; {log} ends with: {log.read_text().strip().splitlines()[-1:]}")
    return peak
