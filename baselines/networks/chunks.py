"""A network for behaviour cloning: it predicts several actions, and plays the first few before it looks again."""

import torch
from torch import Tensor, nn

from manibench.baselines.networks.agent import Agent, AgentSpec, Inputs
from manibench.baselines.networks.features import features_of
from manibench.baselines.networks.layers import GatedNetwork, hidden_of, mlp
from manibench.envs.utils.errors import UsageError


class ChunkAgent(Agent):
    """Its memory is the number of actions that are left to play, and then the chunk from the present action on."""

    def __init__(self, spec: AgentSpec, chunk_size: int, play: int, encoder: nn.Module | None = None) -> None:
        super().__init__(spec)
        self.chunk_size, self._play = chunk_size, play
        self.memory_size = 1 + play * spec.action_size
        self.features = features_of(spec, encoder)
        self.learns_from_images = self.features.learns_from_images
        inputs, outputs = self.features.size, chunk_size * spec.action_size
        # The plain network is for checkpoints of the preset's first version.
        self.head = GatedNetwork(inputs, outputs) if spec.gated_actor else mlp([inputs, 256, 256, 256, outputs], nn.ELU)

    def hidden_layers(self) -> list[nn.Linear]:
        return hidden_of(self.head)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        return self.features.prepare(inputs, update_statistics)

    def chunk(self, inputs: Inputs) -> Tensor:
        """The next actions [n, chunk_size, action_size], from prepared inputs."""
        return self.head(self.features(inputs)).unflatten(1, (self.chunk_size, -1))

    def remember(self, inputs: Inputs, memory: Tensor) -> Tensor:
        left, actions = memory[:, :1], memory[:, 1:]
        going_on = torch.cat([left - 1, actions.roll(-self.spec.action_size, dims=1)], dim=1)
        fresh = torch.cat(
            [torch.full_like(left, self._play - 1), self.chunk(inputs)[:, : self._play].flatten(1)], dim=1
        )
        return torch.where(left > 0, going_on, fresh)

    def action_mean(self, inputs: Inputs) -> Tensor:
        return inputs["memory"][:, 1 : 1 + self.spec.action_size]

    def value(self, inputs: Inputs) -> Tensor:
        raise UsageError("A network that predicts chunks of actions has no critic, so PPO cannot train it.")
