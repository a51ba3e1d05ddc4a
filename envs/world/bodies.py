"""Bodies as tasks see them: float32 tensors with one row for each env."""

from collections.abc import Sequence

import mujoco
import torch
from torch import Tensor

from manibench.envs.physics.model import link_body_name
from manibench.envs.scene.description import Actor, Articulation
from manibench.envs.utils.errors import UsageError, check_choice
from manibench.envs.utils.poses import rotate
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
        return self._world.physics.body_poses[:, self._id]

    @property
    def p(self) -> Tensor:
        """[num_envs, 3]"""
        return self._world.physics.body_poses[:, self._id, :3]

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
        self._wrapping_joints = []
        body = self._id
        while body:
            joint = model.body_jntadr[body]
            is_hinge = joint >= 0 and model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE
            if is_hinge and (not model.jnt_limited[joint] or abs(model.jnt_range[joint]).max() > 3.1):
                self._wrapping_joints.append(int(model.jnt_qposadr[joint]))
            body = model.body_parentid[body]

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
        first = model.joint(link_body_name(articulation, self.joints[0].name))
        self._qpos, self._qvel = (slice(int(a[0]), int(a[0]) + len(self.joints)) for a in (first.qposadr, first.dofadr))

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
        self._world.write(self._world.physics.qpos[:, self._qpos], qpos, f"{self.name}'s qpos")

    def get_state(self) -> Tensor:
        """[num_envs, 13 + 2 dof]: the root's pose and velocities, then joint positions and velocities."""
        return torch.cat([torch.nn.functional.pad(self.root.stored_pose(), (0, 6)), self.qpos, self.qvel], dim=1)

    def set_state(self, state: Tensor) -> None:
        qpos, qvel = state[:, 13:].chunk(2, dim=1)
        if not self.fixed:
            self.root.set_pose(state[:, :3], state[:, 3:7])
        self.set_qpos(qpos)
        self._world.write(self._world.physics.qvel[:, self._qvel], qvel)
