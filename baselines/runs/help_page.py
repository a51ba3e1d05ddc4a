"""A training script's `--help`: the most used flags first, and then the rest by their groups."""

import dataclasses
import json
import shutil
import textwrap
import typing
from collections.abc import Mapping
from typing import Any

from manibench.baselines.policies.method import Method
from manibench.baselines.runs.config import RunConfig
from manibench.envs.utils.docstrings import attribute_docstrings

_NOT_FLAGS = ("obs_mode", "own_flags", "given_flags")
_COLUMN = 36


def help_page(kind: type[RunConfig], defaults: Mapping[str, Any], prog: str, method: type[Method] | None) -> str:
    """Each class that `kind` inherits flags from is a group, with the first line of its docstring as the title."""
    width = max(80, min(120, shutil.get_terminal_size((120, 0)).columns))
    groups: dict[str, list[str]] = {"Most used": list(kind.most_used)}
    texts: dict[str, str] = {}
    for base in reversed(method.__mro__ if method else ()):
        texts |= attribute_docstrings(base)
    if method is not None:
        groups[f"Of {method.__name__}"] = [each.name for each in dataclasses.fields(method)]
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        texts |= attribute_docstrings(base)
        listed = {name for names in groups.values() for name in names}
        names = [each.name for each in dataclasses.fields(base) if each.name not in (*listed, *_NOT_FLAGS)]
        groups[str(base.__doc__).partition("\n")[0].rstrip(".")] = names

    hints = typing.get_type_hints(kind) | (typing.get_type_hints(method) if method else {})
    lines = [f"usage: {prog} [flags]", "", *textwrap.wrap(" ".join(str(kind.__doc__).split()), width)]
    lines += ["", "Examples:"] if kind.examples else []
    lines += [f"  {prog} {example}" for example in kind.examples]
    for title, names in groups.items():
        lines += ["", f"{title}:"] if names else []
        for name in names:
            lines += _entry(name, hints[name], defaults[name], texts.get(name, ""), width)
    footer = (
        "Brackets give the tuned preset's values for PushCube-v1 on a CPU. Hyphens may stand for underscores, --no_X "
        "turns a switch off, and None unsets a value."
    )
    return "\n".join([*lines, "", *textwrap.wrap(footer, width)])


def _entry(name: str, hint: Any, default: Any, text: str, width: int) -> list[str]:
    if isinstance(default, bool):
        flag, shown = f"--{name}", "on" if default else "off"
    else:
        flag = f"--{name} {_placeholder(hint)}"
        shown = json.dumps(default) if isinstance(default, dict) else str(default)
    lines = textwrap.wrap(f"{text} [{shown}]".strip(), width - _COLUMN, break_on_hyphens=False)
    head = f"  {flag}  ".ljust(_COLUMN)
    return [head + lines[0], *(" " * _COLUMN + line for line in lines[1:])]


def _placeholder(hint: Any) -> str:
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is typing.Literal:
        return "|".join(map(str, typing.get_args(hint)))
    if typing.get_origin(hint) is dict:
        return "KEY=VALUE ..."
    return {int: "N", float: "X", str: "TEXT"}.get(hint, "VALUE ...")
