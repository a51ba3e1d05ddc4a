"""Lays several cameras' images side by side, as ManiSkill's `render()` does."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_NEAREST_MM, _FARTHEST_MM = 30, 2500
"""The ends of the colour scale for depth."""
_OUTLINE_JUMP = 0.03
"""A jump in depth of this share of the distance gets the darkest outline."""
_DEPTHS_AT_ONCE = 64
"""Colouring a depth image needs many times its memory."""


def as_picture(kind: str, image: Tensor) -> Tensor:
    """uint8 [n, height, width, 3] for people to look at: depth and segmentation ids in colours."""
    if kind in ("rgb", "albedo"):
        return image
    if kind == "position":
        return as_picture("depth", -image[..., 2:])
    if kind == "depth":
        return torch.cat([_depth_picture(depth) for depth in image[..., 0].split(_DEPTHS_AT_ONCE)])
    return torch.cat([(image.int() * factor % 256).to(torch.uint8) for factor in (11, 61, 127)], dim=-1)


def _depth_picture(depth: Tensor) -> Tensor:
    """From red, which is near, to blue, and black where there is nothing. `depth` is [n, height, width], in mm.

    The scale is logarithmic, and the same in every frame. A small object has nearly the colour of the table behind it,
    so it gets an outline: the inverse depth of a plane is linear in the pixels, and its Laplacian is zero.
    """
    distance = depth.float().clamp(min=1)
    nearness = (_FARTHEST_MM / distance).log() / math.log(_FARTHEST_MM / _NEAREST_MM)
    colors = _depth_colors().to(depth.device)[(255 * nearness.clamp(0, 1)).long()]
    inverse = torch.where(depth > 0, 1 / distance, 0)
    around = inverse[:, :-2, 1:-1] + inverse[:, 2:, 1:-1] + inverse[:, 1:-1, :-2] + inverse[:, 1:-1, 2:]
    jump = torch.zeros_like(distance)
    jump[:, 1:-1, 1:-1] = around * distance[:, 1:-1, 1:-1] - 4  # It is positive behind an edge.
    jump -= 2 / distance  # What rounding to millimetres can add.
    brightness = torch.where(depth > 0, 1 - 0.6 * (jump / _OUTLINE_JUMP).clamp(0, 1) ** 2, 0)
    return (colors * brightness[..., None]).to(torch.uint8)


@functools.cache
def _depth_colors() -> Tensor:
    """[256, 3], from far to near. The map's darkest blue is left out, as it looks like the empty background."""
    from matplotlib import colormaps  # It is slow to import, and most programs show no depth.

    return torch.from_numpy(colormaps["turbo"](np.linspace(0.06, 1, 256), bytes=True)[:, :3].astype(np.float32))


def mosaic(pictures: Sequence[Tensor]) -> Tensor:
    """Join pictures [n, height, width, 3] of any sizes: tallest first, those of one width stacked while they fit."""
    if len(pictures) == 1:
        return pictures[0].contiguous()
    ordered = sorted(pictures, key=lambda picture: -picture.shape[1])
    count, height = ordered[0].shape[:2]
    corners, left, top, column_width = [], 0, 0, ordered[0].shape[2]
    for picture in ordered:
        if top + picture.shape[1] > height or picture.shape[2] != column_width:
            left, top, column_width = left + column_width, 0, picture.shape[2]
        corners.append((top, left))
        top += picture.shape[1]
    canvas = ordered[0].new_zeros(count, height, left + column_width, 3)
    for (y, x), picture in zip(corners, ordered, strict=True):
        canvas[:, y : y + picture.shape[1], x : x + picture.shape[2]] = picture
    return canvas
