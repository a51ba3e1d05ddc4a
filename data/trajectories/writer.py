"""Writes finished episodes."""

import contextlib
import importlib.metadata
import io
import itertools
import json
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import h5py
import numpy as np

from manibench.data.trajectories.conditions import differences
from manibench.data.trajectories.parts import (
    ENTRIES,
    HEADER,
    join_parts,
    part_files,
    part_name,
    read_entries,
    unfinished_folder,
)
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.utils.files import Scratch, remove_abandoned_scratch, uninterrupted

FORMAT_VERSION = 1
_PART_BYTES = 32 << 20
_LOCK, _SCRATCH = ".lock", ".tmp"


def check_new_trajectory(path: Path) -> None:
    """Raise if the name is taken. An unfinished recording of that name is for `TrajectoryWriter` to judge."""
    if path.suffix != ".h5":
        raise UsageError(f"A trajectory file's name must end in .h5, got {path}.")
    remove_abandoned_scratch(folder := unfinished_folder(path))
    if not (folder / HEADER).exists():
        _check_absent(path)
        if any(each.name not in (_LOCK, _SCRATCH) for each in folder.glob("*")):
            raise UsageError(f"{folder} is in the way, as it has no {HEADER}. Choose another name, or move it away.")


def is_taken(path: Path) -> bool:
    return any(each.exists() for each in (path, path.with_suffix(".json"), unfinished_folder(path)))


def free_trajectory_path(folder: Path, stem: str) -> Path:
    path, numbers = folder / f"{stem}.h5", itertools.count(1)
    while is_taken(path):
        remove_abandoned_scratch(unfinished_folder(path))
        path = folder / f"{stem}_{next(numbers)}.h5"
    return path


def join_command(path: Path) -> str:
    return f"`{shlex.join(['manibench', 'join', str(path)])}`"


def describe_recording(env: BatchedEnv, command: Mapping[str, Any] | None = None, **source: Any) -> dict[str, Any]:
    """All of NAME.json but the episodes. `command` has what else decides them, if a command can finish the job.

    ManiSkill passes `env_info` to `gym.make`, so that holds only what it accepts.
    """
    kwargs = dict(env.env_kwargs) if env.sim_backend.startswith("physx") else for_maniskill(env.env_kwargs)
    env_id = kwargs.pop("env_id")
    ours = {
        "format_version": FORMAT_VERSION,
        "version": importlib.metadata.version("manibench"),
        "sim_backend": env.sim_backend,
        "task_version": env.task_version,
        "env_kwargs": env.env_kwargs,
    }
    return {
        "env_info": {"env_id": env_id, "env_kwargs": kwargs, "max_episode_steps": env.max_episode_steps},
        "commit_info": None,
        "manibench": ours if command is None else ours | {"command": command},
        **{key: text for key, text in source.items() if text is not None},
    }


class TrajectoryWriter:
    """Committed episodes go to parts in `NAME.unfinished/`, and `finish` joins them into `NAME.h5` and `NAME.json`.

    If that folder is there, and has the same `header`, the writer carries on after its episodes. As a context manager
    it finishes unless there is an exception.
    """

    def __init__(self, path: Path, header: Mapping[str, Any]) -> None:
        check_new_trajectory(path)
        self.path, self._folder = path, unfinished_folder(path.absolute())
        self._header = json.loads(json.dumps(header))
        self._entries: list[str] = []
        self._committed = 0
        self._part: tuple[io.BytesIO, h5py.File] | None = None
        self._lock = filelock.FileLock(self._folder / _LOCK, blocking=False, thread_local=False)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process, or an env that is not closed, is recording {path}.") from None
        except OSError as error:
            raise UsageError(f"Cannot create {path}: {error.strerror}.") from error
        try:
            self._begin()
        except BaseException:
            self._leave()
            raise

    @property
    def count(self) -> int:
        return len(self._entries)

    def last_entry(self) -> dict[str, Any] | None:
        return json.loads(self._entries[-1]) if self._entries else None

    def add(self, arrays: Mapping[str, Any], entry: Mapping[str, Any]) -> None:
        """One episode: nested arrays for the .h5, and its entry in the .json."""
        with uninterrupted():
            if self._part is None:
                content = io.BytesIO()
                self._part = content, h5py.File(content, "w", track_order=True)
            content, file = self._part
            _store(file, f"traj_{self.count}", arrays)
            self._entries.append(json.dumps({"episode_id": self.count, **entry}))
        if content.getbuffer().nbytes > _PART_BYTES:
            self.commit()

    def commit(self) -> None:
        """Put the added episodes on disk. If that fails they stay in memory, for the next call."""
        if self._part is None:
            return
        content, file = self._part
        with uninterrupted():
            file.pop(ENTRIES, None)
            file[ENTRIES] = np.frombuffer(f"[{','.join(self._entries[self._committed :])}]".encode(), np.uint8)
            file.flush()
            self._write(part_name(self._committed), content.getvalue())
            file.close()
            self._part, self._committed = None, self.count

    def finish(self, cut_short: bool = False) -> None:
        """With `cut_short`, the .json says that the recording did not come to its end, and so will our readers."""
        try:
            self.commit()
            join_parts(self._folder, self._folder.with_suffix(".h5"), self._index(cut_short))
            self._remove_folder()
        finally:
            self._leave()

    def __enter__(self) -> "TrajectoryWriter":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        try:
            if failure is None:
                self.finish()
        finally:
            self._leave()
            if self._committed and self._folder.exists():
                print(
                    f"{self._committed:,} episodes are kept in {self._folder}. The same command carries on from them, "
                    f"and {join_command(self.path)} takes them as they are.",
                    file=sys.stderr,
                )

    def _begin(self) -> None:
        if not part_files(self._folder):
            _check_absent(self.path)
            self._write(HEADER, json.dumps(self._header, indent=2).encode())
            return
        began = read_header(self._folder)
        if changed := list(differences(_settings(began), _settings(self._header))):
            raise UsageError(
                f"{self._folder} holds an unfinished recording with {'; '.join(changed)}. Choose another name, finish "
                f"it with its own command, or keep its episodes with {join_command(self.path)}."
            )
        self._header = began
        self._entries = [json.dumps(entry) for _, entry in read_entries(self._folder)]
        self._committed = self.count
        index = self.path.with_suffix(".json")
        if index.is_file() and index.read_text("utf-8", "replace") in (self._index(False), self._index(True)):
            self.path.unlink(missing_ok=True)  # The parts were joined, but not yet removed.
            index.unlink()
        _check_absent(self.path)

    def _write(self, name: str, content: bytes) -> None:
        """As `atomic_path` would, but without listing a folder that may hold many parts."""
        scratch = self._folder / _SCRATCH
        try:
            with scratch.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(self._folder / name)
        except OSError as error:
            scratch.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def _index(self, cut_short: bool) -> str:
        """The text of NAME.json, with a line for each episode."""
        header = self._header | {"manibench": self._header["manibench"] | {"cut_short": True}}
        head = json.dumps(header if cut_short else self._header, indent=2).removesuffix("\n}")
        lines = ",".join(f"\n    {entry}" for entry in self._entries)
        return f'{head},\n  "episodes": [{lines}\n  ]\n}}\n'

    def _remove_folder(self) -> None:
        """It loses its name first, so that a kill cannot leave only some of its parts."""
        with Scratch(self._folder) as scratch:
            if sys.platform == "win32":  # It cannot rename a folder that has an open file.
                self._lock.release()
            self._folder.rename(scratch)
            self._lock.release()

    def _leave(self) -> None:
        """Stop writing. The folder stays if it has any episodes."""
        if self._part is not None:
            self._part[1].close()
            self._part = None
        if self._lock.is_locked and not part_files(self._folder):
            with contextlib.suppress(OSError):
                self._remove_folder()
        self._lock.release()


def read_header(folder: Path) -> dict[str, Any]:
    try:
        header = json.loads((folder / HEADER).read_bytes())
        version = header["manibench"]["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / HEADER} is missing or damaged: {error!r}.") from error
    if version != FORMAT_VERSION:
        raise UsageError(f"{folder} has format version {version!r}, and this manibench reads {FORMAT_VERSION}.")
    return header


def _settings(header: Mapping[str, Any]) -> dict[str, Any]:
    """What two halves of one recording must have in common."""
    ours = header["manibench"]
    simulator = {name: ours[name] for name in ("sim_backend", "task_version")}
    return ours["env_kwargs"] | simulator | ours.get("command", {})


def _check_absent(path: Path) -> None:
    for file in (path, path.with_suffix(".json")):
        if file.exists():
            raise UsageError(f"{file} already exists. Choose another name, or move it away.")


def _store(parent: h5py.Group, name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        group = parent.create_group(name, track_order=True)
        for key, item in value.items():
            _store(group, key, item)
    elif np.ndim(value) >= 4 and np.size(value):  # Images, in a chunk for each step so that one can be read alone.
        parent.create_dataset(name, data=value, chunks=(1, *value.shape[1:]), compression="gzip", compression_opts=1)
    else:
        parent.create_dataset(name, data=value)
