"""Which env ids ManiSkill has, and which modules a worker process needs for one."""

import functools
import re
import sys

from manibench.envs.core.gym_ids import register_with_gymnasium
from manibench.envs.utils.assets import installed_maniskill
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.user_modules import FILE_PREFIX, imported_modules


def register_known_ids() -> None:
    """Give each of ManiSkill's ids its `manibench/` twin in Gymnasium."""
    for env_id in known_ids():
        register_with_gymnasium(env_id)


def known_ids() -> list[str]:
    if registration := sys.modules.get("mani_skill.utils.registration"):
        return sorted({*registration.REGISTERED_ENVS, *_ids_in_source()})
    return _ids_in_source()


@functools.cache
def _ids_in_source() -> list[str]:
    """Importing ManiSkill takes seconds and needs system libraries, which is too much to ask for a typing mistake."""
    if (package := installed_maniskill()) is None:
        return []
    sources = (path.read_text(encoding="utf-8") for path in (package / "envs/tasks").rglob("*.py"))
    return sorted({name for source in sources for name in re.findall(r'^@register_env\(\s*f?"([\w-]+)"', source, re.M)})


def modules_for(env_id: str) -> list[str]:
    """What another process must import before it can make `env_id`."""
    registration = sys.modules.get("mani_skill.utils.registration")
    if registration is None or env_id not in registration.REGISTERED_ENVS:
        return list(imported_modules)
    module = registration.REGISTERED_ENVS[env_id].cls.__module__
    if module == "__main__":
        raise UsageError(f"{env_id} is defined in the main script, which workers cannot import. Move it to a module.")
    return list(imported_modules) if module.startswith(FILE_PREFIX) else [*imported_modules, module]
