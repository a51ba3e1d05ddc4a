"""Records videos and trajectories of an env."""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
import torch
from torch import Tensor

from manibench.data.video_series import VideoSeries
from manibench.envs.utils.errors import UsageError, check_choice, check_float, check_int
from manibench.wrappers.base import BatchedWrapper, find_wrapper, wrappers_of
from manibench.wrappers.render import RenderGrid
from manibench.wrappers.temporal import ActionRepeatWrapper

if TYPE_CHECKING:
    from manibench.data.trajectories.writer import TrajectoryWriter
    from manibench.wrappers.episode_buffer import EpisodeBuffer


class RecordEpisode(BatchedWrapper):
    """Writes videos `0.mp4`, `1.mp4`, ... and a trajectory `NAME.h5` with `NAME.json`, in `output_dir`.

    A video has the frame before the first step, then one after each step. A trajectory's episode has T actions, and
    T + 1 observations and states; it goes to disk as it ends, in the folder `NAME.unfinished`, and `close` makes the
    two files from those. The arguments are ManiSkill's, but `render_substeps` is refused.

    Args:
        trajectory_name: by default, the date and time. If the name is taken, NAME_1 is used, and so on.
        info_on_video: caption each env with its step, reward and success.
        save_on_reset: save an env's episode when it is reset, and start a new video at a reset of all envs. With
            several envs, `max_steps_per_video` overrides the latter.
        save_video_trigger: given the number of steps so far, says whether to record the next one.
        max_steps_per_video: start a new video after this many recorded steps.
        avoid_overwriting_video: skip numbers that are taken.
        env_idx, cameras: what videos show, as in `RenderGrid`. If `env` already has a `RenderGrid`, that one is used.
        video_per: "env" writes `0_env3.mp4`, ... for each episode of each env shown; "camera" writes
            `0_base_camera.mp4`, ... for each camera.
        successes_only: keep only the episodes whose last step is a success, in the trajectory and in one env's videos.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        output_dir: str | os.PathLike[str],
        save_trajectory: bool = True,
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
        video_per: Literal["env", "camera"] | None = None,
        successes_only: bool = False,
    ) -> None:
        if render_substeps:
            raise UsageError("RecordEpisode does not support render_substeps=True.")
        if max_steps_per_video is not None:
            check_int("max_steps_per_video", max_steps_per_video)
        if video_per is not None:
            check_choice("video_per", video_per, ("env", "camera"))
        if not {"/", "\\", "\0"}.isdisjoint(trajectory_name or ""):
            raise UsageError(f"trajectory_name cannot hold a path, got {trajectory_name!r}. Use output_dir.")
        self._uncaptioned = env
        if save_video and find_wrapper(env, RenderGrid) is None:
            env = RenderGrid(env, env_idx, cameras, captions=info_on_video)
        elif save_video and (env_idx is not None or cameras is not None or info_on_video):
            raise UsageError("This env already has a RenderGrid: choose the envs, cameras and captions there.")
        super().__init__(env)
        self.output_dir, self.video_fps = Path(output_dir), check_float("video_fps", video_fps, 0.0, open_=True)
        self.save_video, self.save_video_trigger, self.save_trajectory = save_video, save_video_trigger, save_trajectory
        self.max_steps_per_video, self.save_on_reset = max_steps_per_video, save_on_reset
        self.record_reward, self.record_env_state = record_reward, record_env_state
        self._successes_only, self._steps = successes_only, 0
        self._succeeded = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._videos = self._make_videos(video_per, avoid_overwriting_video) if save_video else []
        self._episodes: EpisodeBuffer | None = None
        if save_trajectory:
            self._episodes = self._insert_buffer(trajectory_name, source_type, source_desc)
            self._if_never_closed = weakref.finalize(self._episodes, _finish_early, self._episodes.writer, os.getpid())
        if save_video:
            self.output_dir.mkdir(parents=True, exist_ok=True)

    @property
    def trajectory_path(self) -> Path | None:
        return None if self._episodes is None else self._episodes.writer.path

    def reset(
        self, seed: Any = None, options: dict[str, Any] | None = None, save: bool = True
    ) -> tuple[Any, dict[str, Any]]:
        chosen = (options or {}).get("env_idx")
        if self.save_on_reset:
            envs = self.base_env.indices(chosen).tolist() if any(env is not None for _, env in self._videos) else []
            whole = chosen is None and self.max_steps_per_video is None
            for video, env in self._videos:
                if whole if env is None else env in envs:
                    self._cut(video, env, save=save)
        self.flush_trajectory(env_idxs_to_flush=chosen, save=save and self.save_on_reset)
        return super().reset(seed, options)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        filming = self.save_video and (self.save_video_trigger is None or self.save_video_trigger(self._steps))
        recording = self._videos if filming else []
        for video, _ in recording:
            if not video.frames:
                video.add_frame()
        result = super().step(action)
        self._steps += 1
        if self._successes_only:
            self._succeeded[:] = torch.as_tensor(result[4].get("success", False))
        for video, env in recording:
            video.add_frame()
            if video.frames - 1 == self.max_steps_per_video:
                self._cut(video, env)
        return result

    def render(self) -> Any:
        return self._uncaptioned.render()

    def flush_trajectory(
        self,
        verbose: bool = False,
        ignore_empty_transition: bool = True,
        env_idxs_to_flush: Any = None,
        save: bool = True,
        *,
        lengths: Tensor | None = None,
    ) -> None:
        """End the episodes of these envs (by default all), in that order. With `save=False` they are thrown away.

        With `lengths` [num_envs], only that many steps of each are kept.
        """
        if self._episodes is not None:
            envs = self.base_env.indices(env_idxs_to_flush).cpu().numpy()
            self._episodes.finish(envs, save, None if lengths is None else lengths.cpu().numpy())
            if verbose:
                print(f"{self._episodes.writer.count} episodes saved to {self.trajectory_path}")

    def flush_video(
        self,
        name: str | None = None,
        suffix: str = "",
        verbose: bool = False,
        ignore_empty_transition: bool = True,
        save: bool = True,
    ) -> Path | None:
        """End the current videos, and return the first one's path, if any. With `save=False` they are thrown away."""
        cut = (self._cut(video, env, name, suffix, save, 1 + ignore_empty_transition) for video, env in self._videos)
        paths = [path for path in cut if path is not None]
        if verbose and paths:
            print("Video saved to", *paths)
        return paths[0] if paths else None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Each step happens, in reverse order, even if another fails.
            stack.callback(super().close)
            stack.callback(self.flush_video)
            episodes, self._episodes = self._episodes, None
            if episodes is not None:
                self._if_never_closed.detach()
                stack.callback(lambda: episodes.writer.finish(cut_short=sys.exception() is not None))
                episodes.finish(np.arange(self.num_envs), self.save_on_reset)

    def _cut(
        self,
        video: VideoSeries,
        env: int | None,
        name: str | None = None,
        suffix: str = "",
        save: bool = True,
        fewest: int = 2,
    ) -> Path | None:
        wanted = env is None or not self._successes_only or bool(self._succeeded[env])
        return video.cut(name, suffix, save and wanted and video.frames >= fewest)

    def _make_videos(self, video_per: str | None, avoid_overwriting: bool) -> list[tuple[VideoSeries, int | None]]:
        """Each with the env that it shows, if that is only one."""
        grid, only = find_wrapper(self.env, RenderGrid), 0 if self.num_envs == 1 else None
        streams: list[tuple[str, Callable[[], Any], int | None]] = [("", self.env.render, only)]
        if video_per == "env":
            streams = [(f"env{i}", functools.partial(grid.draw, [i]), i) for i in dict.fromkeys(grid.env_idx.tolist())]
        elif video_per == "camera":
            names = grid.cameras or self.base_env.camera_names(str(self.render_mode))
            streams = [(name, functools.partial(grid.draw, grid.env_idx, [name]), only) for name in names]
        return [
            (VideoSeries(self.output_dir, draw, self.video_fps, label, avoid_overwriting), i)
            for label, draw, i in streams
        ]

    def _insert_buffer(self, name: str | None, kind: str | None, description: str | None) -> "EpisodeBuffer":
        """It goes beneath any `ActionRepeatWrapper`, as only a record of the task's own steps can be replayed."""
        from manibench.data.trajectories.writer import TrajectoryWriter, describe_recording, free_trajectory_path
        from manibench.wrappers.episode_buffer import EpisodeBuffer

        folder = self.output_dir
        path = free_trajectory_path(folder, name or time.strftime("%Y%m%d_%H%M%S"))
        if name and path.stem != name:
            print(f"{folder / name}.h5 is taken, so this trajectory goes to {path}.", file=sys.stderr)
        writer = TrajectoryWriter(path, describe_recording(self.base_env, source_type=kind, source_desc=description))
        left_out = ["rewards"] * (not self.record_reward) + ["env_states"] * (not self.record_env_state)
        *_, above = self, *(wrapper for wrapper in wrappers_of(self.env) if isinstance(wrapper, ActionRepeatWrapper))
        above.env = buffer = EpisodeBuffer(above.env, writer, self._successes_only, left_out)
        buffer.warn_if_too_large()
        return buffer


def _finish_early(writer: "TrajectoryWriter", process: int) -> None:
    """For a recorder that is dropped, or whose process exits, before `close`."""
    if os.getpid() == process:  # And not a fork.
        with contextlib.suppress(FileNotFoundError):  # Its folder may have been a temporary one.
            writer.finish(cut_short=True)
