"""Weights & Biases, offline whenever it cannot be online."""

import shlex
import sys
from pathlib import Path
from typing import Any, Literal

import wandb

from manibench.baselines.algorithms.ppo.config import Config
from manibench.envs.utils.errors import UsageError

_CONNECT_SECONDS, _UPLOAD_SECONDS = 15, 300


class WandbLog:
    """A context manager around one W&B run, whose files stay in the run's folder."""

    def __init__(self, config: Config, folder: Path, description: dict[str, Any]) -> None:
        def start(mode: Literal["offline"] | None) -> wandb.Run:
            return wandb.init(
                project=config.wandb_project_name,
                entity=config.wandb_entity,
                group=config.wandb_group,
                name=folder.name,
                id=description["run_id"],
                resume="allow" if config.resume and mode is None and wandb.setup().settings.mode == "online" else None,
                config=description["config"] | {key: value for key, value in description.items() if key != "config"},
                dir=folder,
                mode=mode,
                settings=wandb.Settings(init_timeout=_CONNECT_SECONDS, finish_timeout=_UPLOAD_SECONDS, console="off"),
            )

        try:
            if wandb.setup().settings.mode in ("offline", "dryrun", "disabled") or wandb.login(
                prompt=False, verify=False
            ):
                self._run = start(None)
                return
            problem = "you are not logged in (run `wandb login`)"
        except wandb.Error as error:
            problem = f"it could not start online ({error})"
            wandb.teardown()  # Or its service keeps the run's id for the attempt that failed.
        try:
            self._run = start("offline")
        except wandb.Error as error:
            raise UsageError(f"W&B refuses --wandb_project_name, --wandb_entity or --wandb_group: {error}") from error
        sync = shlex.join(["wandb", "sync", str(Path(self._run.dir).parent)])
        print(
            f"W&B is logging offline, because {problem}. Nothing is lost; upload it later with: {sync}", file=sys.stderr
        )

    def log(self, step: int, metrics: dict[str, float], video: Path | None) -> None:
        media = {} if video is None else {"eval/video": wandb.Video(video, format="mp4")}
        self._run.log({**metrics, **media}, step=step)

    def __enter__(self) -> "WandbLog":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._run.finish(exit_code=int(error_type is not None))
