"""Cuts a rollout into minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.learning.rollout import Rollout
from manibench.baselines.networks.agent import Agent, Inputs
from manibench.baselines.runs.demonstrations import Demonstrations
from manibench.envs import SimulationError, UsageError

_DEMO_SAMPLES = 128

Selection = dict[str, Tensor]
"""A minibatch's `rows` among the rollout's samples. For an agent with memory also the `envs` whose steps these are,
and the rows' `places` among those steps if some are left out. It may also have `demo_rows`, and the advantages'
`moments` over all ranks."""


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
    demo_inputs: Inputs | None = None
    """With demonstrations, 128 of their steps."""
    demo_actions: Tensor | None = None


class Minibatches:
    """`of` draws which samples go together, and `select` gathers them, which a CUDA graph can do too.

    Each of the `count` minibatches of an agent with memory has all the steps of some envs. Another sample stands in
    for a step that diverged.
    """

    def __init__(
        self,
        agent: Agent,
        generator: torch.Generator | None,
        count: int,
        standardise_advantages: bool = True,
        demos: Demonstrations | None = None,
    ) -> None:
        self._agent = agent
        self._generator = generator
        self._count = count
        self._standardises = standardise_advantages
        self._demos = demos
        self._columns: dict[str, Tensor] = {}

    def of(self, rollout: Rollout, advantages: Tensor, epochs: int) -> Iterator[Selection]:
        """Every sample once in each epoch, in a new order. `advantages` is [steps, envs]."""
        self._hold(rollout, advantages)
        for _ in range(epochs):
            epoch = self._shuffled_samples() if rollout.first_memory is None else self._shuffled_sequences()
            if self._demos is not None:
                epoch = [each | {"demo_rows": self._demos.sample(_DEMO_SAMPLES, self._generator)} for each in epoch]
            yield from self._with_shared_moments(epoch) if self._standardises and ranks.count() > 1 else epoch

    def select(self, selection: Selection) -> Minibatch:
        """From the rollout that `of` was last given."""
        rows = selection["rows"]
        inputs = {key: value.flatten(0, 1).index_select(0, rows) for key, value in self._rollout.inputs.items()}
        if "envs" in selection:
            inputs["memory"] = self._memories(selection)
        columns = {name: column.index_select(0, rows) for name, column in self._columns.items()}
        if self._standardises:
            columns["advantages"] = standardised(columns["advantages"], selection.get("moments"))
        if self._demos is None:
            return Minibatch(inputs, demo_inputs=None, **columns)
        demo_inputs = self._demos.prepared(self._agent, selection["demo_rows"])
        demo_actions = self._demos.actions.index_select(0, selection["demo_rows"])
        return Minibatch(inputs, demo_inputs=demo_inputs, demo_actions=demo_actions, **columns)

    def _hold(self, rollout: Rollout, advantages: Tensor) -> None:
        """A graph reads where it first read, so each rollout goes into the same tensors, as its inputs already do."""
        if advantages.shape != rollout.values.shape:
            raise UsageError(f"Advantages must have shape {list(rollout.values.shape)}, got {list(advantages.shape)}.")
        self._rollout = rollout
        columns = {name: getattr(rollout, name) for name in ("actions", "log_probabilities", "values")}
        for name, column in (columns | {"advantages": advantages, "returns": advantages + rollout.values}).items():
            rows = column.detach().flatten(0, 1)
            self._columns[name] = self._columns[name].copy_(rows) if name in self._columns else rows.clone()

    def _shuffled_samples(self) -> list[Selection]:
        values, diverged = self._rollout.values, self._rollout.diverged
        order = torch.randperm(values.numel(), generator=self._generator, device=values.device)
        if diverged is not None:
            order = order[_valid_indices(diverged.flatten()[order])]
        return [{"rows": rows} for rows in order.tensor_split(self._count)]

    def _shuffled_sequences(self) -> list[Selection]:
        values, diverged = self._rollout.values, self._rollout.diverged
        all_rows = torch.arange(values.numel(), device=values.device).view(values.shape)
        order = torch.randperm(values.shape[1], generator=self._generator, device=values.device)
        selections = []
        for envs in order.tensor_split(self._count):
            rows = all_rows[:, envs].flatten()
            if diverged is None:
                selections.append({"rows": rows, "envs": envs})
            else:
                places = _valid_indices(diverged.flatten()[rows])
                selections.append({"rows": rows[places], "envs": envs, "places": places})
        return selections

    def _with_shared_moments(self, epoch: list[Selection]) -> list[Selection]:
        """The ranks share those of a whole epoch at once."""
        own = [torch.stack(torch.var_mean(self._columns["advantages"][each["rows"]], correction=0)) for each in epoch]
        shared = torch.stack(ranks.pool_moments(*torch.stack(own).T), dim=1)
        return [each | {"moments": moments} for each, moments in zip(epoch, shared, strict=True)]

    def _memories(self, selection: Selection) -> Tensor:
        """Computed with the agent's present weights, and with gradients."""
        rollout, envs = self._rollout, selection["envs"]
        assert rollout.first_memory is not None
        assert rollout.resets is not None
        memory, memories = rollout.first_memory[envs], []
        for t, resets in enumerate(rollout.resets[:, envs]):
            inputs = {key: value[t, envs] for key, value in rollout.inputs.items()}
            memories.append(self._agent.remember(inputs, memory))
            memory = memories[-1].masked_fill(resets[:, None], 0)
        rows = torch.cat(memories)
        return rows[selection["places"]] if "places" in selection else rows


def standardised(advantages: Tensor, moments: Tensor | None = None) -> Tensor:
    """By the mean and the sample standard deviation. `moments` [2] is the variance and the mean over all ranks."""
    count = len(advantages) * ranks.count()
    if count == 1:
        return advantages
    variance, mean = torch.var_mean(advantages, dim=0, correction=0) if moments is None else moments
    return (advantages - mean) / ((variance * count / (count - 1)).sqrt() + 1e-8)


def _valid_indices(diverged: Tensor) -> Tensor:
    """As many indices as `diverged` is long: those where it is False, in order, and then again from the first."""
    valid = (~diverged).nonzero()[:, 0]
    if not len(valid):
        raise SimulationError("Every step of a batch diverged. The run's diverged/ folder has examples.")
    return valid[torch.arange(len(diverged), device=diverged.device) % len(valid)]
