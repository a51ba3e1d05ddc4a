"""A run's folder: claiming it, and reading and rewinding what is in it. docs/formats.md describes the files."""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock

from manibench.baselines.migrations import UNRECORDED, upgrade_description
from manibench.baselines.policies.checkpoints import numbered_checkpoints, read_checkpoint
from manibench.baselines.policies.record import MethodRecord
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.schedule import is_good_enough
from manibench.envs import UsageError
from manibench.envs.utils.errors import DamagedFileError
from manibench.envs.utils.files import atomic_path

RUN_FORMAT_VERSION = 1
"""Of config.json and metrics.jsonl together."""

_RUN_FILES = ("config.json", "metrics.jsonl", "*ckpt*.pt", "events.out.*", "videos/*.mp4", "train_videos/*.mp4")
ABANDONED = "abandoned"
"""The start of the name of a folder, inside a run's, with an earlier attempt that could not be resumed."""


def check_run_name(config: RunConfig) -> None:
    """Raise if `--exp_name` leaves the runs folder, or names a folder that already holds another run."""
    if config.exp_name is None:
        return
    name, root = config.exp_name, Path(config.run_dir)
    if not name.strip() or not name.isprintable() or root.resolve() not in (root / name).resolve().parents:
        raise UsageError(f"--exp_name {name!r} must name a folder inside {root}. To write elsewhere, use --run_dir.")
    starts_again = config.resume == "auto" and damage(root / name) is not None
    if not config.is_resumed and not starts_again and _holds_run(root / name):
        raise UsageError(
            f"{root / name} already holds a run. Continue it with --resume, choose another --exp_name, or move that "
            "folder away."
        )


@contextlib.contextmanager
def claimed_folder(config: RunConfig) -> Iterator[Path]:
    """The run's folder, locked. The operating system holds the lock, so it ends with the process, however that ends."""
    default = f"{config.env_id.replace('/', '-')}__{config.algorithm}_{config.obs_mode}__{config.seed}"
    default += f"__{int(time.time())}"
    for attempt in itertools.count(1):
        folder = Path(config.run_dir) / (config.exp_name or (default if attempt == 1 else f"{default}-{attempt}"))
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
            except filelock.Timeout:
                if config.exp_name is None:
                    continue
                raise UsageError(
                    f"Another process is writing {folder}. Stop it, or choose another --exp_name."
                ) from None
            except OSError as error:
                raise UsageError(
                    f"Cannot create {folder} ({error.strerror}). Check --run_dir and --exp_name."
                ) from error
            check_run_name(config)
            if config.resume == "auto" and _holds_run(folder):
                _abandon(folder)
            if config.exp_name is not None or not _holds_run(folder):
                yield folder
                return


def checkpoint_path(folder: Path, iterations_done: int) -> Path:
    """Checkpoints are numbered as in ManiSkill, by the iteration that they come before."""
    return folder / f"ckpt_{iterations_done + 1}.pt"


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise UsageError(
            f"{folder} is not a run's folder: {'it has no config.json' if folder.exists() else 'it does not exist'}."
        )
    try:
        description = json.loads(path.read_bytes())
        version, _ = description["format_version"], (description["config"]["env_id"], description["sim_backend"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged, or not a run's: {error!r}.") from error
    if version != RUN_FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version!r}, and this manibench reads {RUN_FORMAT_VERSION}. Upgrade manibench."
        )
    return upgrade_description(description, lambda: _inferred_record(folder))


def read_method(folder: Path) -> MethodRecord:
    try:
        return MethodRecord(**read_description(folder)["method_record"])
    except TypeError as error:
        raise UsageError(f"{folder / 'config.json'} is damaged: {error!r}.") from error


def _inferred_record(folder: Path) -> dict[str, Any]:
    """What a run's checkpoint and its metrics tell of its method."""
    record = MethodRecord()
    for path in sorted(folder.glob("*ckpt*.pt")):
        with contextlib.suppress(UsageError):
            record = read_checkpoint(path).method
            break
    had_loss = any("losses/extra" in row for row in read_metrics(folder))
    return asdict(record) | {"loss": UNRECORDED if had_loss else None}


def has_trained(folder: Path) -> bool:
    return any(row["step"] for row in read_metrics(folder))


def read_score(folder: Path, step: int) -> dict[str, Any] | None:
    """protocol.json, if it is whole and is of the policy at this step."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        score = json.loads((folder / "protocol.json").read_bytes())
        if score["step"] == step and score["episodes"]:
            return score
    return None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, but for a last one that was cut off."""
    path = folder / "metrics.jsonl"
    *lines, last = (path.read_bytes() if path.exists() else b"").split(b"\n")
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
        with contextlib.suppress(ValueError):
            rows.append(json.loads(last))
        if not all(isinstance(row["step"], int) and row["wall_time"] >= 0 for row in rows):
            raise ValueError("a step or a time is not one")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged: {error!r}.") from error
    return rows


def is_finished(folder: Path) -> bool:
    """Whether the final policy has been evaluated."""
    if not (rows := read_metrics(folder)):
        return False
    config = read_description(folder)["config"]
    last = rows[-1]
    stopped = is_good_enough({"success_once": last.get("eval/success_once", -1.0)}, config["stop_at_success"])
    return "eval/episodes" in last and (stopped or last["step"] >= config["num_iterations"] * config["batch_size"])


def damage(folder: Path) -> str | None:
    """Why no command could ever carry on the run in this folder, if that is so."""
    if not (folder / "config.json").exists():
        return f"{folder} has no config.json."
    try:
        saves = read_description(folder)["config"].get("save_model", True)
        has_begun = has_trained(folder)
    except DamagedFileError as error:
        return str(error)
    checkpoints = numbered_checkpoints(folder)
    if is_finished(folder) or (saves and not has_begun and not checkpoints):
        return None
    for path in reversed(checkpoints):
        with contextlib.suppress(DamagedFileError):
            read_checkpoint(path)
            return None
    return f"{folder} has no whole ckpt_N.pt."


def rewind(folder: Path, config: RunConfig, step: int) -> list[dict[str, Any]]:
    """Drop what was written after `step`, which the run is about to write again. Returns the metrics that stay."""
    rows = [row for row in read_metrics(folder) if row["step"] <= step]
    with atomic_path(folder / "metrics.jsonl") as scratch:
        scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    rollouts, every = step // config.batch_size, config.save_train_video_freq or 1
    for name, kept in (
        ("videos", sum("eval/episodes" in row for row in rows)),
        ("train_videos", -(-rollouts // every)),
    ):
        for video in (folder / name).glob("*.mp4"):
            if video.stem.isdecimal() and int(video.stem) >= kept:
                video.unlink()
    for scratch in itertools.chain(folder.glob(".*.tmp"), folder.glob("*videos/.*.tmp")):
        scratch.unlink()
    return rows


def _abandon(folder: Path) -> None:
    """Move the run's files aside, so that it can start again."""
    cause = damage(folder)
    aside = next(path for number in itertools.count(1) if not (path := folder / f"{ABANDONED}-{number}").exists())
    files = [path for path in folder.iterdir() if not path.name.startswith((ABANDONED, ".lock"))]
    aside.mkdir()
    for path in sorted(files, key=lambda path: path.name != "config.json"):  # Without it, the rest is not resumed.
        path.rename(aside / path.name)
    print(f"{cause} So --resume auto starts the run again. What it had is now in {aside}.", file=sys.stderr)


def _holds_run(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _RUN_FILES)
