"""The networks of `--preset maniskill`."""

import torch
from torch import Tensor, nn

from manibench.baselines.networks.agent import AgentSpec, Inputs
from manibench.baselines.networks.layers import GAIN, SeparateCriticAgent, SharedFeaturesAgent, checked_image_shape, mlp


class ManiSkillStateAgent(SeparateCriticAgent):
    """ManiSkill's `ppo.py` network, with its parameter names."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.critic = mlp([spec.state_size, 256, 256, 256, 1], nn.Tanh)
        self.actor_mean = mlp([spec.state_size, 256, 256, 256, spec.action_size], nn.Tanh, 0.01 * GAIN)

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.actor_mean(inputs["state"])

    def value(self, inputs: Inputs) -> Tensor:
        return self.critic(inputs["state"])[:, 0]


def nature_cnn(spec: AgentSpec) -> nn.Sequential:
    """The network of Mnih and others (2015) as ManiSkill has it, from floats [n, channels, H, W] to [n, 256]."""
    height, width, channels = checked_image_shape(spec, 36)
    layers: list[nn.Module] = []
    for fan_out, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        layers += [nn.Conv2d(channels, fan_out, kernel, stride), nn.ReLU()]
        height, width, channels = (height - kernel) // stride + 1, (width - kernel) // stride + 1, fan_out
    dense = nn.Sequential(nn.Linear(height * width * channels, 256), nn.ReLU())
    return nn.Sequential(nn.Sequential(*layers, nn.Flatten()), dense)


class ManiSkillRgbAgent(SharedFeaturesAgent):
    """ManiSkill's `ppo_rgb.py` network, with its parameter names: the actor and the critic share a NatureCNN."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        extractors: dict[str, nn.Module] = {"rgb": nature_cnn(spec)}
        if spec.include_state:
            extractors["state"] = nn.Linear(spec.state_size, 256)
        self.feature_net = nn.ModuleDict({"extractors": nn.ModuleDict(extractors)})
        self._extractors = extractors
        self.critic = mlp([256 * len(extractors), 512, 1], nn.ReLU)
        self.actor_mean = mlp([256 * len(extractors), 512, spec.action_size], nn.ReLU, 0.01 * GAIN)

    def _features(self, inputs: Inputs) -> Tensor:
        scaled = inputs | {"rgb": inputs["rgb"].permute(0, 3, 1, 2).float().div_(255)}
        return torch.cat([extractor(scaled[key]) for key, extractor in self._extractors.items()], dim=1)
