"""Writes docs/api.md from the docstrings: `python docs/build_api.py`. A test holds the page to the code."""

import ast
import dataclasses
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.docstrings import attribute_docstrings
from manibench.envs.world.bodies import ActorView, ArticulationView
from manibench.envs.world.robot import RobotView

PACKAGES = (
    "manibench.envs",
    "manibench.wrappers",
    "manibench.wrappers.sb3",
    "manibench.baselines",
    "manibench.envs.tasks",
)
REACHED = (TaskEnv, RobotView, ActorView, ArticulationView)
"""Classes whose instances users are handed, and never import."""


def exported(module: Any) -> dict[str, Any]:
    """The public classes, functions and modules."""
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    names = getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]
    values = {name: getattr(module, name) for name in names}
    kinds = (inspect.isclass, inspect.isfunction, inspect.ismodule)
    return {name: value for name, value in values.items() if any(is_kind(value) for is_kind in kinds)}


def page() -> str:
    sections = {f"`{name}`": exported(importlib.import_module(name)) for name in PACKAGES}
    sections["What `make` and `World` hand you"] = {kind.__name__: kind for kind in REACHED}
    listed = {value for entries in sections.values() for value in entries.values()}
    lines = ["# API reference", "", "`python docs/build_api.py` writes this page from the docstrings.", ""]
    for title, entries in sections.items():
        lines += [f"## {title}", ""]
        for name, value in entries.items():
            lines += _entry(name, value, listed)
    return "\n".join(lines)


def _entry(name: str, value: Any, listed: set[Any]) -> list[str]:
    lines = [f"### {name}", ""]
    if inspect.ismodule(value):
        members = [_member(key, each) for key, each in exported(value).items()]
        return [*lines, *_prose(value.__doc__), *members, ""]
    if inspect.isfunction(value) or ("__init__" in vars(value) and not dataclasses.is_dataclass(value)):
        function = value if inspect.isfunction(value) else value.__init__
        lines += ["```text", *textwrap.wrap(name + _signature(function), 116, subsequent_indent="    "), "```", ""]
    lines += _prose(value.__doc__)
    members = list(_members(value, listed)) if inspect.isclass(value) else []
    return [*lines, *members, ""] if members else lines


def _members(kind: type, listed: set[Any]) -> Iterator[str]:
    """Its own, and those of its bases that have no entry."""
    seen: set[str] = set()
    for base in kind.__mro__:
        if not base.__module__.startswith("manibench."):
            continue
        if base is not kind and base in listed:
            yield f"- All that [{base.__name__}](#{base.__name__.lower()}) has."
            return
        texts = attribute_docstrings(base)
        fields = inspect.get_annotations(base) if dataclasses.is_dataclass(base) else {}
        for name in dict.fromkeys([*fields, *texts, *vars(base)]):
            if name.startswith("_") or name in seen:
                continue
            seen.add(name)
            value = vars(base).get(name)
            if name in fields or name in texts:
                yield f"- `{name}`" + (f": {texts[name]}" if name in texts else "")
            elif isinstance(value, property | staticmethod | classmethod) or inspect.isfunction(value):
                yield _member(name, getattr(value, "__func__", value))


def _member(name: str, value: Any) -> str:
    call = "" if isinstance(value, property) else _signature(value, with_types=False)
    text = " ".join((value.__doc__ or "").split())
    return f"- `{name}{call}`" + (f": {text}" if text else "")


def _signature(function: Any, with_types: bool = True) -> str:
    """As the source has it, which is shorter than `inspect`'s and the same in every Python."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.args.args = [argument for argument in definition.args.args if argument.arg not in ("self", "cls")]
    if not with_types:
        for node in ast.walk(definition.args):
            if isinstance(node, ast.arg):
                node.annotation = None
    returns = ast.unparse(definition.returns)
    return f"({ast.unparse(definition.args)})" + (f" -> {returns}" if with_types and returns != "None" else "")


def _prose(docstring: str) -> list[str]:
    """Sections such as `Args:` become lists, and `Example:` code."""
    lines = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        head, _, rest = paragraph.partition("\n")
        if head in ("Args:", "Options:"):
            items = textwrap.dedent(rest).replace("\n    ", " ").splitlines()
            lines += [f"- `{name}`: {text}" for name, _, text in (item.partition(": ") for item in items)]
        elif head == "Example:":
            lines += ["For example:", "", rest]
        else:
            lines.append(paragraph)
        lines.append("")
    return lines


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
