"""The disk cache. Anything in it can be deleted at any time."""

import atexit
import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from manibench.envs.utils.files import Scratch, atomic_path

OTHER_FILES, _THEIR_DIGESTS = "other files", "their digests"


def cache_dir() -> Path:
    """`MANIBENCH_CACHE_DIR`, or the platform's cache folder. It may not exist, or be read-only."""
    return Path(os.environ.get("MANIBENCH_CACHE_DIR") or platformdirs.user_cache_dir("manibench"))


def writable(folder: Path, variable: str = "MANIBENCH_CACHE_DIR") -> Path:
    """Create a cache's folder. If it cannot be written, give one that lasts as long as this process, and say so.

    `variable` is the environment variable that moves the cache.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _stand_in(folder, str(error.strerror), variable)
    return folder


@functools.cache
def _stand_in(folder: Path, cause: str, variable: str) -> Path:
    print(
        f"Cannot write to the cache {folder} ({cause}), so this run uses a temporary one, and starts more slowly. "
        f"Set {variable} to a folder that you can write to.",
        file=sys.stderr,
    )
    scratch = Scratch(Path(tempfile.gettempdir(), "manibench"))
    atexit.register(scratch.remove)
    scratch.path.mkdir(mode=0o700)
    return scratch.path


def cached_arrays(source: Path, recipe: str, compute: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    """The arrays that `compute` derives from the file `source`, kept on disk under the file's content and `recipe`.

    If it reads other files too, or looks for them, it lists them under `OTHER_FILES`, by their paths from the source's
    folder. A damaged entry is computed again, and a cache that cannot be written only costs time.
    """
    digest = hashlib.sha256(source.read_bytes() + recipe.encode()).hexdigest()[:24]
    entry = cache_dir() / f"{source.stem}-{digest}.npz"
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), entry.open("rb") as file:
        arrays = dict(np.load(file))
        if arrays.pop(_THEIR_DIGESTS).tolist() == _digests(source.parent, arrays.pop(OTHER_FILES).tolist()):
            return arrays
    arrays = compute()
    others = list(arrays.pop(OTHER_FILES, ()))
    sources: dict[str, Any] = {OTHER_FILES: others, _THEIR_DIGESTS: _digests(source.parent, others)}
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(entry) as scratch, scratch.open("wb") as output:
            np.savez(output, **arrays, **sources)
    return arrays


def _digests(folder: Path, names: list[str]) -> list[str]:
    files = (folder / name for name in names)
    return [hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else "absent" for file in files]
