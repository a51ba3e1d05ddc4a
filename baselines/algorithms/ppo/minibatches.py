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


@dataclass(frozen=True)
class Selection:
    """Which samples make one minibatch."""

    rows: Tensor
    """Of `all_samples`."""
    envs: Tensor | None = None
    """For an agent with memory: the envs whose steps these are."""
    places: Tensor | None = None
    """Where each row stands among those envs' steps, if some are left out."""


def all_samples(rollout: Rollout, advantages: Tensor) -> Minibatch:
    """The whole rollout, with a row for each step of each env."""
    columns = rollout.actions, rollout.log_probabilities, rollout.values, advantages, advantages + rollout.values
    inputs = {key: value.flatten(0, 1) for key, value in rollout.inputs.items()}
    return Minibatch(inputs, *(column.flatten(0, 1) for column in columns))


def select(samples: Minibatch, rows: Tensor) -> Minibatch:
    inputs = {key: value.index_select(0, rows) for key, value in samples.inputs.items()}
    columns = {name: column.index_select(0, rows) for name, column in vars(samples).items() if name != "inputs"}
    return Minibatch(inputs, **columns)


def epochs(rollout: Rollout, settings: PpoSettings, generator: torch.Generator | None) -> Iterator[list[Selection]]:
    """Every sample once in each epoch, in a new order. Another one stands in for a step that diverged.

    For an agent with memory, each minibatch has all the steps of some envs.
    """
    shuffle = _shuffled_samples if rollout.first_memory is None else _shuffled_sequences
    for _ in range(settings.update_epochs):
        yield shuffle(rollout, settings.num_minibatches, generator)


def with_memories(batch: Minibatch, selection: Selection, rollout: Rollout, agent: Agent) -> Minibatch:
    """Add `inputs["memory"]`, computed with the agent's present weights and with gradients."""
    assert rollout.first_memory is not None
    assert rollout.resets is not None
    envs = selection.envs
    memory, memories = rollout.first_memory[envs], []
    for t, resets in enumerate(rollout.resets[:, envs]):
        memories.append(agent.remember({key: value[t, envs] for key, value in rollout.inputs.items()}, memory))
        memory = memories[-1].masked_fill(resets[:, None], 0)
    rows = torch.cat(memories)
    return replace(
        batch, inputs=batch.inputs | {"memory": rows if selection.places is None else rows[selection.places]}
    )


def _shuffled_samples(rollout: Rollout, count: int, generator: torch.Generator | None) -> list[Selection]:
    order = torch.randperm(rollout.values.numel(), generator=generator, device=rollout.values.device)
    if rollout.diverged is not None:
        order = order[_sound_places(rollout.diverged.flatten()[order])]
    return [Selection(rows) for rows in order.tensor_split(count)]


def _shuffled_sequences(rollout: Rollout, count: int, generator: torch.Generator | None) -> list[Selection]:
    (num_steps, num_envs), device = rollout.values.shape, rollout.values.device
    all_rows = torch.arange(num_steps * num_envs, device=device).view(num_steps, num_envs)
    selections = []
    for envs in torch.randperm(num_envs, generator=generator, device=device).tensor_split(count):
        rows = all_rows[:, envs].flatten()
        if rollout.diverged is None:
            selections.append(Selection(rows, envs))
        else:
            places = _sound_places(rollout.diverged.flatten()[rows])
            selections.append(Selection(rows[places], envs, places))
    return selections


def _sound_places(diverged: Tensor) -> Tensor:
    """As many indices as `diverged` is long: those where it is False, in order, and then again from the first."""
    sound = (~diverged).nonzero()[:, 0]
    if not len(sound):
        raise SimulationError("Every step of a batch diverged. The run's diverged/ folder has examples.")
    return sound[torch.arange(len(diverged), device=diverged.device) % len(sound)]
