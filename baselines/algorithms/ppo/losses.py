"""A minibatch's loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo import objective
from manibench.baselines.algorithms.ppo.config import PpoSettings
from manibench.baselines.algorithms.ppo.minibatches import Minibatch
from manibench.baselines.networks.agent import Agent, Prediction

ExtraLoss = Callable[[Agent, Minibatch, Prediction], Tensor]
"""Gives a scalar that is added to each minibatch's loss, and logged as `losses/extra`."""

Metrics = dict[str, Tensor]


def standardised(advantages: Tensor, moments: Tensor | None = None) -> Tensor:
    """By the mean and the sample standard deviation. `moments` [2] is the variance and the mean over all ranks."""
    count = len(advantages) * ranks.count()
    if count == 1:
        return advantages
    variance, mean = torch.var_mean(advantages, dim=0, correction=0) if moments is None else moments
    return (advantages - mean) / ((variance * count / (count - 1)).sqrt() + 1e-8)


def minibatch_loss(
    agent: Agent,
    batch: Minibatch,
    config: PpoSettings,
    extra_loss: ExtraLoss | None = None,
    action_coef: Tensor | None = None,
) -> tuple[Tensor, Metrics]:
    """PPO's whole loss, and its parts for the log."""
    prediction = agent(batch.inputs)
    actor, actor_metrics = actor_loss(agent, prediction.mean, batch, config, action_coef)
    critic, critic_metrics = critic_loss(prediction.value, batch, config)
    others = prediction.losses | ({"extra": extra_loss(agent, batch, prediction)} if extra_loss else {})
    return sum(others.values(), actor + critic), actor_metrics | critic_metrics | others


def actor_loss(
    agent: Agent, mean: Tensor, batch: Minibatch, config: PpoSettings, action_coef: Tensor | None
) -> tuple[Tensor, Metrics]:
    log_ratio = objective.log_probability(batch.actions, mean, agent.actor_logstd) - batch.log_probabilities
    ratio = log_ratio.exp()
    metrics = {
        "policy_loss": objective.policy_loss(ratio, batch.advantages, config.clip_coef),
        "entropy": objective.entropy(agent.actor_logstd),
    }
    loss = metrics["policy_loss"] - config.ent_coef * metrics["entropy"]
    if config.action_coef or config.final_action_coef:
        weight = config.action_coef if action_coef is None else action_coef
        metrics["action"] = weight * mean.square().sum(dim=1).mean()
        loss = loss + metrics["action"]
    with torch.no_grad():
        metrics["approx_kl"] = (ratio - 1 - log_ratio).mean()
        metrics["old_approx_kl"] = -log_ratio.mean()
        metrics["clipfrac"] = ((ratio - 1).abs() > config.clip_coef).float().mean()
    return loss, metrics


def critic_loss(value: Tensor, batch: Minibatch, config: PpoSettings) -> tuple[Tensor, Metrics]:
    loss = objective.value_loss(value, batch.values, batch.returns, config.clip_coef if config.clip_vloss else None)
    return config.vf_coef * loss, {"value_loss": loss}
