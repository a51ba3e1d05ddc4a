"""What the tuned networks read: the robot's state, standardised, and beside it what an encoder finds in the images.

Each kind of features has a `size`, a `prepare` whose result a rollout stores, and a `forward` from that to [n, size].
"""

import torch
from torch import Tensor, nn

from manibench.baselines.networks.agent import Agent, AgentSpec, Inputs
from manibench.baselines.networks.keypoints import Keypoints
from manibench.baselines.networks.layers import Normalizer, checked_image_shape
from manibench.baselines.networks.maniskill import nature_cnn
from manibench.baselines.networks.relative_poses import RelativePoses
from manibench.baselines.networks.sparse_cnn import SparseCnn
from manibench.envs.utils.errors import UsageError

_STRIDE = 8
"""The points of one image in this many are enough for their running statistics."""


class RelativePoseNormalizer(Normalizer):
    """Standardises the state and, after its columns, its relative poses."""

    def __init__(self, spec: AgentSpec) -> None:
        relative_poses = RelativePoses(spec.pose_columns, spec.point_columns)
        super().__init__(spec.state_size + relative_poses.size, spec.gripper_velocities, spec.variance_floor)
        self.relative_poses = relative_poses

    def forward(self, values: Tensor, update: bool = False) -> Tensor:
        return super().forward(torch.cat([values, self.relative_poses(values)], dim=1), update)


class Features(nn.Module):
    """The state and the images' keypoints, whichever the policy has, standardised and side by side."""

    name, learns_from_images = "keypoints", False

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self.normalizer = state_normalizer(spec) if spec.include_state else None
        self.size = 0 if self.normalizer is None else self.normalizer.size
        self.keypoints = None
        if spec.image_shape is not None:
            _, _, channels = checked_image_shape(spec, 8)
            cameras, has_depth = (channels - spec.depth_channels) // 3, spec.depth_channels > 0
            self.keypoints = Keypoints(cameras, has_depth, spec.faintest_contrast, spec.keypoints_by_colour)
            self.point_normalizer = Normalizer(self.keypoints.size)
            self.size += self.keypoints.size

    def prepare(self, inputs: Inputs, update_statistics: bool) -> Inputs:
        prepared = {"state": robot_state(self.normalizer, inputs, update_statistics)}
        if self.keypoints is not None:
            points, slopes = self.keypoints(inputs["rgb"])
            prepared["rgb"] = inputs["rgb"]
            prepared["points"] = self.point_normalizer(points.flatten(1), update_statistics)
            prepared["slopes"] = slopes * self.point_normalizer.scale().view(points.shape[1:])[:, :, None]
            prepared["tangents"] = self.keypoints.along(prepared["slopes"]).detach()
        return prepared

    def forward(self, prepared: Inputs, follow_filters: bool = True) -> Tensor:
        """With `follow_filters`, the points move as the filters have since `prepare`, to first order."""
        if self.keypoints is None:
            return prepared["state"]
        points = prepared["points"]
        if follow_filters:
            points = points + (self.keypoints.along(prepared["slopes"]) - prepared["tangents"])
        return torch.cat([prepared["state"], points], dim=1)


class CnnFeatures(nn.Module):
    """With a `SparseCnn` for each camera, and for each frame of a stack."""

    name, learns_from_images = "cnn", False

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        height, width, channels = checked_image_shape(spec, 8)
        cameras, self._has_depth = (channels - spec.depth_channels) // 3, spec.depth_channels > 0
        self.normalizer = state_normalizer(spec) if spec.include_state else None
        self._cnns = [SparseCnn(height, width, channels // cameras) for _ in range(cameras)]
        self.cameras = nn.ModuleList(self._cnns)
        self.point_normalizer = Normalizer(sum(cnn.size for cnn in self._cnns), floor=spec.variance_floor)
        self.size = (0 if self.normalizer is None else self.normalizer.size) + self.point_normalizer.size

    def prepare(self, inputs: Inputs, update_statistics: bool) -> Inputs:
        rgb = inputs["rgb"]
        prepared = {"state": robot_state(self.normalizer, inputs, update_statistics), "rgb": rgb}
        for camera, cnn in enumerate(self._cnns):
            images = rgb[..., 3 * camera : 3 * camera + 3]
            if self._has_depth:
                images = torch.cat([images, rgb[..., 3 * len(self._cnns) + camera, None]], dim=3)
            prepared[f"patches{camera}"], prepared[f"summaries{camera}"] = cnn.select(images, update_statistics)
        if update_statistics:
            self.point_normalizer(self._points({key: value[::_STRIDE] for key, value in prepared.items()}), update=True)
        # As with the state, a sample keeps the statistics with which the policy acted on it.
        statistics = torch.stack([self.point_normalizer.mean, self.point_normalizer.scale()])
        return prepared | {"statistics": statistics.repeat(len(rgb), 1, 1)}

    def forward(self, prepared: Inputs) -> Tensor:
        mean, scale = prepared["statistics"].unbind(dim=1)
        return torch.cat([prepared["state"], (self._points(prepared) - mean) * scale], dim=1)

    def _points(self, prepared: Inputs) -> Tensor:
        return torch.cat(
            [cnn(prepared[f"patches{i}"], prepared[f"summaries{i}"]) for i, cnn in enumerate(self._cnns)], 1
        )


class EncodedFeatures(nn.Module):
    """With any module as the encoder: of the images, beside the robot's state, or else of the state.

    An encoder of images whose weights are all frozen sees each image once, in `prepare`, and stays in eval mode.
    """

    def __init__(self, spec: AgentSpec, encoder: nn.Module, name: str | None = None) -> None:
        """`name` is its value of `--encoder`, if it is one of ours."""
        super().__init__()
        self.name = name
        self.normalizer = state_normalizer(spec) if spec.include_state else None
        self.encoder = encoder
        self._reads_images = spec.image_shape is not None
        self._is_frozen = self._reads_images and {each.requires_grad for each in encoder.parameters()} == {False}
        self.learns_from_images = not self._is_frozen
        example = {"state": torch.zeros(2, spec.state_size)}
        if spec.image_shape is not None:
            example["rgb"] = torch.zeros(2, *spec.image_shape, dtype=torch.uint8)
        with torch.no_grad():
            self.size = self.eval()(self.prepare(example, update_statistics=False)).shape[1]
        self.train()

    def train(self, mode: bool = True) -> "EncodedFeatures":
        super().train(mode)
        self.encoder.train(mode and not self._is_frozen)
        return self

    def prepare(self, inputs: Inputs, update_statistics: bool) -> Inputs:
        prepared = {"state": robot_state(self.normalizer, inputs, update_statistics)}
        if self._reads_images:
            prepared["rgb"] = inputs["rgb"]
        return prepared | {"encoded": self._encode(prepared)} if self._is_frozen else prepared

    def forward(self, prepared: Inputs) -> Tensor:
        encoded = prepared["encoded"] if self._is_frozen else self._encode(prepared)
        return torch.cat([prepared["state"], encoded], dim=1) if self._reads_images else encoded

    def _encode(self, prepared: Inputs) -> Tensor:
        given = prepared["rgb"].permute(0, 3, 1, 2).float().div_(255) if self._reads_images else prepared["state"]
        encoded = self.encoder(given)
        if encoded.ndim != 2:
            raise UsageError(f"An encoder must give [n, features], got {list(encoded.shape)}. End it in nn.Flatten().")
        return encoded


AnyFeatures = Features | CnnFeatures | EncodedFeatures


def features_of(spec: AgentSpec, encoder: nn.Module | None = None) -> AnyFeatures:
    """With a user's encoder, or else with that which `spec.encoder` names."""
    if encoder is not None:
        return EncodedFeatures(spec, encoder)
    if spec.image_shape is not None and spec.encoder == "cnn":
        return CnnFeatures(spec)
    if spec.image_shape is not None and spec.encoder == "nature":
        return EncodedFeatures(spec, nature_cnn(spec), "nature")
    return Features(spec)


def encoder_name(agent: Agent) -> str | None:
    """Which of `--encoder`'s the agent reads its images with, if any."""
    names = (module.name for module in agent.modules() if isinstance(module, AnyFeatures))
    return next(names, None) if agent.spec.image_shape is not None else None


def state_normalizer(spec: AgentSpec) -> Normalizer:
    if spec.pose_columns:
        return RelativePoseNormalizer(spec)
    return Normalizer(spec.state_size, spec.gripper_velocities, spec.variance_floor)


def robot_state(normalizer: Normalizer | None, inputs: Inputs, update_statistics: bool) -> Tensor:
    """Standardised; or with no columns, for a policy that may not read it."""
    if normalizer is None:
        return inputs["rgb"].new_zeros(len(inputs["rgb"]), 0, dtype=torch.float32)
    return normalizer(inputs["state"], update_statistics)
