"""Learns from one rollout."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from manibench.baselines import objective
from manibench.baselines.agent import Agent, Inputs, Prediction
from manibench.baselines.config import Config
from manibench.baselines.rollout import Rollout


@dataclass(frozen=True)
class Minibatch:
    """Each tensor has one row for each sample."""

    inputs: Inputs
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


ExtraLoss = Callable[[Agent, Minibatch, Prediction], Tensor]
"""Gives a scalar that is added to each minibatch's loss, and logged as `losses/extra`."""


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    advantages: Tensor,
    config: Config,
    generator: torch.Generator,
    extra_loss: ExtraLoss | None = None,
) -> dict[str, float]:
    """Run PPO's epochs. Returns the `losses/` metrics, as means over the minibatches."""
    agent.train()
    parameters, history = list(agent.parameters()), defaultdict(list)
    for batch in minibatches(rollout, advantages, config, generator):
        loss, metrics = minibatch_loss(agent, batch, config, extra_loss)
        for name, value in metrics.items():
            history[name].append(value.detach())
        if config.target_kl is not None and metrics["approx_kl"] > config.target_kl:
            break
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm, foreach=True)
        optimizer.step()
    unexplained = advantages.var(correction=0) / (advantages + rollout.values).var(correction=0)
    means = {name: torch.stack(values).mean().item() for name, values in history.items()}
    return means | {"explained_variance": 1 - unexplained.item()}


def minibatches(
    rollout: Rollout, advantages: Tensor, config: Config, generator: torch.Generator
) -> Iterator[Minibatch]:
    """Every sample once in each epoch, in a new order."""
    columns = (rollout.actions, rollout.log_probabilities, rollout.values, advantages, advantages + rollout.values)
    for _ in range(config.update_epochs):
        order = torch.randperm(advantages.numel(), generator=generator, device=advantages.device)
        for rows in order.tensor_split(config.num_minibatches):
            inputs = {key: value.flatten(0, 1).index_select(0, rows) for key, value in rollout.inputs.items()}
            yield Minibatch(inputs, *(column.flatten(0, 1).index_select(0, rows) for column in columns))


def minibatch_loss(
    agent: Agent, batch: Minibatch, config: Config, extra_loss: ExtraLoss | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    prediction = agent(batch.inputs)
    log_ratio = objective.log_probability(batch.actions, prediction.mean, agent.actor_logstd) - batch.log_probabilities
    ratio, advantage = log_ratio.exp(), batch.advantages
    if config.norm_adv and len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    value_clip = config.clip_coef if config.clip_vloss else None
    policy = objective.policy_loss(ratio, advantage, config.clip_coef)
    value = objective.value_loss(prediction.value, batch.values, batch.returns, value_clip)
    entropy = objective.entropy(agent.actor_logstd)
    others = prediction.losses | ({"extra": extra_loss(agent, batch, prediction)} if extra_loss else {})
    loss = sum(others.values(), policy + config.vf_coef * value - config.ent_coef * entropy)
    with torch.no_grad():
        diagnostics = {
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "old_approx_kl": -log_ratio.mean(),
            "clipfrac": ((ratio - 1).abs() > config.clip_coef).float().mean(),
        }
    return loss, {"policy_loss": policy, "value_loss": value, "entropy": entropy} | others | diagnostics
