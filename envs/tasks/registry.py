"""The tasks, by their ids."""

from collections.abc import Callable
from typing import TypeVar

from manibench.envs.core.gym_ids import register_with_gymnasium
from manibench.envs.tasks.fields import check_no_maniskill_names, honour_overrides, is_built_in
from manibench.envs.tasks.task import Task
from manibench.envs.tasks.unused_names import check_unused_names
from manibench.envs.utils.errors import UsageError, check_choice, check_name

TASKS: dict[str, type[Task]] = {}
OWN_TASK = "A task of your own needs --import_module, or in Python `import_tasks`."

TaskType = TypeVar("TaskType", bound=type[Task])


def register_task(env_id: str) -> Callable[[TaskType], TaskType]:
    """Make a task available to `make(env_id)` and to `gymnasium.make("manibench/" + env_id)`."""

    def register(task: TaskType) -> TaskType:
        if env_id in TASKS and is_built_in(TASKS[env_id]):
            raise UsageError(f"{env_id} is one of manibench's own tasks. Give {task.__name__} another id.")
        check_no_maniskill_names(task, vars(task))
        check_unused_names(task)
        honour_overrides(task)
        register_with_gymnasium(env_id)
        TASKS[env_id] = task
        return task

    return register


def check_task_id(env_id: str) -> str:
    """The id of a task in `TASKS`, without Gymnasium's prefix."""
    return check_choice("task", env_id.removeprefix("manibench/"), TASKS, advice=OWN_TASK)


def instruction_of(env_id: str, advice: str) -> str:
    """The task's `instruction`. If it has none, the error ends with `advice`."""
    if env_id not in TASKS or (instruction := TASKS[env_id].instruction) is None:
        raise UsageError(f"{env_id} has no instruction, which says what to do in plain words. {advice}")
    return check_name(f"The instruction of {env_id}", instruction)


def ancestors(env_id: str) -> list[str]:
    """The ids of the registered tasks that this one is a subclass of, nearest first."""
    ids = {task: name for name, task in TASKS.items() if name != env_id}
    return [ids[base] for base in TASKS[env_id].__mro__ if base in ids] if env_id in TASKS else []
