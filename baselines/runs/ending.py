"""What a run leaves for the user as it ends: a learning curve, where its files are, and what to run next."""

import shlex
from pathlib import Path

from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.run_files import read_metrics
from manibench.envs.utils.files import atomic_path

_CURVE = "learning_curve.png"


def draw_learning_curve(config: RunConfig, folder: Path) -> None:
    """Success and return by env steps, in training and in evaluation."""
    from matplotlib.figure import Figure  # It takes half a second, which the start of a run need not wait for.
    from matplotlib.ticker import EngFormatter, PercentFormatter

    rows = read_metrics(folder)
    figure = Figure(figsize=(9, 3.6))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.88)
    figure.suptitle(f"{config.env_id} from {config.obs_mode}, seed {config.seed}", parse_math=False)
    success, returns = figure.subplots(1, 2)
    for panel, name in ((success, "success_once"), (returns, "return")):
        for source, label, style in (("train", "training", "C0-"), ("eval", "evaluation", "C1o-")):
            points = [(row["step"], y) for row in rows if (y := row.get(f"{source}/{name}")) is not None]
            if points:
                panel.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
        panel.set(xlabel="env steps", ylabel=name, xlim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
    success.set_ylim(-0.03, 1.03)
    success.yaxis.set_major_formatter(PercentFormatter(1))
    if returns.lines:
        returns.legend(loc="lower right")
    with atomic_path(folder / _CURVE) as scratch:
        figure.savefig(scratch, format="png", dpi=100)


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
