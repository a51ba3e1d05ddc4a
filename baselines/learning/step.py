"""A loss becomes a change of the weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from manibench.baselines import ranks
from manibench.baselines.learning.graphs import Graphed, Tensors
from manibench.baselines.learning.optimizer import Optimizer, State, muon_layers
from manibench.baselines.networks.layers import SeparateCriticAgent
from manibench.envs import UsageError
from manibench.envs.utils.tensors import leaves

Metrics = dict[str, Tensor]


class GradientStep:
    """`step(batch)` takes the gradients of `loss(batch)`, averages them over the ranks, clips them and applies them.

    Every way of running faster wraps that one loss. Set `learning_rate` before the first step, and call
    `finish_update` after each series of steps. Give it to `Run.keep`, so that the optimiser's state is saved.

    Args:
        module: its parameters are trained.
        loss: from a batch to a scalar, and a dict of scalars to log.
        select: turns what `step` is given into the batch. Graphs copy their input, so it pays to give only rows.
        muon: train the hidden layers with Muon. Adam trains everything else.
        max_grad_norm: gradients are scaled down to this norm.
        stop_if: a metric's name and a limit. From the step that passes it, the update changes nothing.
        compiled: run the loss through `torch.compile`.
        graphs: replay each step as a CUDA graph. `step` must then be given a dict of tensors.
        critic_thread: `Run.critic_thread`. The critic learns on it, and no weight changes by a bit.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[[Any], tuple[Tensor, Metrics]],
        *,
        select: Callable[[Any], Any] | None = None,
        muon: bool = False,
        max_grad_norm: float | None = None,
        stop_if: tuple[str, float] | None = None,
        compiled: bool = False,
        graphs: bool = False,
        critic_thread: Executor | None = None,
    ) -> None:
        self._module = module
        self._loss = torch.compile(loss, dynamic=False) if compiled else loss
        self._select = select
        self._max_grad_norm = max_grad_norm
        self._stop_if = stop_if
        self._parameters = list(module.parameters())
        self._optimizer = Optimizer(module, 0.0, muon_layers(module) if muon else (), for_graphs=graphs)
        self._stopped = self._parameters[0].new_zeros(())
        self._can_look = self._stopped.is_cpu
        """A GPU would have to be waited for, so there the optimiser is told to skip the remaining steps."""
        self._rows: list[Tensor] = []
        self._metric_names: list[str] = []
        self._trained: list[nn.Parameter] = []
        """The parameters that get gradients."""

        self._thread = None if compiled or graphs else critic_thread
        self._on_thread = [] if self._thread is None else list(module.get_submodule("critic").parameters())
        elsewhere = set(self._on_thread)
        self._not_on_thread = [parameter for parameter in self._parameters if parameter not in elsewhere]
        self._outside: set[Tensor] = set()
        """Weights that the loss reaches and the module has not, which the user may train in some other way."""

        # With several ranks a step is two graphs, as they average their gradients in between.
        self._whole_step, self._first_half, self._second_half = (
            Graphed("The update", function, self._written_tensors, enabled=graphs)
            for function in (self._learn, self._gradients_to_share, self._apply_shared_gradients)
        )

    @property
    def learning_rate(self) -> float:
        """It may be set between any two steps."""
        return self._optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._optimizer.learning_rate = rate

    @property
    def has_stopped(self) -> bool:
        """Whether `stop_if` is known to have ended this update, so that further steps would be wasted."""
        return self._can_look and bool(self._stopped)

    def __call__(self, batch: Any) -> None:
        if ranks.count() == 1:
            self._rows.append(self._whole_step(batch)["row"])
        else:
            own = self._first_half(batch)
            self._second_half({"shared": ranks.average(own["to_share"])})
            self._rows.append(own["row"])

    def finish_update(self) -> Metrics:
        """The means of the loss's metrics over the steps since the last call, and `weight_norm`, on the device."""
        table = torch.stack(self._rows)
        self._rows.clear()
        self._stopped.zero_()
        counted = 1 - table[:, 0]
        means = dict(zip(self._metric_names, counted @ table[:, 1:] / counted.sum(), strict=True))
        return means | {"weight_norm": get_total_norm([parameter.detach() for parameter in self._parameters])}

    def state_dict(self) -> State:
        """The optimiser's."""
        return self._optimizer.state

    def load_state_dict(self, state: State) -> None:
        self._optimizer.restore(state)

    def _learn(self, batch: Any) -> Tensors:
        row, watched = self._gradients(batch)
        self._apply_gradients(watched)
        return {"row": row}

    def _gradients_to_share(self, batch: Any) -> Tensors:
        """The metric that `stop_if` watches goes with the gradients, in one vector."""
        row, watched = self._gradients(batch)
        self._trained = [parameter for parameter in self._parameters if parameter.grad is not None]
        gradients = [parameter.grad.flatten() for parameter in self._parameters if parameter.grad is not None]
        return {"row": row, "to_share": torch.cat([watched[None], *gradients])}

    def _apply_shared_gradients(self, inputs: Tensors) -> Tensors:
        watched, *gradients = inputs["shared"].split([1, *(each.numel() for each in self._trained)])
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
        self._apply_gradients(watched[0])
        return {}

    def _gradients(self, given: Any) -> tuple[Tensor, Tensor]:
        """Returns a row, of whether the update had already stopped and then the metrics; and the watched metric."""
        for parameter in self._parameters:
            parameter.grad = None
        batch = given if self._select is None else self._select(given)
        if self._thread is None:
            loss, metrics = self._loss(batch)
            loss.backward()
        else:
            metrics = self._gradients_on_two_threads(batch, self._thread)
        if self._stop_if is not None and self._stop_if[0] not in metrics:
            raise UsageError(
                f"The update stops by the metric {self._stop_if[0]}, and the loss gives only {list(metrics)}. Return "
                "it too, or switch that off, which in PPO is --target_kl None."
            )
        self._metric_names = list(metrics)
        row = torch.stack([self._stopped, *(value.detach() for value in metrics.values())])
        return row, row[0 if self._stop_if is None else 1 + self._metric_names.index(self._stop_if[0])]

    def _gradients_on_two_threads(self, batch: Any, thread: Executor) -> Metrics:
        """Both differentiate the same scalar: one by the critic's weights, and one by all else that it depends on."""
        assert isinstance(self._module, SeparateCriticAgent)
        with self._module.valuing_on(thread):
            loss, metrics = self._loss(batch)
        if not self._rows:  # Looking at every step would cost a twentieth of the update.
            self._outside |= _weights_behind(loss).difference(self._parameters)
        critic = thread.submit(_differentiate, loss, self._on_thread)
        _differentiate(loss, [*self._not_on_thread, *self._outside])
        critic.result()
        return metrics

    def _apply_gradients(self, watched: Tensor) -> None:
        if self._stop_if is not None:
            self._stopped.copy_(torch.maximum(self._stopped, watched > self._stop_if[1]))
        if self._max_grad_norm is not None:
            norm = get_total_norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])

        def move(parameters: list[nn.Parameter]) -> None:
            if self._max_grad_norm is not None:
                clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
            self._optimizer.step(self._stopped, parameters)

        critic = None if self._thread is None else self._thread.submit(move, self._on_thread)
        move(self._not_on_thread)
        if critic is not None:
            critic.result()

    def _written_tensors(self) -> list[Tensor]:
        return [*self._parameters, *self._module.buffers(), *leaves(self._optimizer.state), self._stopped]


def _differentiate(loss: Tensor, weights: Sequence[Tensor]) -> None:
    if not_frozen := [weight for weight in weights if weight.requires_grad]:
        loss.backward(inputs=not_frozen, retain_graph=True)


def _weights_behind(loss: Tensor) -> set[Tensor]:
    """The tensors to which `loss.backward()` would give a gradient."""
    nodes: list[Any] = [loss.grad_fn]
    seen, weights = {None}, set()
    for node in nodes:
        if node not in seen:
            seen.add(node)
            if earlier := node.next_functions:
                nodes += [each for each, _ in earlier]
            else:
                weights.add(node.variable)
    return weights
