"""Time to learn a task, through the real command."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

from manibench.baselines import Policy, evaluate, load_policy
from manibench.baselines.runs.run_files import read_metrics, read_score
from manibench.baselines.runs.schedule import SOLVED
from manibench.cli.bench.processes import run_command, training_command
from manibench.envs.core.backend import Backend

_EPISODES = 256
_MANISKILL_RECIPES = {
    "state": ("--num_envs=1024", "--update_epochs=8", "--num_minibatches=32", "--eval_freq=2"),
    "rgb": ("--num_envs=256", "--num_steps=20", "--update_epochs=8", "--num_minibatches=8", "--eval_freq=10"),
}
"""ManiSkill's, for state PickCube and RGB PushCube, but evaluated more often so that the time is not overstated."""
_POLL_SECONDS = 2


def measure_learning(env_id: str, backend: Backend, obs_mode: str, seed: int, run_dir: Path) -> dict[str, Any]:
    """Train in a new process with the README's flags, which ends by scoring the final policy by the protocol."""
    folder, started = _new_folder(run_dir, f"{obs_mode}-{seed}-"), time.monotonic()
    peak = run_command([*training_command(env_id, backend, obs_mode, folder), f"--seed={seed}"], folder / "output.txt")
    seconds, rows = time.monotonic() - started, read_metrics(folder)
    policy = load_policy(folder / "final_ckpt.pt")
    score = read_score(folder, rows[-1]["step"])
    assert score is not None
    return {
        "observation": obs_mode,
        "simulator_state_in_training": policy.agent.spec.reads_simulator_state,
        "seed": seed,
        "seconds_to_90%": first_solved(rows).get("wall_time"),
        "steps_to_90%": first_solved(rows).get("step"),
        "seconds_in_all": seconds,
        "peak_GB": peak,
        "success_once": score["success_once"]["mean"],
        "success_at_end": score["success_at_end"]["mean"],
        "with_another_env's_image": success_with_swapped_images(policy) if obs_mode == "rgb" else None,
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
        return time.monotonic() - started > seconds or bool(first_solved(read_metrics(folder)))

    run_command([*training_command(env_id, backend, obs_mode, folder), *flags], folder / "output.txt", enough)
    rows = read_metrics(folder)
    last = first_solved(rows) or (rows[-1] if rows else {"wall_time": 0.0, "step": 0})
    return {
        "observation": obs_mode,
        "seed": seed,
        "reached_90%": bool(first_solved(rows)),
        "seconds": last["wall_time"],
        "steps": last["step"],
        "best_success_once": max(
            (row["eval/success_once"] for row in rows if "eval/success_once" in row), default=None
        ),
        "times_tuned": last["wall_time"] / ours if math.isfinite(ours) else None,
    }


def success_with_swapped_images(policy: Policy) -> float:
    """The protocol's `success_once` when each env's policy sees its neighbour's cameras."""

    def act(observation: Any) -> Any:
        for camera in observation["sensor_data"].values():
            camera["rgb"] = camera["rgb"].roll(1, dims=0)
        return policy(observation)

    return evaluate(act, **policy.env_kwargs, episodes=_EPISODES, sim_backend="mujoco_cpu").success_once


def _new_folder(run_dir: Path, prefix: str) -> Path:
    run_dir.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=run_dir))


def first_solved(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return next((row for row in rows if row.get("eval/success_once", 0) >= SOLVED), {})
