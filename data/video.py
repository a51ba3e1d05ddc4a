"""Streams frames to ffmpeg."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

from manibench.envs import BatchedEnv, UsageError
from manibench.envs.utils.files import atomic_path

MAX_VIDEO_SIZE = 8192


class VideoWriter:
    """Writes H.264 in an MP4 that browsers play. An odd width or height gains one black line, as the format needs."""

    def __init__(self, path: Path, height: int, width: int, fps: float) -> None:
        if max(height, width) > MAX_VIDEO_SIZE:
            raise UsageError(
                f"A {width}x{height} video is over the limit of {MAX_VIDEO_SIZE} pixels a side. Show fewer envs."
            )
        self.path, self._shape = path, (height, width, 3)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command = [
            imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-loglevel", "error",
            "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "pipe:0",
            "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-preset", "ultrafast", "-crf", "22",
            "-pix_fmt", "yuv420p", "-colorspace", "smpte170m", "-movflags", "+faststart",
            "-f", "mp4", f"file:{path.absolute()}",
        ]  # fmt: skip
        # In a process group of its own, Ctrl-C does not reach it, and it can finish the file.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._log, start_new_session=True)

    def write(self, frame: np.ndarray) -> None:
        """`frame` is uint8 [height, width, 3]."""
        if frame.shape != self._shape or frame.dtype != np.uint8:
            raise UsageError(f"This video's frames are uint8 {self._shape}, got {frame.dtype} {frame.shape}.")
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(np.ascontiguousarray(frame).data)
        except BrokenPipeError:
            self.close()
            raise

    def close(self) -> None:
        if self._log.closed:
            return
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        with self._log:
            if self._process.wait():
                self._log.seek(0)
                raise OSError(f"ffmpeg could not write {self.path}: {self._log.read().strip()}")


def write_video(path: Path, frames: Iterable[Any], fps: float) -> None:
    """`frames` are uint8 [height, width, 3]. The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch, contextlib.ExitStack() as stack:
        video = None
        for frame in map(np.asarray, frames):
            video = video or stack.enter_context(
                contextlib.closing(VideoWriter(scratch, len(frame), frame.shape[1], fps))
            )
            video.write(frame)


def write_states(path: Path, env: BatchedEnv, states: Iterable[Mapping[str, Any]], index: int = 0) -> None:
    """A video of one env, put in each of these states in turn."""

    def frames() -> Iterator[Any]:
        for state in states:
            env.set_state_dict(state, [index])
            yield env.render_envs([index])[0].cpu()

    write_video(path, frames(), env.control_freq)
