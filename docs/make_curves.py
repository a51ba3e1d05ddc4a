"""Draw ManiSkill's PPO recipe here over others' runs of it in ManiSkill: `python docs/make_curves.py reppo/results`."""

import json
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from manibench.cli.report import reference


def draw(results: tyro.conf.Positional[Path]) -> None:
    """`results` is that folder of a checkout of https://github.com/cvoelcker/reppo."""
    files = sorted(reference.FOLDER.glob("*.maniskill.json"))
    figure = Figure(figsize=(2.3 * len(files), 2.5), layout="constrained")
    panels = figure.subplots(ncols=len(files), sharey=True)
    for panel, file in zip(panels, files, strict=True):
        stored = json.loads(file.read_bytes())
        task, curves = stored["settings"]["env_id"], [seed["curve"] for seed in stored["seeds"].values()]
        table = np.loadtxt(results / f"{task}_maniskill_ppo.csv", delimiter=",", skiprows=1)
        theirs = panel.plot(table[:, 0], table[:, 1:], ".-", color="#E69F00", linewidth=1)
        for curve in curves:
            ours = panel.plot(curve["step"], curve["eval/success_once"], ".-", color="#0072B2", linewidth=2)
        panel.set(title=task, xlabel="env steps", xlim=(0, 1.5 * curves[0]["step"][-1]))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("success once")
    labels = ["manibench", "ManiSkill: each of the runs that Voelcker and others published"]
    figure.legend([ours[0], theirs[0]], labels, frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(Path(__file__).parent / "maniskill_curves.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(draw)
