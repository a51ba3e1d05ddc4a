"""Weights & Biases, offline whenever it cannot be online."""

import shlex
import sys
from pathlib import Path
from typing import Any, Literal

import wandb

from manibench.baselines.runs.config import TrackingSettings
from manibench.envs.utils.errors import UsageError

_CONNECT_SECONDS, _UPLOAD_SECONDS = 15, 300
_STEP = "global_step"
"""Our step is a metric, as W&B's own must never go down, and a resumed run repeats some steps."""
_SECTIONS = ("eval", "train", "losses", "method", "charts", "time")


class WandbLog:
    """A context manager around one W&B run: the one that the caller has opened, or else a new one in `folder`."""

    def __init__(self, settings: TrackingSettings, folder: Path, description: dict[str, Any]) -> None:
        config = description["config"] | {key: value for key, value in description.items() if key != "config"}
        self._is_ours = wandb.run is None
        if wandb.run is None:
            self._run = _start(settings, folder, config)
        else:
            self._run = wandb.run
            self._run.config.update(config, allow_val_change=True)
        self._run.define_metric(_STEP)
        for section in _SECTIONS:
            self._run.define_metric(f"{section}/*", step_metric=_STEP)

    def log(self, step: int, metrics: dict[str, float], video: Path | None) -> None:
        media = {} if video is None else {"eval/video": wandb.Video(video, format="mp4")}
        self._run.log({_STEP: step, **metrics, **media})

    def log_results(self, scores: dict[str, float], checkpoint: Path | None) -> None:
        self._run.summary.update(scores)
        if checkpoint is not None:
            self._run.log_artifact(checkpoint, name=f"checkpoint-{self._run.id}", type="model")

    def __enter__(self) -> "WandbLog":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(error_type is not None))


def _start(settings: TrackingSettings, folder: Path, config: dict[str, Any]) -> wandb.Run:
    def start(mode: Literal["offline"] | None) -> wandb.Run:
        return wandb.init(
            project=settings.wandb_project_name,
            entity=settings.wandb_entity,
            group=settings.wandb_group,
            name=folder.name,
            id=config["run_id"],
            resume="allow" if config["resume"] else None,
            config=config,
            dir=folder,
            mode=mode,
            settings=wandb.Settings(init_timeout=_CONNECT_SECONDS, finish_timeout=_UPLOAD_SECONDS, console="off"),
        )

    try:
        if wandb.setup().settings.mode in ("offline", "dryrun", "disabled") or wandb.login(prompt=False, verify=False):
            return start(None)
        problem = "you are not logged in (run `wandb login`)"
    except wandb.Error as error:
        problem = f"it could not start online ({error})"
        wandb.teardown()  # Or its service keeps the run's id for the attempt that failed.
    try:
        run = start("offline")
    except wandb.Error as error:
        raise UsageError(f"W&B refuses --wandb_project_name, --wandb_entity or --wandb_group: {error}") from error
    sync = shlex.join(["wandb", "sync", str(Path(run.dir).parent)])
    print(f"W&B is logging offline, because {problem}. Nothing is lost; upload it later with: {sync}", file=sys.stderr)
    return run
