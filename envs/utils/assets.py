"""ManiSkill's robots and scenery: from its installed package, or else from its wheel, which is fetched once."""

import hashlib
import importlib.util
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import filelock

from manibench.envs.utils.cache import cache_dir, writable
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.files import Scratch

MANISKILL_VERSION = "3.0.1"
_WHEEL = f"mani_skill-{MANISKILL_VERSION}-py3-none-any.whl"
_WHEEL_SHA256 = "685de2f03c300b1ede49881a1bf6306ad062082d39c8d3be8b8e85603f32e33a"
_UNPACKED = f"mani-skill-{MANISKILL_VERSION}"
_PIP_DOWNLOAD = ("-m", "pip", "download", "--no-deps", "--only-binary=:all:", f"mani-skill=={MANISKILL_VERSION}")

NO_MANISKILL = (
    f"It needs the mani-skill package, which is not installed: pip install mani-skill=={MANISKILL_VERSION}. On Linux "
    "that takes x86-64 and Python 3.11 or 3.12, so you may need a new environment. The MuJoCo backends do without it."
)


def installed_maniskill() -> Path | None:
    """The package's folder, found without the seconds that importing it takes."""
    spec = importlib.util.find_spec("mani_skill")
    return None if spec is None or spec.origin is None else Path(spec.origin).parent


def maniskill_asset(relative: str) -> Path:
    """A file by its path inside the `mani_skill` package."""
    if (installed := installed_maniskill()) is not None:
        return installed / relative
    if not (path := cache_dir() / _UNPACKED / relative).exists():
        cache = writable(cache_dir())
        path = cache / _UNPACKED / relative
        with filelock.FileLock(cache / f"{_UNPACKED}.lock"):  # A sweep's runs may all start at once.
            if not path.exists():
                _fetch(cache)
    return path


def _fetch(cache: Path) -> None:
    """Unpack the wheel's data files into the cache. A wheel that the user has put there saves the download."""
    with Scratch(cache / _UNPACKED) as scratch:
        scratch.mkdir()
        wheel = cache_dir() / _WHEEL
        if not wheel.exists():
            wheel = _download(scratch)
        with wheel.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != _WHEEL_SHA256:
                raise UsageError(
                    f"{wheel} is not the published mani-skill {MANISKILL_VERSION}: its SHA-256 should be "
                    f"{_WHEEL_SHA256}. Delete it, check where pip downloads from, and try again."
                )
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch, [member for member in archive.namelist() if not member.endswith(".py")])
        if (cache / _UNPACKED).exists():  # Some of its files have been deleted.
            (cache / _UNPACKED).rename(scratch / "incomplete")
        (scratch / "mani_skill").rename(cache / _UNPACKED)


def _download(folder: Path) -> Path:
    print(
        f"The robots' files come from ManiSkill, which is not installed. pip is downloading mani-skill "
        f"{MANISKILL_VERSION} (102 MB), once, for the cache {folder.parent}.",
        file=sys.stderr,
    )
    command = [sys.executable, *_PIP_DOWNLOAD, "--dest", str(folder)]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        by_hand = shlex.join(["python", *_PIP_DOWNLOAD, "--dest", str(cache_dir())])
        raise UsageError(
            f"pip could not download the robots' files ({cause}). With pip and a network, run\n    {by_hand}\n"
            f"or run that elsewhere and copy {_WHEEL} into that folder."
        )
    return folder / _WHEEL
