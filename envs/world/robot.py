"""A robot as tasks see it."""

import functools
import math
from typing import TYPE_CHECKING

import mujoco
from torch import Tensor

from manibench.envs.physics.model import link_body_name, step_damping
from manibench.envs.robots.robot import Gripper, Robot
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.poses import compose, invert, join
from manibench.envs.world.access import StateAccess
from manibench.envs.world.bodies import ArticulationView, BodyView, LinkView

if TYPE_CHECKING:
    from manibench.envs.world.kinematics import Chain


class Midpoint:
    """The point between two links, turned as the first one is."""

    def __init__(self, first: LinkView, second: LinkView) -> None:
        self._first, self._second = first, second

    @property
    def p(self) -> Tensor:
        return (self._first.p + self._second.p) / 2

    @property
    def pose(self) -> Tensor:
        return join(self.p, self._first.q)


class RobotView(ArticulationView):
    """A robot in every env: `world.robot`."""

    def __init__(self, world: StateAccess, model: mujoco.MjModel, robot: Robot) -> None:
        super().__init__(world, model, robot.articulation)
        self.description, self._timestep = robot, model.opt.timestep
        self.tool = self.link(robot.tcp_link)
        """The link that end-effector control moves."""
        self.tcp: LinkView | Midpoint = self.tool
        """The tool centre point, with `p` and `pose`."""
        if robot.opposite_tip is not None:
            self.tcp = Midpoint(self.tool, self.link(robot.opposite_tip))
        self.can_turn = True
        """Whether the control mode lets an action turn the tool."""
        self.drives = [joint.drive for joint in self.joints if joint.drive is not None]
        first = model.actuator(link_body_name(robot.articulation, self.joints[0].name)).id
        self._ctrl = slice(first, first + len(self.joints))
        self.arm_dof = len(self.joints) - (len(robot.gripper.joints) if robot.gripper else 0)

    @property
    def drive_targets(self) -> Tensor:
        """[num_envs, dof], to read or write in place: positions, or velocities for joints under velocity control."""
        return self._world.physics.ctrl[:, self._ctrl]

    @property
    def torques(self) -> Tensor:
        """[num_envs, dof]: what the drives exerted in the last substep, in N m, or in N for a sliding joint."""
        constant = self._world.constant
        gain = constant(*(drive.stiffness or drive.damping for drive in self.drives))
        stiffness = constant(*(drive.stiffness for drive in self.drives))
        damping = constant(*(step_damping(drive, self._timestep) for drive in self.drives))
        limit = constant(*(drive.force_limit for drive in self.drives))
        return (gain * self.drive_targets.float() - stiffness * self.qpos - damping * self.qvel).clamp(-limit, limit)

    @property
    def fingers(self) -> tuple[LinkView, LinkView]:
        first, second = self._gripper.fingers
        return self.link(first), self.link(second)

    @property
    def openness(self) -> Tensor:
        """[num_envs]: the gripper's joints as a share of their upper limits."""
        widest = sum(joint.limits[1] for joint in self.joints[self.arm_dof :] if joint.limits)
        return self.qpos[:, self.arm_dof :].sum(dim=1) / widest

    @property
    def arm_qvel(self) -> Tensor:
        """`qvel` without the gripper's joints."""
        return self.qvel[:, : self.arm_dof]

    def is_static(self, threshold: float = 0.2) -> Tensor:
        """bool [num_envs]: no joint of the arm is faster than `threshold`."""
        return self.arm_qvel.abs().amax(dim=1) <= threshold

    def is_grasping(self, body: BodyView, min_force: float = 0.5, max_angle: float | None = None) -> Tensor:
        """bool [num_envs]: `body` pushes each finger open, within `max_angle` degrees, with `min_force` newtons."""
        cosine = math.cos(math.radians(self._gripper.max_angle if max_angle is None else max_angle))
        x, y, z = self._gripper.opening_axis

        def pushed(finger: LinkView, outwards: Tensor) -> Tensor:
            force = self._world.force_between(finger.name, body.name)
            strength = force.norm(dim=1)
            return (strength >= min_force) & ((finger.in_world(outwards) * force).sum(dim=1) >= cosine * strength)

        first, second = self.fingers
        return pushed(first, self._world.constant(x, y, z)) & pushed(second, self._world.constant(-x, -y, -z))

    def in_root_frame(self, pose: Tensor) -> Tensor:
        return compose(invert(self.root.pose), pose)

    @functools.cached_property
    def chain(self) -> "Chain":
        """Forward and inverse kinematics, from the root to the tool. It loads Warp."""
        from manibench.envs.world.kinematics import Chain

        return Chain(self.description.articulation, self.description.tcp_link, self._world.device)

    @property
    def _gripper(self) -> Gripper:
        if self.description.gripper is None:
            raise UsageError(f"{self.name} has no gripper.")
        return self.description.gripper
