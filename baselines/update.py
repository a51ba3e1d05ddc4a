"""Learns from one rollout."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manibench.baselines import objective, ranks
from manibench.baselines.agent import Agent, Inputs, Prediction
from manibench.baselines.config import Config
from manibench.baselines.optimizer import Optimizer
from manibench.baselines.rollout import Rollout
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


ExtraLoss = Callable[[Agent, Minibatch, Prediction], Tensor]
"""Gives a scalar that is added to each minibatch's loss, and logged as `losses/extra`."""


class Learner:
    def __init__(
        self, agent: Agent, config: Config, generator: torch.Generator | None, extra_loss: ExtraLoss | None = None
    ) -> None:
        self._agent, self._config, self._generator = agent, config, generator
        self.optimizer = Optimizer(agent, config.learning_rate, muon=config.optimizer == "muon")
        self.stops_early = agent.actor_logstd.device.type == "cpu"
        """Whether to leave the loop at the KL limit. A GPU would have to be waited for, so there the optimiser is told
        to skip the remaining steps."""
        self._action_coef = agent.actor_logstd.new_full((), config.action_coef)  # A new float would be compiled again.
        self._loss: Callable = functools.partial(
            minibatch_loss, agent, config=config, extra_loss=extra_loss, action_coef=self._action_coef
        )
        if config.compile:
            self._loss = torch.compile(self._loss, mode="reduce-overhead" if config.cudagraphs else None, dynamic=False)
        elif config.cudagraphs:
            self._loss = torch.compile(self._loss, backend="cudagraphs", dynamic=False)

    def schedule(self, share_done: float) -> None:
        """Set what changes over a run."""
        config = self._config
        self.optimizer.learning_rate = config.learning_rate * (1 - share_done if config.anneal_lr else 1)
        if config.final_action_coef is not None:
            self._action_coef.fill_(config.action_coef + share_done * (config.final_action_coef - config.action_coef))

    def update(self, rollout: Rollout, advantages: Tensor) -> dict[str, Tensor]:
        """Run PPO's epochs. Returns the `losses/` metrics, as means over the minibatches, still on the device."""
        config, parameters = self._config, list(self._agent.train().parameters())
        stopped, rows, counted = advantages.new_zeros(()), [], []
        for batch in minibatches(rollout, advantages, config, self._generator):
            self.optimizer.zero_grad()
            if config.cudagraphs:
                torch.compiler.cudagraph_mark_step_begin()
            loss, metrics = self._loss(
                replace(batch, advantages=standardised(batch.advantages)) if config.norm_adv else batch
            )
            rows.append(torch.stack([value.detach() for value in metrics.values()]))
            counted.append(1 - stopped)
            if config.target_kl is not None:
                stopped = torch.maximum(stopped, ranks.average(metrics["approx_kl"]) > config.target_kl)
                if self.stops_early and stopped:
                    break
            loss.backward()
            ranks.average_gradients(parameters)
            torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm)
            self.optimizer.step(skip=stopped)
        weights = torch.stack(counted)
        means = dict(zip(metrics, weights @ torch.stack(rows) / weights.sum(), strict=True))
        unexplained = advantages.var(correction=0) / (advantages + rollout.values).var(correction=0)
        weight_norm = torch.nn.utils.get_total_norm([parameter.detach() for parameter in parameters])
        return means | {"explained_variance": 1 - unexplained, "weight_norm": weight_norm}


def minibatches(
    rollout: Rollout, advantages: Tensor, config: Config, generator: torch.Generator | None
) -> Iterator[Minibatch]:
    """Every sample once in each epoch, in a new order. Another one stands in for a step that diverged."""
    columns = (rollout.actions, rollout.log_probabilities, rollout.values, advantages, advantages + rollout.values)
    for _ in range(config.update_epochs):
        order = torch.randperm(advantages.numel(), generator=generator, device=advantages.device)
        if rollout.diverged is not None:
            if not len(sound := order[~rollout.diverged.flatten()[order]]):
                raise SimulationError("Every step of a rollout diverged. The run's diverged/ folder has examples.")
            order = sound[torch.arange(len(order), device=order.device) % len(sound)]
        for rows in order.tensor_split(config.num_minibatches):
            inputs = {key: value.flatten(0, 1).index_select(0, rows) for key, value in rollout.inputs.items()}
            yield Minibatch(inputs, *(column.flatten(0, 1).index_select(0, rows) for column in columns))


def standardised(advantages: Tensor) -> Tensor:
    """By the mean and the sample standard deviation of all ranks' minibatches together."""
    count = len(advantages) * ranks.count()
    if count == 1:
        return advantages
    variance, mean = ranks.variance_and_mean(advantages)
    return (advantages - mean) / ((variance * count / (count - 1)).sqrt() + 1e-8)


def minibatch_loss(
    agent: Agent,
    batch: Minibatch,
    config: Config,
    extra_loss: ExtraLoss | None = None,
    action_coef: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    prediction = agent(batch.inputs)
    log_ratio = objective.log_probability(batch.actions, prediction.mean, agent.actor_logstd) - batch.log_probabilities
    ratio, advantage = log_ratio.exp(), batch.advantages
    value_clip = config.clip_coef if config.clip_vloss else None
    policy = objective.policy_loss(ratio, advantage, config.clip_coef)
    value = objective.value_loss(prediction.value, batch.values, batch.returns, value_clip)
    entropy = objective.entropy(agent.actor_logstd)
    others = prediction.losses | ({"extra": extra_loss(agent, batch, prediction)} if extra_loss else {})
    if config.action_coef or config.final_action_coef:
        weight = config.action_coef if action_coef is None else action_coef
        others["action"] = weight * prediction.mean.square().sum(dim=1).mean()
    loss = sum(others.values(), policy + config.vf_coef * value - config.ent_coef * entropy)
    with torch.no_grad():
        diagnostics = {
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "old_approx_kl": -log_ratio.mean(),
            "clipfrac": ((ratio - 1).abs() > config.clip_coef).float().mean(),
        }
    return loss, {"policy_loss": policy, "value_loss": value, "entropy": entropy} | others | diagnostics
