"""Trajectory files as a torch `Dataset`."""

import bisect
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError
from manibench.envs.utils.tensors import leaves, tree_map

_KEYS = {
    "action": "actions",
    "reward": "rewards",
    **{key: key for key in ("terminated", "truncated", "success", "fail")},
}
_CACHED_EPISODES = 10_000


class TrajectoryDataset(Dataset):
    """One item for each step of each episode, as a dict of tensors.

    An item has `obs` (before the action), `action`, `terminated` and `truncated`, and `reward`, `success` and `fail`
    where they were recorded. Images are read as they are asked for, so the files need not fit in memory. It works in a
    `DataLoader`'s workers.

    Args:
        paths: one .h5 file, or several with the same task, observations and control mode.
        success_only: leave out the episodes whose last step was not a success.
    """

    def __init__(
        self, paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], success_only: bool = False
    ) -> None:
        self._paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not self._paths:
            raise UsageError("A dataset needs at least one trajectory file.")
        self._episodes: list[tuple[int, int]] = []
        lengths = []
        for number, path in enumerate(self._paths):
            with TrajectoryFile(path) as file:
                if number == 0:
                    self.env_kwargs = file.env_kwargs
                    """`make(**env_kwargs)` builds the task."""
                for name in ("env_id", "obs_mode", "control_mode"):
                    if (value := file.env_kwargs.get(name)) != self.env_kwargs.get(name):
                        raise UsageError(f"{path} has {name} {value!r}, unlike {self._paths[0]}.")
                kept = [i for i, episode in enumerate(file.episodes) if episode.get("success") or not success_only]
                self._episodes += [(number, index) for index in kept]
                lengths += [file.episodes[index]["elapsed_steps"] for index in kept]
        self._starts = list(itertools.accumulate(lengths, initial=0))
        self._opened: tuple[int, list[TrajectoryFile], Any] | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        episode = bisect.bisect_right(self._starts, index) - 1
        if self._opened is None or self._opened[0] != os.getpid():  # HDF5's handles do not survive a fork.
            files = [TrajectoryFile(path) for path in self._paths]
            cached = functools.lru_cache(_CACHED_EPISODES)(functools.partial(_small_arrays, files))
            self._opened = os.getpid(), files, cached
        (_, files, cached), (number, position), step = (
            self._opened,
            self._episodes[episode],
            index - self._starts[episode],
        )
        item = tree_map(lambda array: array[step], cached(number, position))
        if "obs" not in item:
            item = {"obs": files[number].read(position, "obs", step)} | item
        return tree_map(lambda array: torch.from_numpy(np.array(array)), item)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}


def _small_arrays(files: list[TrajectoryFile], number: int, episode: int) -> dict[str, Any]:
    """All of an episode but observations that hold images."""
    file = files[number]
    small = all(np.size(array) < 1024 for array in leaves(file.read(episode, "obs", 0)))
    arrays = {name: file.read(episode, key) for name, key in ({"obs": "obs"} if small else {}).items() | _KEYS.items()}
    return {name: value for name, value in sorted(arrays.items()) if value is not None}
