"""Writes a trajectory file as a LeRobot dataset, through LeRobot's own library."""

import contextlib
import importlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from manibench.data.lerobot_record import DatasetRecord, shapes_of
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError
from manibench.envs.utils.files import Scratch, remove_abandoned_scratch
from manibench.envs.utils.tensors import flatten, tree_map

_SMALLEST_VIDEO, _SMALLEST_USUAL_VIDEO = 64, 128
"""Pixels on a side. LeRobot's encoder crashes below the first, and below the second it would blur small objects."""


def export_lerobot(file: TrajectoryFile, record: DatasetRecord, folder: Path, video: bool | None = None) -> None:
    """The folder appears whole or not at all."""
    remove_abandoned_scratch(folder)
    if folder.exists():
        raise UsageError(f"{folder} already exists. Choose another --output.")
    episodes = [index for index, episode in enumerate(file.episodes) if episode["elapsed_steps"]]
    if not episodes:
        raise UsageError(f"{file.path} has no steps.")
    features = _features(episode_table(file, episodes[0], record), record, _uses_video(record, video))
    require_lerobot()
    import datasets
    from lerobot.datasets import LeRobotDataset

    datasets.disable_progress_bars()  # It would draw one for each episode.
    name, fps = f"manibench/{record.env_kwargs['env_id'].replace('/', '-')}", record.conditions["control_freq"]
    with _whole_folder(folder) as root, _raising_image_errors():
        dataset = LeRobotDataset.create(name, fps, features, root, record.robot_type)
        for episode in tqdm(episodes, unit=" episodes", disable=None):
            table = episode_table(file, episode, record)
            for row in zip(*table.values(), strict=True):
                dataset.add_frame(dict(zip(table, row, strict=True)) | {"task": record.instruction})
            dataset.save_episode(parallel_encoding=False)
        dataset.finalize()
        record.save(root)


def episode_table(file: TrajectoryFile, episode: int, record: DatasetRecord) -> dict[str, np.ndarray]:
    """An episode under LeRobot's keys, with a row for each step."""
    observations, actions, rewards, success = file.read_all(episode, ["obs", "actions", "rewards", "success"])
    if observations is None or actions is None:
        raise UsageError(f"{file.path} has no observations. Add them with `manibench replay --obs_mode rgb --output`.")
    action = flatten(tree_map(torch.from_numpy, actions))
    found = shapes_of(observations) | {"action": list(action.shape[1:])}
    if found != (expected := record.shapes | {"action": [len(record.action_names)]}):
        path = next(path for path in expected | found if found.get(path) != expected.get(path))
        raise UsageError(
            f"{file.path} has {path} of shape {found.get(path)}, where its task gives {expected.get(path)}. If a "
            "wrapper changed the observations, record them again with `manibench replay --by states --output`."
        )
    columns = {"action": record.action_for_lerobot(action)} | record.columns(tree_map(torch.from_numpy, observations))
    table = {key: rows.numpy() for key, rows in columns.items()}
    for key, path in record.images.items():
        if path.endswith("/depth"):
            table[key] = table[key].astype(np.uint16)  # LeRobot takes that type for millimetres.
    for key, values in (("next.reward", rewards), ("next.success", success)):
        if values is not None and not record.real_arm:
            table[key] = values[:, None]
    steps = file.episodes[episode]["elapsed_steps"]
    if min(map(len, table.values())) < steps:
        raise UsageError(f"Episode {episode} of {file.path} has fewer than the {steps} steps that its .json lists.")
    return {key: rows[:steps] for key, rows in table.items()}


def require_lerobot() -> None:
    try:
        importlib.import_module("lerobot.datasets")
    except ImportError as error:
        raise UsageError(
            f"This needs LeRobot, which needs Python 3.12 or later ({error}). In a checkout: pip install '.[lerobot]'"
        ) from error


def _uses_video(record: DatasetRecord, asked: bool | None) -> bool:
    sides = sorted({side for path in record.images.values() for side in record.shapes[path][:2]})
    if asked is not None and not sides:
        raise UsageError("--storage needs a file that has images.")
    can_encode = all(side >= _SMALLEST_VIDEO and side % 2 == 0 for side in sides)
    if asked and not can_encode:
        raise UsageError(f"A video's width and height must be even, and {_SMALLEST_VIDEO} or more, got {sides}.")
    is_usual = record.real_arm or all(side >= _SMALLEST_USUAL_VIDEO for side in sides)
    return can_encode and is_usual if asked is None else asked


def _features(table: dict[str, np.ndarray], record: DatasetRecord, video: bool) -> dict[str, dict[str, Any]]:
    names = {"action": record.action_names} | {key: list(columns) for key, columns in record.vectors.items()}
    features: dict[str, dict[str, Any]] = {
        key: {"dtype": rows.dtype.name, "shape": rows.shape[1:], "names": names.get(key)} for key, rows in table.items()
    }
    for key, path in record.images.items():
        features[key] |= {
            "dtype": "video" if video else "image",
            "names": ["height", "width", "channels"],
            "info": {"is_depth_map": path.endswith("/depth")},
        }
    return features


@contextlib.contextmanager
def _whole_folder(folder: Path) -> Iterator[Path]:
    """Yield a path that becomes `folder` if the block succeeds.

    LeRobot's temporary files go in the same scratch folder, so a kill leaves none elsewhere.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Scratch(folder.absolute()) as scratch:
        scratch.mkdir()
        usual, tempfile.tempdir = tempfile.tempdir, str(scratch)
        try:
            yield scratch / "dataset"
        finally:
            tempfile.tempdir = usual
        (scratch / "dataset").rename(folder)


@contextlib.contextmanager
def _raising_image_errors() -> Iterator[None]:
    """LeRobot only logs an image that it could not write, as on a full disk, and goes on without that frame."""

    def raise_error(message: logging.LogRecord) -> bool:
        if message.levelno >= logging.ERROR:
            raise OSError(message.getMessage())
        return True

    logger = logging.getLogger("lerobot.datasets.image_writer")
    logger.addFilter(raise_error)
    try:
        yield
    finally:
        logger.removeFilter(raise_error)
