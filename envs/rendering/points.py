"""ManiSkill's `sensor_data` and `pointcloud` observations, from colour, depth and segmentation images."""

import torch
from torch import Tensor

from manibench.envs.rendering.rig import CameraImages


def as_raw_textures(images: CameraImages, parameters: CameraImages) -> CameraImages:
    """For each camera, uint8 RGBA `Color`, and int16 `PositionSegmentation`: x, y and z in millimetres, then the id."""
    textures = {}
    for name, image in images.items():
        position = _positions(image["depth"], parameters[name]["intrinsic_cv"]).to(torch.int16)
        alpha = (image["segmentation"] != 0).to(torch.uint8) * 255
        textures[name] = {
            "PositionSegmentation": torch.cat([position, image["segmentation"]], dim=3),
            "Color": torch.cat([image["rgb"], alpha], dim=3),
        }
    return textures


def as_point_cloud(images: CameraImages, parameters: CameraImages) -> dict[str, Tensor]:
    """A point for each pixel of each camera: `xyzw` in the world frame, all zero where nothing is seen."""
    clouds = []
    for name, image in images.items():
        position = _positions(image["depth"], parameters[name]["intrinsic_cv"]) / 1000
        local = torch.cat([position, image["segmentation"] != 0], dim=3).flatten(1, 2)
        clouds.append(local @ parameters[name]["cam2world_gl"].mT)
    others = {kind: [image[kind].flatten(1, 2) for image in images.values()] for kind in ("rgb", "segmentation")}
    return {key: torch.cat(parts, dim=1) for key, parts in ({"xyzw": clouds} | others).items()}


def _positions(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """float32 [envs, height, width, 3], in millimetres and the camera's OpenGL frame: x right, y up, z backwards."""
    height, width = depth.shape[1:3]
    right, down = (torch.arange(n, dtype=torch.float32, device=depth.device) + (1 - n) / 2 for n in (width, height))
    x, y = torch.meshgrid(right / intrinsics[0, 0, 0], -down / intrinsics[0, 1, 1], indexing="xy")
    return depth * torch.stack([x, y, -torch.ones_like(x)], dim=2)
