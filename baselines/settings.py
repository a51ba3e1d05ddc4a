"""Settings are frozen dataclasses, whose fields are flags. A number's range is part of its annotation."""

import dataclasses
import functools
import math
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from manibench.envs.utils.errors import LARGEST_INT, check_choice, check_float, check_int


@dataclass(frozen=True)
class Whole:
    """The range of an integer flag."""

    low: int = 1
    high: int = LARGEST_INT

    def check(self, flag: str, value: object) -> None:
        check_int(flag, value, self.low, self.high)


@dataclass(frozen=True)
class Real:
    """The range of a float flag."""

    low: float = 0
    high: float = math.inf
    excludes_ends: bool = False

    def check(self, flag: str, value: object) -> None:
        check_float(flag, value, self.low, self.high, open_=self.excludes_ends)


Count = Annotated[int, Whole()]
StepCount = Annotated[int, Whole(1, 2**62)]
Positive = Annotated[float, Real(excludes_ends=True)]
Weight = Annotated[float, Real()]
Share = Annotated[float, Real(0, 1)]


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
        if isinstance(note, Whole | Real):
            note.check(f"--{name}", value)


@functools.cache
def field_types(settings: type) -> dict[str, Any]:
    hints = typing.get_type_hints(settings, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}
