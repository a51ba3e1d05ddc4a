"""An unfinished trajectory: a folder of small HDF5 files, each written whole and never changed.

HDF5 has no journal, so a kill or a full disk can spoil a file that grows. `NAME.h5` is therefore made from the parts
only when the recording ends.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from manibench.envs import UsageError
from manibench.envs.utils.files import atomic_path, uninterrupted, write_text

HEADER, ENTRIES = "header.json", "entries"
"""The folder's file that has all of NAME.json but the episodes, and a part's array that has their entries."""


def unfinished_folder(path: Path) -> Path:
    return path.with_suffix(".unfinished")


def part_files(folder: Path) -> list[Path]:
    """In order. Each is named by the number of its first episode."""
    return sorted(folder.glob("[0-9]*.h5"))


def part_name(first_episode: int) -> str:
    return f"{first_episode:010d}.h5"


def read_entries(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each episode's part, and its entry for NAME.json."""
    count = 0
    for part in part_files(folder):
        if part.name != part_name(count):
            raise UsageError(f"{folder / part_name(count)} is missing. Delete the later parts to keep those before it.")
        try:
            with part.open("rb") as content, h5py.File(content, "r") as file:
                entries = json.loads(file[ENTRIES][()].tobytes())
        except (OSError, KeyError, ValueError) as error:
            raise UsageError(f"{part} is damaged ({error}). Delete it and the later parts to keep the rest.") from error
        count += len(entries)
        yield from ((part, entry) for entry in entries)


def join_parts(folder: Path, path: Path, index: str) -> None:
    """Write the .h5 file `path` and, with the text `index`, its .json. The .h5 gets its name last."""
    with atomic_path(path) as scratch:
        with _QuietFile(scratch, "w+") as output:
            with uninterrupted():  # h5py calls back into Python, and cannot pass an exception on from there.
                whole = h5py.File(output, "w", track_order=True)
            try:
                for part in part_files(folder):
                    _copy_episodes(part, whole, output)
            finally:
                with uninterrupted():
                    whole.close()
            output.raise_failure()
        write_text(path.with_suffix(".json"), index)


def _copy_episodes(part: Path, whole: h5py.File, output: "_QuietFile") -> None:
    with uninterrupted(), part.open("rb") as content, h5py.File(content, "r") as file:
        for name in file:
            if name != ENTRIES:
                file.copy(name, whole)
                output.raise_failure()


class _QuietFile(io.FileIO):
    """HDF5 can crash the process when a write fails, so the failure is kept from it until `raise_failure`."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data)
        try:
            while left and self._failure is None:
                left = left[super().write(left) :]
        except OSError as error:
            self._failure = error.with_traceback(None)  # The traceback would outlive HDF5's buffer.
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return 0

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure
