"""The benchmark's results as one picture."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from manibench.envs.utils.files import atomic_path

Rows = list[dict[str, Any]]

_PANELS_IN_A_ROW = 3
_AXES = {"num_envs": "envs", "num_threads": "threads", "image_size": "camera's width and height"}


def draw_plots(results: Mapping[str, Any], path: Path) -> None:
    """A panel for each table in `results` that is worth drawing."""
    panels: list[tuple[Callable[[Axes, Rows], None], Rows]] = [
        (_curve, [row for row in results.get("scaling", []) if row["varied"] == name]) for name in _AXES
    ]
    panels += [(_bars, results.get("stepping", [])), (_bars, results.get("tasks", []))]
    panels = [(draw, rows) for draw, rows in panels if rows]
    columns, lines = min(max(1, len(panels)), _PANELS_IN_A_ROW), max(1, math.ceil(len(panels) / _PANELS_IN_A_ROW))
    figure = Figure(figsize=(max(7, 4.4 * columns), 3.3 * lines + 0.3), layout="constrained")
    for position, (draw, rows) in enumerate(panels, 1):
        draw(figure.add_subplot(lines, columns, position), rows)
    machine = results["machine"]
    figure.suptitle(f"{results['env_id']} on {machine['sim_backend']}, {machine.get('gpu', machine['cpu'])}")
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format=path.suffix.removeprefix(".") or "png", dpi=80)


def _curve(panel: Axes, rows: Rows) -> None:
    values = [row["value"] for row in rows]
    panel.semilogx(values, [row["steps_per_second"] for row in rows], marker="o")
    panel.set(xlabel=_AXES[rows[0]["varied"]], ylabel="steps a second", ylim=(0, None))
    panel.set_xticks(values, list(map(str, values)))
    panel.yaxis.set_major_formatter(EngFormatter(sep=""))
    panel.minorticks_off()
    panel.grid(alpha=0.3)


def _bars(panel: Axes, rows: Rows) -> None:
    names = [row.get("what") or row["task"] for row in rows]
    colors = ["C1" if name.startswith("ManiSkill") else "C0" for name in names]
    panel.barh(names, [row["steps_per_second"] for row in rows], color=colors, log=True, label="manibench")
    if all(row.get("ManiSkill") for row in rows):
        panel.barh(names, [row["ManiSkill"] for row in rows], color="C1", label="ManiSkill")
        panel.legend(fontsize=7, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    panel.set(xlabel="steps a second", xlim=(10, None))
    panel.tick_params(axis="y", labelsize=7)
    panel.invert_yaxis()
