"""Imports the modules that the user names, and remembers them."""

import importlib
import importlib.util
import linecache
import os
import sys
from pathlib import Path
from types import ModuleType

from manibench.envs.utils.errors import UsageError

FILE_PREFIX = "manibench_user_"
"""The start of the name that a module gets when it is imported from a file."""

imported_modules: dict[str, ModuleType] = {}
"""In order, by their names or their files' absolute paths."""
_sources: dict[str, bytes] = {}
"""What each imported file held then."""


def import_user_module(module: str | os.PathLike[str]) -> None:
    """Import a module by its name or its .py file: once, and again whenever its file has been edited."""
    name = os.fspath(module)
    is_file = name.endswith(".py")
    if is_file and not Path(name).is_file():
        raise UsageError(f"The module file {name} does not exist.")
    key = str(Path(name).absolute()) if is_file else name
    if key not in imported_modules:
        imported_modules[key] = _import_file(Path(key)) if is_file else _import_by_name(name)
        _sources[key] = _source(imported_modules[key])
    elif (source := _source(imported_modules[key])) != _sources[key]:
        _run(source, imported_modules[key])
        _sources[key] = source


def _source(module: ModuleType) -> bytes:
    file = getattr(module, "__file__", None)
    return Path(file).read_bytes() if file and file.endswith(".py") else b""


def _run(source: bytes, module: ModuleType) -> None:
    """Not through Python's bytecode cache, which misses an edit of the same length within the same second."""
    linecache.checkcache(module.__file__)
    exec(compile(source, str(module.__file__), "exec"), vars(module))


def _import_by_name(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:  # As `python -m` would have it.
        sys.path.append(str(Path.cwd()))
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a module's name nor a .py file.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name!r}: {error}.") from error


def _import_file(path: Path) -> ModuleType:
    name = f"{FILE_PREFIX}{len(imported_modules)}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    sys.modules[name] = importlib.util.module_from_spec(spec)
    _run(path.read_bytes(), sys.modules[name])
    return sys.modules[name]
