"""Pause, single step and speed, and the way from the page's controls to the thread that owns the env."""

import functools
import queue
import time
from collections.abc import Callable
from typing import Any

import viser

from manibench.envs.viewer.server import Server

_SPEEDS = {"0.1x": 0.1, "0.25x": 0.25, "0.5x": 0.5, "real time": 1.0, "2x": 2.0, "4x": 4.0, "unlimited": float("inf")}
_POLL_SECONDS = 0.1


class Controls:
    """viser reports clicks in a thread of its own. They are queued, and `wait` acts on them between two steps."""

    def __init__(self, server: Server, control_freq: float) -> None:
        self._server, self._step_seconds = server, 1 / control_freq
        self._requests: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._due = time.monotonic()
        self._wants_step = False
        self.is_paused = False
        self._pause = server.gui.add_button("Pause", icon=viser.Icon.PLAYER_PAUSE)
        step = server.gui.add_button("Single step", icon=viser.Icon.PLAYER_SKIP_FORWARD, color="gray")
        self._speed = server.gui.add_dropdown("Speed", list(_SPEEDS), initial_value="real time")
        self.on_click(self._pause, lambda _: self.set_paused(not self.is_paused))
        self.on_click(step, lambda _: self._ask_for_step())

    def on_click(self, button: Any, action: Callable[[Any], object]) -> None:
        """`action` gets the button's value. For a row of buttons, that is the label of the one that was clicked."""

        @button.on_click
        async def _(event: object) -> None:
            self._requests.put(functools.partial(action, button.value))

    def on_change(self, control: Any, action: Callable[[Any], object]) -> None:
        """`action` gets each value that the user gives the control. For a handle in the scene, that is its pose."""

        @control.on_update
        async def _(event: Any) -> None:
            if event.client is not None:  # It is None for a value that we have set.
                is_handle = isinstance(control, viser.TransformControlsHandle)
                value = (*control.position, *control.wxyz) if is_handle else control.value
                self._requests.put(functools.partial(action, value))

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._pause.label = "Play" if is_paused else "Pause"
        self._pause.icon = viser.Icon.PLAYER_PLAY if is_paused else viser.Icon.PLAYER_PAUSE

    def linger(self, seconds: float) -> None:
        """Put off the next step."""
        self._due = time.monotonic() + seconds / max(1, _SPEEDS[self._speed.value])

    def wait(self) -> None:
        """Act on the controls until the next step is due. It returns at once if the page is not open."""
        while self._server.has_been_opened and not self._server.is_closed:
            is_running = self._server.is_watched and not self.is_paused
            remaining = self._due - time.monotonic() if is_running else _POLL_SECONDS
            try:
                request = self._requests.get(timeout=max(remaining, 0))
            except queue.Empty:
                if is_running:
                    self._due = max(self._due + self._step_seconds / _SPEEDS[self._speed.value], time.monotonic())
                    return
            else:
                request()
                if self._wants_step:
                    self._wants_step = False
                    return

    def _ask_for_step(self) -> None:
        self.set_paused(True)
        self._wants_step = True
