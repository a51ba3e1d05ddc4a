"""The errors that users can act on, and the checks that raise them."""

import difflib
import functools
import math
import numbers
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

_MOST_LISTED = 20
LARGEST_INT = 2**31 - 1
"""Counts are kept in int32 tensors, where a larger one would wrap around."""


class UsageError(ValueError):
    """A bad argument, flag or file. The message names it; the command line prints it without a traceback."""


class DamagedFileError(UsageError):
    """A file was cut short or overwritten, so that no release could read it."""


class SimulationError(RuntimeError):
    """The simulator failed: a state diverged, or a worker process died."""


@functools.cache
def say_once(message: str) -> None:
    """For a warning about a task or its arguments, which are read many times in one run."""
    print(message, file=sys.stderr)


def crash_cause(output: str, exit_code: int) -> str:
    """One line on why a Python process failed: its first exception's own, or else the exit code and its last words.

    The last line alone will not do, as torch follows every CUDA error with lines of general advice.
    """
    if raised := re.search(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n)*(.+)", output, re.MULTILINE):
        return raised[1]
    return ", after: ".join([f"exit code {exit_code}", *output.strip().splitlines()[-1:]])


def check_choice(what: str, value: object, choices: Iterable[str], advice: str = "") -> str:
    """Return `value` if it is one of `choices`; otherwise raise, suggesting the nearest."""
    known = list(choices)
    if isinstance(value, str) and value in known:
        return value
    by_lowercase = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(value).lower(), by_lowercase, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(known[:_MOST_LISTED]) + (
        f" and {len(known) - _MOST_LISTED} more" if known[_MOST_LISTED:] else ""
    )
    raise UsageError(f"Unknown {what} {value!r}.{hint} Choose from: {listed}. {advice}".rstrip())


def check_int(what: str, value: object, low: int = 1, high: int = LARGEST_INT) -> int:
    """Return `value` if it is a whole number in [low, high]."""
    number = int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else math.nan
    if not low <= number <= high:
        worth_saying = high if high < LARGEST_INT or number > high else math.inf
        raise UsageError(f"{what} must be a whole number {_describe_range(low, worth_saying)}, got {value!r}.")
    return int(number)


def check_float(
    what: str, value: object, low: float = -math.inf, high: float = math.inf, *, open_: bool = False
) -> float:
    """Return `value` if it is a finite number in [low, high], or in (low, high) with `open_`."""
    is_float = isinstance(value, numbers.Real) and not isinstance(value, bool) and not abs(value) > sys.float_info.max  # type: ignore[operator]
    number = float(value) if is_float else math.nan  # type: ignore[arg-type]
    if not math.isfinite(number) or not (low < number < high if open_ else low <= number <= high):
        raise UsageError(f"{what} must be a number {_describe_range(low, high, open_)}, got {value!r}.")
    return number


def check_name(what: str, value: object) -> str:
    """Return `value` if it is some printable text on one line."""
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise UsageError(f"{what} must be a name on one line, got {value!r}.")
    return value


def check_mapping(what: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a dict, got {value!r}.")
    return dict(value)


def _describe_range(low: float, high: float, open_: bool = False) -> str:
    if high < math.inf:
        return f"above {low} and below {high}" if open_ else f"from {low} to {high}"
    if low > -math.inf:
        return f"above {low}" if open_ else f"of at least {low}"
    return "that is finite"
