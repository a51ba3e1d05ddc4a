"""Reads a robot or a jointed object from MuJoCo's own format, with MuJoCo's own parser."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from manibench.envs.scene.description import (
    Articulation,
    Box,
    Capsule,
    Cylinder,
    Drive,
    Inertial,
    Joint,
    Link,
    Mesh,
    Pin,
    Pose,
    Shape,
    Sphere,
)
from manibench.envs.utils.errors import UsageError, say_once

_GEOM, _JOINT, _EQUALITY = mujoco.mjtGeom, mujoco.mjtJoint, mujoco.mjtEq
_FIRST_HIDDEN_GROUP = 3
"""MuJoCo draws the groups below it. MuJoCo Menagerie keeps collision shapes in this one."""


def load_mjcf(name: str, path: str | os.PathLike[str]) -> Articulation:
    """The one tree of bodies in an MJCF file, such as a robot of MuJoCo Menagerie, with its root fixed.

    Joints keep the file's order. A position actuator on a joint becomes its `Drive`, and the first keyframe is the
    rest pose. What is left out, such as tendons and other actuators, is printed once.

    Args:
        name: what the task calls it.
        path: the robot's own file, and not a scene that includes it.
    """
    try:
        reader = _Reader(Path(path).absolute())
        articulation = reader.articulation(name)
    except ValueError as error:
        raise UsageError(f"Cannot read the MJCF {path}: {' '.join(str(error).split())}") from error
    if left_out := reader.left_out():
        say_once(f"Of {path}, these are left out: {'; '.join(left_out)}.")
    return articulation


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._spec = mujoco.MjSpec.from_file(str(path))
        self._spec.compiler.fusestatic = False
        self._model = model = self._spec.compile()
        self._servos = {
            int(model.actuator_trnid[index, 0]): model.actuator(index)
            for index in range(model.nu)
            if _is_servo(model.actuator(index))
        }
        self._ties: dict[int, dict[str, Any]] = {}
        self._pins: list[Pin] = []
        for index in np.flatnonzero(model.eq_active0):
            self._read_equality(int(index))

    def articulation(self, name: str) -> Articulation:
        model = self._model
        roots = [self._body_name(body) for body in range(1, model.nbody) if model.body_parentid[body] == 0]
        if len(roots) != 1:
            raise UsageError(f"it must have one tree of bodies, and has {roots}. Give the robot's own file.")
        # The root stands where the task places it. Links beneath it keep their place in the file.
        has_place = model.body_pos[1].any() or model.body_quat[1, 1:].any() or self._joints_of(1)
        links = [Link("world")] if has_place else []
        for body in range(1, model.nbody):
            links += self._links(body, self._body_name(model.body_parentid[body]) if links else None)
        ignored = tuple((self._body_name(s >> 16), self._body_name(s & 0xFFFF)) for s in model.exclude_signature)
        return Articulation(name, tuple(links), ignored_collisions=ignored, pins=tuple(self._pins))

    def left_out(self) -> list[str]:
        model = self._model
        servos = {actuator.id for actuator in self._servos.values()}
        others = ", ".join(model.actuator(i).name or str(i) for i in range(model.nu) if i not in servos)
        found = {
            f"the actuators {others}, so give their joints drives by `with_drives`": others,
            "its tendons": model.ntendon,
            "its joints' springs": model.jnt_stiffness.any(),
            "the root's free joint": (model.jnt_type == _JOINT.mjJNT_FREE).any(),
            "the shapes that are on no body": model.body_geomnum[0],
            "its explicit contact pairs": model.npair,
            "its materials' textures": (model.mat_texid >= 0).any(),
        }
        return [what for what, is_there in found.items() if is_there]

    def _body_name(self, body: int) -> str:
        return self._model.body(body).name or f"body{body}"

    def _joint_name(self, joint: int) -> str:
        return self._model.joint(joint).name or f"joint{joint}"

    def _joints_of(self, body: int) -> list[int]:
        joints = np.flatnonzero((self._model.jnt_bodyid == body) & (self._model.jnt_type != _JOINT.mjJNT_FREE))
        return joints.tolist()

    def _links(self, index: int, parent: str | None) -> Iterator[Link]:
        """A link's joint is at its origin, and it has one at most. So a body may need empty links above it."""
        model, body, name = self._model, self._model.body(index), self._body_name(index)
        pose, joints, own_joint = Pose.from_arrays(body.pos, body.quat), self._joints_of(index), None
        if joints and not model.jnt_pos[joints[-1]].any() and not self._reference(joints[-1]):
            own_joint = self._joint(joints.pop())
        for joint in joints:
            anchor = Pose.from_arrays(model.jnt_pos[joint], Pose().q)
            frame = f"{self._joint_name(joint)}_frame"
            yield Link(frame, parent, _chained(pose, anchor, self._at_zero(joint)), self._joint(joint))
            parent, pose = frame, Pose.from_arrays(-model.jnt_pos[joint], Pose().q)
        x, y, z = body.inertia.tolist()
        inertial = Inertial(
            body.mass.item(), Pose.from_arrays(body.ipos, body.iquat), ((x, 0, 0), (0, y, 0), (0, 0, z))
        )
        shapes = tuple(self._shape(model.geom(geom)) for geom in np.flatnonzero(model.geom_bodyid == index))
        yield Link(name, parent, pose, own_joint, inertial if inertial.mass else None, shapes)

    def _reference(self, joint: int) -> float:
        """The joint's position when its body is where the file has it."""
        return float(self._model.joint(joint).qpos0[0])

    def _at_zero(self, joint: int) -> Pose:
        way = -self._reference(joint) * self._model.jnt_axis[joint]
        if self._model.jnt_type[joint] == _JOINT.mjJNT_SLIDE:
            return Pose.from_arrays(way, Pose().q)
        q = np.array(Pose().q)
        mujoco.mju_quatIntegrate(q, way, 1.0)
        return Pose.from_arrays(Pose().p, q)

    def _joint(self, index: int) -> Joint:
        model, name = self._model, self._joint_name(index)
        if model.jnt_type[index] == _JOINT.mjJNT_BALL:
            raise UsageError(f"{name} is a ball joint. Write it as three hinges.")
        dof, (x, y, z), (low, high) = model.jnt_dofadr[index], model.jnt_axis[index].tolist(), model.jnt_range[index]
        damping = float(np.ravel(model.dof_damping[dof])[0])
        return Joint(
            name,
            "prismatic" if model.jnt_type[index] == _JOINT.mjJNT_SLIDE else "revolute",
            axis=(x, y, z),
            limits=(float(low), float(high)) if model.jnt_limited[index] else None,
            drive=_drive(self._servos[index], damping) if index in self._servos else None,
            rest=float((model.key_qpos[0] if model.nkey else model.qpos0)[model.jnt_qposadr[index]]),
            damping=damping,
            friction=float(model.dof_frictionloss[dof]),
            armature=float(model.dof_armature[dof]),
            **self._ties.get(index, {}),
        )

    def _read_equality(self, index: int) -> None:
        model = self._model
        kind, data = model.eq_type[index], model.eq_data[index].tolist()
        first, second = int(model.eq_obj1id[index]), int(model.eq_obj2id[index])
        if kind == _EQUALITY.mjEQ_JOINT and second >= 0 and not any(data[2:5]):
            offset = data[0] + self._reference(first) - data[1] * self._reference(second)
            self._ties[first] = {"mimics": self._joint_name(second), "multiplier": data[1], "offset": offset}
        elif kind == _EQUALITY.mjEQ_CONNECT and model.eq_objtype[index] == mujoco.mjtObj.mjOBJ_BODY and second:
            self._pins.append(Pin(self._body_name(first), self._body_name(second), tuple(data[:3])))
        else:
            raise UsageError(
                f"its equality number {index} is neither a linear <joint> nor a <connect> between two bodies. Write it "
                "as one of those, or remove it."
            )

    def _shape(self, geom: Any) -> Shape:
        model, (x, y, z) = self._model, geom.size.tolist()
        rgba = geom.rgba if geom.matid[0] < 0 else model.mat_rgba[geom.matid[0]]
        pose = Pose.from_arrays(geom.pos, geom.quat)
        common: dict[str, Any] = {
            "color": tuple((rgba[:3] ** 2.2).tolist()),
            "friction": float(geom.friction[0]),
            "visible": bool(geom.group[0] < _FIRST_HIDDEN_GROUP and rgba[3] > 0),
            "collides": bool(geom.contype[0] or geom.conaffinity[0]),
        }
        kind = _GEOM(geom.type[0])
        if kind == _GEOM.mjGEOM_BOX:
            return Box((x, y, z), pose=pose, **common)
        if kind == _GEOM.mjGEOM_SPHERE:
            return Sphere(x, pose=pose, **common)
        if kind in (_GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_CAPSULE):
            return (Cylinder if kind == _GEOM.mjGEOM_CYLINDER else Capsule)(x, y, pose=pose, **common)
        if kind == _GEOM.mjGEOM_MESH:
            return self._mesh(int(geom.dataid[0]), pose, common)
        owner, what = self._body_name(geom.bodyid[0]), kind.name.removeprefix("mjGEOM_").lower()
        raise UsageError(f"{owner} has a geom of type {what}. Use a box, sphere, cylinder, capsule or mesh.")

    def _mesh(self, index: int, pose: Pose, common: dict[str, Any]) -> Mesh:
        source = self._spec.meshes[index]
        if not source.file or source.refpos.any() or source.refquat[1:].any():
            raise UsageError(f"the mesh {source.name} must come from a file, and have no refpos or refquat.")
        # MuJoCo has moved the mesh to its principal axes, and the geom the other way.
        moved = Pose.from_arrays(self._model.mesh_pos[index], self._model.mesh_quat[index]).matrix()
        matrix = pose.matrix() @ np.linalg.inv(moved)
        file, (x, y, z) = self._path.parent / self._spec.meshdir / source.file, source.scale.tolist()
        pose = Pose.from_matrix(matrix[:3, 3], matrix[:3, :3])
        return Mesh(file, (x, y, z), painted=True, collision="hull", pose=pose, **common)


def _is_servo(actuator: Any) -> bool:
    on_a_joint = actuator.trntype[0] == mujoco.mjtTrn.mjTRN_JOINT and actuator.gear[0] == 1
    return bool(on_a_joint and actuator.gainprm[0] > 0 and actuator.biasprm[1] == -actuator.gainprm[0])


def _drive(servo: Any, joint_damping: float) -> Drive:
    limit = float(servo.forcerange[1]) if servo.forcelimited[0] else math.inf
    return Drive(float(servo.gainprm[0]), joint_damping - float(servo.biasprm[2]), limit)


def _chained(*poses: Pose) -> Pose:
    matrix = np.linalg.multi_dot([pose.matrix() for pose in poses])
    return Pose.from_matrix(matrix[:3, 3], matrix[:3, :3])
