"""A trajectory's .json, which grows by an episode at a time and is whole at every moment."""

from pathlib import Path

from manibench.envs.utils.files import atomic_path

_PAGE = 4096
"""A kill cannot split a write that lies within one page."""
_TAIL = b"\n  ]\n}\n"


class IndexFile:
    """The list of episodes ends in blanks, which new entries overwrite. When they run out, the file is replaced by
    one twice as long, so the bytes written stay in proportion to the episodes.
    """

    def __init__(self, path: Path, header: str) -> None:
        """`header` is an indented JSON object, which gains the key `episodes`."""
        self._path = path
        self._head = f'{header[:-2]},\n  "episodes": ['.encode()
        self._entries: list[bytes] = []
        self._blanks = range(0)
        """The offsets in the file that are free."""
        self._rewrite(self._entries, with_room=True)

    def __len__(self) -> int:
        return len(self._entries)

    def extend(self, entries: list[str]) -> None:
        """Each entry is a JSON object."""
        new = [f"{',' if len(self) + i else ''}\n    {entry}".encode() for i, entry in enumerate(entries)]
        with self._path.open("r+b", buffering=0) as file:
            while new and (offset := self._place_for(len(new[0]))) is not None:
                file.seek(offset)
                file.write(new[0])
                self._blanks = range(offset + len(new[0]), self._blanks.stop)
                self._entries.append(new.pop(0))
        if new:
            self._rewrite(self._entries + new, with_room=True)

    def close(self) -> None:
        """Take the blanks out."""
        self._rewrite(self._entries, with_room=False)

    def _place_for(self, size: int) -> int | None:
        offset = self._blanks.start
        if offset % _PAGE + size > _PAGE:
            offset += _PAGE - offset % _PAGE
        return offset if size <= _PAGE and offset + size <= self._blanks.stop else None

    def _rewrite(self, entries: list[bytes], with_room: bool) -> None:
        content = self._head + b"".join(entries)
        room = len(content) + _PAGE if with_room else 0
        with atomic_path(self._path) as scratch:
            scratch.write_bytes(content + b" " * room + _TAIL)
        self._entries, self._blanks = entries, range(len(content), len(content) + room)
