"""Plays episodes in the viewer, with controls for which one and for where in it."""

import html
from typing import Any

from manibench.cli.view.episodes import Episodes
from manibench.envs.viewer.moment import Moment
from manibench.envs.viewer.viewer import Viewer

_SECONDS_AT_THE_END = 1.0


class Playback:
    """An episode is simulated only as far as it has been shown. Its moments are kept, for the slider to go back to."""

    def __init__(self, viewer: Viewer, episodes: Episodes, first: int) -> None:
        self._viewer, self._episodes = viewer, episodes
        gui, controls = viewer.server.gui, viewer.controls
        self._caption = gui.add_html("", order=-1)
        self._slider: Any = gui.add_slider("Step", 0, 1, 1, 0)
        self._chooser: Any = gui.add_number(episodes.numbered_by, first, min=0, max=episodes.count - 1, step=1)
        buttons = gui.add_button_group("Episode", ("Restart", "Next"))
        controls.on_change(self._slider, self._scrub)
        controls.on_change(self._chooser, lambda number: self._start(min(max(number, 0), episodes.count - 1)))
        controls.on_click(
            buttons, lambda label: self._start(episodes.after(self._number) if label == "Next" else self._number)
        )
        self._start(first)

    def run(self, count: int | None) -> None:
        """Until the page is closed, or `count` episodes have been played to their end."""
        controls, finished = self._viewer.controls, 0
        while finished != count:
            controls.wait()
            if self._viewer.closed:
                return
            if self._has_lingered:
                finished += 1
                if finished != count:
                    self._start(self._episodes.after(self._number))
            elif controls.is_paused or not self._episodes.is_waiting:
                self._advance()

    def _advance(self) -> None:
        before = self._step
        self._go_to(before + 1)
        self._slider.value = self._step
        if self._step == before:
            self._has_lingered = True
            self._viewer.controls.linger(_SECONDS_AT_THE_END)

    def _start(self, number: int) -> None:
        self._number = self._chooser.value = number
        self._upcoming = self._episodes.play(number)
        self._moments: list[Moment] = []
        self._go_to(0)
        self._slider.value = 0
        self._slider.max = self._episodes.most_steps or 1
        self._slider.visible = self._episodes.most_steps is not None

    def _scrub(self, step: int) -> None:
        self._viewer.controls.set_paused(True)
        self._go_to(step)
        if self._step != step:
            self._slider.value = self._step

    def _go_to(self, step: int) -> None:
        """Or to the episode's end, if that comes sooner."""
        while len(self._moments) <= step:
            if (moment := next(self._upcoming, None)) is None:
                self._slider.max = max(1, len(self._moments) - 1)
                break
            self._moments.append(moment)
        self._step = max(0, min(step, len(self._moments) - 1))
        self._has_lingered = False
        self._viewer.show(self._moments[: self._step + 1])
        style = "padding: 0.2em 0.75em 0.7em; font-size: 0.875em; overflow-wrap: anywhere"
        self._caption.content = f'<div style="{style}">{html.escape(self._episodes.caption)}</div>'
