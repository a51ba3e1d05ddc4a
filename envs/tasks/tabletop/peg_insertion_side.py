"""PegInsertionSide-v1."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor, Box, Pose
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import TabletopTask, base_camera, peg, render_camera, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.utils.errors import UsageError
from manibench.envs.world.world import World

_HEAD, _TAIL, _WOOD = (
    tuple((c / 255) ** 2.2 for c in rgb) for rgb in ((236, 115, 87), (237, 246, 249), (255, 210, 137))
)


@register_task("PegInsertionSide-v1")
@dataclass(frozen=True, kw_only=True)
class PegInsertionSide(TabletopTask):
    """Pick up a peg, and push its orange end halfway through a hole in the side of a box.

    Geometry, for each env: the peg is 17 to 25 cm long and 3 to 5 cm wide. The box is a cube as long as the peg. The
    hole is off its centre, and 3 mm wider than the peg on every side.

    Reset: the peg lies at x within 10 cm of 0 and y from -30 to 0 cm, pointing within 60 degrees of y. The box is at x
    within 5 cm of 0 and y from 20 to 40 cm, with its hole within 22.5 degrees of y.

    Success: the peg's head is inside the hole, and at most 1.5 cm short of its middle.

    Reward, at most 10: up to 1 for reaching the peg's tail and 1 for grasping it; then up to 3 for lining it up, and
    once it is within 1 cm of the hole's axis, up to 5 for pushing it in. Success gives 10.
    """

    instruction = "Pick up the peg and push its orange end into the hole in the box."
    max_episode_steps = 100
    max_reward = 10.0
    sensors = base_camera((0.0, -0.3, 0.2), (0.0, 0.0, 0.1), close_up=True)
    render_cameras = render_camera((0.5, -0.5, 0.8), (0.05, -0.1, 0.4))
    supported_robots = ("panda_wristcam",)
    graspable = ("peg",)
    variables: ClassVar = {"peg_half_sizes": 3, "box_hole_offsets": 3}
    refinement = 2
    nconmax, njmax = 128, 368
    maniskill_names: ClassVar = {"_clearance": "clearance"}

    robot_uids: str | Sequence[str] = "panda_wristcam"
    half_lengths: tuple[float, float] = (0.085, 0.125)
    half_widths: tuple[float, float] = (0.015, 0.025)
    """The peg's least and greatest."""
    clearance: float = 0.003
    depth_tolerance: float = 0.015

    def actors(self) -> tuple[Actor, ...]:
        """The sizes here stand in until `boxes` gives each env its own."""
        walls = tuple(Box((0.1, 0.1, 0.1), pose=Pose((0.0, 0.1, 0.1)), color=_WOOD) for _ in range(4))
        box = Actor("box_with_hole", walls, "kinematic", resizable=True, clearance=self.clearance)
        return *table_and_floor(), peg(0.1, 0.02, _TAIL, _HEAD, resizable=True), box

    def reconfigure(self, world: World, rng: EpisodeRandom) -> None:
        for name, value in self._geometry(rng.uniform(4)).items():
            world.set_variable(name, value)

    def variables_in_maniskill(self, start: Mapping[str, Any], seeds: Sequence[int]) -> Terms:
        """ManiSkill draws the geometry from the seed of the episode that reconfigures the scene."""
        draws = np.stack([np.random.RandomState(seed).random_sample(4) for seed in seeds])
        variables = self._geometry(torch.from_numpy(draws).float())
        if not torch.allclose(variables["peg_half_sizes"][:, 0], start["actors"]["box_with_hole"][:, 2], atol=1e-5):
            raise UsageError("it does not say where the holes are. Record it with one env and reconfiguration_freq=1.")
        return variables

    def boxes(self, world: World) -> dict[str, Tensor]:
        size, hole = world.variable("peg_half_sizes"), world.variable("box_hole_offsets")
        length, half = size[:, :1], size * world.constant(0.5, 1.0, 1.0)
        shift = half * world.constant(1.0, 0.0, 0.0)
        bar = [torch.cat(box, dim=1) for box in ((0 * size, size), (-shift, half), (shift, half))]
        walls = []
        for axis in (world.constant(0.0, 1.0, 0.0), world.constant(0.0, 0.0, 1.0)):
            for side in (1, -1):
                inner = side * hole + size[:, 1:2] + self.clearance  # How far from the centre the wall begins.
                walls.append(torch.cat([side * axis * (length + inner) / 2, length - axis * (length + inner) / 2], 1))
        return {"peg": torch.stack(bar, dim=1), "box_with_hole": torch.stack(walls, dim=1)}

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        length, width, _ = world.variable("peg_half_sizes").unbind(1)
        spot = moves.raised(rng.in_box((-0.1, -0.3, 0.0), (0.1, 0.0, 0.0)), width)
        world.actor("peg").set_pose(spot, rng.yaw(math.pi / 6, 5 * math.pi / 6))
        spot = moves.raised(rng.in_box((-0.05, 0.2, 0.0), (0.05, 0.4, 0.0)), length)
        world.actor("box_with_hole").set_pose(spot, rng.yaw(3 * math.pi / 8, 5 * math.pi / 8))

    def evaluate(self, world: World) -> Terms:
        head = _head_at_hole(world)
        inside = head[:, 1:].abs().amax(dim=1) <= self._hole_radius(world)
        return {"success": inside & (head[:, 0] >= -self.depth_tolerance), "peg_head_pos_at_hole": head}

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {
            "peg_pose": world.actor("peg").pose,
            "peg_half_size": world.variable("peg_half_sizes"),
            "box_hole_pose": _hole(world),
            "box_hole_radius": self._hole_radius(world),
        }

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        bar, head = world.actor("peg"), info["peg_head_pos_at_hole"]
        grasped = world.robot.is_grasping(bar, max_angle=20)
        head_off, centre_off = head[:, 1:].norm(dim=1), poses.to_local(_hole(world), bar.p)[:, 1:].norm(dim=1)
        worst = torch.maximum(head_off, centre_off)
        terms = {
            "reach": nearness(distance(world.robot.tcp.p, poses.to_world(bar.pose, world.constant(-0.06, 0, 0))), 4.0),
            "grasp": grasped.float(),
            "align": 3 * nearness(0.5 * (head_off + centre_off) + 4.5 * worst, 1.0) * grasped,
            "insert": 5 * nearness(head.norm(dim=1)) * (grasped & (worst < 0.01)),
        }
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        robot, bar, hole = world.robot, world.actor("peg"), _hole(world)
        length, along = world.variable("peg_half_sizes")[:, 0], world.constant(1.0, 0.0, 0.0)
        grasp = moves.pointing_down(poses.to_world(bar.pose, -0.06 * along), poses.yaw_of(bar.q))

        # The head stays short of the box by more the further it is off the hole's axis. Once in, it goes on.
        head, centre = _head_at_hole(world), poses.to_local(hole, bar.p)
        off_axis = torch.maximum(head[:, 1:].abs().amax(dim=1), 0.4 * centre[:, 1:].abs().amax(dim=1))
        at_the_mouth = -length + (4 * (0.004 - off_axis)).clamp(-0.025, 0.012)
        inside = (head[:, 0] > 0.002 - length) & (off_axis < 0.01)
        depth = torch.where(inside, (head[:, 0] + 0.025).clamp(max=0), at_the_mouth)
        spot = poses.to_world(hole, (depth - length)[:, None] * along)
        insert = Move(moves.carrying(robot, bar, poses.join(spot, hole[:, 3:])), CLOSED)
        return [reflexes.either(robot.is_grasping(bar), insert, reflexes.take(robot, grasp))]

    def _geometry(self, shares: Tensor) -> dict[str, Tensor]:
        """The variables, from draws [num_envs, 4] between 0 and 1."""
        (shortest, longest), (thinnest, thickest) = self.half_lengths, self.half_widths
        length = shortest + (longest - shortest) * shares[:, :1]
        width = thinnest + (thickest - thinnest) * shares[:, 1:2]
        offset = torch.nn.functional.pad((length - width) * (shares[:, 2:] - 0.5), (1, 0))
        return {"peg_half_sizes": torch.cat([length, width, width], dim=1), "box_hole_offsets": offset}

    def _hole_radius(self, world: World) -> Tensor:
        return world.variable("peg_half_sizes")[:, 1] + self.clearance


def _hole(world: World) -> Tensor:
    """The pose of the hole's middle. The hole runs along its x axis."""
    offset = poses.join(world.variable("box_hole_offsets"), world.constant(1.0, 0.0, 0.0, 0.0))
    return poses.compose(world.actor("box_with_hole").pose, offset)


def _head_at_hole(world: World) -> Tensor:
    head = poses.to_world(world.actor("peg").pose, world.variable("peg_half_sizes") * world.constant(1.0, 0.0, 0.0))
    return poses.to_local(_hole(world), head)
