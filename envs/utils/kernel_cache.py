"""Keeps Warp's cache of compiled kernels usable: Warp itself fails on a read-only or a damaged one."""

import contextlib
import json
import os
import re
import shutil
import struct
import sys
from pathlib import Path

import platformdirs

from manibench.envs.utils.cache import writable

COMPILING_NOTICE = "Compiling its GPU kernels can take 5 minutes or more. They are cached for later runs."
COMPILE_LIMIT_MINUTES = 60
"""When to take a process that may be compiling MuJoCo Warp's kernels for hung. Warp keeps nothing of the kernel that
it was compiling when it was killed, so with too short a limit every try would fail."""

_ELF = b"\x7fELF"
_ELF_SECTION_TABLE = struct.Struct("<40xQ10xHH2x")
"""In a 64-bit header: the table's offset, the size of an entry, and their number."""


def choose_kernel_cache() -> str | None:
    """A folder to use in place of Warp's own choice, if that cannot be written."""
    usual = Path(os.environ.get("WARP_CACHE_PATH") or platformdirs.user_cache_dir("warp", "NVIDIA"))
    folder = writable(usual, "WARP_CACHE_PATH")
    return None if folder == usual else str(folder)


def drop_damaged_kernels(cache: Path) -> None:
    """A full disk or a crash can leave a file cut short. Warp compiles a module again once its folder is gone."""
    for module in cache.glob("wp_*"):
        if re.search(r"_p\d+_t\d+$", module.name):  # Another process is compiling there.
            continue
        with contextlib.suppress(OSError):
            if not all(_is_whole(path) for path in module.iterdir()):
                shutil.rmtree(module)
                print(f"The cached kernels in {module} were damaged, and will be compiled again.", file=sys.stderr)


def _is_whole(path: Path) -> bool:
    if path.suffix not in (".meta", ".o", ".cubin", ".ptx"):
        return True
    try:
        if path.suffix == ".meta":
            json.loads(path.read_bytes())
            return True
        with path.open("rb") as file:
            header = file.read(_ELF_SECTION_TABLE.size)
        offset, entry_size, entries = _ELF_SECTION_TABLE.unpack(header)
    except (ValueError, struct.error):
        return False
    if header.startswith(_ELF):
        return path.stat().st_size >= offset + entry_size * entries
    # Warp's object files are ELF on Linux. Of other kinds of file, only an empty or a zeroed one can be told.
    return any(header) and (path.suffix == ".ptx" or sys.platform != "linux")
