"""Learning curves, with a panel for each task."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from manibench.cli.report.groups import Group

_PANELS_IN_A_ROW = 4


def draw_curves(groups: Sequence[Group], axis: str, path: Path) -> None:
    """The median `success_once` over the seeds, in a band from the lowest to the highest, for as long as all ran."""
    tasks = list(dict.fromkeys(group.task for group in groups))
    columns, rows = min(len(tasks), _PANELS_IN_A_ROW), math.ceil(len(tasks) / _PANELS_IN_A_ROW)
    figure = Figure(figsize=(3.2 * columns + 0.6, 2.3 * rows + 0.5), layout="constrained")
    for position, task in enumerate(tasks, 1):
        panel = figure.add_subplot(rows, columns, position)
        for group in (group for group in groups if group.task == task):
            curves = group.curves.values()
            x = np.unique(np.concatenate([curve[axis] for curve in curves]))
            x = x[x <= min(curve[axis][-1] for curve in curves)]
            y = np.array([np.interp(x, curve[axis], curve["eval/success_once"]) for curve in curves])
            label = f"{group.label} ({len(curves)} seed{'s' * (len(curves) > 1)})".replace("$", r"\$")
            (line,) = panel.plot(x, np.median(y, axis=0), label=label)
            panel.fill_between(x, y.min(axis=0), y.max(axis=0), color=line.get_color(), alpha=0.2, linewidth=0)
        panel.set(title=task, ylim=(-0.03, 1.03), xlim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
        panel.legend(fontsize=6, loc="best")
    figure.supxlabel("env steps" if axis == "step" else "seconds since the command started")
    figure.supylabel("success_once")
    figure.savefig(path, dpi=90)
