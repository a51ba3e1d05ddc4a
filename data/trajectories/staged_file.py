"""A file for HDF5 to write to, which changes on disk only when told to."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PAGE_BYTES = 4096


class StagedFile(io.RawIOBase):
    """HDF5 has no journal, so a crash or a full disk in the middle of its writes can spoil a whole file.

    Here writes wait in memory. `commit` appends the new data first, and changes what was there only once that is safe.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("x+b", buffering=0)
        self._writes: list[tuple[int, bytes]] = []
        self._writes_to_page: defaultdict[int, list[int]] = defaultdict(list)
        """Their places in `_writes`, so that a read need not look through them all."""
        self._position = self._size = self._committed = self.staged_bytes = 0

    def commit(self) -> None:
        image = bytearray(max(0, self._size - self._committed))
        _overlay(image, self._committed, self._writes)
        self._write_at(self._committed, image)
        os.fsync(self._file.fileno())
        # The superblock, at 0, holds the file's size. It goes first, so that nothing points past the end.
        for start, data in sorted(self._writes, key=lambda write: write[0] > 0):
            if start < self._committed:
                self._write_at(start, data[: self._committed - start])
        self._writes_to_page.clear()
        self._writes, self._committed, self.staged_bytes = [], max(self._size, self._committed), 0

    def write(self, data: Any) -> int:
        staged = bytes(data)
        for page in _pages(self._position, len(staged)):
            self._writes_to_page[page].append(len(self._writes))
        self._writes.append((self._position, staged))
        self.staged_bytes += len(staged)
        self._position += len(staged)
        self._size = max(self._size, self._position)
        return len(staged)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self._file.seek(self._position)
        view[:] = self._file.read(len(view)).ljust(len(view), b"\0")
        places = {place for page in _pages(self._position, len(view)) for place in self._writes_to_page.get(page, ())}
        _overlay(view, self._position, (self._writes[place] for place in sorted(places)))
        self._position += len(view)
        return len(view)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def close(self) -> None:
        """What was not committed is dropped."""
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def _write_at(self, offset: int, data: bytes | bytearray) -> None:
        self._file.seek(offset)
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]


def _pages(start: int, size: int) -> range:
    return range(start // _PAGE_BYTES, (start + size) // _PAGE_BYTES + 1)


def _overlay(buffer: bytearray | memoryview, offset: int, writes: Iterable[tuple[int, bytes]]) -> None:
    for start, data in writes:
        low, high = max(start, offset), min(start + len(data), offset + len(buffer))
        if low < high:
            buffer[low - offset : high - offset] = data[low - start : high - start]
