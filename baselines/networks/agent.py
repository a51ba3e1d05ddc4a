"""What PPO needs from a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from manibench.envs.utils.tensors import flatten
from manibench.wrappers.flatten import flatten_rgbd

Inputs = dict[str, Tensor]
"""`state` is float32 [n, state_size] and `rgb` uint8 [n, H, W, C]. Training may add `privileged`, like `state`.

`rgb` has three channels for each camera and then, with `include_depth`, one more for each: see `depth_as_bytes`."""

_HALF_DEPTH = 400
"""Millimetres."""


@dataclass(frozen=True)
class AgentSpec:
    """All that is needed to build a network. It is saved in the checkpoint."""

    preset: str
    action_size: int
    state_size: int
    """The size of everything in the observation but the images."""
    image_shape: tuple[int, int, int] | None = None
    """Height, width and channels, or None for a state policy."""
    include_state: bool = True
    """Whether the actor may read `state`."""
    privileged_size: int = 0
    """The size of the full state observation, if training may read it. Its first `state_size` columns are `state`."""
    gripper_velocities: tuple[int, ...] = ()
    """The columns of `state` that hold them. The tuned networks ignore these: during a grasp PhysX reports up to
    0.3 m/s for fingers that are at rest, so a policy that reads them does not transfer."""
    variance_floor: float = 1e-4
    """Added to each column's variance by the tuned networks' normalisers."""
    encoder: str = "patches"
    """How the tuned network reads images when it has no privileged state: `keypoints` or `patches`."""
    depth_channels: int = 0
    """How many of the image's channels, the last ones, are depth. Checkpoints before format 3 always say 0."""


@dataclass(frozen=True)
class Prediction:
    mean: Tensor
    """[n, action_size]"""
    value: Tensor
    """[n]"""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """Scalars that are added to PPO's loss, and logged under `losses/`."""


class Agent(nn.Module):
    """A Gaussian policy and a critic. A subclass defines `action_mean` and `value`."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self.spec = spec
        self.actor_logstd = nn.Parameter(torch.full((1, spec.action_size), -0.5))

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        """Preprocessing that PPO's gradients do not pass through. The rollout stores the result."""
        return inputs

    def action_mean(self, inputs: Inputs) -> Tensor:
        """[n, action_size]. It must work without `privileged`."""
        raise NotImplementedError

    def value(self, inputs: Inputs) -> Tensor:
        """[n]"""
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> Prediction:
        """Override this to share work between the actor and the critic, or to add losses."""
        return Prediction(self.action_mean(inputs), self.value(inputs))


MakeAgent = Callable[[AgentSpec], Agent]


def policy_inputs(observation: Any, with_depth: bool = False) -> Inputs:
    """From an env's own observation, or from one that `FlattenRGBDObservationWrapper` has flattened."""
    if not isinstance(observation, Mapping):
        return {"state": observation}
    if "sensor_data" in observation:
        observation = flatten_rgbd(observation, rgb=True, depth=with_depth, state=True)
    if "rgb" not in observation:
        return {"state": flatten(observation)}
    inputs = {key: observation[key] for key in ("state", "rgb") if key in observation}
    if with_depth and "depth" in observation:
        inputs["rgb"] = torch.cat([inputs["rgb"], depth_as_bytes(observation["depth"])], dim=3)
    return inputs


def depth_as_bytes(depth: Tensor) -> Tensor:
    """Inverse depth, finest near the camera: a step is 2.5 mm at 10 cm and 12 mm at 70 cm. Nothing seen is 0."""
    return torch.where(depth > 0, 255 * _HALF_DEPTH / (depth.float() + _HALF_DEPTH), 0).to(torch.uint8)
