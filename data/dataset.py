"""Trajectory files as a torch `Dataset`."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from manibench.data.packed import PackedArrays
from manibench.data.trajectories.conditions import control_freq, differences
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.tensors import leaves, tree_map

_KEYS = {
    "action": "actions",
    "reward": "rewards",
    **{key: key for key in ("terminated", "truncated", "success", "fail")},
}
_IMAGE_VALUES = 1024
"""An observation with an array of this many numbers counts as images."""


class TrajectoryDataset(Dataset):
    """One item for each step of each episode, as a dict of tensors.

    An item has `obs` (before the action), `action`, `terminated` and `truncated`; `reward`, `success` and `fail` where
    they were recorded; and the numbers of its `episode` in the dataset and of its `step` in that episode.

    The files need not fit in memory. Images are read as they are asked for, and all else is first copied to a
    temporary file in the cache folder. It works in a `DataLoader`'s workers.

    Args:
        paths: one .h5 file, or several with the same task, observations, cameras, control mode and control rate.
        success_only: leave out the episodes whose last step was not a success.
        obs_horizon: `obs` becomes this many observations, ending with the present one. Before an episode's start the
            first is repeated, and `obs_is_pad` is true.
        action_horizon: `action` becomes this many actions, starting with the present one. Past an episode's end the
            last is repeated, and `action_is_pad` is true.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        success_only: bool = False,
        *,
        obs_horizon: int | None = None,
        action_horizon: int | None = None,
    ) -> None:
        self._paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not self._paths:
            raise UsageError("A dataset needs at least one trajectory file.")
        self._offsets: dict[str, range] = {}
        """For each key that is a window, its steps from the present one."""
        if obs_horizon is not None:
            self._offsets["obs"] = range(1 - check_int("obs_horizon", obs_horizon, 1, 10_000), 1)
        if action_horizon is not None:
            self._offsets["action"] = range(check_int("action_horizon", action_horizon, 1, 10_000))
        episodes = []
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(TrajectoryFile(path)) for path in self._paths]
            self.env_kwargs = files[0].env_kwargs
            """`make(**env_kwargs)` builds the task."""
            for number, file in enumerate(files):
                if changed := list(differences(_meaning(file.env_kwargs), _meaning(self.env_kwargs))):
                    raise UsageError(f"{file.path} cannot join {self._paths[0]}: it has {'; '.join(changed)}.")
                episodes += [
                    (number, index, episode["elapsed_steps"])
                    for index, episode in enumerate(file.episodes)
                    if episode["elapsed_steps"] and (episode.get("success") or not success_only)
                ]
            self._episodes = np.array(episodes, np.int64).reshape(-1, 3)
            """Each one's file, its place in that file, and its length."""
            self._starts = np.concatenate([[0], self._episodes[:, 2].cumsum()])
            self._packed = PackedArrays(self._small_arrays(files))
        self._opened: tuple[int, list[TrajectoryFile]] | None = None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        # It runs for every sample, so it keeps to Python's integers, which are quicker than NumPy's.
        index = range(len(self))[index]
        episode = int(self._starts.searchsorted(index, side="right")) - 1
        first, end = self._starts[episode : episode + 2].tolist()
        while self._packed.arrays is None:
            self._packed = PackedArrays(self._small_arrays(self._files()))
        item = {"episode": _tensor(episode), "step": _tensor(index - first)}
        rows: dict[str, Any] = {}
        for key, offsets in self._offsets.items():
            window = range(index + offsets.start, index + offsets.stop)
            rows[key] = [first if row < first else end - 1 if row >= end else row for row in window]
            item[f"{key}_is_pad"] = _tensor([not first <= row < end for row in window])
        for key, arrays in self._packed.arrays.items():
            item[key] = _take(arrays, rows.get(key, index))
        if "obs" not in item:
            item["obs"] = self._read_observations(episode, np.asarray(rows.get("obs", index)) - first)
        return item

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _files(self) -> list[TrajectoryFile]:
        if self._opened is None or self._opened[0] != os.getpid():  # HDF5's handles do not survive a fork.
            self._opened = os.getpid(), [TrajectoryFile(path) for path in self._paths]
        return self._opened[1]

    def _read_observations(self, episode: int, steps: np.ndarray) -> Any:
        number, position, _ = self._episodes[episode].tolist()
        span = self._files()[number].read(position, "obs", slice(steps.min(), steps.max() + 1))
        return _take(span, steps - steps.min())

    def _small_arrays(self, files: list[TrajectoryFile]) -> Iterator[dict[str, Any]]:
        """Of each episode, a row for each step of all but observations that hold images."""
        keys = None
        for number, position, length in self._episodes.tolist():
            file = files[number]
            if keys is None:
                keys = self._keys_in_every_file(files)
            arrays = dict(zip(keys, file.read_all(position, list(keys.values())), strict=True))
            if any(array is None or len(array) < length for array in leaves(arrays)):
                name = f"traj_{file.episodes[position]['episode_id']} of {file.path}"
                raise UsageError(f"{name} should have {length} steps of each of {', '.join(keys.values())}.")
            yield tree_map(lambda array, length=length: array[:length], arrays)

    def _keys_in_every_file(self, files: list[TrajectoryFile]) -> dict[str, str]:
        keys = {"obs": "obs", **_KEYS}
        for number in np.unique(self._episodes[:, 0]).tolist():
            position = int(self._episodes[self._episodes[:, 0] == number][0, 1])
            samples = {name: files[number].read(position, key, 0) for name, key in keys.items()}
            for name, sample in samples.items():
                if sample is None or any(np.size(array) >= _IMAGE_VALUES for array in leaves(sample)):
                    del keys[name]
        return keys


def _meaning(env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """What decides the meaning of an item's observation and action."""
    meaning = {name: env_kwargs.get(name) for name in ("env_id", "obs_mode", "control_mode")}
    if meaning["obs_mode"] not in (None, "state", "state_dict", "none"):
        meaning["sensor_configs"] = env_kwargs.get("sensor_configs", {})
    return meaning | {"control_freq": control_freq(env_kwargs)}


def _take(arrays: Any, rows: Any) -> Any:
    """Copies of these rows, as tensors, of an array or of nested dicts of arrays."""
    if isinstance(arrays, dict):
        return {key: _take(each, rows) for key, each in arrays.items()}
    return _tensor(arrays.take(rows, axis=0))


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values))
