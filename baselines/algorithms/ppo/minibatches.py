"""Cuts a rollout into minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manibench.baselines.algorithms.ppo.config import PpoSettings
from manibench.baselines.algorithms.ppo.rollout import Rollout
from manibench.baselines.networks.agent import Agent, Inputs
from manibench.envs import SimulationError


@dataclass(frozen=True)
class Minibatch:
    """Each tensor has one row for each sample."""

    inputs: Inputs
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor
    """Already standardised, with `norm_adv`."""
    returns: Tensor


def minibatches(
    rollout: Rollout, advantages: Tensor, settings: PpoSettings, generator: torch.Generator | None
) -> Iterator[Minibatch]:
    """Every sample once in each epoch, in a new order. Another one stands in for a step that diverged."""
    columns = _columns(rollout, advantages)
    for _ in range(settings.update_epochs):
        order = torch.randperm(advantages.numel(), generator=generator, device=advantages.device)
        if rollout.diverged is not None:
            order = order[_sound_places(rollout.diverged.flatten()[order])]
        for rows in order.tensor_split(settings.num_minibatches):
            yield _select(rollout.inputs, columns, rows)


def sequence_minibatches(
    rollout: Rollout, advantages: Tensor, settings: PpoSettings, generator: torch.Generator | None, agent: Agent
) -> Iterator[Minibatch]:
    """For an agent with memory, each minibatch has all the steps of some envs.

    Its `inputs["memory"]` is computed when it is asked for, with the weights of that moment and with gradients.
    """
    columns, (num_steps, num_envs) = _columns(rollout, advantages), advantages.shape
    all_rows = torch.arange(num_steps * num_envs, device=advantages.device).view(num_steps, num_envs)
    for _ in range(settings.update_epochs):
        order = torch.randperm(num_envs, generator=generator, device=advantages.device)
        for envs in order.tensor_split(settings.num_minibatches):
            rows, memory = all_rows[:, envs].flatten(), _memories(agent, rollout, envs).flatten(0, 1)
            if rollout.diverged is not None:
                places = _sound_places(rollout.diverged.flatten()[rows])
                rows, memory = rows[places], memory[places]
            batch = _select(rollout.inputs, columns, rows)
            yield replace(batch, inputs=batch.inputs | {"memory": memory})


def _memories(agent: Agent, rollout: Rollout, envs: Tensor) -> Tensor:
    """[steps, len(envs), memory_size]"""
    assert rollout.first_memory is not None
    assert rollout.resets is not None
    memory, memories = rollout.first_memory[envs], []
    for t, resets in enumerate(rollout.resets[:, envs]):
        memories.append(agent.remember({key: value[t, envs] for key, value in rollout.inputs.items()}, memory))
        memory = memories[-1].masked_fill(resets[:, None], 0)
    return torch.stack(memories)


def _columns(rollout: Rollout, advantages: Tensor) -> tuple[Tensor, ...]:
    """The fields of `Minibatch` after its inputs."""
    return rollout.actions, rollout.log_probabilities, rollout.values, advantages, advantages + rollout.values


def _select(inputs: Inputs, columns: tuple[Tensor, ...], rows: Tensor) -> Minibatch:
    chosen = {key: value.flatten(0, 1).index_select(0, rows) for key, value in inputs.items()}
    return Minibatch(chosen, *(column.flatten(0, 1).index_select(0, rows) for column in columns))


def _sound_places(diverged: Tensor) -> Tensor:
    """As many indices as `diverged` is long: those where it is False, in order, and then again from the first."""
    sound = (~diverged).nonzero()[:, 0]
    if not len(sound):
        raise SimulationError("Every step of a batch diverged. The run's diverged/ folder has examples.")
    return sound[torch.arange(len(diverged), device=diverged.device) % len(sound)]
