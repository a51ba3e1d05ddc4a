"""Pushes a flat body to a pose with an upright rod.

A body that slides slowly on a table moves along the force on it, and turns with that force's moment (Lynch, Maekawa
and Tanie, 1992). Any move in the plane is one arc, so a single push makes it, if the line of the right force meets the
body where the rod does not slip. The rod goes to the point of the outline that comes nearest to that, and steers.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import Move
from manibench.envs.utils import poses
from manibench.envs.world.bodies import BodyView
from manibench.envs.world.world import World

_ROD_RADIUS, _ROD_HEIGHT = 0.008, 0.016
_SPACING, _CORNER_MARGIN = 0.004, 0.014
_STANDOFF = 0.01
"""The rod comes down this far from the body."""
_TOUCH = 0.002
_NEAREST_REACH = 0.31
"""The Panda's elbow lets an upright rod come about this near to its base."""
_FRICTION = 1.6
"""Between the rod and the body."""
_SHORTEST_LEAD, _LONGEST_LEAD = 0.018, 0.05
"""How far ahead the rod aims. With less, the drives do not overcome the table's friction."""
_COST_PER_METRE, _BONUS_FOR_STAYING = 0.9, 0.5


@dataclass(frozen=True)
class Outline:
    """A body as seen from above, in its own frame."""

    corners: tuple[tuple[float, float], ...]
    """Anticlockwise."""
    height: float
    centre_of_mass: tuple[float, float]
    lever: float
    """The largest moment that the table's friction resists, over the largest force. In metres."""

    @functools.cached_property
    def contacts(self) -> tuple[float, ...]:
        """For each place where the rod may touch: its x and y, and those of the inward normal."""
        rows: list[float] = []
        for (x0, y0), (x1, y1) in itertools.pairwise((*self.corners, self.corners[0])):
            length = math.hypot(x1 - x0, y1 - y0)
            along_x, along_y = (x1 - x0) / length, (y1 - y0) / length
            for step in range(round((length - 2 * _CORNER_MARGIN) / _SPACING) + 1):
                way = _CORNER_MARGIN + step * _SPACING
                rows += x0 + way * along_x, y0 + way * along_y, -along_y, along_x
        return tuple(rows)


def push_to(world: World, body: BodyView, goal: Tensor, outline: Outline) -> Move:
    """The robot's next move towards bringing `body` to the pose `goal` [num_envs, 7]. It depends only on the state."""
    robot, centre = world.robot, world.constant(*outline.centre_of_mass)
    points, normals = world.constant(*outline.contacts).view(-1, 2, 2).unbind(1)
    turning = _left_of(points - centre) / outline.lever  # A unit force's moment is its product with this.
    arc = _arc(poses.compose(poses.invert(body.pose), goal), centre, outline.lever)
    motions = _best_motions(arc, normals, turning)
    progress = (motions * arc[:, None]).sum(dim=2)

    # Going to another point takes time, so the rod stays where it is for as long as it does nearly as well there.
    rod, places = poses.to_local(body.pose, robot.tool.p)[:, :2], points - _ROD_RADIUS * normals
    aside = (rod[:, None] - places).norm(dim=2)
    is_down = robot.tool.p[:, 2] < outline.height - 0.004
    staying = (1 - aside / 0.025).clamp(min=0) * is_down[:, None]
    scores = progress / arc.norm(dim=1, keepdim=True) - _COST_PER_METRE * aside + _BONUS_FOR_STAYING * staying
    from_root = (places - poses.to_local(body.pose, robot.root.p)[:, None, :2]).norm(dim=2)
    scores -= (_NEAREST_REACH - from_root).clamp(min=0) / 0.02
    envs, best = torch.arange(len(rod), device=rod.device), scores.argmax(dim=1)

    def rod_at(point: Tensor) -> Tensor:
        spot = poses.to_world(body.pose, torch.nn.functional.pad(point, (0, 1))) * world.constant(1.0, 1.0, 0.0)
        # The rod is round, so it may turn with the arm, which spares the wrist.
        now, then = (poses.arctan(way[:, 1], way[:, 0]) for way in (robot.tool.p - robot.root.p, spot - robot.root.p))
        return moves.pointing_down(moves.raised(spot, _ROD_HEIGHT), poses.yaw_of(robot.tool.q) + then - now)

    motion = motions[envs, best] * (0.5 * progress[envs, best, None] + _SHORTEST_LEAD).clamp(max=_LONGEST_LEAD)
    lead = motion[:, :2] + motion[:, 2:] * turning[best]
    # Until the rod touches, nothing keeps it from passing along the side, so it goes straight in.
    clearance = _dot(places[best] - rod, normals[best])
    lead = torch.lerp(lead, _SHORTEST_LEAD * normals[best], (clearance / _TOUCH - 0.5).clamp(0, 1))
    push = Move(rod_at(places[best] + lead), speed=0.6)
    start = rod_at(places[best] - _STANDOFF * normals[best])
    approach = Move(reflexes.funnel(robot, start, outline.height + 0.017 - _ROD_HEIGHT, margin=0.002))
    return reflexes.either(is_down & (aside[envs, best] < _STANDOFF + 0.008), push, approach)


def _arc(goal: Tensor, centre: Tensor, lever: float) -> Tensor:
    """The steady motion to `goal`, in the body's frame: [num_envs, 3], the slide and then the turn times `lever`."""
    turn = poses.yaw_of(goal[:, 3:])[:, None]
    chord = poses.to_world(goal, torch.nn.functional.pad(centre, (0, 1)))[:, :2] - centre
    slide = ((turn / 2).cos() * chord - (turn / 2).sin() * _left_of(chord)) / torch.sinc(turn / (2 * math.pi))
    return torch.cat([slide, lever * turn], dim=1)


def _best_motions(arc: Tensor, normals: Tensor, turning: Tensor) -> Tensor:
    """For each contact, the unit motion [num_envs, contacts, 3] nearest to `arc` that a force there can give."""
    wanted = arc[:, None, :2] + arc[:, None, 2:] * turning
    force = wanted - turning * _dot(turning, wanted) / (1 + _dot(turning, turning))  # By least squares.
    inwards = _dot(force, normals).clamp(min=1e-6)
    sideways = _dot(force, _left_of(normals)).clamp(-_FRICTION * inwards, _FRICTION * inwards)
    force = inwards * normals + sideways * _left_of(normals)
    return torch.nn.functional.normalize(torch.cat([force, _dot(force, turning)], dim=2), dim=2)


def _left_of(vectors: Tensor) -> Tensor:
    """Vectors [..., 2], turned by a quarter."""
    return torch.stack([-vectors[..., 1], vectors[..., 0]], dim=-1)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=-1, keepdim=True)
