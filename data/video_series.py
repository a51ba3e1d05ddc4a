"""One stream of frames, cut into numbered video files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from manibench.data.video import VideoWriter
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.files import Scratch


class VideoSeries:
    """Frames stream to the encoder, and a file gets its name only once it is complete."""

    def __init__(self, folder: Path, draw: Callable[[], Any], fps: float, label: str, avoid_overwriting: bool) -> None:
        """Files are named NUMBER.mp4, or with a label NUMBER_LABEL.mp4."""
        self._folder, self._draw, self._fps, self._label = folder, draw, fps, label
        self._avoid_overwriting = avoid_overwriting
        self._writer: VideoWriter | None = None
        self.frames = self._next_number = 0

    def add_frame(self) -> None:
        frame = np.asarray(self._draw())
        if self._writer is None:
            with contextlib.ExitStack() as stack:
                path = stack.enter_context(Scratch(self._folder / "video"))
                self._writer = VideoWriter(path, len(frame), frame.shape[1], self._fps)
                self._scratch = stack.pop_all()
        self._writer.write(frame)
        self.frames += 1

    def cut(self, name: str | None = None, suffix: str = "", save: bool = True) -> Path | None:
        if not {"/", "\\", "\0"}.isdisjoint(f"{name}{suffix}{self._label}"):
            raise UsageError(f"A video's name and suffix cannot hold a path, got {name!r} and {suffix!r}.")
        writer, self._writer, self.frames = self._writer, None, 0
        if writer is None:
            return None
        with self._scratch:
            writer.close()
            return writer.path.replace(self._claim_path(name, suffix)) if save else None

    def _claim_path(self, name: str | None, suffix: str) -> Path:
        def path_of(*parts: str) -> Path:
            return self._folder / f"{'_'.join(filter(None, parts))}.mp4"

        if name is not None:
            return path_of(name, self._label)
        while True:
            path = path_of(str(self._next_number), self._label, suffix)
            self._next_number += 1
            try:
                path.touch(exist_ok=not self._avoid_overwriting)
            except FileExistsError:
                continue
            return path
