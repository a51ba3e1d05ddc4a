"""What a run leaves for the user as it ends: a learning curve, where its files are, and what to run next."""

import math
import shlex
import textwrap
from pathlib import Path
from typing import Any

from manibench.baselines.runs.config import EpisodeSettings, RunConfig
from manibench.baselines.runs.description import task_caveats
from manibench.baselines.runs.run_files import read_metrics
from manibench.envs import BatchedEnv
from manibench.envs.utils.files import atomic_path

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


def final_summary(config: RunConfig, folder: Path) -> str:
    checkpoint = folder / "final_ckpt.pt"
    files = {"Checkpoint": checkpoint, "Videos": folder / "videos", "Learning curve": folder / _CURVE}
    lines = [f"{name + ':':16}{path}" for name, path in files.items() if path.exists()]
    if checkpoint.exists():
        module = [] if config.import_module is None else ["--import_module", config.import_module]
        commands = (
            ["evaluate", str(checkpoint), "--failure_videos", str(folder / "failures")],
            ["view", "--checkpoint", str(checkpoint), "--video", str(folder / "policy.mp4")],
            ["report", str(folder)],
        )
        lines.append("Next, with ./run before each in a checkout: see its failures, watch it, or make a report.")
        lines += [f"  {shlex.join(['manibench', *words, *module])}" for words in commands]
    return "\n".join(lines)
