"""The panel beside the scene, which is about one env: its success, its reward's terms and its cameras."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import viser

from manibench.envs.rendering.mosaic import as_picture
from manibench.envs.rendering.rig import CameraRig
from manibench.envs.viewer.moment import Moment

PLOTTED_STEPS = 500
_AXIS_STEPS = 50
"""The plot's axis grows by this much at a time."""
_WIDTH = 320
_TOTAL_COLOR = "#212529"
_TERM_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf", "#bcbd22")


class Readouts:
    def __init__(self, gui: viser.GuiApi, sensors: CameraRig, kinds: Collection[str], count: int) -> None:
        """`kinds` are the images that the env observes, if any."""
        self._gui, self._sensors, self._kinds = gui, sensors, kinds
        panel = gui.add_panel()
        panel.dock_left()
        panel.set_width(_WIDTH)
        with panel.add_tab("Episode"):
            self.chosen_env = gui.add_slider("Env", 0, max(count - 1, 1), 1, 0, visible=count > 1)
            self._status = gui.add_html("")
            self._reward_folder = gui.add_folder("Reward")
            title = "What the policy sees" if kinds else "Cameras (not observed)"
            with gui.add_folder(title, visible=bool(sensors.cameras)):
                blank = np.zeros((1, 1, 3), np.uint8)
                self._images = {name: gui.add_image(blank, label=name, format="png") for name in sensors.cameras}
        self._plot: viser.GuiUplotHandle | None = None

    def show(self, moments: Sequence[Moment]) -> None:
        """The last of the moments, with the rewards that led to it."""
        env, now = self.chosen_env.value, moments[-1]
        self._status.content = _status(now, env)
        self._show_rewards(moments, env)
        self._show_cameras(now, env)

    def _show_rewards(self, moments: Sequence[Moment], env: int) -> None:
        now = moments[-1]
        if not now.rewards:
            return
        last = _AXIS_STEPS * max(1, math.ceil(now.steps[env] / _AXIS_STEPS))
        first = max(0, last - PLOTTED_STEPS)
        rows, later = [], last
        for moment in reversed(moments):
            step = moment.steps[env]
            if not first < step <= later or moment.rewards.keys() != now.rewards.keys():  # Another episode's.
                break
            rows.append([step, *(values[env] for values in moment.rewards.values())])
            later = step
        data = tuple(np.array(rows[::-1], float).reshape(-1, 1 + len(now.rewards)).T.copy())
        scales = {"x": viser.uplot.Scale(time=False, range=(first, last))}
        series = _series(now.rewards)
        if self._plot is None:
            with self._reward_folder:
                self._plot = self._gui.add_uplot(data, series, scales=scales, height=170)
        if (self._plot.series, self._plot.scales) != (series, scales):  # The browser then builds the plot anew.
            self._plot.series, self._plot.scales = series, scales
        self._plot.data = data

    def _show_cameras(self, now: Moment, env: int) -> None:
        looks = {name: rows[env : env + 1] for name, rows in now.looks.items()}
        drawn = self._sensors.draw(now.poses[env : env + 1], looks, self._kinds or ("rgb", "depth"))
        for name, images in drawn.items():
            camera = self._sensors.cameras[name]
            picture = np.hstack([as_picture(kind, image)[0].cpu().numpy() for kind, image in images.items()])
            zoom = math.ceil(_WIDTH / picture.shape[1])  # The browser would blur the pixels.
            self._images[name].label = f"{name}: {', '.join(images)}, {camera.width} x {camera.height}"
            self._images[name].image = picture.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _series(names: Collection[str]) -> tuple[viser.uplot.Series, ...]:
    total, *terms = names
    lines = [viser.uplot.Series(label="step"), viser.uplot.Series(label=total, stroke=_TOTAL_COLOR, width=2.5)]
    for number, name in enumerate(terms):
        lines.append(viser.uplot.Series(label=name, stroke=_TERM_COLORS[number % len(_TERM_COLORS)], width=1.5))
    return tuple(lines)


def _status(now: Moment, env: int) -> str:
    """As HTML."""
    flag, colors = (
        ("Success", "#2b8a3e; color: white") if now.success[env] else ("No success", "#e9ecef; color: #495057")
    )
    others = f", {sum(now.success)} of {len(now.success)} envs succeed" if len(now.success) > 1 else ""
    return (
        '<div style="display: flex; justify-content: space-between; align-items: center; padding: 0.3em 0.75em 0.9em;'
        f' font-size: 0.875em"><span>Step {now.steps[env]}{others}</span><span style="padding: 0.2em 0.9em;'
        f' border-radius: 1em; font-weight: 600; background: {colors}">{flag}</span></div>'
    )
