"""Learning curves, with a panel for each task."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from manibench.cli.report.groups import Group

_PANELS_IN_A_ROW = 4
_DASHES = ("-", "--", ":", "-.")
_MOST_BANDS = 4
"""With more methods in a panel, their bands would hide their lines."""
_LETTERS_TO_AN_INCH, _INCHES_TO_A_LINE = 14, 0.19


def draw_curves(groups: Sequence[Group], axis: str, path: Path) -> None:
    """A method has one style in every panel, and one entry in a legend below them."""
    tasks = list(dict.fromkeys(group.task for group in groups))
    labels = sorted({group.label for group in groups})
    styles = {label: _style(index) for index, label in enumerate(labels)}
    columns, rows = min(len(tasks), _PANELS_IN_A_ROW), math.ceil(len(tasks) / _PANELS_IN_A_ROW)
    width = max(7.0, 3.2 * columns + 0.6)
    entries = [textwrap.fill(label, int(_LETTERS_TO_AN_INCH * (width - 1))) for label in labels]
    panels_height = max(3.5, 2.3 * rows + 0.5)
    legend_height = _INCHES_TO_A_LINE * (1 + sum(len(entry.splitlines()) for entry in entries))
    figure = Figure(figsize=(width, panels_height + legend_height), layout="constrained")
    halves = figure.add_gridspec(2, height_ratios=[panels_height, legend_height])
    above, below = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    for position, task in enumerate(tasks, 1):
        panel = above.add_subplot(rows, columns, position)
        own = [group for group in groups if group.task == task]
        for group in own:
            _draw_group(panel, group, axis, styles[group.label], with_band=len(own) <= _MOST_BANDS)
        panel.set_title(task, parse_math=False)
        panel.set(ylim=(-0.03, 1.03), xlim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
    above.supxlabel("env steps" if axis == "step" else "seconds since the command started")
    above.supylabel("success_once")
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = below.legend(handles, entries, loc="upper center", fontsize=9, frameon=False, handlelength=3)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=90)


def _style(index: int) -> dict[str, Any]:
    """Forty are distinct. Neighbours differ in their dashes too, for readers who cannot tell the colours apart."""
    return {"color": colormaps["tab10"](index % 10), "linestyle": _DASHES[(index % 10 + index // 10) % 4]}


def _draw_group(panel: Axes, group: Group, axis: str, style: dict[str, Any], with_band: bool) -> None:
    """The median `success_once` over the seeds, in a band from the lowest to the highest, for as long as all ran."""
    curves = group.curves.values()
    x = np.unique(np.concatenate([curve[axis] for curve in curves]))
    x = x[x <= min(curve[axis][-1] for curve in curves)]
    y = np.array([np.interp(x, curve[axis], curve["eval/success_once"]) for curve in curves])
    panel.plot(x, np.median(y, axis=0), marker="o" if len(x) == 1 else "", **style)
    if with_band:
        panel.fill_between(x, y.min(axis=0), y.max(axis=0), color=style["color"], alpha=0.2, linewidth=0)
