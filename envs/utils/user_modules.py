"""Imports the modules that the user names, and remembers them."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from manibench.envs.utils.errors import UsageError

FILE_PREFIX = "manibench_user_"
"""The start of the name that a module gets when it is imported from a file."""

imported_modules: dict[str, ModuleType] = {}
"""In order, by their names or their files' absolute paths."""


def import_user_module(module: str | os.PathLike[str]) -> None:
    """Import a module by its name or its .py file, once."""
    name = os.fspath(module)
    if not name.endswith(".py"):
        imported_modules[name] = _import_by_name(name)
        return
    path = Path(name).absolute()
    if not path.is_file():
        raise UsageError(f"The module file {name} does not exist.")
    if str(path) not in imported_modules:
        imported_modules[str(path)] = _import_file(path)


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
    assert spec.loader is not None
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
