"""Which env ids ManiSkill has, and the user's modules that register more."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from manibench.envs.core.gym_ids import register_with_gymnasium
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.files import maniskill_asset

_imported: list[str] = []


def import_tasks(module: str | os.PathLike[str]) -> None:
    """Import a module that registers tasks, by its name or its .py file, here and in every PhysX worker process."""
    name = os.fspath(module)
    if name.endswith(".py"):
        path = Path(name).absolute()
        if not path.is_file():
            raise UsageError(f"The module file {name} does not exist.")
        if str(path) not in _imported:
            _import_file(path)
        name = str(path)
    else:
        if str(Path.cwd()) not in sys.path:  # As `python -m` would have it.
            sys.path.append(str(Path.cwd()))
        if not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"{name!r} is neither a module's name nor a .py file.")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UsageError(f"Cannot import {name!r}: {error}.") from error
    if name not in _imported:
        _imported.append(name)
    register_known_ids()


def register_known_ids() -> None:
    """Give each of ManiSkill's ids its `manibench/` twin in Gymnasium."""
    for env_id in known_ids():
        register_with_gymnasium(env_id)


def _import_file(path: Path) -> None:
    name = f"manibench_user_{len(_imported)}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def known_ids() -> list[str]:
    if registration := sys.modules.get("mani_skill.utils.registration"):
        return sorted({*registration.REGISTERED_ENVS, *_ids_in_source()})
    return _ids_in_source()


@functools.cache
def _ids_in_source() -> list[str]:
    """Importing ManiSkill takes seconds and needs system libraries, which is too much to ask for a typing mistake."""
    sources = (path.read_text(encoding="utf-8") for path in maniskill_asset("envs/tasks").rglob("*.py"))
    return sorted({name for source in sources for name in re.findall(r'^@register_env\(\s*f?"([\w-]+)"', source, re.M)})


def modules_for(env_id: str) -> list[str]:
    """What another process must import before it can make `env_id`."""
    registration = sys.modules.get("mani_skill.utils.registration")
    if registration is None or env_id not in registration.REGISTERED_ENVS:
        return list(_imported)
    module = registration.REGISTERED_ENVS[env_id].cls.__module__
    if module == "__main__":
        raise UsageError(f"{env_id} is defined in the main script, which workers cannot import. Move it to a module.")
    return list(_imported) if module.startswith("manibench_user_") else [*_imported, module]
