"""Records videos of an env."""

import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from manibench.envs.errors import UsageError, check_float, check_int
from manibench.wrappers.base import BatchedWrapper
from manibench.wrappers.render import RenderGrid
from manibench.wrappers.video import VideoWriter


class RecordEpisode(BatchedWrapper):
    """Writes `0.mp4`, `1.mp4`, ... in `output_dir`: the frame before the first step, then one after each step.

    Frames stream to the encoder, and a file gets its name only once it is complete. The arguments are ManiSkill's,
    but `save_trajectory` and `render_substeps` are refused, and the other trajectory arguments have no effect.

    Args:
        info_on_video: caption each env with its step, reward and success.
        save_on_reset: start a new video at a reset of all envs. With several envs, `max_steps_per_video` overrides it.
        save_video_trigger: given the number of steps so far, says whether to record the next one.
        max_steps_per_video: start a new video after this many recorded steps.
        avoid_overwriting_video: skip numbers that are taken.
        env_idx, cameras: what to show, as in `RenderGrid`. If `env` already has a `RenderGrid`, that one is used.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        output_dir: str | os.PathLike[str],
        save_trajectory: bool = False,
        trajectory_name: str | None = None,
        save_video: bool = True,
        info_on_video: bool = False,
        save_on_reset: bool = True,
        save_video_trigger: Callable[[int], bool] | None = None,
        max_steps_per_video: int | None = None,
        clean_on_close: bool = True,
        record_reward: bool = True,
        record_env_state: bool = True,
        video_fps: float = 30,
        render_substeps: bool = False,
        avoid_overwriting_video: bool = False,
        source_type: str | None = None,
        source_desc: str | None = None,
        *,
        env_idx: Sequence[int] | None = None,
        cameras: Sequence[str] | None = None,
    ) -> None:
        for name, wanted in (("save_trajectory", save_trajectory), ("render_substeps", render_substeps)):
            if wanted:
                raise UsageError(f"RecordEpisode does not support {name}=True.")
        if max_steps_per_video is not None:
            check_int("max_steps_per_video", max_steps_per_video)
        self._uncaptioned = env
        if save_video and not _has_grid(env):
            env = RenderGrid(env, env_idx, cameras, captions=info_on_video)
        elif save_video and (env_idx is not None or cameras is not None or info_on_video):
            raise UsageError("This env already has a RenderGrid: choose the envs, cameras and captions there.")
        super().__init__(env)
        self.output_dir, self.video_fps = Path(output_dir), check_float("video_fps", video_fps, 0.0, open_=True)
        self.save_video, self.save_video_trigger = save_video, save_video_trigger
        self.max_steps_per_video, self._avoid_overwriting = max_steps_per_video, avoid_overwriting_video
        self._cut_on_reset = save_on_reset and (self.num_envs == 1 or max_steps_per_video is None)
        self._writer: VideoWriter | None = None
        self._steps = self._steps_in_video = self._next_number = 0
        if save_video:
            self.output_dir.mkdir(parents=True, exist_ok=True)

    def reset(
        self, seed: Any = None, options: dict[str, Any] | None = None, save: bool = True
    ) -> tuple[Any, dict[str, Any]]:
        if self._cut_on_reset and (self.num_envs == 1 or (options or {}).get("env_idx") is None):
            self.flush_video(save=save)
        return super().reset(seed, options)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        recording = self.save_video and (self.save_video_trigger is None or self.save_video_trigger(self._steps))
        if recording and self._writer is None:
            self._write_frame()
        result = super().step(action)
        self._steps += 1
        if recording:
            self._write_frame()
            self._steps_in_video += 1
            if self._steps_in_video == self.max_steps_per_video:
                self.flush_video()
        return result

    def render(self) -> Any:
        return self._uncaptioned.render()

    def flush_video(
        self,
        name: str | None = None,
        suffix: str = "",
        verbose: bool = False,
        ignore_empty_transition: bool = True,
        save: bool = True,
    ) -> Path | None:
        """End the current video, and return its path if there was one. With `save=False` it is thrown away."""
        if not {"/", "\\", "\0"}.isdisjoint(f"{name}{suffix}"):
            raise UsageError(f"A video's name and suffix cannot hold a path, got {name!r} and {suffix!r}.")
        writer, steps = self._writer, self._steps_in_video
        if writer is None:
            return None
        self._writer, self._steps_in_video = None, 0
        try:
            writer.close()
            if not save or (ignore_empty_transition and steps == 0):
                return None
            path = writer.path.replace(self._claim_path(name, suffix))
        finally:
            writer.path.unlink(missing_ok=True)
        if verbose:
            print(f"Video saved to {path}")
        return path

    def close(self) -> None:
        try:
            self.flush_video()
        finally:
            super().close()

    def _write_frame(self) -> None:
        grid: Any = self.env.render()
        if self._writer is None:
            scratch = self.output_dir / f".{uuid.uuid4().hex}.tmp"
            self._writer = VideoWriter(scratch, grid.shape[0], grid.shape[1], self.video_fps)
        self._writer.write(grid.numpy())

    def _claim_path(self, name: str | None, suffix: str) -> Path:
        if name is not None:
            return self.output_dir / f"{name}.mp4"
        while True:
            path = self.output_dir / f"{self._next_number}{'_' + suffix if suffix else ''}.mp4"
            self._next_number += 1
            try:
                path.touch(exist_ok=not self._avoid_overwriting)
            except FileExistsError:
                continue
            return path


def _has_grid(env: gymnasium.Env) -> bool:
    return isinstance(env, RenderGrid) or (isinstance(env, gymnasium.Wrapper) and _has_grid(env.env))
