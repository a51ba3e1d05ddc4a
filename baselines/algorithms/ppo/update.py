"""Learns from one rollout."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo import objective
from manibench.baselines.algorithms.ppo.config import PpoSettings
from manibench.baselines.algorithms.ppo.minibatches import Minibatch, minibatches, sequence_minibatches
from manibench.baselines.algorithms.ppo.rollout import Rollout
from manibench.baselines.networks.agent import Agent, Prediction
from manibench.baselines.networks.optimizer import Optimizer, guess_hidden_layers

ExtraLoss = Callable[[Agent, Minibatch, Prediction], Tensor]
"""Gives a scalar that is added to each minibatch's loss, and logged as `losses/extra`."""

Metrics = dict[str, Tensor]


class Learner:
    def __init__(
        self,
        agent: Agent,
        config: PpoSettings,
        generator: torch.Generator | None,
        extra_loss: ExtraLoss | None = None,
        critic_thread: Executor | None = None,
    ) -> None:
        """Given a `critic_thread`, a `SeparateCriticAgent`'s critic learns on it. No weight changes by a bit."""
        self._agent = agent
        self._config = config
        self._generator = generator
        self.optimizer = Optimizer(agent, config.learning_rate, _muon_layers(agent, config))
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
        self._critic_thread = critic_thread
        self._critic_step: Future | None = None
        self._parameters = list(agent.parameters())
        self._on_critic_thread = [] if critic_thread is None else list(agent.get_submodule("critic").parameters())
        elsewhere = set(self._on_critic_thread)
        self._on_this_thread = [parameter for parameter in self._parameters if parameter not in elsewhere]

    def schedule(self, share_done: float) -> None:
        """Set what changes over a run."""
        config = self._config
        self.optimizer.learning_rate = config.learning_rate * (1 - share_done if config.anneal_lr else 1)
        if config.final_action_coef is not None:
            self._action_coef.fill_(config.action_coef + share_done * (config.final_action_coef - config.action_coef))

    def update(self, rollout: Rollout, advantages: Tensor) -> Metrics:
        """Run PPO's epochs. Returns the `losses/` metrics, as means over the minibatches, still on the device."""
        config = self._config
        self._agent.train().zero_grad()
        stopped, rows, counted = advantages.new_zeros(()), [], []
        if self._agent.memory_size:
            batches = sequence_minibatches(rollout, advantages, config, self._generator, self._agent)
        else:
            batches = minibatches(rollout, advantages, config, self._generator)
        for batch in batches:
            metrics = self._gradients(batch) if self._critic_thread is None else self._gradients_side_by_side(batch)
            rows.append(torch.stack([value.detach() for value in metrics.values()]))
            counted.append(1 - stopped)
            if config.target_kl is not None:
                stopped = torch.maximum(stopped, ranks.average(metrics["approx_kl"]) > config.target_kl)
                if self.stops_early and stopped:
                    break
            self._step(stopped)
        if self._critic_step is not None:
            self._critic_step.result()
        weights = torch.stack(counted)
        means = dict(zip(metrics, weights @ torch.stack(rows) / weights.sum(), strict=True))
        unexplained = advantages.var(correction=0) / (advantages + rollout.values).var(correction=0)
        weight_norm = get_total_norm([parameter.detach() for parameter in self._parameters])
        return means | {"explained_variance": 1 - unexplained, "weight_norm": weight_norm}

    def _gradients(self, batch: Minibatch) -> Metrics:
        if self._config.cudagraphs:
            torch.compiler.cudagraph_mark_step_begin()
        loss, metrics = self._loss(self._with_standard_advantages(batch))
        loss.backward()
        return metrics

    def _gradients_side_by_side(self, batch: Minibatch) -> Metrics:
        assert self._critic_thread is not None
        agent, config = self._agent, self._config

        def critic_gradients() -> Metrics:
            loss, metrics = critic_loss(agent.value(batch.inputs), batch, config)
            loss.backward()
            return metrics

        critic = self._critic_thread.submit(critic_gradients)  # It waits there for the critic's last step.
        mean = agent.action_mean(batch.inputs)
        loss, metrics = actor_loss(agent, mean, self._with_standard_advantages(batch), config, self._action_coef)
        loss.backward()
        if self._critic_step is not None:
            self._critic_step.result()
        return metrics | critic.result()

    def _with_standard_advantages(self, batch: Minibatch) -> Minibatch:
        return replace(batch, advantages=standardised(batch.advantages)) if self._config.norm_adv else batch

    def _step(self, skip: Tensor) -> None:
        """Clip the gradients of the whole agent together, apply them, and clear them."""
        ranks.average_gradients(self._parameters)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = get_total_norm(gradients)

        def step(parameters: list[nn.Parameter]) -> None:
            clip_grads_with_norm_(parameters, self._config.max_grad_norm, norm)
            self.optimizer.step(skip, parameters)
            for parameter in parameters:
                parameter.grad = None

        if self._critic_thread is not None:
            self._critic_step = self._critic_thread.submit(step, self._on_critic_thread)
        step(self._on_this_thread)


def _muon_layers(agent: Agent, config: PpoSettings) -> list[nn.Linear]:
    if config.optimizer != "muon":
        return []
    layers = agent.hidden_layers()
    return guess_hidden_layers(agent) if layers is None else layers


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
