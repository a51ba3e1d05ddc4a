"""SAC's network."""

import math

import torch
from torch import Tensor, nn

from manibench.baselines.networks.agent import Agent, AgentSpec, Inputs
from manibench.baselines.networks.features import features_of
from manibench.baselines.networks.layers import hidden_of, mlp

_LOWEST_LOGSTD, _HIGHEST_LOGSTD = -5.0, 2.0


class SquashedAgent(Agent):
    """A Gaussian actor whose samples go through tanh, and two critics of a state and an action, on shared features.

    `sample` and the critics work with actions from -1 to 1. `to_bounds` stretches those to the env's.
    """

    bounds: Tensor
    """[2, action_size]: the env's lowest and highest action. Set it before training."""

    def __init__(self, spec: AgentSpec, width: int, encoder: nn.Module | None = None) -> None:
        super().__init__(spec)
        self.features = features_of(spec, encoder)
        self.actor = mlp([self.features.size, width, width, 2 * spec.action_size], nn.ELU, 0.01)
        self.critics = TwinCritics(self.features.size + spec.action_size, width)
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.register_buffer("bounds", torch.tensor([[-1.0], [1.0]]).repeat(1, spec.action_size))

    def hidden_layers(self) -> list[nn.Linear]:
        return hidden_of(self.actor, *self.critics.networks)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        return self.features.prepare(inputs, update_statistics)

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [n, action_size] from standard normal noise of that shape, and their log probabilities [n]."""
        mean, spread = self.actor(features).chunk(2, dim=1)
        logstd = _LOWEST_LOGSTD + (_HIGHEST_LOGSTD - _LOWEST_LOGSTD) * (spread + 0.5).sigmoid()
        raw = mean + noise * logstd.exp()
        log_density = -0.5 * noise.square() - logstd - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # Of tanh, in a form that stays finite.
        return raw.tanh(), (log_density - log_slope).sum(dim=1)

    def to_bounds(self, actions: Tensor) -> Tensor:
        return torch.lerp(self.bounds[0], self.bounds[1], (actions + 1) / 2)

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.to_bounds(self._mode(self.features(inputs)))

    def value(self, inputs: Inputs) -> Tensor:
        """Of the best action. SAC does not use it; it lets PPO start from a checkpoint of SAC."""
        features = self.features(inputs)
        return self.critics(features, self._mode(features).detach()).amin(dim=0)

    def _mode(self, features: Tensor) -> Tensor:
        return self.actor(features)[:, : self.spec.action_size].tanh()


class TwinCritics(nn.Module):
    """Their layer norms bound the value of an action unlike any in the replay buffer (Ball and others, 2023)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()

        def activation() -> nn.Module:
            return nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), nn.ReLU())

        self.networks = nn.ModuleList(mlp([inputs, width, width, 1], activation, 0.1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """[2, n]"""
        inputs = torch.cat([features, actions], dim=1)
        return torch.stack([network(inputs)[:, 0] for network in self.networks])
