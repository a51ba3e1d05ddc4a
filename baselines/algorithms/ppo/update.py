"""Learns from one rollout."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import PpoSettings
from manibench.baselines.algorithms.ppo.imitation import IMITATION_SAMPLES, imitation_loss
from manibench.baselines.algorithms.ppo.losses import (
    ExtraLoss,
    Metrics,
    actor_loss,
    critic_loss,
    minibatch_loss,
    standardised,
)
from manibench.baselines.algorithms.ppo.minibatches import (
    Minibatch,
    Selection,
    all_samples,
    epochs,
    select,
    with_memories,
)
from manibench.baselines.algorithms.ppo.rollout import Rollout
from manibench.baselines.networks.agent import Agent
from manibench.baselines.networks.optimizer import Optimizer, guess_hidden_layers
from manibench.baselines.runs.demonstrations import Demonstrations
from manibench.baselines.runs.graphs import Capture, Graphed, Tensors
from manibench.envs.utils.tensors import leaves, owned, tree_map

_STEP = "The update"


class Learner:
    """A minibatch's step is a function of tensors alone, so that it can be a graph.

    With several ranks it is two functions, as the ranks average their gradients in between.
    """

    def __init__(
        self,
        agent: Agent,
        config: PpoSettings,
        generator: torch.Generator | None,
        extra_loss: ExtraLoss | None = None,
        critic_thread: Executor | None = None,
        capture: Capture | None = None,
        demos: Demonstrations | None = None,
    ) -> None:
        """Given a `critic_thread`, a `SeparateCriticAgent`'s critic learns on it. No weight changes by a bit.

        Given `capture`, steps are replayed as graphs. That needs an agent without memory, and no `critic_thread`.

        Given `demos`, each step also imitates some of them.
        """
        self._agent = agent
        self._config = config
        self._generator = generator
        self._demos = demos if config.imitation_coef else None
        self._parameters = list(agent.parameters())
        self.optimizer = Optimizer(agent, config.learning_rate, _muon_layers(agent, config), capture is not None)
        self.stops_early = agent.actor_logstd.device.type == "cpu"
        """Whether to leave the loop at the KL limit. A GPU would have to be waited for, so there the optimiser is told
        to skip the remaining steps."""
        self._stopped = agent.actor_logstd.new_zeros(())
        self._action_coef = agent.actor_logstd.new_full((), config.action_coef)  # A float would be baked into a graph.
        self._loss: Callable = functools.partial(
            minibatch_loss, agent, config=config, extra_loss=extra_loss, action_coef=self._action_coef
        )
        if config.compile:
            self._loss = torch.compile(self._loss, dynamic=False)

        self._critic_thread = critic_thread
        self._critic_step: Future | None = None
        self._on_critic_thread = [] if critic_thread is None else list(agent.get_submodule("critic").parameters())
        elsewhere = set(self._on_critic_thread)
        self._on_this_thread = [parameter for parameter in self._parameters if parameter not in elsewhere]

        self._samples: Minibatch | None = None
        self._samples_stay = capture is not None
        self._with_memories: Callable[[Minibatch], Minibatch] | None = None
        self._metric_names: list[str] = []
        self._trained: list[nn.Parameter] = []
        """The parameters that get gradients."""
        self._whole_step = Graphed(_STEP, self._learn, self._state, capture)
        self._first_half = Graphed(_STEP, self._gradients_to_share, self._state, capture)
        self._second_half = Graphed(_STEP, self._apply_shared_gradients, self._state, capture)

    def schedule(self, share_done: float) -> None:
        """Set what changes over a run."""
        config = self._config
        self.optimizer.learning_rate = config.learning_rate * (1 - share_done if config.anneal_lr else 1)
        if config.final_action_coef is not None:
            self._action_coef.fill_(config.action_coef + share_done * (config.final_action_coef - config.action_coef))

    def update(self, rollout: Rollout, advantages: Tensor) -> Metrics:
        """Run PPO's epochs. Returns the `losses/` metrics, as means over the minibatches, still on the device."""
        self._agent.train().zero_grad()
        self._stopped.zero_()
        samples = self._hold(all_samples(rollout, advantages))
        rows = []
        for selection, inputs in self._minibatches(rollout, samples):
            if self._agent.memory_size:
                self._with_memories = functools.partial(
                    with_memories, selection=selection, rollout=rollout, agent=self._agent
                )
            rows.append(self._whole_step(inputs)["row"] if ranks.count() == 1 else self._step_of_all_ranks(inputs))
            if self.stops_early and self._stopped:
                break
        self._wait_for_critic()
        table = torch.stack(rows)
        weights = 1 - table[:, 0]
        means = dict(zip(self._metric_names, weights @ table[:, 1:] / weights.sum(), strict=True))
        unexplained = advantages.var(correction=0) / (advantages + rollout.values).var(correction=0)
        weight_norm = get_total_norm([parameter.detach() for parameter in self._parameters])
        return means | {"explained_variance": 1 - unexplained, "weight_norm": weight_norm}

    def _hold(self, samples: Minibatch) -> Minibatch:
        """A graph reads where it first read, so then every rollout is copied into the same tensors."""
        if not self._samples_stay:
            self._samples = samples
        elif self._samples is None:
            self._samples = replace(Minibatch(**owned(vars(samples) | {"inputs": {}})), inputs=samples.inputs)
        else:
            tree_map(_copy_unless_same, vars(self._samples), vars(samples))
        return self._samples

    def _minibatches(self, rollout: Rollout, samples: Minibatch) -> Iterator[tuple[Selection, Tensors]]:
        """The ranks share the moments of all an epoch's advantages at once."""
        for epoch in epochs(rollout, self._config, self._generator):
            inputs = [{"rows": selection.rows} for selection in epoch]
            if self._demos is not None:
                inputs = [
                    each | {"demo_rows": self._demos.sample(IMITATION_SAMPLES, self._generator)} for each in inputs
                ]
            if ranks.count() > 1 and self._config.norm_adv:
                own = [torch.stack(torch.var_mean(samples.advantages[each.rows], correction=0)) for each in epoch]
                shared = torch.stack(ranks.pool_moments(*torch.stack(own).T), dim=1)
                inputs = [each | {"moments": moments} for each, moments in zip(inputs, shared, strict=True)]
            yield from zip(epoch, inputs, strict=True)

    def _learn(self, inputs: Tensors) -> Tensors:
        metrics = self._gradients(inputs)
        row = self._row(metrics)
        self._apply_gradients(metrics["approx_kl"])
        return {"row": row}

    def _step_of_all_ranks(self, inputs: Tensors) -> Tensor:
        own = self._first_half(inputs)
        self._second_half({"shared": ranks.average(own["to_share"])})
        return own["row"]

    def _gradients_to_share(self, inputs: Tensors) -> Tensors:
        """The KL divergence goes with the gradients, in one vector."""
        metrics = self._gradients(inputs)
        self._trained = [parameter for parameter in self._parameters if parameter.grad is not None]
        gradients = [parameter.grad.flatten() for parameter in self._parameters if parameter.grad is not None]
        self._agent.zero_grad()
        return {"row": self._row(metrics), "to_share": torch.cat([metrics["approx_kl"][None], *gradients])}

    def _apply_shared_gradients(self, inputs: Tensors) -> Tensors:
        divergence, *gradients = inputs["shared"].split([1, *(each.numel() for each in self._trained)])
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
        self._apply_gradients(divergence[0])
        return {}

    def _row(self, metrics: Metrics) -> Tensor:
        """Whether the update had already stopped, and then the metrics."""
        self._metric_names = list(metrics)
        return torch.stack([self._stopped, *(value.detach() for value in metrics.values())])

    def _gradients(self, inputs: Tensors) -> Metrics:
        assert self._samples is not None
        batch = select(self._samples, inputs["rows"])
        if self._with_memories is not None:
            batch = self._with_memories(batch)
        if self._config.norm_adv:
            batch = replace(batch, advantages=standardised(batch.advantages, inputs.get("moments")))
        if self._critic_thread is not None:
            return self._gradients_side_by_side(batch, self._critic_thread) | self._imitate(inputs)
        if self._samples_stay:
            self._agent.zero_grad()  # A capture that failed may have left some.
        loss, metrics = self._loss(batch)
        loss.backward()
        return metrics | self._imitate(inputs)

    def _imitate(self, inputs: Tensors) -> Metrics:
        """Add to the gradients."""
        if self._demos is None:
            return {}
        rows = inputs["demo_rows"]
        mean = self._agent.action_mean(self._demos.prepared(self._agent, rows))
        loss = imitation_loss(mean, self._demos.actions.index_select(0, rows))
        (self._config.imitation_coef * loss).backward()
        return {"imitation": loss}

    def _gradients_side_by_side(self, batch: Minibatch, critic_thread: Executor) -> Metrics:
        agent, config = self._agent, self._config

        def critic_gradients() -> Metrics:
            loss, metrics = critic_loss(agent.value(batch.inputs), batch, config)
            loss.backward()
            return metrics

        critic = critic_thread.submit(critic_gradients)  # It waits there for the critic's last step.
        loss, metrics = actor_loss(agent, agent.action_mean(batch.inputs), batch, config, self._action_coef)
        loss.backward()
        self._wait_for_critic()
        return metrics | critic.result()

    def _apply_gradients(self, divergence: Tensor) -> None:
        """Unless the KL limit has been passed, clip the gradients of the whole agent together, and apply them."""
        if self._config.target_kl is not None:
            self._stopped.copy_(torch.maximum(self._stopped, divergence > self._config.target_kl))
        norm = get_total_norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])

        def step(parameters: list[nn.Parameter]) -> None:
            clip_grads_with_norm_(parameters, self._config.max_grad_norm, norm)
            self.optimizer.step(self._stopped, parameters)
            for parameter in parameters:
                parameter.grad = None

        if self._critic_thread is not None:
            self._critic_step = self._critic_thread.submit(step, self._on_critic_thread)
        step(self._on_this_thread)

    def _wait_for_critic(self) -> None:
        if self._critic_step is not None:
            self._critic_step.result()

    def _state(self) -> list[Tensor]:
        return [*self._parameters, *self._agent.buffers(), *leaves(self.optimizer.state), self._stopped]


def _copy_unless_same(held: Tensor, new: Tensor) -> None:
    """The collector reuses its tensors of inputs, which are the large ones."""
    if held.data_ptr() != new.data_ptr():
        held.copy_(new)


def _muon_layers(agent: Agent, config: PpoSettings) -> list[nn.Linear]:
    if config.optimizer != "muon":
        return []
    layers = agent.hidden_layers()
    return guess_hidden_layers(agent) if layers is None else layers
