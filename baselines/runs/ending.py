"""What a run leaves for the user as it ends: a learning curve, where its files are, and what to run next."""

import math
import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

from manibench.baselines.policies.method import Method
from manibench.baselines.runs.code_record import module_to_import
from manibench.baselines.runs.config import EpisodeSettings, RunConfig
from manibench.baselines.runs.description import task_caveats
from manibench.baselines.runs.run_files import read_metrics
from manibench.baselines.runs.setup import Setup
from manibench.envs import BatchedEnv
from manibench.envs.utils.files import atomic_path
from manibench.envs.utils.user_modules import imported_modules

_CURVE = "learning_curve.png"

Points = list[tuple[int, float]]


def draw_learning_curve(config: RunConfig, folder: Path, task: BatchedEnv) -> None:
    """Success and return by env steps, in training and in evaluation."""
    from matplotlib.figure import Figure  # It takes half a second, which the start of a run need not wait for.
    from matplotlib.ticker import EngFormatter, PercentFormatter

    rows = read_metrics(folder)
    figure = Figure(figsize=(9, 3.9))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.21, top=0.89)
    figure.suptitle(f"{config.env_id} from {config.obs_mode}, seed {config.seed}", parse_math=False)
    figure.supxlabel(textwrap.fill(" ".join(task_caveats(task)), 160), fontsize=7, parse_math=False)
    success, returns = figure.subplots(1, 2)
    for panel, name in ((success, "success_once"), (returns, "return")):
        for label, style, points in (
            ("training", "C0-", training_points(config, rows, name, task.max_episode_steps)),
            ("evaluation", "C1o-", _points(rows, f"start/{name}") + _points(rows, f"eval/{name}")),
        ):
            if points:
                panel.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
        panel.set(xlabel="env steps", ylabel=name, xlim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
    success.set_ylim(-0.03, 1.03)
    success.yaxis.set_major_formatter(PercentFormatter(1))
    if success.lines:
        success.legend(loc="lower right")
    with atomic_path(folder / _CURVE) as scratch:
        figure.savefig(scratch, format="png", dpi=100)


def training_points(config: RunConfig, rows: list[dict[str, Any]], name: str, time_limit: int) -> Points:
    """Those of `train/NAME` that say how good the policy is, and not how its episodes were ended.

    An episode that ends at its success earns less the sooner it succeeds, so its return is left out. And for one time
    limit after episodes stop ending so, those that end are the ones that had not succeeded.
    """
    points = _points(rows, f"train/{name}")
    if not isinstance(config, EpisodeSettings) or not config.partial_reset:
        return points
    change = config.partial_reset_until or math.inf
    settled = change + config.num_envs * time_limit + 2 * config.batch_size
    return [(step, value) for step, value in points if step >= settled or (step <= change and name != "return")]


def _points(rows: list[dict[str, Any]], tag: str) -> Points:
    return [(row["step"], row[tag]) for row in rows if row.get(tag) is not None]


def final_summary(setup: Setup, folder: Path) -> str:
    checkpoint = folder / "final_ckpt.pt"
    files = {"Checkpoint": checkpoint, "Videos": folder / "videos", "Learning curve": folder / _CURVE}
    lines = [f"{name + ':':16}{path}" for name, path in files.items() if path.exists()]
    return "\n".join(lines + _next_steps(setup, checkpoint) if checkpoint.exists() else lines)


def _next_steps(setup: Setup, checkpoint: Path) -> list[str]:
    """Commands that can be pasted into the shell that started the run."""
    try:
        modules = _modules_to_import(setup)
    except ValueError as obstacle:
        return [f"To evaluate or watch it from the command line, {obstacle}, and name that file with --import_module."]
    flags, folder = ["--import_module", ",".join(modules)] if modules else [], checkpoint.parent
    commands = (
        ["evaluate", str(checkpoint), "--failure_videos", str(folder / "failures")],
        ["view", "--checkpoint", str(checkpoint), "--video", str(folder / "policy.mp4")],
        ["report", str(folder)],
    )
    lines = [f"  {shlex.join([*_program(), *words, *flags])}" for words in commands]
    return ["Next, see its failures, watch it, or make a report:", *lines]


def _modules_to_import(setup: Setup) -> list[str]:
    """Those that the user named, and those that define the task and the method or its network."""
    method, env = setup.method, setup.eval_env.base_env
    parts: list[object] = [method] if type(method) is not Method else [method.make_agent, setup.policy.agent]
    parts.append(getattr(env, "task", env))
    return list(dict.fromkeys([*imported_modules, *filter(None, map(module_to_import, parts))]))


def _program() -> list[str]:
    if run_script := os.environ.get("MANIBENCH_RUN"):
        return [run_script, "manibench"]
    return ["manibench"] if shutil.which("manibench") else [sys.executable, "-m", "manibench.cli"]
