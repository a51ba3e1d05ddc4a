"""What runs and checkpoints say of their method, and how it is found again.

A record holds only names. They are looked up in the modules that the user has imported, and nowhere else.
"""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import torch

from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent
from manibench.baselines.networks.tuned import GruAgent
from manibench.baselines.policies.method import (
    ActionChunks,
    Method,
    SoftActor,
    build_method,
    flag_values,
    with_functions,
)
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.user_modules import imported_modules
from manibench.wrappers import ActionRepeatWrapper, FrameStack
from manibench.wrappers.base import find_wrapper, wrappers_of
from manibench.wrappers.task_meter import TaskMeter

_REBUILT_WRAPPERS = {"FrameStack": (FrameStack, "num_stack"), "ActionRepeatWrapper": (ActionRepeatWrapper, "repeat")}
"""Ours, with the argument that is recorded. They need no code of the user's."""

_OUR_METHODS: dict[str | None, type[Method]] = {each.__name__: each for each in (ActionChunks, SoftActor)}

HOW_TO_SUPPLY = "Name the file that defines it with --import_module; or in Python, pass the make_agent or the method."


@dataclass(frozen=True)
class MethodRecord:
    algorithm: str = "ppo"
    label: str | None = None
    """`--method`"""
    script: str | None = None
    """The name of the file that has the algorithm, if it is not one of ours."""
    method_class: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    agent: str | None = None
    """The network's class."""
    make_agent: str | None = None
    """What built it, if not the preset."""
    network: str | None = None
    """A digest of its layers, if they are not the preset's."""
    distribution: str | None = None
    """What gives it, if not the agent."""
    loss: str | None = None
    wrappers: list[dict[str, Any]] = field(default_factory=list)
    """Innermost first. Each has a `name`, and ours have an `argument`."""

    def summary(self) -> str:
        """In a few words. It is empty for an algorithm as it comes."""
        words = [self.script] if self.script else []
        if self.method_class in _OUR_METHODS:
            return "".join(words)
        words += [self.method_class] if self.method_class else []
        if self.network is not None and self.agent is not None:
            words.append(self.agent)
        elif self.make_agent is not None and not self.method_class:
            words.append(self.make_agent)
        if self.loss is not None and not self.method_class:
            words.append(f"loss {self.loss}")
        return " + ".join([*words, *map(_wrapper_text, self.wrappers)])


def record_of(
    algorithm: str, label: str | None, script: str | None, method: Method, agent: Agent, env: gymnasium.Env
) -> MethodRecord:
    """`env` is what `method.wrap` returned."""
    names = {part: _name_of(function) for part, function in method.replacements().items()}
    return MethodRecord(
        algorithm=algorithm,
        label=label,
        script=script,
        method_class=class_name(method),
        flags=flag_values(method),
        agent=type(agent).__name__,
        make_agent=names.get("make_agent"),
        network=own_network(agent) if builds_agent(method) else None,
        distribution=names.get("distribution"),
        loss=names.get("extra_loss"),
        wrappers=describe_wrappers(env, around=find_wrapper(env, TaskMeter)),
    )


def class_name(method: Method) -> str | None:
    return None if type(method) is Method else type(method).__name__


def own_network(agent: Agent) -> str | None:
    """A digest of the agent's classes and sizes, or None if the preset's network has the same."""
    # The preset may refuse these inputs. Its layers draw their first weights from the global generator.
    with contextlib.suppress(UsageError), torch.random.fork_rng(devices=[]):
        if _digest_of_layers(default_agent(agent.spec)) == _digest_of_layers(agent):
            return None
    return _digest_of_layers(agent)


def describe_wrappers(env: gymnasium.Env, around: gymnasium.Env) -> list[dict[str, Any]]:
    """The wrappers that make `env` out of the inner env `around`, as a record holds them."""
    described = []
    for wrapper in wrappers_of(env):
        if wrapper is around:
            break
        name = type(wrapper).__name__
        kind, argument = _REBUILT_WRAPPERS.get(name, (None, ""))
        described.append({"name": name} | ({"argument": getattr(wrapper, argument)} if type(wrapper) is kind else {}))
    return described[::-1]


def check_wrappers(record: MethodRecord, present: list[dict[str, Any]], source: object) -> None:
    if present != record.wrappers:
        then, now = (", ".join(map(_wrapper_text, each)) or "none" for each in (record.wrappers, present))
        raise UsageError(f"{source} was trained with these wrappers: {then}. Here they are: {now}. {HOW_TO_SUPPLY}")


def find_method(record: MethodRecord) -> Method:
    """As much of the recorded method as we have or the user has imported. The rest is left at its default."""
    if (kind := _find(record.method_class, Method) or _OUR_METHODS.get(record.method_class)) is not None:
        method = build_method(kind, record.flags)
    elif record.wrappers and all("argument" in wrapper for wrapper in record.wrappers):
        method = with_functions(Method(), wrap=functools.partial(_rebuild_wrappers, record.wrappers))
    else:
        method = Method()
    if not builds_agent(method):
        ours = GruAgent if record.agent == GruAgent.__name__ else None
        method = with_functions(
            method, make_agent=_find(record.make_agent, Agent) or _find(record.agent, Agent) or ours
        )
    return method if method.replacement("extra_loss") else with_functions(method, extra_loss=_find(record.loss))


def builds_agent(method: Method) -> bool:
    return bool(method.replacement("make_agent") or method.replacement("make_encoder"))


def _find(name: str | None, base: type | None = None) -> Any:
    """A subclass of `base` of that name in a module that the user imported, or a function that the module defines."""
    for module in reversed(imported_modules.values()):
        found = vars(module).get(name or "")
        if inspect.isclass(found) and base is not None and issubclass(found, base):
            return found
        if inspect.isfunction(found) and base is not Method and found.__module__ == module.__name__:
            return found
    return None


def _rebuild_wrappers(described: list[dict[str, Any]], env: gymnasium.Env) -> gymnasium.Env:
    for wrapper in described:
        kind, _ = _REBUILT_WRAPPERS[wrapper["name"]]
        env = kind(env, wrapper["argument"])
    return env


def _wrapper_text(wrapper: dict[str, Any]) -> str:
    return f"{wrapper['name']}({wrapper['argument']})" if "argument" in wrapper else wrapper["name"]


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if inspect.ismethod(function):
        return f"{type(function.__self__).__name__}.{function.__name__}"
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    constants = [each for each in function.__code__.co_consts if not inspect.iscode(each)]
    return f"lambda {_digest([function.__code__.co_names, constants])}"


def _digest_of_layers(agent: Agent) -> str:
    """Checkpoints store it, so the names of our layers and of their classes must stay as they are."""
    classes = [
        (name, type(layer).__name__, type(layer).__module__.startswith(("manibench.", "torch.")))
        for name, layer in agent.named_modules()
    ]
    return _digest([classes, [tuple(parameter.shape) for parameter in agent.parameters()]])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
