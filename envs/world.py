"""The simulation as tasks see it: bodies and robots by name, as float32 tensors with one row for each env.

Setters change only the envs that are being reset, so a task writes its reset as if for the whole batch.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mujoco
import torch
from torch import Tensor

from manibench.envs.errors import UsageError, check_choice
from manibench.envs.physics.base import Physics
from manibench.envs.physics.model import link_body_name
from manibench.envs.robots.robot import Robot
from manibench.envs.scene import Actor, Scene
from manibench.envs.states import merged_state
from manibench.envs.tensors import rotate

StateDict = dict[str, dict[str, Tensor]]


class World:
    def __init__(self, scene: Scene, robot: Robot, model: mujoco.MjModel, physics: Physics) -> None:
        self.physics = physics
        self.num_envs, self.device = len(physics.qpos), physics.qpos.device
        self.robot = RobotView(self, model, robot)
        self._actors = {actor.name: ActorView(self, model, actor) for actor in scene.actors}
        self._constants: dict[tuple[float, ...], Tensor] = {}
        self._editing: Tensor | None = None

    def actor(self, name: str) -> "ActorView":
        return self._actors.get(name) or self._actors[check_choice("actor", name, self._actors)]

    def constant(self, *values: float) -> Tensor:
        """A float32 vector on the device, made once. Do not write to it."""
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32, device=self.device)
        return self._constants[values]

    @contextlib.contextmanager
    def editing(self, mask: Tensor) -> Iterator[None]:
        """Start the envs in `mask` (bool [num_envs]) afresh, let setters place them, then update their poses."""
        self.physics.clear(mask)
        self._editing = mask
        try:
            yield
        finally:
            self._editing = None
        self.physics.update_poses(mask)

    def write(self, target: Tensor, value: Tensor) -> None:
        """Copy `value` into `target` [num_envs, n] for the envs that are being edited."""
        if self._editing is None:
            raise RuntimeError("Poses and joints can be set only during a reset.")
        target.copy_(torch.where(self._editing[:, None], value, target))

    def get_state_dict(self) -> StateDict:
        return {group: {name: v.get_state() for name, v in views.items()} for group, views in self._stateful().items()}

    def checked_state(self, given: Mapping[str, Any], env_idx: Tensor) -> StateDict:
        """The state of every env, with the user's rows in place of the envs `env_idx`."""
        current = self.get_state_dict()
        merged = merged_state(current, given, env_idx)
        for group, views in self._stateful().items():
            for name, view in views.items():
                if view.fixed and not _same_pose(merged[group][name][:, :7], pose := current[group][name][:, :7]):
                    raise UsageError(f"state/{group}/{name} moves a body that is fixed at {pose[0].tolist()}.")
        return merged

    def set_state(self, state: StateDict, mask: Tensor) -> None:
        with self.editing(mask):
            for group, views in self._stateful().items():
                for name, view in views.items():
                    view.set_state(state[group][name])

    def _stateful(self) -> dict[str, dict[str, "ActorView | RobotView"]]:
        actors = {name: view for name, view in self._actors.items() if view.in_state_dict}
        return {"actors": {**actors}, "articulations": {self.robot.name: self.robot}}


def _same_pose(first: Tensor, second: Tensor) -> bool:
    same_sign = torch.where((first[:, 3:] * second[:, 3:]).sum(1, keepdim=True) < 0, -second[:, 3:], second[:, 3:])
    return torch.allclose(first, torch.cat([second[:, :3], same_sign], dim=1), rtol=0, atol=1e-4)


class BodyView:
    """A link or an actor. The tensors are views of the current state: clone what must outlive a step."""

    def __init__(self, world: World, body_id: int) -> None:
        self._world, self._id = world, body_id

    @property
    def pose(self) -> Tensor:
        """[num_envs, 7]: position, then wxyz quaternion."""
        return self._world.physics.body_poses[:, self._id]

    @property
    def p(self) -> Tensor:
        """[num_envs, 3]"""
        return self._world.physics.body_poses[:, self._id, :3]


class LinkView(BodyView):
    """A link whose quaternion has PhysX's sign, which policies see.

    PhysX takes each joint's angle in (-pi, pi], so the sign flips whenever a joint above the link passes half a turn.
    """

    def __init__(self, world: World, model: mujoco.MjModel, name: str) -> None:
        super().__init__(world, model.body(name).id)
        self._wrapping_joints = []
        body = self._id
        while body:
            joint = model.body_jntadr[body]
            is_hinge = joint >= 0 and model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE
            if is_hinge and (not model.jnt_limited[joint] or abs(model.jnt_range[joint]).max() > 3.1):
                self._wrapping_joints.append(int(model.jnt_qposadr[joint]))
            body = model.body_parentid[body]

    @property
    def pose(self) -> Tensor:
        p, q = super().pose.split([3, 4], dim=1)
        for column in self._wrapping_joints:
            q = torch.where(torch.cos(self._world.physics.qpos[:, column, None] / 2) < 0, -q, q)
        return torch.cat([p, q], dim=1)


class ActorView(BodyView):
    def __init__(self, world: World, model: mujoco.MjModel, actor: Actor) -> None:
        body = model.body(actor.name)
        super().__init__(world, body.id)
        self.in_state_dict, self.fixed = actor.in_state_dict, actor.kind == "fixed"
        self._dynamic, self._mocap = actor.kind == "dynamic", int(body.mocapid[0])
        self._centre_of_mass = tuple(body.ipos.tolist())
        if self._dynamic:
            self._qpos, self._qvel = int(model.jnt_qposadr[body.jntadr[0]]), int(body.dofadr[0])

    def set_pose(self, p: Tensor, q: Tensor | Sequence[float] = (1.0, 0.0, 0.0, 0.0)) -> None:
        """`p` is [num_envs, 3]; `q` is wxyz, [num_envs, 4] or the same four numbers for all."""
        if self.fixed:
            raise UsageError('A fixed actor cannot be moved. Give it kind="kinematic".')
        physics = self._world.physics
        if self._dynamic:
            position, rotation = physics.qpos[:, self._qpos : self._qpos + 7].split([3, 4], dim=1)
        else:
            position, rotation = physics.mocap_pos[:, self._mocap], physics.mocap_quat[:, self._mocap]
        self._world.write(position, p)
        self._world.write(rotation, q if isinstance(q, Tensor) else self._world.constant(*q))

    def get_state(self) -> Tensor:
        """[num_envs, 13]: pose, velocity of the centre of mass, angular velocity, all in the world frame."""
        if not self._dynamic:
            return torch.nn.functional.pad(self.pose, (0, 6))
        # MuJoCo holds the velocity of the body's origin, and the angular velocity in the body's frame.
        linear, local_angular = self._velocity().float().split(3, dim=1)
        angular = rotate(self.pose[:, 3:], local_angular)
        return torch.cat([self.pose, linear + self._velocity_from_spin(self.pose[:, 3:], angular), angular], dim=1)

    def set_state(self, state: Tensor) -> None:
        p, q, linear, angular = state.split([3, 4, 3, 3], dim=1)
        if not self.fixed:
            self.set_pose(p, q)
        if self._dynamic:
            velocity = [linear - self._velocity_from_spin(q, angular), rotate(q, angular, inverse=True)]
            self._world.write(self._velocity(), torch.cat(velocity, dim=1))

    def _velocity(self) -> Tensor:
        return self._world.physics.qvel[:, self._qvel : self._qvel + 6]

    def _velocity_from_spin(self, q: Tensor, angular: Tensor) -> Tensor:
        return torch.linalg.cross(angular, rotate(q, self._world.constant(*self._centre_of_mass)))


class RobotView:
    fixed = True

    def __init__(self, world: World, model: mujoco.MjModel, robot: Robot) -> None:
        articulation = robot.articulation
        self.name, self.joints = articulation.name, articulation.joints
        self._world = world
        self.root, self.tcp = (
            LinkView(world, model, link_body_name(articulation, link))
            for link in (articulation.links[0].name, robot.tcp_link)
        )
        first = link_body_name(articulation, self.joints[0].name)
        self._qpos, self._qvel, self._ctrl = (
            slice(int(start), int(start) + len(self.joints))
            for start in (model.joint(first).qposadr[0], model.joint(first).dofadr[0], model.actuator(first).id)
        )

    @property
    def qpos(self) -> Tensor:
        """[num_envs, dof]"""
        return self._world.physics.qpos[:, self._qpos].float()

    @property
    def qvel(self) -> Tensor:
        """[num_envs, dof]"""
        return self._world.physics.qvel[:, self._qvel].float()

    def set_qpos(self, qpos: Tensor) -> None:
        """Place the joints, and have the drives hold them there."""
        self._world.write(self._world.physics.qpos[:, self._qpos], qpos)
        self._world.write(self._world.physics.ctrl[:, self._ctrl], qpos)

    def set_drive_targets(self, targets: Tensor) -> None:
        self._world.physics.ctrl[:, self._ctrl] = targets

    def get_state(self) -> Tensor:
        """[num_envs, 13 + 2 dof]: the root's pose and velocities, then joint positions and velocities."""
        return torch.cat([torch.nn.functional.pad(self.root.pose, (0, 6)), self.qpos, self.qvel], dim=1)

    def set_state(self, state: Tensor) -> None:
        qpos, qvel = state[:, 13:].chunk(2, dim=1)
        self.set_qpos(qpos)
        self._world.write(self._world.physics.qvel[:, self._qvel], qvel)
