"""Reads trajectories that we or ManiSkill wrote."""

import contextlib
import io
import json
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from manibench.data.trajectories.writer import FORMAT_VERSION
from manibench.envs import UsageError
from manibench.envs.utils.errors import check_int, check_mapping

_NOT_OF_THE_TASK = ("num_envs", "sim_backend", "render_backend", "render_mode", "device", "num_threads")
_ONLY_SEEN = (
    "obs_mode", "reward_mode", "enable_shadow", "shader_dir", "sensor_configs", "human_render_camera_configs",
    "viewer_camera_configs", "parallel_in_single_scene",
)  # fmt: skip


class TrajectoryFile:
    """A context manager. Either file of the pair may be named."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).with_suffix(".h5") if Path(path).suffix == ".json" else Path(path)
        if not self.path.is_file():
            raise UsageError(f"The trajectory {self.path} {'is a folder' if self.path.is_dir() else 'does not exist'}.")
        index = self.path.with_suffix(".json")
        if not index.is_file():
            raise UsageError(f"{index} is missing. It belongs beside {self.path.name}, and says what the task is.")
        try:
            self._describe(check_mapping("its content", json.loads(index.read_bytes())))
        except KeyError as error:
            raise UsageError(f"{index} does not describe a trajectory: it has no {error}.") from error
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"Cannot read {index}: {error}") from error
        with self._reading():
            # Given a name, HDF5 would make any other opening of this file in the process agree with ours on locking.
            self._bytes = io.FileIO(self.path)
            self._close_bytes = weakref.finalize(self, self._bytes.close)
            self._file = h5py.File(self._bytes, "r")
            missing = {f"traj_{episode['episode_id']}" for episode in self.episodes} - self._file.keys()
        if missing:
            self.close()
            raise UsageError(f"{index.name} lists {min(missing)}, which {self.path} does not hold.")

    def read(self, episode: int, key: str, steps: int | slice | None = None) -> Any:
        """An array or nested arrays, such as "actions", of `episodes[episode]`. None if it was not recorded."""
        return self.read_all(episode, [key], steps)[0]

    def read_all(self, episode: int, keys: list[str], steps: int | slice | None = None) -> list[Any]:
        """As `read`, for several keys."""
        with self._reading():
            group = self._open(self._file.id, f"traj_{self.episodes[episode]['episode_id']}".encode())
            names = (key.encode() for key in keys)
            return [
                self._arrays(self._open(group, name), steps) if group.links.exists(name) else None for name in names
            ]

    def close(self) -> None:
        self._file.close()
        self._close_bytes()

    def __enter__(self) -> "TrajectoryFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, content: dict[str, Any]) -> None:
        ours, info = content.get("manibench"), content["env_info"]
        if ours is not None and ours["format_version"] != FORMAT_VERSION:
            raise UsageError(
                f"it has format version {ours['format_version']!r}, and this manibench reads version "
                f"{FORMAT_VERSION}. Upgrade manibench."
            )
        self.by_maniskill = ours is None or ours["sim_backend"].startswith("physx")
        """Whether PhysX simulated it."""
        self.task_version: int | None = None if self.by_maniskill else content["manibench"]["task_version"]
        """That of our task, if a MuJoCo backend simulated it."""
        self.episodes: list[dict[str, Any]] = [check_mapping("an episode", each) for each in content["episodes"]]
        for episode in self.episodes:
            for key in ("episode_id", "elapsed_steps"):
                check_int(key, episode[key], 0)
        given = ours["env_kwargs"] if ours else {"env_id": info["env_id"]} | info["env_kwargs"]
        kwargs = {name: value for name, value in given.items() if value is not None and name not in _NOT_OF_THE_TASK}
        if self.episodes and isinstance(mode := self.episodes[0].get("control_mode"), str):
            kwargs["control_mode"] = mode
        self.env_kwargs: dict[str, Any] = kwargs | {"env_id": str(kwargs["env_id"])}
        """`make(**env_kwargs)` builds the task."""
        self.physical_env_kwargs = {name: value for name, value in self.env_kwargs.items() if name not in _ONLY_SEEN}
        """Only those that decide how it moves."""

    def _open(self, group: Any, name: bytes) -> Any:
        """Through h5py's low-level interface, which builds no Python wrapper for each array."""
        if group.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise ValueError(f"{name.decode()} is a link")
        return h5py.h5o.open(group, name)

    def _arrays(self, node: Any, steps: int | slice | None) -> Any:
        if isinstance(node, h5py.h5g.GroupID):
            return {name.decode(): self._arrays(self._open(node, name), steps) for name in node}
        dtype, storage = node.dtype, node.get_create_plist()
        if dtype.kind not in "biuf" or storage.get_external_count() or storage.get_layout() == h5py.h5d.VIRTUAL:
            raise ValueError(f"{h5py.h5i.get_name(node).decode()} is not numbers stored in the file")
        if steps is None:
            array = np.empty(node.shape, dtype)
            node.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        else:
            array = h5py.Dataset(node)[steps]
        return np.asarray(array, np.int32 if dtype == np.uint16 else None)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except Exception as error:  # h5py reports damage as nearly any kind of error.
            raise UsageError(f"The trajectory {self.path} is truncated, damaged or not one: {error}") from error
