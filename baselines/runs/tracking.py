"""Logs a run to metrics.jsonl, TensorBoard and, if asked, Weights & Biases."""

import contextlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any

import psutil
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from manibench.baselines.runs.config import TrackingSettings


def tagged(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def seconds_since_process_start() -> float:
    started = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # On Linux, psutil's boot time is rounded to a second. Take it back out.
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
    return time.time() - started


class Tracker(contextlib.ExitStack):
    """A context manager: leaving it flushes and closes every log."""

    def __init__(
        self, config: TrackingSettings, folder: Path, description: dict[str, Any], kept: list[dict[str, Any]]
    ) -> None:
        """`kept` are the rows that a resumed run already has. Its clock goes on from the last of them."""
        super().__init__()
        self._start = time.monotonic() - seconds_since_process_start() - (kept[-1]["wall_time"] if kept else 0)
        with contextlib.ExitStack() as opened:
            self._file = opened.enter_context((folder / "metrics.jsonl").open("a", encoding="utf-8", buffering=1))
            self._board = opened.enter_context(contextlib.closing(EventFileWriter(str(folder.absolute()))))
            if kept:  # TensorBoard then drops the events from this step on.
                restart = SessionLog(status=SessionLog.START)
                self._board.add_event(Event(wall_time=time.time(), step=kept[-1]["step"] + 1, session_log=restart))
            self._wandb = None
            if config.track:
                from manibench.baselines.runs.wandb_log import WandbLog

                self._wandb = opened.enter_context(WandbLog(config, folder, description))
            self.push(opened.pop_all())

    def log(self, step: int, metrics: dict[str, float], video: Path | None = None) -> None:
        """`step` counts env steps, and must not go down."""
        finite = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}
        self._file.write(
            json.dumps({"step": step, "wall_time": round(time.monotonic() - self._start, 3), **finite}) + "\n"
        )
        values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._board.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
        if self._wandb is not None:
            self._wandb.log(step, metrics, video)

    def log_results(self, scores: dict[str, float], checkpoint: Path | None) -> None:
        """Only W&B needs these, as the run's folder has them in files of their own."""
        if self._wandb is not None:
            self._wandb.log_results(scores, checkpoint)

    def sync(self) -> None:
        """Before a checkpoint, so that even after a power cut no row is missing from before it."""
        os.fsync(self._file.fileno())
