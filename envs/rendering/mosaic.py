"""Lays several cameras' images side by side, as ManiSkill's `render()` does."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_picture(kind: str, image: Tensor) -> Tensor:
    """uint8 [n, height, width, 3] for people to look at: depth in grey up to each env's farthest, ids in colours."""
    if kind in ("rgb", "albedo"):
        return image
    if kind == "position":
        return as_picture("depth", -image[..., 2:])
    if kind == "depth":
        farthest = image.amax(dim=(1, 2), keepdim=True).clamp(min=1)
        return (image.float() / farthest * 255).clamp(min=0).to(torch.uint8).repeat(1, 1, 1, 3)
    return torch.cat([(image.int() * factor % 256).to(torch.uint8) for factor in (11, 61, 127)], dim=-1)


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
