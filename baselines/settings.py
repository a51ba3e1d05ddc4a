"""Settings are frozen dataclasses, whose fields are flags. A number's range is part of its annotation."""

import dataclasses
import functools
import math
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from manibench.envs.utils.errors import LARGEST_INT, check_choice, check_float, check_int


@dataclass(frozen=True)
class Between:
    """The range of a flag, which is checked before a run starts: `layers: Annotated[int, Between(1, 8)] = 2`."""

    low: float = 0
    high: float = math.inf
    excludes_ends: bool = False


Count = Annotated[int, Between(1)]
StepCount = Annotated[int, Between(1, 2**62)]
Positive = Annotated[float, Between(0, excludes_ends=True)]
Weight = Annotated[float, Between(0)]
Share = Annotated[float, Between(0, 1)]


def check_field(settings: type, name: str, value: Any) -> None:
    """Raise unless `settings` has such a field, and `value` is in its range or among its choices."""
    hints = field_types(settings)
    hint = hints[check_choice("setting", name, hints)]
    if type(None) in typing.get_args(hint):
        if value is None:
            return
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Literal and all(isinstance(choice, str) for choice in typing.get_args(hint)):
        check_choice(f"--{name}", value, typing.get_args(hint))
    for note in getattr(hint, "__metadata__", ()):
        if isinstance(note, Between) and typing.get_args(hint)[0] is int:
            check_int(f"--{name}", value, int(note.low), LARGEST_INT if note.high == math.inf else int(note.high))
        elif isinstance(note, Between):
            check_float(f"--{name}", value, note.low, note.high, open_=note.excludes_ends)


@functools.cache
def field_types(settings: type) -> dict[str, Any]:
    hints = typing.get_type_hints(settings, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}
