"""Files outside the package: ManiSkill's assets, the disk cache, and writes that are all or nothing."""

import contextlib
import hashlib
import importlib.util
import os
import signal
import tempfile
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from manibench.envs.utils.errors import UsageError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def maniskill_asset(relative: str) -> Path:
    """A file inside the installed `mani-skill` package, found without the seconds that importing it takes."""
    spec = importlib.util.find_spec("mani_skill")
    if spec is None or spec.origin is None:
        raise UsageError("The robot models come from ManiSkill, which is missing: pip install mani-skill==3.0.1")
    return Path(spec.origin).parent / relative


def cache_dir() -> Path:
    """`MANIBENCH_CACHE_DIR`, or the platform's cache folder. Anything in it can be deleted."""
    return Path(os.environ.get("MANIBENCH_CACHE_DIR") or platformdirs.user_cache_dir("manibench"))


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds, and is removed if it does not."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(scratch)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # The name that the user knows.
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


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


def cached_arrays(source: Path, recipe: str, compute: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    """The arrays that `compute` derives from the file `source`, kept on disk under the file's content and `recipe`.

    A damaged entry is computed again, and a cache that cannot be written only costs time.
    """
    digest = hashlib.sha256(source.read_bytes() + recipe.encode()).hexdigest()[:24]
    entry = cache_dir() / f"{source.stem}-{digest}.npz"
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), entry.open("rb") as file:
        return dict(np.load(file))
    arrays = compute()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(entry) as scratch, scratch.open("wb") as output:
            np.savez(output, **arrays)
    return arrays
