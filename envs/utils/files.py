"""Writes that are all or nothing, and scratch space that a kill does not leave behind for good."""

import contextlib
import glob
import json
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from manibench.envs.utils.errors import UsageError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_LOCK = ".lock.tmp"


class Scratch:
    """A new hidden name beside `target`, for a file or a folder. As a context manager it gives that `path`.

    If the process is killed before `remove`, the next `Scratch` for that target removes it. A lock, which ends with
    its process, tells the dead from the living.
    """

    def __init__(self, target: Path) -> None:
        remove_abandoned_scratch(target)
        stem = f".{target.name}.{uuid.uuid4().hex[:16]}"
        self.path, self._process = target.with_name(f"{stem}.tmp"), os.getpid()
        self._lock = filelock.FileLock(target.with_name(stem + _LOCK), thread_local=False)
        try:
            self._lock.acquire()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target)) from error

    def remove(self) -> None:
        if os.getpid() == self._process:  # And not a fork.
            _remove_scratch(self._lock)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def remove_abandoned_scratch(target: Path) -> None:
    """Remove each `Scratch(target)` whose process has died."""
    for lock_file in target.parent.glob(f".{glob.escape(target.name)}.*{_LOCK}"):
        lock = filelock.FileLock(lock_file, blocking=False)
        with contextlib.suppress(OSError):  # That includes the Timeout of a lock that is held.
            lock.acquire()
            _remove_scratch(lock)


def _remove_scratch(lock: filelock.BaseFileLock) -> None:
    lock_file = Path(lock.lock_file)
    scratch = lock_file.with_name(f"{lock_file.name.removesuffix(_LOCK)}.tmp")
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):
        scratch.unlink()
    lock.release()
    with contextlib.suppress(OSError):
        lock_file.unlink()


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds, and is removed if it does not."""
    with Scratch(path) as scratch:
        try:
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        except OSError as error:
            if error.errno is None or error.filename not in (None, str(scratch)):
                raise
            raise OSError(error.errno, error.strerror, str(path)) from error  # The name that the user knows.


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(content, indent=2, default=str) + "\n")


def check_writable(path: Path) -> None:
    """Raise if a file could not be written there, before the work that it is to hold. Nothing is changed."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Python's handlers of Ctrl-C and the like until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {number: handler for number in STOP_SIGNALS if callable(handler := signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
