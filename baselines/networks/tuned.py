"""The networks of `--preset tuned`."""

import functools
import math

import torch
from torch import Tensor, nn

from manibench.baselines.networks.agent import AgentSpec, Inputs, Prediction
from manibench.baselines.networks.features import Features, features_of, robot_state, state_normalizer
from manibench.baselines.networks.layers import (
    ActorCriticAgent,
    GatedNetwork,
    Normalizer,
    SeparateCriticAgent,
    SharedFeaturesAgent,
    checked_image_shape,
    hidden_of,
    mlp,
)

_CACHED_VALUES = 128 * 64 * 64 * 3
"""A CPU encodes images in chunks of about this size, which stay in its cache."""


class TunedStateAgent(SeparateCriticAgent):
    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.normalizer = state_normalizer(spec)
        self.actor_mean, self.critic = _heads(self.normalizer.size, spec)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        return {"state": self.normalizer(inputs["state"], update_statistics)}

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.actor_mean(inputs["state"])

    def value(self, inputs: Inputs) -> Tensor:
        return self.critic(inputs["state"])[:, 0]


class KeypointAgent(SeparateCriticAgent):
    """The state networks, on the robot's state and on keypoints whose filters learn from the actor's gradients."""

    learns_from_images = False

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.features = Features(spec)
        self.actor_mean, self.critic = _heads(self.features.size, spec)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        return self.features.prepare(inputs, update_statistics)

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.actor_mean(self.features(inputs))

    def value(self, inputs: Inputs) -> Tensor:
        return self.critic(self.features(inputs, follow_filters=False))[:, 0]


class EncoderAgent(ActorCriticAgent):
    """The tuned actor and critic on one encoder, which both train: a user's, or else that of `spec.encoder`.

    Where there is privileged state, the critic reads that alone.
    """

    def __init__(self, spec: AgentSpec, encoder: nn.Module | None = None) -> None:
        super().__init__(spec)
        self.features = features_of(spec, encoder)
        self.learns_from_images = self.features.learns_from_images
        self.actor_mean, self.critic = _heads(self.features.size, spec)
        if spec.privileged_size:
            self.privileged_normalizer = Normalizer(spec.privileged_size, spec.gripper_velocities, spec.variance_floor)
            _, self.critic = _heads(spec.privileged_size, spec)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        prepared = self.features.prepare(inputs, update_statistics)
        if "privileged" in inputs:
            prepared["privileged"] = self.privileged_normalizer(inputs["privileged"], update_statistics)
        return prepared

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.actor_mean(self.features(inputs))

    def value(self, inputs: Inputs) -> Tensor:
        return self.critic(inputs["privileged"] if self.spec.privileged_size else self.features(inputs))[:, 0]

    def forward(self, inputs: Inputs) -> Prediction:
        features = self.features(inputs)
        return Prediction(self.actor_mean(features), self.critic(inputs.get("privileged", features))[:, 0])


class GruAgent(SharedFeaturesAgent):
    """An agent with memory, from state or pixels: `train(config, make_agent=GruAgent)`.

    The actor and the critic read a GRU's state beside the present observation. Gradients go back through one
    rollout, so `--num_steps` should be as long as what must be remembered.
    """

    def __init__(self, spec: AgentSpec, memory_size: int = 64) -> None:
        super().__init__(spec)
        self.memory_size = memory_size
        self.features = features_of(spec)
        self.cell = nn.GRUCell(self.features.size, memory_size)
        self.actor_mean, self.critic = _heads(self.features.size + memory_size, spec)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        return self.features.prepare(inputs, update_statistics)

    def remember(self, inputs: Inputs, memory: Tensor) -> Tensor:
        return self.cell(self.features(inputs), memory)

    def _features(self, inputs: Inputs) -> Tensor:
        return torch.cat([self.features(inputs), inputs["memory"]], dim=1)


class PatchEncoder(nn.Module):
    """Images and the robot's state to a vector. The convolutions do not overlap, which makes them cheap on a CPU."""

    def __init__(self, spec: AgentSpec, size: int) -> None:
        super().__init__()
        height, width, channels = checked_image_shape(spec, 8)
        self.patches = nn.Sequential(
            nn.Conv2d(channels, 16, 4, 4), nn.ReLU(True), nn.Conv2d(16, 32, 2, 2), nn.ReLU(True)
        )
        self.dense = nn.Linear((height // 8) * (width // 8) * 32, 64)
        self.head = mlp([64 + spec.state_size * spec.include_state, 128, size], nn.ELU, 0.1)

    def forward(self, rgb: Tensor, state: Tensor) -> Tensor:
        whole = rgb.device.type != "cpu" or torch.compiler.is_compiling()
        chunks = [rgb] if whole else rgb.split(max(1, _CACHED_VALUES // rgb.shape[1:].numel()))
        features = torch.cat([self._features(chunk) for chunk in chunks])
        return self.head(torch.cat([nn.functional.elu(features), state], dim=1))

    def _features(self, rgb: Tensor) -> Tensor:
        pixels = rgb.permute(0, 3, 1, 2).float().sub_(128).div_(64)
        return self.dense(self.patches(pixels).permute(0, 2, 3, 1).flatten(1))


class TunedRgbAgent(SharedFeaturesAgent):
    """The actor and the critic share an encoder, which learns from PPO's gradients alone. Checkpoints before
    format 3 have it in place of `KeypointAgent`.
    """

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.normalizer = state_normalizer(spec) if spec.include_state else None
        self.encoder = PatchEncoder(spec, 64)
        size = 64 + spec.state_size * spec.include_state
        self.actor_mean, self.critic = _heads(size, spec)

    def hidden_layers(self) -> list[nn.Linear]:
        return hidden_of(self.encoder.head, self.actor_mean, self.critic)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        return {"rgb": inputs["rgb"], "state": robot_state(self.normalizer, inputs, update_statistics)}

    def _features(self, inputs: Inputs) -> Tensor:
        return torch.cat([inputs["state"], self.encoder(inputs["rgb"], inputs["state"])], dim=1)


class EstimatingRgbAgent(ActorCriticAgent):
    """The encoder learns to estimate the simulator's state, and the actor acts on that estimate.

    Regression finds a two-pixel cube far sooner than rewards do. And as PPO's gradients stop at the estimate, which
    the rollout stores, PPO's epochs cost what a state policy's do. The critic reads the true state.
    """

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.normalizer = state_normalizer(spec) if spec.include_state else None
        self.privileged_normalizer = Normalizer(spec.privileged_size, spec.gripper_velocities, spec.variance_floor)
        self._known = spec.state_size * spec.include_state
        self.encoder = PatchEncoder(spec, spec.privileged_size - self._known)
        self.actor_mean, self.critic = _heads(spec.privileged_size, spec)

    def hidden_layers(self) -> list[nn.Linear]:
        return hidden_of(self.encoder.head, self.actor_mean, self.critic)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        state = robot_state(self.normalizer, inputs, update_statistics)
        prepared = {"rgb": inputs["rgb"], "state": state, "estimate": self.encoder(inputs["rgb"], state).detach()}
        if "privileged" in inputs:
            prepared["privileged"] = self.privileged_normalizer(inputs["privileged"], update_statistics)
        return prepared

    def action_mean(self, inputs: Inputs) -> Tensor:
        return self.actor_mean(torch.cat([inputs["state"], inputs["estimate"]], dim=1))

    def value(self, inputs: Inputs) -> Tensor:
        return self.critic(inputs["privileged"])[:, 0]

    def forward(self, inputs: Inputs) -> Prediction:
        losses = {}
        if self.training:
            some = slice(math.ceil(len(inputs["rgb"]) / 8))  # A minibatch is in random order.
            estimate, truth = self.encoder(inputs["rgb"][some], inputs["state"][some]), inputs["privileged"][some]
            losses["state_estimate"] = nn.functional.smooth_l1_loss(estimate, truth[:, self._known :], beta=0.1)
        return Prediction(self.action_mean(inputs), self.value(inputs), losses)


def _heads(inputs: int, spec: AgentSpec) -> tuple[nn.Module, nn.Module]:
    """An actor and a critic."""
    elu = functools.partial(nn.ELU, inplace=True)  # Its backward pass then needs no exponential.
    actions = spec.action_size
    actor: nn.Module
    if not spec.gated_actor:
        actor = mlp([inputs, 128, 128, actions], elu, 0.01)
    elif spec.pose_columns:  # There are then several times as many inputs.
        actor = GatedNetwork(inputs, actions, width=128, blocks=3)
    else:
        actor = GatedNetwork(inputs, actions)
    return actor, mlp([inputs, 128, 128, 1], elu, 0.1)
