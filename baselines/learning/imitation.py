"""Fits an agent's actions to demonstrations."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from manibench.baselines import ranks
from manibench.baselines.learning.step import GradientStep, Metrics
from manibench.baselines.networks.agent import Agent, Inputs
from manibench.baselines.networks.chunks import ChunkAgent
from manibench.baselines.networks.layers import ActorCriticAgent
from manibench.baselines.runs.demonstrations import Demonstrations
from manibench.envs.utils.tensors import tree_map

_ACTOR_LEARNING_RATE = 3e-3
_ROUNDING = 0.05
_USES_OF_KEYPOINTS = 4
"""Finding an image's keypoints takes longer than learning from them, so they serve in this many minibatches."""
_UPDATES_FROM_ONE_DRAW = 100


def imitation_loss(actions: Tensor, labels: Tensor) -> Tensor:
    """The mean distance between actions [..., size], rounded off near zero.

    Where the demonstrations go two ways, a squared distance is least between them, and this is least on the commoner.
    """
    return ((actions - labels).square().sum(dim=-1) + _ROUNDING**2).sqrt().mean() - _ROUNDING


class Cloner:
    """Behaviour cloning, with Muon. `distance` is the loss between two tensors [n, steps ahead, action_size]."""

    def __init__(
        self,
        agent: Agent,
        demos: Demonstrations,
        generator: torch.Generator,
        distance: Callable[[Tensor, Tensor], Tensor],
        minibatch_size: int = 256,
    ) -> None:
        self._agent = agent
        self._demos = demos
        self._generator = generator
        self._distance = distance
        self._size = minibatch_size
        self.step = GradientStep(agent, self._loss, muon=True)

    @torch.no_grad()
    def start_at_mean_action(self) -> None:
        """Before an untrained network of ours learns absolute actions, set its last bias to their mean.

        They lie far from zero, and a network that makes such an offset with its weights is too inexact to act.
        """
        agent = self._agent
        if self._demos.are_absolute and isinstance(agent, ChunkAgent | ActorCriticAgent):
            *_, last = (agent.head if isinstance(agent, ChunkAgent) else agent.actor_mean).modules()
            if isinstance(last, nn.Linear):
                last.bias.view(-1, agent.spec.action_size).copy_(self._demos.actions.mean(dim=0))

    def learn(self, learning_rates: Sequence[float]) -> Metrics:
        """One update for each rate. Returns the mean losses."""
        self._agent.train()
        for rate, batch in zip(learning_rates, self._minibatches(), strict=False):
            self.step.learning_rate = rate
            self.step(batch)
        return self.step.finish_update()

    def _loss(self, batch: tuple[Inputs, Tensor]) -> tuple[Tensor, Metrics]:
        agent, (inputs, rows) = self._agent, batch
        added: Metrics = {}
        if isinstance(agent, ChunkAgent):
            actions = agent.chunk(inputs)
        elif type(agent).forward is Agent.forward:  # It adds no loss, and need not have a critic.
            actions = agent.best_action(inputs)[:, None]
        else:
            prediction = agent(inputs)
            actions, added = agent.distribution(prediction.mean, inputs).mode()[:, None], prediction.losses
        loss = self._distance(actions, self._demos.actions_from(rows, steps=actions.shape[1]))
        return sum(added.values(), loss), {"imitation": loss} | added

    def _minibatches(self) -> Iterator[tuple[Inputs, Tensor]]:
        """Prepared inputs and their rows, without end."""
        agent, demos, generator = self._agent, self._demos, self._generator
        while agent.spec.image_shape is None or agent.learns_from_images:
            rows = demos.sample(self._size, generator)
            yield demos.prepared(agent, rows), rows
        while True:
            rows = demos.sample(_UPDATES_FROM_ONE_DRAW * self._size // _USES_OF_KEYPOINTS, generator)
            parts = (demos.prepared(agent, some) for some in rows.split(self._size))
            kept = [{key: value for key, value in part.items() if key != "rgb"} for part in parts]
            inputs = tree_map(lambda *each: torch.cat(each), *kept)
            for _ in range(_USES_OF_KEYPOINTS):
                for chosen in torch.randperm(len(rows), generator=generator, device=rows.device).split(self._size):
                    yield {key: value[chosen] for key, value in inputs.items()}, rows[chosen]


def clone_actor(agent: Agent, demos: Demonstrations, steps: int, logstd: float, seed: int) -> None:
    """Give reinforcement learning a start: fit the normalisers and the actor, and set how widely it explores."""
    if ranks.index() == 0:
        print(f"Cloning {len(demos.lengths):,} demonstrations, of {len(demos):,} steps in all.", flush=True)
    demos.fit_normalizers(agent)
    if steps:
        cloner = Cloner(agent, demos, torch.Generator(demos.actions.device).manual_seed(seed), imitation_loss)
        cloner.start_at_mean_action()
        cloner.learn([_ACTOR_LEARNING_RATE * (1 - step / steps) for step in range(steps)])
    with torch.no_grad():
        agent.actor_logstd.fill_(logstd)
