"""Building blocks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor, nn

from manibench.baselines import ranks
from manibench.baselines.networks.agent import Agent, AgentSpec, Inputs, Prediction
from manibench.envs.utils.errors import UsageError

GAIN = math.sqrt(2)


def mlp(sizes: Sequence[int], activation: Callable[[], nn.Module], last_gain: float = GAIN) -> nn.Sequential:
    """Linear layers with orthogonal weights and zero biases, and the activation between them."""
    layers: list[nn.Module] = []
    for index, (fan_in, fan_out) in enumerate(itertools.pairwise(sizes)):
        linear = nn.Linear(fan_in, fan_out)
        nn.init.orthogonal_(linear.weight, last_gain if index == len(sizes) - 2 else GAIN)
        nn.init.zeros_(linear.bias)
        layers += [linear, activation()]
    return nn.Sequential(*layers[:-1])


class GatedNetwork(nn.Module):
    """Residual blocks of gated linear units (Shazeer, 2020).

    Kinematics is made of products, which these form directly. They copy a scripted expert with half an `mlp`'s error.
    """

    def __init__(self, inputs: int, outputs: int, width: int = 96, blocks: int = 2) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.expand = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(blocks))
        self.reduce = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.last = nn.Linear(width, outputs)
        nn.init.zeros_(self.last.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.first(inputs)
        for expand, reduce in zip(self.expand, self.reduce, strict=True):
            gate, value = expand(x * (x.square().mean(dim=1, keepdim=True) + 1e-6).rsqrt()).chunk(2, dim=1)
            x = x + reduce(nn.functional.silu(gate) * value)
        return self.last(x)


def hidden_of(*networks: nn.Module) -> list[nn.Linear]:
    """Every linear layer of each `mlp` or `GatedNetwork` but its last."""
    layers = ([module for module in each.modules() if isinstance(module, nn.Linear)] for each in networks)
    return [layer for each in layers for layer in each[:-1]]


def checked_image_shape(spec: AgentSpec, smallest: int) -> tuple[int, int, int]:
    assert spec.image_shape is not None
    height, width, _ = spec.image_shape
    if min(height, width) < smallest:
        raise UsageError(
            f"The {spec.preset} network needs images of at least {smallest}x{smallest}, got {width}x{height}. "
            "Raise --image_size."
        )
    return spec.image_shape


class ActorCriticAgent(Agent):
    """The actor and the critic each end in an `mlp`."""

    actor_mean: nn.Module
    critic: nn.Module

    def hidden_layers(self) -> list[nn.Linear]:
        return hidden_of(self.actor_mean, self.critic)


class SeparateCriticAgent(ActorCriticAgent):
    """The critic shares no parameter with the actor, and `forward` adds no loss, so the two can learn side by side."""

    _critic_thread: Executor | None = None

    @contextlib.contextmanager
    def valuing_on(self, thread: Executor) -> Iterator[None]:
        """Within this, `forward` runs the critic on that thread."""
        vars(self)["_critic_thread"] = thread  # A module's own `__setattr__` is slow.
        try:
            yield
        finally:
            del vars(self)["_critic_thread"]

    def forward(self, inputs: Inputs) -> Prediction:
        if self._critic_thread is None or not torch.is_grad_enabled():  # The other thread always has gradients on.
            return super().forward(inputs)
        value = self._critic_thread.submit(self.value, inputs)
        return Prediction(self.action_mean(inputs), value.result())


class SharedFeaturesAgent(ActorCriticAgent):
    """An actor and a critic on top of one feature vector."""

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.actor_mean(self._features(inputs))

    def value(self, inputs: Inputs) -> Tensor:
        return self.critic(self._features(inputs))[:, 0]

    def forward(self, inputs: Inputs) -> Prediction:
        features = self._features(inputs)
        return Prediction(self.actor_mean(features), self.critic(features)[:, 0])

    def _features(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError


class Normalizer(nn.Module):
    """Standardises columns by their running mean and variance."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    kept: Tensor

    def __init__(self, size: int, ignored: Sequence[int] = (), floor: float = 1e-4) -> None:
        """The `ignored` columns come out as 0."""
        super().__init__()
        self.size, self._floor = size, floor
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("kept", torch.tensor([float(i not in ignored) for i in range(size)]), persistent=False)

    def forward(self, values: Tensor, update: bool = False) -> Tensor:
        if update:
            rows = len(values) * ranks.count()
            share = (rows / self.count.add_(rows)).float()
            batch_variance, batch_mean = ranks.variance_and_mean(values)
            shift = batch_mean - self.mean
            self.variance.lerp_(batch_variance, share).add_(share * (1 - share) * shift.square())
            self.mean.add_(share * shift)
        return ((values - self.mean) * self.scale()).clamp_(-10, 10)

    def scale(self) -> Tensor:
        """What each column is multiplied by."""
        # The floor keeps a column that hardly varies, such as the height of a resting cube, from being magnified.
        return (self.variance + self._floor).rsqrt() * self.kept
