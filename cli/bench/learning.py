"""Time to learn a task, through the real command."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import Policy, load_policy
from manibench.baselines.runs.run_files import read_metrics
from manibench.baselines.runs.schedule import SOLVED
from manibench.cli.bench.processes import run_command, training_command
from manibench.envs import make
from manibench.envs.core.backend import Backend

_UNSEEN_SEED, _EPISODES = 4_000_000_007, 256
_MANISKILL_RECIPES = {
    "state": ("--num_envs=1024", "--update_epochs=8", "--num_minibatches=32", "--eval_freq=2"),
    "rgb": ("--num_envs=256", "--num_steps=20", "--update_epochs=8", "--num_minibatches=8", "--eval_freq=10"),
}
"""ManiSkill's, for state PickCube and RGB PushCube, but evaluated more often so that the time is not overstated."""
_POLL_SECONDS = 2


def measure_learning(env_id: str, backend: Backend, obs_mode: str, seed: int, run_dir: Path) -> dict[str, Any]:
    """Train in a new process with the README's flags, then test the final policy on yet other episodes."""
    folder = _new_folder(run_dir, f"{obs_mode}-{seed}-")
    peak = run_command([*training_command(env_id, backend, obs_mode, folder), f"--seed={seed}"], folder / "output.txt")
    rows = read_metrics(folder)
    policy = load_policy(folder / "final_ckpt.pt")
    once, at_end = success_rates(policy)
    return {
        "observation": obs_mode,
        "simulator_state_in_training": policy.agent.spec.privileged_size > 0 or obs_mode == "state",
        "seed": seed,
        "seconds_to_90%": _first_solved(rows).get("wall_time"),
        "steps_to_90%": _first_solved(rows).get("step"),
        "seconds_in_all": rows[-1]["wall_time"],
        "peak_GB": peak,
        "success_once": once,
        "success_at_end": at_end,
        "with_another_env's_image": success_rates(policy, swap_images=True)[0] if obs_mode == "rgb" else None,
    }


def measure_recipe(
    env_id: str, backend: Backend, obs_mode: str, seed: int, run_dir: Path, seconds: float, ours: float
) -> dict[str, Any]:
    """`--preset maniskill`, until it solves the task or `seconds` pass. `ours` is the tuned preset's time."""
    folder, started = _new_folder(run_dir, f"maniskill-{obs_mode}-{seed}-"), time.monotonic()
    flags = ["--preset=maniskill", *_MANISKILL_RECIPES[obs_mode], f"--seed={seed}"]
    flags += [f"--num_eval_envs={_EPISODES}", "--num_video_envs=2", "--no_eval_untrained"]

    def enough() -> bool:
        time.sleep(_POLL_SECONDS)
        return time.monotonic() - started > seconds or bool(_first_solved(read_metrics(folder)))

    run_command([*training_command(env_id, backend, obs_mode, folder), *flags], folder / "output.txt", enough)
    rows = read_metrics(folder)
    last = _first_solved(rows) or (rows[-1] if rows else {"wall_time": 0.0, "step": 0})
    return {
        "observation": obs_mode,
        "seed": seed,
        "reached_90%": bool(_first_solved(rows)),
        "seconds": last["wall_time"],
        "steps": last["step"],
        "best_success_once": max(
            (row["eval/success_once"] for row in rows if "eval/success_once" in row), default=None
        ),
        "times_tuned": last["wall_time"] / ours if math.isfinite(ours) else None,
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


def _new_folder(run_dir: Path, prefix: str) -> Path:
    run_dir.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=run_dir))


def _first_solved(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return next((row for row in rows if row.get("eval/success_once", 0) >= SOLVED), {})
