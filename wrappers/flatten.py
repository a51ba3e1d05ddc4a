"""Wrappers that turn nested observations and actions into the few tensors that a network works with."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.tensors import flatten
from manibench.wrappers.base import BatchedObservationWrapper, BatchedWrapper


class FlattenRGBDObservationWrapper(BatchedObservationWrapper):
    """Observations become `{"state": [N, n], "rgb": [N, H, W, 3 cameras], "depth": [N, H, W, cameras]}`.

    Each key can be turned off, and an image that the `obs_mode` lacks is left out. With `sep_depth=False`, rgb and
    depth are joined under `"rgbd"`, as int16.
    """

    def __init__(
        self, env: gymnasium.Env, rgb: bool = True, depth: bool = True, state: bool = True, sep_depth: bool = True
    ) -> None:
        super().__init__(env)
        self.include_rgb, self.include_depth, self.include_state, self.sep_depth = rgb, depth, state, sep_depth
        self._derive_spaces()

    def observation(self, observation: Any) -> dict[str, Tensor]:
        return flatten_rgbd(observation, self.include_rgb, self.include_depth, self.include_state, self.sep_depth)


class FlattenActionSpaceWrapper(BatchedWrapper):
    """Puts the actions of several robots side by side in one `Box`. Our envs take them in either form."""

    @property
    def single_action_space(self) -> gymnasium.Space:
        return gymnasium.spaces.flatten_space(super().single_action_space)

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        single = self.single_action_space
        self.action_space = single if self.num_envs == 1 else gymnasium.vector.utils.batch_space(single, self.num_envs)


def flatten_rgbd(observation: Any, rgb: bool, depth: bool, state: bool, sep_depth: bool = True) -> dict[str, Tensor]:
    if not isinstance(observation, Mapping) or "sensor_data" not in observation:
        raise UsageError("The observation has no camera images. Make the env with an obs_mode such as 'rgb'.")
    flat = {}
    if state:
        flat["state"] = flatten({k: v for k, v in observation.items() if k not in ("sensor_data", "sensor_param")})
    for kind in ["rgb"] * rgb + ["depth"] * depth:
        images = {name: camera[kind] for name, camera in observation["sensor_data"].items() if kind in camera}
        if len({image.shape for image in images.values()}) > 1:
            sizes = ", ".join(f"{name} is {image.shape[2]}x{image.shape[1]}" for name, image in images.items())
            raise UsageError(f"Cameras are stacked by channel, so they need one size, but {sizes}. Set sensor_configs.")
        if images:
            flat[kind] = torch.cat([*images.values()], dim=-1) if len(images) > 1 else next(iter(images.values()))
    if not sep_depth and "rgb" in flat and "depth" in flat:
        flat["rgbd"] = torch.cat([flat.pop("rgb"), flat.pop("depth")], dim=-1)
    return flat
