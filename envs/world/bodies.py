"""Bodies as tasks see them: float32 tensors with one row for each env."""

import itertools
from collections.abc import Iterable, Sequence

import mujoco
import torch
from torch import Tensor

from manibench.envs.physics.model import link_body_name
from manibench.envs.scene.description import Actor, Articulation
from manibench.envs.utils.errors import UsageError, check_choice
from manibench.envs.utils.poses import multiply, rotate
from manibench.envs.world.access import StateAccess

UPRIGHT = (1.0, 0.0, 0.0, 0.0)


class BodyView:
    """A link or an actor. The tensors are views of the current state: clone what must outlive a step."""

    def __init__(self, world: StateAccess, model: mujoco.MjModel, name: str) -> None:
        self.name, self._world, self._id = name, world, model.body(name).id
        self._mocap = int(model.body_mocapid[self._id])

    @property
    def pose(self) -> Tensor:
        """[num_envs, 7]: position, then wxyz quaternion."""
        return self._world.body_poses[:, self._id]

    @property
    def p(self) -> Tensor:
        """[num_envs, 3]"""
        return self._world.body_poses[:, self._id, :3]

    @property
    def q(self) -> Tensor:
        """[num_envs, 4]"""
        return self.pose[:, 3:]

    def set_pose(self, p: Tensor | Sequence[float], q: Tensor | Sequence[float] = UPRIGHT) -> None:
        """`p` is [num_envs, 3] and `q` is wxyz, [num_envs, 4]. Either may be the same numbers for all."""
        if (places := self._placement()) is None:
            raise UsageError(f"{self.name} is fixed, so it cannot be moved. Give it kind='kinematic'.")
        self._world.write(places[0], p, f"{self.name}'s position")
        self._world.write(places[1], q, f"{self.name}'s quaternion")
        self._world.poses_are_stale = True

    def stored_pose(self) -> Tensor:
        """`pose` before MuJoCo normalises it. Setting this again repeats an episode to the last bit."""
        return self.pose if (places := self._placement()) is None else torch.cat(places, dim=1).float()

    def _placement(self) -> tuple[Tensor, Tensor] | None:
        physics = self._world.physics
        return None if self._mocap < 0 else (physics.mocap_pos[:, self._mocap], physics.mocap_quat[:, self._mocap])


class LinkView(BodyView):
    """A link whose quaternion has PhysX's sign, which policies see.

    PhysX takes each joint's angle in (-pi, pi], so the sign flips whenever a joint above the link passes half a turn.
    """

    def __init__(self, world: StateAccess, model: mujoco.MjModel, name: str) -> None:
        super().__init__(world, model, name)
        joints, body = [], self._id
        while body:
            joints += [model.joint(model.body_jntadr[body] + i) for i in reversed(range(model.body_jntnum[body]))]
            body = model.body_parentid[body]
        hinges = [joint.type[0] == mujoco.mjtJoint.mjJNT_HINGE for joint in joints]
        self._wrapping_joints = [
            int(joint.qposadr[0])
            for joint, is_hinge in zip(joints, hinges, strict=True)
            if is_hinge and (not joint.limited[0] or abs(joint.range).max() > 3.1)
        ]
        self._centre_of_mass = tuple(model.body_ipos[self._id].tolist())
        self._carriers = world.columns([int(joint.bodyid[0]) for joint in joints])
        self._dofs = world.columns([int(joint.dofadr[0]) for joint in joints])
        self._axes = tuple(number for joint in joints for number in joint.axis.tolist())
        self._hinges = tuple(map(float, hinges))
        self._anchors = tuple(number for joint in joints for number in joint.pos.tolist())
        self._later_joints = {
            row: (int(joint.qposadr[0]), float(joint.qpos0[0]))
            for row, (joint, earlier) in enumerate(itertools.pairwise(joints))
            if joint.bodyid[0] == earlier.bodyid[0]
        }
        """For each joint that follows another in its body, the column of `qpos` and the position of no motion."""

    @property
    def linear_velocity(self) -> Tensor:
        """[num_envs, 3], of the centre of mass."""
        world = self._world
        frames = self._joint_frames()
        axes = rotate(frames[..., 3:], world.constant(*self._axes).view(-1, 3))
        centre = self.p + self.in_world(world.constant(*self._centre_of_mass))
        swings = torch.linalg.cross(axes, centre[:, None] - frames[..., :3])
        directions = torch.where(world.constant(*self._hinges)[:, None] > 0, swings, axes)
        return (directions * world.physics.qvel[:, self._dofs, None].float()).sum(dim=1)

    def _joint_frames(self) -> Tensor:
        """[num_envs, joints, 7], from this link to the root. An MJCF's may share a body, or be off its origin."""
        world = self._world
        frames = world.body_poses[:, self._carriers]
        if not self._later_joints and not any(self._anchors):
            return frames
        axes, anchors = world.constant(*self._axes).view(-1, 3), world.constant(*self._anchors).view(-1, 3)
        p, q = frames.clone().split([3, 4], dim=2)
        p += rotate(q, anchors)
        for row, (column, zero) in self._later_joints.items():
            back, start, turn = zero - world.physics.qpos[:, column, None].float(), p[:, row], q[:, row]
            if self._hinges[row]:
                turn = multiply(turn, torch.cat([torch.cos(back / 2), torch.sin(back / 2) * axes[row]], dim=1))
            else:
                start = start + back * rotate(turn, axes[row])
            p[:, row + 1], q[:, row + 1] = start + rotate(turn, anchors[row + 1] - anchors[row]), turn
        return torch.cat([p, q], dim=2)

    def in_world(self, direction: Tensor) -> Tensor:
        """A direction [3] of the link's frame as [num_envs, 3]. It skips the sign, which a rotation does not need."""
        return rotate(super().pose[:, 3:], direction)

    @property
    def pose(self) -> Tensor:
        p, q = super().pose.split([3, 4], dim=1)
        for column in self._wrapping_joints:
            q = torch.where(torch.cos(self._world.physics.qpos[:, column, None] / 2) < 0, -q, q)
        return torch.cat([p, q], dim=1)


class ActorView(BodyView):
    """An actor in every env: `world.actor(name)`. Poses are in the world frame, in metres and wxyz quaternions."""

    def __init__(self, world: StateAccess, model: mujoco.MjModel, actor: Actor) -> None:
        super().__init__(world, model, actor.name)
        body = model.body(actor.name)
        self.fixed, self._dynamic = actor.kind == "fixed", actor.kind == "dynamic"
        self._centre_of_mass = tuple(body.ipos.tolist())
        if self._dynamic:
            self._qpos, self._qvel = int(model.jnt_qposadr[body.jntadr[0]]), int(body.dofadr[0])

    @property
    def linear_velocity(self) -> Tensor:
        """[num_envs, 3], of the centre of mass. MuJoCo holds that of the body's origin."""
        if not self._dynamic:
            return torch.zeros_like(self.p)
        return self._velocity()[:, :3].float() + self._velocity_from_spin(self.q, self._velocity()[:, 3:].float())

    @property
    def angular_velocity(self) -> Tensor:
        """[num_envs, 3], in the world frame. MuJoCo holds it in the body's."""
        return rotate(self.q, self._velocity()[:, 3:].float()) if self._dynamic else torch.zeros_like(self.p)

    def is_static(self, linear: float = 1e-2, angular: float = 1e-1) -> Tensor:
        """bool [num_envs]: the speeds are at most these, in m/s and rad/s."""
        return (self.linear_velocity.norm(dim=1) <= linear) & (self.angular_velocity.norm(dim=1) <= angular)

    def get_state(self) -> Tensor:
        """[num_envs, 13]: pose, linear velocity, angular velocity."""
        return torch.cat([self.stored_pose(), self.linear_velocity, self.angular_velocity], dim=1)

    def set_state(self, state: Tensor) -> None:
        p, q, linear, angular = state.split([3, 4, 3, 3], dim=1)
        if not self.fixed:
            self.set_pose(p, q)
        if self._dynamic:
            spin = rotate(q, angular, inverse=True)
            self._world.write(self._velocity(), torch.cat([linear - self._velocity_from_spin(q, spin), spin], dim=1))

    def _placement(self) -> tuple[Tensor, Tensor] | None:
        if not self._dynamic:
            return super()._placement()
        qpos = self._world.physics.qpos
        return qpos[:, self._qpos : self._qpos + 3], qpos[:, self._qpos + 3 : self._qpos + 7]

    def _velocity(self) -> Tensor:
        return self._world.physics.qvel[:, self._qvel : self._qvel + 6]

    def _velocity_from_spin(self, q: Tensor, spin: Tensor) -> Tensor | float:
        if not any(self._centre_of_mass):
            return 0.0
        return rotate(q, torch.linalg.cross(spin, self._world.constant(*self._centre_of_mass).expand_as(spin)))


class ArticulationView:
    """A robot, or a jointed object such as a drawer."""

    def __init__(self, world: StateAccess, model: mujoco.MjModel, articulation: Articulation) -> None:
        self.name, self.joints, self.fixed = articulation.name, articulation.joints, articulation.kind == "fixed"
        self._world = world
        self._links = {
            link.name: LinkView(world, model, link_body_name(articulation, link.name)) for link in articulation.links
        }
        self.root = self._links[articulation.links[0].name]
        compiled = [model.joint(link_body_name(articulation, joint.name)) for joint in self.joints]
        self._qpos = world.columns([int(joint.qposadr[0]) for joint in compiled])
        self._qvel = world.columns([int(joint.dofadr[0]) for joint in compiled])

    def joint_numbers(self, names: Iterable[str]) -> list[int]:
        """The columns of `qpos` and `qvel` that hold these joints."""
        own = [joint.name for joint in self.joints]
        return [own.index(check_choice(f"joint of {self.name}", name, own)) for name in names]

    def link(self, name: str) -> LinkView:
        return self._links.get(name) or self._links[check_choice(f"link of {self.name}", name, self._links)]

    @property
    def qpos(self) -> Tensor:
        """[num_envs, dof]"""
        return self._world.physics.qpos[:, self._qpos].float()

    @property
    def qvel(self) -> Tensor:
        """[num_envs, dof]"""
        return self._world.physics.qvel[:, self._qvel].float()

    def set_qpos(self, qpos: Tensor | Sequence[float]) -> None:
        """`qpos` is [num_envs, dof], or the same numbers for all."""
        self._world.write_columns(self._world.physics.qpos, self._qpos, qpos, f"{self.name}'s qpos")
        self._world.poses_are_stale = True

    def with_ties(self, qpos: Tensor) -> Tensor:
        """`qpos` [num_envs, dof], with each joint that mimics another where its tie would put it."""
        tied = {number: joint for number, joint in enumerate(self.joints) if joint.mimics and not joint.loose_tie}
        qpos = qpos.clone() if tied else qpos
        for number, joint in tied.items():
            (leader,) = self.joint_numbers([str(joint.mimics)])
            qpos[:, number] = joint.multiplier * qpos[:, leader] + joint.offset
        return qpos

    def get_state(self) -> Tensor:
        """[num_envs, 13 + 2 dof]: the root's pose and velocities, then joint positions and velocities."""
        return torch.cat([torch.nn.functional.pad(self.root.stored_pose(), (0, 6)), self.qpos, self.qvel], dim=1)

    def set_state(self, state: Tensor) -> None:
        qpos, qvel = state[:, 13:].tensor_split(2, dim=1)
        if not self.fixed:
            self.root.set_pose(state[:, :3], state[:, 3:7])
        self.set_qpos(qpos)
        self._world.write_columns(self._world.physics.qvel, self._qvel, qvel)
