"""What a researcher changes: the network, the losses, the advantages, wrappers, flags and metrics."""

import copy
import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
from torch import Tensor, nn

from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec, Inputs, Prediction
from manibench.baselines.networks.chunks import ChunkAgent
from manibench.baselines.networks.distributions import Gaussian
from manibench.baselines.networks.squashed import SquashedAgent
from manibench.baselines.networks.tuned import EncoderAgent
from manibench.envs.utils.errors import UsageError, check_int

Wrap = Callable[[gymnasium.Env], gymnasium.Env]

LEARNING_PARTS = ("estimate_advantages", "minibatch_loss", "extra_loss", "metrics")
"""Those that an algorithm calls, or does not."""
_PARTS = ("make_agent", "make_encoder", "distribution", "wrap", *LEARNING_PARTS)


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
        return EncoderAgent(spec, self.make_encoder(spec)) if self.replacement("make_encoder") else default_agent(spec)

    def make_encoder(self, spec: AgentSpec) -> nn.Module:
        """A module that gives features [n, any size], for the tuned actor and critic.

        It reads the images, as floats [n, channels, height, width] from 0 to 1; or without images the standardised
        state.
        """
        raise NotImplementedError

    def distribution(self, agent: Agent, mean: Tensor, inputs: Inputs) -> Gaussian:
        """The distribution of actions, in place of the agent's: any object with the four methods of `Gaussian`."""
        raise NotImplementedError

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        """Wrap a batched env. Training, evaluation and the loaded policy all do this."""
        return env

    def estimate_advantages(self, rollout: Any, config: Any) -> Tensor:
        """[steps, envs] from a `Rollout`, in place of `gae`. The critic's target is their sum with its values."""
        raise NotImplementedError

    def minibatch_loss(
        self, agent: Agent, batch: Any, prediction: Prediction, config: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A `Minibatch`'s loss and the scalars to log, in place of `ppo_loss`. `--target_kl` watches `approx_kl`."""
        raise NotImplementedError

    def extra_loss(self, agent: Agent, batch: Any, prediction: Prediction) -> Tensor:
        """A scalar that is added to the loss of each `Minibatch`, and logged as `losses/extra`."""
        raise NotImplementedError

    def metrics(self, agent: Agent, rollout: Any) -> Mapping[str, Tensor | float]:
        """Scalars to log as `method/NAME`, after the update on each `Rollout`."""
        raise NotImplementedError

    def replacement(self, part: str) -> Callable[..., Any] | None:
        """The function of that name, if this method has its own. An algorithm asks for its parts with this."""
        is_own = part in vars(self) or getattr(type(self), part) is not getattr(Method, part)
        return getattr(self, part) if is_own else None

    def replacements(self) -> dict[str, Callable[..., Any]]:
        """All such functions, by name."""
        return {part: function for part in _PARTS if (function := self.replacement(part))}

    @property
    def is_plain(self) -> bool:
        """Whether it changes nothing."""
        return type(self) is Method and not vars(self)


@dataclass(frozen=True)
class ActionChunks(Method):
    """Behaviour cloning's method, whose network predicts several actions at once. A subclass may add an encoder."""

    chunk_size: int = 8
    """The actions that the network predicts at once."""
    play: int = 1
    """How many of them it plays before it looks again."""

    def make_agent(self, spec: AgentSpec) -> Agent:
        check_int("--chunk_size", self.chunk_size, 1, 1000)
        if self.replacement("distribution"):
            raise UsageError("A network that predicts chunks of actions has no distribution to replace.")
        encoder = self.make_encoder(spec) if self.replacement("make_encoder") else None
        return ChunkAgent(spec, self.chunk_size, check_int("--play", self.play, 1, self.chunk_size), encoder)


@dataclass(frozen=True)
class SoftActor(Method):
    """SAC's method, whose network is a `SquashedAgent`. A subclass may add an encoder."""

    width: int = 128
    """Units in each of the two hidden layers of the actor and of the critics."""

    def make_agent(self, spec: AgentSpec) -> Agent:
        if self.replacement("distribution"):
            raise UsageError("SAC's actor has its own distribution. To change it, override SquashedAgent.sample.")
        encoder = self.make_encoder(spec) if self.replacement("make_encoder") else None
        return SquashedAgent(spec, check_int("--width", self.width, 1, 8192), encoder)


def unwrapped(env: gymnasium.Env) -> gymnasium.Env:
    return env


def as_method(method: Method | type[Method] | None, flags: Mapping[str, Any], **functions: Any) -> Method:
    """Join a method and the `functions` that were given beside it. A class is built from `flags`."""
    given = {name: function for name, function in functions.items() if function not in (None, default_agent)}
    if method is None:
        return with_functions(Method(), **given)
    instance = build_method(method, flags) if isinstance(method, type) else method
    name, values = type(instance).__name__, flag_values(instance)
    if differing := [flag for flag, value in flags.items() if values.get(flag) != _plain(flag, value)]:
        raise UsageError(f"The settings have other values of {', '.join(differing)} than this {name} has.")
    for part in given.keys() & instance.replacements().keys():
        raise UsageError(f"{name} has its own {part}, so do not pass another.")
    if "make_agent" in given and instance.replacement("make_encoder"):
        raise UsageError(f"The given make_agent would not use the make_encoder of {name}.")
    return with_functions(instance, **given)


def with_functions(method: Method, **functions: Callable[..., Any] | None) -> Method:
    """A copy with these parts replaced. None leaves one as it is."""
    changed = copy.copy(method)
    vars(changed).update({name: function for name, function in functions.items() if function is not None})
    return changed


def build_agent(method: Method, spec: AgentSpec) -> Agent:
    agent = method.make_agent(spec)
    if method.replacement("distribution"):
        vars(agent)["distribution"] = functools.partial(method.distribution, agent)
    return agent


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
        if hasattr(Method, each.name):
            raise UsageError(f"{each.name} is one of Method's own names. Give the flag of {kind.__name__} another.")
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
