"""`import_tasks`"""

import os
from pathlib import Path

from manibench.envs.maniskill.registry import register_known_ids
from manibench.envs.utils.user_modules import import_user_module


def import_tasks(module: str | os.PathLike[str]) -> None:
    """Import a module of yours, by its name or its .py file, here and in every PhysX worker process.

    The tasks that it registers can then be made. Checkpoints that were trained with its agents or methods can be
    loaded. After you edit the file, call this again; the modules that it imports are not read again. Several
    modules may be given, with commas between them.
    """
    for each in [module] if Path(module).is_file() else os.fspath(module).split(","):
        import_user_module(each)
    register_known_ids()
