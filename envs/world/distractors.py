"""Chooses the places, sizes and colours of distractors: things on the table that only cameras see."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.rendering.parts import shape_parts
from manibench.envs.scene.description import TABLE, Actor, Ground, Link
from manibench.envs.utils.poses import rotate
from manibench.envs.world.world import World

_HALF_SIZES = 0.012, 0.03
_SPREAD = 0.25
"""Metres, in x and in y, from the middle of the task's objects."""
_CLEARANCE = 0.06
"""From a distractor's centre to the ball around any other body."""
_TRIES = 8
_COARSE_EDGE = 0.03


def is_scenery(body: Link | Actor) -> bool:
    """Whether it is the table or the floor."""
    return body.name == TABLE or any(isinstance(shape, Ground) for shape in body.shapes)


class Distractors:
    def __init__(self, world: World, count: int, is_object: Sequence[bool]) -> None:
        """`is_object` marks the bodies of the scene that the distractors gather around."""
        self._world, self._count = world, count
        bodies = world.scene.bodies
        bounds = {row: _bounds(body) for row, body in enumerate(bodies) if body.shapes and not is_scenery(body)}
        lows, highs = np.array(list(bounds.values())).swapaxes(0, 1)
        self._obstacles = world.columns([row + 1 for row in bounds])
        self._centres = world.constant(*((lows + highs) / 2).ravel()).view(-1, 3)
        self._radii = world.constant(*np.linalg.norm(highs - lows, axis=1) / 2)
        self._objects = world.columns([row + 1 for row in bounds if is_object[row]] or [row + 1 for row in bounds])
        table = next(actor for actor in world.scene.actors if actor.name == TABLE)
        low, high = _bounds(table, table.pose.matrix())
        self._corners = world.constant(*low[:2] + _CLEARANCE), world.constant(*high[:2] - _CLEARANCE)
        self._top = float(high[2])

    def draw(self, rng: EpisodeRandom) -> Tensor:
        """[num_envs, count * 13]: each one's pose, half sizes, and sRGB colour from 0 to 255.

        Each takes the first of a few places that is clear of the bodies and of the others, or else the clearest.
        """
        poses = self._world.body_poses
        objects, obstacles = poses[:, self._objects, :2], poses[:, self._obstacles]
        middle = (objects.amin(dim=1, keepdim=True) + objects.amax(dim=1, keepdim=True)) / 2
        centres = obstacles[..., :3] + rotate(obstacles[..., 3:], self._centres)
        spots = middle + rng.uniform(2 * self._count * _TRIES, -_SPREAD, _SPREAD).unflatten(1, (-1, 2))
        spots = torch.nn.functional.pad(spots.clamp(*self._corners), (0, 1), value=self._top)
        room = (_distances(spots, centres) - self._radii).amin(dim=2)
        rows = []
        for index in range(self._count):
            own = slice(index * _TRIES, (index + 1) * _TRIES)
            chosen = room[:, own].clamp(max=_CLEARANCE).argmax(dim=1)
            spot = spots[:, own].take_along_dim(chosen[:, None, None], dim=1)
            room = torch.minimum(room, _distances(spots, spot)[..., 0] - _HALF_SIZES[1])
            half_sizes = rng.uniform(3, *_HALF_SIZES)
            rows += [spot[:, 0, :2], self._top + half_sizes[:, 2:], rng.yaw(), half_sizes, rng.uniform(3, 0, 255)]
        return torch.cat(rows, dim=1)


def _distances(points: Tensor, others: Tensor) -> Tensor:
    """[num_envs, points, others]. Axis by axis is several times quicker than a norm over three numbers."""
    x, y, z = (points[:, :, None, axis] - others[:, None, :, axis] for axis in range(3))
    return (x * x + y * y + z * z).sqrt()


def _bounds(body: Link | Actor, frame: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the box around its visible shapes: in its own frame, or after the transform `frame` [4, 4]."""
    shapes = [shape for shape in body.shapes if shape.visible] or body.shapes
    points = np.concatenate([part.vertices for shape in shapes for part in shape_parts(shape, _COARSE_EDGE)])
    if frame is not None:
        points = points @ frame[:3, :3].T + frame[:3, 3]
    return points.min(axis=0), points.max(axis=0)
