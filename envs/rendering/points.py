"""ManiSkill's `sensor_data` and `pointcloud` observations, from colour, depth and segmentation images."""

import torch
from torch import Tensor

CameraImages = dict[str, dict[str, Tensor]]
"""Camera name, then kind of image, then [num_envs, height, width, channels]."""


def as_raw_textures(images: CameraImages, parameters: CameraImages) -> CameraImages:
    """For each camera, uint8 RGBA `Color`, and int16 `PositionSegmentation`: x, y and z in millimetres, then the id."""
    textures = {}
    for name, image in images.items():
        position = pixel_positions(image["depth"], parameters[name]["intrinsic_cv"]).to(torch.int16)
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
        position = pixel_positions(image["depth"], parameters[name]["intrinsic_cv"]) / 1000
        local = torch.cat([position, image["segmentation"] != 0], dim=3).flatten(1, 2)
        clouds.append(local @ parameters[name]["cam2world_gl"].mT)
    others = {kind: [image[kind].flatten(1, 2) for image in images.values()] for kind in ("rgb", "segmentation")}
    return {key: torch.cat(parts, dim=1) for key, parts in ({"xyzw": clouds} | others).items()}


def pixel_positions(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """float32 [envs, height, width, 3], in millimetres and the camera's OpenGL frame: x right, y up, z backwards."""
    height, width = depth.shape[1:3]
    columns, rows = (torch.arange(n, dtype=torch.float32, device=depth.device) + 0.5 for n in (width, height))
    fx, skew, cx, _, fy, cy = intrinsics[:, :2].reshape(-1, 6, 1, 1).unbind(1)
    down = (rows[:, None] - cy) / fy
    x, y = torch.broadcast_tensors((columns - cx - skew * down) / fx, -down)
    return depth * torch.stack([x, y, -torch.ones_like(x)], dim=3)
