"""What a researcher changes: the network, a loss, wrappers, flags and metrics."""

import dataclasses
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from torch import Tensor

from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec, MakeAgent, Prediction
from manibench.envs.utils.errors import UsageError

Wrap = Callable[[gymnasium.Env], gymnasium.Env]


@dataclass(frozen=True)
class Method:
    """Your own method. Subclass it as a frozen dataclass, and override what you change.

    Each field becomes a flag, with the docstring below it as its help, and is saved with the run. Its value must be a
    number, a string, a bool, None, or a tuple of those.

    Example:
        @dataclass(frozen=True)
        class Stacked(Method):
            frames: int = 3

            def wrap(self, env):
                return FrameStack(env, self.frames)

        train(parse_args("state", method=Stacked), method=Stacked)
    """

    def make_agent(self, spec: AgentSpec) -> Agent:
        """Build the network."""
        return default_agent(spec)

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        """Wrap a batched env. Training, evaluation and the loaded policy all do this."""
        return env

    def extra_loss(self, agent: Agent, batch: Any, prediction: Prediction) -> Tensor:
        """A scalar that is added to the loss of each `Minibatch`, and logged as `losses/extra`."""
        raise NotImplementedError

    def metrics(self, agent: Agent, rollout: Any) -> Mapping[str, Tensor | float]:
        """Scalars to log as `method/NAME`, after the update on each `Rollout`."""
        raise NotImplementedError


BUILT_IN: dict[str, type[Method]] = {}
"""Our own methods by name, which checkpoints find without `--import_module`."""

MethodType = typing.TypeVar("MethodType", bound=type[Method])


def built_in(method: MethodType) -> MethodType:
    BUILT_IN[method.__name__] = method
    return method


def unwrapped(env: gymnasium.Env) -> gymnasium.Env:
    return env


@dataclass(frozen=True)
class Parts:
    """A method as plain functions, whether it came as a `Method` or as arguments of `train`."""

    make_agent: MakeAgent = default_agent
    wrap: Wrap = unwrapped
    extra_loss: Callable[[Agent, Any, Prediction], Tensor] | None = None
    metrics: Callable[[Agent, Any], Mapping[str, Tensor | float]] | None = None
    class_name: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)

    @property
    def is_default(self) -> bool:
        return self == Parts()


def parts_of(method: Method | type[Method] | None, flags: Mapping[str, Any], **functions: Any) -> Parts:
    """Join a method and the `functions` that were given beside it. A class is built from `flags`."""
    given = {name: value for name, value in functions.items() if value != getattr(Parts(), name)}
    if method is None:
        return Parts(**given)
    instance = build_method(method, flags) if isinstance(method, type) else method
    kind, values = type(instance), flag_values(instance)
    if differing := [name for name, value in flags.items() if values.get(name) != _plain(name, value)]:
        raise UsageError(f"The settings have other values of {', '.join(differing)} than this {kind.__name__} has.")
    names = ("make_agent", "wrap", "extra_loss", "metrics")
    own = {name: getattr(instance, name) for name in names if getattr(kind, name) is not getattr(Method, name)}
    for name in own.keys() & given.keys():
        raise UsageError(f"{kind.__name__} has its own {name}, so do not pass another.")
    return Parts(**own, **given, class_name=kind.__name__, flags=values)


def build_method(method: type[Method], flags: Mapping[str, Any]) -> Method:
    """`flags` may have been through JSON, which turns tuples into lists."""
    defaults = flag_values(method)
    if unknown := sorted(flags.keys() - defaults.keys()):
        raise UsageError(f"{method.__name__} has no flag {', '.join(unknown)}, which this run was given.")
    hints = typing.get_type_hints(method)
    values = dict(flags)
    for name, value in flags.items():
        if isinstance(value, list) and typing.get_origin(hints[name]) is not list:
            values[name] = tuple(value)
    return method(**values)


def flag_values(method: Method | type[Method]) -> dict[str, Any]:
    """An instance's flags, or a class's defaults, as JSON would give them back."""
    kind = method if isinstance(method, type) else type(method)
    if not issubclass(kind, Method):
        raise UsageError(f"method must be a subclass of manibench.baselines.Method, got {method!r}.")
    if inspect.get_annotations(kind) and "__dataclass_fields__" not in vars(kind):
        raise UsageError(f"Put @dataclass(frozen=True) above {kind.__name__}, so that its fields become flags.")
    values = {}
    for each in dataclasses.fields(kind):
        if each.default is dataclasses.MISSING:
            raise UsageError(f"The flag {each.name} of {kind.__name__} needs a plain default, such as 0 or ().")
        values[each.name] = _plain(each.name, getattr(method, each.name))
    return values


def _plain(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise UsageError(
            f"The flag {name} is saved with the run, so it must be a number, a string, a bool, None or a tuple of "
            f"those, got {value!r}."
        ) from None
