"""Puts photographs behind what cameras see."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from manibench.envs.scene.camera import Camera, GreenScreen
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import UsageError, check_choice


class Backgrounds:
    """Those of the cameras that have a `green_screen`."""

    def __init__(self, scene: Scene, cameras: Sequence[Camera], device: torch.device) -> None:
        self._screens = {
            camera.name: (_photograph(camera, screen).to(device), _hidden_ids(scene, screen).to(device))
            for camera in cameras
            if (screen := camera.green_screen) is not None
        }

    def __contains__(self, camera: str) -> bool:
        return camera in self._screens

    def behind(self, camera: str, rgb: Tensor, segmentation: Tensor) -> Tensor:
        photograph, is_hidden = self._screens[camera]
        return torch.where(is_hidden[segmentation.int()], photograph, rgb)


def _photograph(camera: Camera, screen: GreenScreen) -> Tensor:
    """uint8 [height, width, 3], stretched without smoothing, as ManiSkill does it."""
    try:
        with Image.open(screen.path) as image:
            pixels = torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("RGB"), np.float32))
    except OSError as error:
        raise UsageError(f"Cannot read the green screen's picture {screen.path}: {error}") from error
    size = camera.height, camera.width
    stretched = torch.nn.functional.interpolate(pixels.movedim(2, 0)[None], size, mode="bilinear")
    return stretched[0].movedim(0, 2).round().to(torch.uint8).contiguous()


def _hidden_ids(scene: Scene, screen: GreenScreen) -> Tensor:
    """bool, by segmentation id."""
    hidden = [check_choice("body", name, scene.body_names) for name in screen.hides]
    return torch.tensor([True, *(name in hidden for name in scene.body_names)], device="cpu")
