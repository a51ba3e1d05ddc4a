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

from manibench.data.trajectories.parts import HEADER, part_files, read_entries, unfinished_folder
from manibench.data.trajectories.writer import FORMAT_VERSION, join_command, read_header
from manibench.envs import UsageError
from manibench.envs.utils.errors import check_int, check_mapping, say_once

_NOT_OF_THE_TASK = ("num_envs", "sim_backend", "render_backend", "render_mode", "device", "num_threads")
_ONLY_SEEN = (
    "obs_mode", "reward_mode", "enable_shadow", "shader_dir", "sensor_configs", "human_render_camera_configs",
    "viewer_camera_configs", "parallel_in_single_scene",
)  # fmt: skip


class TrajectoryFile:
    """A context manager. Either file of the pair may be named.

    It says so if the recording did not come to its end, and refuses one that a command has yet to finish.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).with_suffix(".h5") if Path(path).suffix in (".json", ".unfinished") else Path(path)
        self._parts: tuple[Path, ...] = ()
        """Each episode's file, if the recording is unfinished."""
        self._opened: Path | None = None
        if self.path.suffix == ".h5" and not self.path.exists() and part_files(unfinished_folder(self.path)):
            self._open_unfinished(unfinished_folder(self.path))
        else:
            self._open_finished()

    def read(self, episode: int, key: str, steps: int | slice | None = None) -> Any:
        """An array or nested arrays, such as "actions", of `episodes[episode]`. None if it was not recorded."""
        return self.read_all(episode, [key], steps)[0]

    def read_all(self, episode: int, keys: list[str], steps: int | slice | None = None) -> list[Any]:
        """As `read`, for several keys."""
        with self._reading():
            if self._parts:
                self._switch_to(self._parts[episode])
            group = self._open(self._file.id, f"traj_{self.episodes[episode]['episode_id']}".encode())
            names = (key.encode() for key in keys)
            return [
                self._arrays(self._open(group, name), steps) if group.links.exists(name) else None for name in names
            ]

    def close(self) -> None:
        if self._opened is not None:
            self._file.close()
            self._close_bytes()
            self._opened = None

    def __enter__(self) -> "TrajectoryFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_finished(self) -> None:
        if not self.path.is_file():
            raise UsageError(f"The trajectory {self.path} {'is a folder' if self.path.is_dir() else 'does not exist'}.")
        index = self.path.with_suffix(".json")
        if not index.is_file():
            raise UsageError(f"{index} is missing. It belongs beside {self.path.name}, and says what the task is.")
        with _understanding(index):
            content = check_mapping("its content", json.loads(index.read_bytes()))
            self._describe(content)
        with self._reading():
            self._switch_to(self.path)
            missing = {f"traj_{episode['episode_id']}" for episode in self.episodes} - self._file.keys()
        if missing:
            self.close()
            raise UsageError(f"{index.name} lists {min(missing)}, which {self.path} does not hold.")
        if (content.get("manibench") or {}).get("cut_short"):
            say_once(f"{self.path} was cut short: its recording stopped early, after {len(self.episodes):,} episodes.")

    def _open_unfinished(self, folder: Path) -> None:
        header = read_header(folder)
        self._parts, entries = zip(*read_entries(folder), strict=True)
        with _understanding(folder / HEADER):
            self._describe(header | {"episodes": entries})
        state = f"{self.path} is unfinished, with {len(entries):,} episodes so far in {folder}."
        if "command" in header["manibench"]:
            raise UsageError(f"{state} Run its command again to finish it, or take those by {join_command(self.path)}.")
        say_once(f"{state} Close the env that records it, or if that has ended, run {join_command(self.path)}.")

    def _switch_to(self, path: Path) -> None:
        if path != self._opened:
            self.close()
            # Given a name, HDF5 would make any other opening of this file in the process agree with ours on locking.
            content = io.FileIO(path)
            self._close_bytes = weakref.finalize(self, content.close)
            self._file, self._opened = h5py.File(content, "r"), path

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


@contextlib.contextmanager
def _understanding(index: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UsageError(f"{index} does not describe a trajectory: it has no {error}.") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"Cannot read {index}: {error}") from error
