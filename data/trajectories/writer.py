"""Writes finished episodes."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from manibench.data.trajectories.index_file import IndexFile
from manibench.data.trajectories.staged_file import StagedFile
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.utils.files import uninterrupted

FORMAT_VERSION = 1
_MOST_STAGED_BYTES = 32 << 20


def check_new_trajectory(path: Path) -> None:
    if path.suffix != ".h5":
        raise UsageError(f"A trajectory file's name must end in .h5, got {path}.")
    for file in (path, path.with_suffix(".json")):
        if file.exists():
            raise UsageError(f"{file} already exists. Choose another name, or move it away.")


def free_trajectory_path(folder: Path, stem: str) -> Path:
    names = (f"{stem}_{number}" if number else stem for number in range(10**6))
    return next(
        folder / f"{n}.h5" for n in names if not any((folder / f"{n}{end}").exists() for end in (".h5", ".json"))
    )


class TrajectoryWriter:
    """At every moment, the files on disk open and hold all the episodes that were committed."""

    def __init__(self, path: Path, env: BatchedEnv, **description: str | None) -> None:
        check_new_trajectory(path)
        self.path, self.count = path, 0
        header = _header(env) | {key: text for key, text in description.items() if text is not None}
        self._unlisted: list[str] = []
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._staged = StagedFile(path)
        except OSError as error:
            raise UsageError(f"Cannot create {path}: {error.strerror}.") from error
        # Without `track_order`, HDF5 writes all the episodes' names again at each flush.
        self._file = h5py.File(self._staged, "w", track_order=True)
        with self._writing():
            self._file.flush()
            self._staged.commit()
            self._index = IndexFile(path.with_suffix(".json"), json.dumps(header, indent=2))

    def add(self, arrays: Mapping[str, Any], entry: Mapping[str, Any]) -> None:
        """One episode: nested arrays for the .h5, and its entry in the .json."""
        with uninterrupted():  # h5py calls back into Python, and cannot pass an exception on from there.
            _store(self._file, f"traj_{self.count}", arrays)
            self._unlisted.append(json.dumps({"episode_id": self.count, **entry}))
            self.count += 1
        if self._staged.staged_bytes > _MOST_STAGED_BYTES:
            self.commit()

    def commit(self) -> None:
        if missing := self.count - len(self._index):
            with self._writing():
                self._file.flush()
                self._staged.commit()
                self._index.extend(self._unlisted[-missing:])
                self._unlisted.clear()

    def close(self) -> None:
        if not self._staged.closed:
            with self._writing(), self._staged, self._file:
                self.commit()
                self._index.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with uninterrupted():
            try:
                yield
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self.path)) from error


def _store(parent: h5py.Group, name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        group = parent.create_group(name, track_order=True)
        for key, item in value.items():
            _store(group, key, item)
    elif np.ndim(value) >= 4 and np.size(value):  # Images, in a chunk for each step so that one can be read alone.
        parent.create_dataset(name, data=value, chunks=(1, *value.shape[1:]), compression="gzip", compression_opts=1)
    else:
        parent.create_dataset(name, data=value)


def _header(env: BatchedEnv) -> dict[str, Any]:
    """ManiSkill passes `env_info` to `gym.make`, so that holds only what it accepts."""
    kwargs = dict(env.env_kwargs) if env.sim_backend.startswith("physx") else for_maniskill(env.env_kwargs)
    env_id = kwargs.pop("env_id")
    return {
        "env_info": {"env_id": env_id, "env_kwargs": kwargs, "max_episode_steps": env.max_episode_steps},
        "commit_info": None,
        "manibench": {
            "format_version": FORMAT_VERSION,
            "version": importlib.metadata.version("manibench"),
            "sim_backend": env.sim_backend,
            "task_version": env.task_version,
            "env_kwargs": env.env_kwargs,
        },
    }
