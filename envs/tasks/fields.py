"""A task's fields, which `make`, `--env_kwargs` and subclasses can set."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from manibench.envs.tasks.task import Task
from manibench.envs.utils.errors import UsageError, check_choice, check_float, check_int, check_mapping

_ROBOT_FIELDS = ("robot_uids", "robot_init_qpos_noise")


def is_built_in(task: type) -> bool:
    return task.__module__.startswith("manibench.")


def field_defaults(task: type[Task]) -> dict[str, Any]:
    """A field that has no plain default has `dataclasses.MISSING`."""
    return {each.name: getattr(task, each.name, each.default) for each in dataclasses.fields(task)}


def built_in_parameters(task: type[Task]) -> dict[str, Any]:
    """The sizes, ranges and tolerances that it has from one of our tasks, with their values there."""
    ours = next(base for base in task.__mro__ if is_built_in(base))
    return {name: value for name, value in field_defaults(ours).items() if name not in _ROBOT_FIELDS}


def honour_overrides(task: type[Task]) -> None:
    """Make `goal_radius = 0.05` in a subclass the field's default. A dataclass ignores it without an annotation."""
    stated = {name: value for name, value in field_defaults(task).items() if value is not dataclasses.MISSING}
    given = {each.name: stated[each.name] for each in dataclasses.fields(task) if each.init and each.name in stated}
    # All of them, as the inherited `__init__` may already carry a parent's overrides.
    task.__init__ = functools.partialmethod(task.__init__, **given)  # type: ignore[method-assign, assignment]


def check_no_maniskill_names(task: type[Task], names: Iterable[str]) -> None:
    own = field_defaults(task)
    for name in names:
        if name in task.maniskill_names and name not in own:
            raise UsageError(f"{name} is ManiSkill's name. In {task.__name__}, set {task.maniskill_names[name]}.")


def build_task(task: type[Task], arguments: Mapping[str, Any]) -> Task:
    """With those of the arguments that are its fields."""
    given = {name: arguments[name] for name in field_defaults(task) if name in arguments}
    usual = built_in_parameters(task)
    return task(**given | {name: check_like(usual[name], given[name], name) for name in given.keys() & usual.keys()})


def check_like(usual: Any, value: Any, what: str) -> Any:
    """Check an argument: `value`, if it is the same kind of thing as `usual`, and otherwise an error about `what`.

    A list becomes a tuple, and a dict gets the entries of `usual` that it leaves out.
    """
    if isinstance(usual, Mapping):
        given = {check_choice(f"key of {what}", key, usual): item for key, item in check_mapping(what, value).items()}
        return {**usual, **{key: check_like(usual[key], item, f"{what} {key}") for key, item in given.items()}}
    if isinstance(usual, bool):
        if not isinstance(value, bool):
            raise UsageError(f"{what} must be True or False, got {value!r}.")
    elif isinstance(usual, int):
        return check_int(what, value, 0)
    elif isinstance(usual, float):
        return check_float(what, value, 0 if usual > 0 else -math.inf)
    elif isinstance(usual, tuple):
        return _numbers_like(usual, value, what)
    return value


def _numbers_like(usual: tuple[Any, ...], value: Any, what: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or len(value) != len(usual):
        raise UsageError(f"{what} must be like {usual}, got {value!r}.")
    return tuple(
        check_float(what, new) if isinstance(old, float) else check_like(old, new, what)
        for old, new in zip(usual, value, strict=True)
    )
