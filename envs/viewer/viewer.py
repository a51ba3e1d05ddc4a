"""The page as a whole."""

import html
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

from manibench.envs.rendering.rig import CameraRig
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Scene
from manibench.envs.viewer.controls import Controls
from manibench.envs.viewer.moment import Moment
from manibench.envs.viewer.readouts import PLOTTED_STEPS, Readouts
from manibench.envs.viewer.server import Server
from manibench.envs.viewer.stage import Stage


class Viewer:
    """A live view of an env in a browser, from `TaskEnv.open_viewer`. A notebook displays it inline."""

    def __init__(
        self,
        server: Server,
        capture: Callable[[], Moment],
        *,
        scene: Scene,
        camera: Camera | None,
        sensors: CameraRig,
        kinds: Collection[str],
        control_freq: float,
    ) -> None:
        self.server, self.capture = server, capture
        self.url = server.url
        """The page's address."""
        first = capture()
        self.controls = Controls(server, control_freq)
        self._stage = Stage(server, scene, camera, first)
        self._readouts = Readouts(server.gui, sensors, kinds, len(first.poses))
        self.controls.on_change(self._readouts.chosen_env, lambda _: self.show(self._shown))
        self._recent: deque[Moment] = deque(maxlen=PLOTTED_STEPS)
        self.show([first])

    @property
    def closed(self) -> bool:
        """Whether the user has closed the page, or the env is closed."""
        return self.server.is_closed

    def show(self, moments: Sequence[Moment]) -> None:
        """Show the last of these moments, and plot the rewards up to it."""
        self._shown = moments
        with self.server.atomic():
            self._stage.show(moments[-1])
            self._readouts.show(moments)

    def follow(self) -> None:
        """Show the env as it is now. While the page is open, wait as its pause and speed say."""
        self._recent.append(self.capture())
        self.show(self._recent)
        self.controls.wait()

    def wait_for_page(self, open_browser: bool = True) -> None:
        """Block until someone opens the page."""
        if open_browser:
            self.server.open_browser()
        print("Waiting for that page to be opened. Ctrl-C ends the program.", file=sys.stderr, flush=True)
        while not self.server.has_been_opened:
            time.sleep(0.1)

    def close(self) -> None:
        self.server.stop()

    def _repr_html_(self) -> str:
        return f'<iframe src="{html.escape(self.url)}" width="100%" height="640" style="border: 0"></iframe>'
