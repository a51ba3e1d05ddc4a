"""Figures for a paper, with a panel for each task. A method has one style in all of them."""

import functools
import io
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from manibench.baselines.evaluation.robustness import CONDITIONS
from manibench.cli.report.formats import as_csv
from manibench.cli.report.groups import Group, departures_of, estimate

Style = dict[str, Any]
Rows = list[dict[str, Any]]
DrawPanel = Callable[[Axes, list[tuple[Group, Style]]], Rows]
"""Draws one task's groups, and returns the numbers that it drew."""

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart, without the yellow that is faint on paper."""
_DASHES, _MARKERS = ("-", "--", ":", "-."), "os^Dv"
_SETTINGS: dict[Any, Any] = {
    "font.size": 8, "axes.titlesize": 7, "xtick.labelsize": 7, "ytick.labelsize": 7, "legend.fontsize": 7,
    "figure.labelsize": 8, "lines.linewidth": 1.2, "lines.markersize": 3.5, "axes.spines.top": False,
    "axes.spines.right": False, "text.parse_math": False, "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}  # fmt: skip
_COLUMN_INCHES, _PAGE_INCHES, _DOTS_TO_AN_INCH = 3.3, 6.9, 300
_LETTERS_TO_AN_INCH, _INCHES_TO_A_LINE = 17, 0.14
_MOST_BANDS = 4
"""With more methods in a panel, their bands would hide their lines."""


def figure_files(groups: Sequence[Group]) -> dict[str, bytes]:
    """Each figure that these groups have data for, as PDF and PNG, with its numbers as CSV. By file name."""
    styles = {label: _style(index) for index, label in enumerate(sorted({group.label for group in groups}))}
    trained, scored = [each for each in groups if each.curves], [each for each in groups if each.scores]
    timed = [group for group in trained if group.is_timed]
    changed = [group for group in groups if group.by_condition()]
    condition_height = 0.1 + 0.06 * len({group.label for group in changed})
    figures: dict[str, tuple[list[Group], DrawPanel, str, float]] = {
        "by_steps": (trained, functools.partial(_draw_curves, axis="step"), "env steps", 1.5),
        "by_time": (timed, functools.partial(_draw_curves, axis="wall_time"), "seconds since the start", 1.5),
        "scores": (scored, _draw_scores, "success once", 0.5 + 0.15 * len(styles)),
        "by_condition": (changed, _draw_conditions, "success once", 0.5 + condition_height * len(CONDITIONS)),
    }
    files = {}
    with matplotlib.rc_context(_SETTINGS):
        for name, (own, draw, x_label, panel_height) in figures.items():
            if own:
                figure, rows = _figure(own, styles, draw, x_label, panel_height)
                files[f"{name}.csv"] = as_csv(rows).encode()
                for kind in ("pdf", "png"):
                    figure.savefig(content := io.BytesIO(), format=kind, dpi=_DOTS_TO_AN_INCH)
                    files[f"{name}.{kind}"] = content.getvalue()
    return files


def _style(index: int) -> Style:
    """Neighbours differ in all three, so that they can be told apart in grey too."""
    choices = {"color": COLORS, "linestyle": _DASHES, "marker": _MARKERS}
    return {name: values[index % len(values)] for name, values in choices.items()}


def _figure(
    groups: list[Group], styles: dict[str, Style], draw: DrawPanel, x_label: str, panel_height: float
) -> tuple[Figure, Rows]:
    """Up to four tasks fit a column of a two-column page, and more take its whole width."""
    tasks = list(dict.fromkeys(group.task for group in groups))
    width, columns = (_COLUMN_INCHES, min(2, len(tasks))) if len(tasks) <= 4 else (_PAGE_INCHES, 4)
    rows = math.ceil(len(tasks) / columns)
    labels = sorted({group.label for group in groups})
    entries = [textwrap.fill(_entry(label, groups), int(_LETTERS_TO_AN_INCH * (width - 0.6))) for label in labels]
    heights = [rows * panel_height + 0.4, 0.1 + _INCHES_TO_A_LINE * sum(0.3 + len(e.splitlines()) for e in entries)]
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    halves = figure.add_gridspec(2, height_ratios=heights)
    above, below = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    drawn: Rows = []
    for position, task in enumerate(tasks):
        panel, own = above.add_subplot(rows, columns, position + 1), [each for each in groups if each.task == task]
        drawn += draw(panel, [(group, styles[group.label]) for group in own])
        panel.set_title(task + ("\n(fails parity with ManiSkill)" if any(each.failed_parity for each in own) else ""))
        panel.grid(alpha=0.3)
        if position % columns:
            panel.set_ylabel("")
            panel.tick_params(labelleft=False)
    above.supxlabel(x_label)
    handles = [Line2D([], [], **styles[label]) for label in labels]
    legend = below.legend(handles, ["label"] * len(labels), loc="upper center", frameon=False, handlelength=3)
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set_text(entry)  # As an argument, one that starts with an underscore might be left out.
    return figure, drawn


def _entry(label: str, groups: list[Group]) -> str:
    departures = departures_of([group for group in groups if group.label == label])
    return f"{label} (departures: {departures})" if departures else label


def _draw_curves(panel: Axes, styled: list[tuple[Group, Style]], axis: str) -> Rows:
    """The median over the seeds, in a band from the lowest to the highest, where all of them were measured."""
    rows: Rows = []
    for group, style in styled:
        curves = [group.curve_from_the_start(seed) for seed in group.curves]
        x = np.unique(np.concatenate([curve[axis] for curve in curves]))
        last = min(curve[axis][-1] for curve in curves)
        x = x[(x >= min(last, max(curve[axis][0] for curve in curves))) & (x <= last)]
        y = np.array([np.interp(x, curve[axis], curve["eval/success_once"]) for curve in curves])
        lowest, median, highest = y.min(axis=0), np.median(y, axis=0), y.max(axis=0)
        panel.plot(x, median, markevery=max(1, len(x) // 8), clip_on=False, **style)
        if len(styled) <= _MOST_BANDS:
            panel.fill_between(x, lowest, highest, color=style["color"], alpha=0.2, linewidth=0)
        for numbers in np.stack([x, median, lowest, highest], axis=1).tolist():
            rows.append(_row(group) | dict(zip((axis, "median", "lowest", "highest"), numbers, strict=True)))
    panel.set(ylim=(-0.03, 1.03), xlim=(0, None), ylabel="success once")
    panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return rows


def _draw_scores(panel: Axes, styled: list[tuple[Group, Style]]) -> Rows:
    rows = [row for place, (group, style) in enumerate(styled) for row in _draw_estimate(panel, place, group, style)]
    panel.set(yticks=[], ylim=(len(styled) - 0.5, -0.5))
    return rows


def _draw_conditions(panel: Axes, styled: list[tuple[Group, Style]]) -> Rows:
    names, rows = list(dict.fromkeys([*CONDITIONS, *(c for group, _ in styled for c in group.by_condition())])), []
    for index, (group, style) in enumerate(styled):
        offset = 0.8 * ((index + 0.5) / len(styled) - 0.5)
        for condition, changed in group.by_condition().items():
            drawn = _draw_estimate(panel, names.index(condition) + offset, changed, style)
            rows += [{"condition": condition} | row for row in drawn]
    panel.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    panel.set_ylim(len(names) - 0.5, -0.5)
    return rows


def _draw_estimate(panel: Axes, y: float, group: Group, style: Style) -> Rows:
    """The mean on its 95 % interval, and a tick for each seed."""
    mean, rates = estimate([group], "success_once"), group.rates("success_once")
    panel.plot([mean.low, mean.high], [y, y], color=style["color"])
    panel.plot(list(rates.values()), [y] * len(rates), "|", color=style["color"], markersize=5, markeredgewidth=0.6)
    panel.plot(mean.mean, y, **style)
    panel.set(xlim=(-0.04, 1.04), xticks=[0, 0.5, 1])
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    return [_row(group) | {"seed": seed, "success_once": rate, "mean": mean} for seed, rate in rates.items()]


def _row(group: Group) -> dict[str, Any]:
    return {"task": group.task, "run": group.label}
