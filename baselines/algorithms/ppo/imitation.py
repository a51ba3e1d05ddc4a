"""The three ways in which PPO uses `--demos`: cloning first, a loss, and episodes that start from their states."""

from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.baselines.algorithms.ppo.config import ImitationSettings
from manibench.baselines.networks.agent import Agent
from manibench.baselines.networks.optimizer import Optimizer, guess_hidden_layers
from manibench.baselines.runs.demonstrations import Demonstrations
from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.utils.tensors import tree_map
from manibench.wrappers.base import BatchedWrapper

IMITATION_SAMPLES = 128
"""Of the demonstrations, in each of PPO's minibatches."""
_CLONING_SAMPLES, _CLONING_RATE = 256, 3e-3
_ROUNDING = 0.05
_START_STREAM = 101


def imitation_loss(mean: Tensor, labels: Tensor) -> Tensor:
    """The distance between actions [n, size], rounded off near zero, as a mean over n.

    Where the demonstrations go two ways, a squared distance is least between them, and this is least on the commoner.
    """
    return ((mean - labels).square().sum(dim=1) + _ROUNDING**2).sqrt().mean() - _ROUNDING


def clone(agent: Agent, demos: Demonstrations, settings: ImitationSettings, generator: torch.Generator) -> None:
    """Fit the normalisers and the actor to the demonstrations. PPO then leaves the normalisers as they are."""
    demos.fit_normalisers(agent)
    layers = agent.hidden_layers()
    optimizer = Optimizer(agent.train(), _CLONING_RATE, guess_hidden_layers(agent) if layers is None else layers)
    never_skip = agent.actor_logstd.new_zeros(())
    for step in range(settings.clone_steps):
        optimizer.learning_rate = _CLONING_RATE * (1 - step / settings.clone_steps)
        rows = demos.sample(_CLONING_SAMPLES, generator)
        prediction = agent(demos.prepared(agent, rows))
        sum(prediction.losses.values(), imitation_loss(prediction.mean, demos.actions[rows])).backward()
        optimizer.step(never_skip)
        agent.zero_grad()
    with torch.no_grad():
        agent.actor_logstd.fill_(settings.cloned_logstd)


class DemonstrationStarts(BatchedWrapper):
    """When envs are reset without a seed, a share of them start from a random state of the demonstrations.

    The choice depends only on each env's seed and episode, so it needs no state of its own to resume.
    """

    def __init__(self, env: gymnasium.Env, demos: Demonstrations, share: float) -> None:
        super().__init__(env)
        self._states = tree_map(lambda rows: rows.to(self.device), demos.states)
        self._count, self._share = len(demos), share

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            return super().reset(seed, options)
        options = options or {}
        seeds, episodes, _ = self.base_env.episode_seeds().T
        random, due = EpisodeRandom(seeds, episodes, _START_STREAM), self.base_env.mask_of(options.get("env_idx"))
        chosen = due & (random.uniform(1)[:, 0] < self._share)
        if not chosen.any():
            return super().reset(None, options)
        rows = random.integers(self._count)[chosen]
        start = {"env_states": tree_map(lambda states: states[rows], self._states)}
        result = super().reset(None, options | {"env_idx": chosen, "reset_to_env_states": start})
        return super().reset(None, options | {"env_idx": others}) if (others := due & ~chosen).any() else result
