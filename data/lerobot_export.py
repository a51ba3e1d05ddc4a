"""Writes a trajectory file as a LeRobot dataset, through LeRobot's own library."""

import inspect
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError, make
from manibench.envs.tasks import TASKS
from manibench.envs.utils.tensors import flatten, leaves, tree_map


def export_lerobot(source: Path, folder: Path) -> int:
    """Returns the number of episodes. The folder appears whole or not at all."""
    if folder.exists():
        raise UsageError(f"{folder} already exists. Choose another --output.")
    with TrajectoryFile(source) as file:
        episodes = [index for index, episode in enumerate(file.episodes) if episode["elapsed_steps"]]
        if not episodes:
            raise UsageError(f"{file.path} has no steps.")
        with make(**file.physical_env_kwargs, obs_mode="state_dict", device="cpu") as env:
            fps, robots, layout = env.control_freq, env.env_kwargs["robot_uids"], env.get_obs()
        features = {key: _feature(rows) for key, rows in columns(file, episodes[0], layout).items()}
        dataset_class = _dataset_class()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            root, env_id = Path(scratch, "dataset"), file.env_kwargs["env_id"]
            robot = robots if isinstance(robots, str) else "+".join(robots)
            dataset = dataset_class.create(f"manibench/{env_id.replace('/', '-')}", fps, features, root, robot)
            for episode in tqdm(episodes, unit=" episodes", disable=None):
                table = columns(file, episode, layout)
                for row in zip(*table.values(), strict=True):
                    dataset.add_frame(dict(zip(table, row, strict=True)) | {"task": _instruction(env_id)})
                dataset.save_episode(parallel_encoding=False)
            dataset.finalize()
            root.rename(folder)
    return len(episodes)


def columns(file: TrajectoryFile, episode: int, layout: dict[str, Any]) -> dict[str, np.ndarray]:
    """An episode under LeRobot's keys, with a row for each step. `layout` is a `state_dict` observation of the task."""
    observations, actions, rewards, success = file.read_all(episode, ["obs", "actions", "rewards", "success"])
    if observations is None or not list(leaves(observations)):
        raise UsageError(f"{file.path} has no observations. Add them with `manibench replay --obs_mode rgb --output`.")
    table = {"action": _side_by_side(actions, actions)}
    if isinstance(observations, dict):
        for camera, images in observations.get("sensor_data", {}).items():
            if others := sorted(images.keys() - {"rgb"}):
                raise UsageError(
                    f"{file.path} has {', '.join(others)} images, and only colour is exported. Convert it with "
                    "`manibench replay --obs_mode rgb --output`."
                )
            table[f"observation.images.{camera}"] = images["rgb"]
        if "agent" not in observations or "pointcloud" in observations:
            raise UsageError(f"Convert {file.path} first, with `manibench replay --obs_mode rgb --output`, or state.")
        table["observation.state"] = _side_by_side(observations["agent"], layout["agent"])
        rest = observations.get("extra", {})
        rest = _side_by_side(rest, layout["extra"]) if rest else None
    else:
        table["observation.state"], rest = np.split(observations, [flatten(layout["agent"]).shape[1]], axis=1)
    if rest is not None:
        table["observation.environment_state"] = rest
    for key, values in (("next.reward", rewards), ("next.success", success)):
        if values is not None:
            table[key] = values[:, None]
    return {key: rows[: file.episodes[episode]["elapsed_steps"]] for key, rows in table.items()}


def _side_by_side(arrays: Any, order: Any) -> np.ndarray:
    """float32 [steps, size], in the order of the env's keys, whatever the file's."""

    def ordered(tree: Any, like: Any) -> Any:
        return {key: ordered(tree[key], like[key]) for key in like if key in tree} if isinstance(tree, dict) else tree

    return flatten(tree_map(torch.from_numpy, {"all": ordered(arrays, order)})).float().numpy()


def _feature(rows: np.ndarray) -> dict[str, Any]:
    if rows.ndim == 4:
        return {"dtype": "video", "shape": rows.shape[1:], "names": ["height", "width", "channels"]}
    return {"dtype": rows.dtype.name, "shape": rows.shape[1:], "names": None}


def _instruction(env_id: str) -> str:
    """The first line of the task's description, or else its id."""
    return ((env_id in TASKS and inspect.getdoc(TASKS[env_id])) or env_id).partition("\n")[0]


def _dataset_class() -> Any:
    try:
        from lerobot.datasets.lerobot_dataset import LeRobotDataset
    except ImportError as error:
        raise UsageError(
            f"This needs LeRobot, which needs Python 3.12 or later ({error}). In a checkout: pip install '.[lerobot]'"
        ) from error
    return LeRobotDataset
