"""Distractors are bodies that only the cameras know of. They follow all the scene's own."""

from dataclasses import replace

import torch
from torch import Tensor

from manibench.envs.scene.description import Actor, Box, Cylinder, Scene, Sphere

_BLACK = (0.0, 0.0, 0.0)
"""So that a tint is the whole colour."""
_SHAPES = (Box((1.0, 1.0, 1.0), color=_BLACK), Sphere(1.0, color=_BLACK), Cylinder(1.0, 1.0, color=_BLACK))


def with_distractors(scene: Scene, count: int) -> Scene:
    added = (Actor(f"distractor-{i}", (_SHAPES[i % len(_SHAPES)],), "kinematic", resizable=True) for i in range(count))
    return replace(scene, actors=(*scene.actors, *added))


def merge_distractors(frame: dict[str, Tensor]) -> dict[str, Tensor]:
    """The frame, with its `distractors` as further rows of its `poses`, `boxes` and `tints`."""
    frame = dict(frame)
    poses, half_sizes, colors = frame.pop("distractors").split([7, 3, 3], dim=2)
    boxes = torch.nn.functional.pad(half_sizes, (3, 0))
    if "boxes" in frame:
        upright = torch.nn.functional.pad(torch.ones_like(boxes[..., :1]), (0, 3))
        boxes = torch.cat([boxes, upright], dim=2)[..., : frame["boxes"].shape[2]]
        boxes = torch.cat([frame["boxes"], boxes], dim=1)
    tints = frame["tints"] if "tints" in frame else torch.zeros_like(frame["poses"][:, 1:, :3])
    poses, tints = torch.cat([frame["poses"], poses], dim=1), torch.cat([tints, colors], dim=1)
    return frame | {"poses": poses, "boxes": boxes.contiguous(), "tints": tints}
