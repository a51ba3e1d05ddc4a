"""Loads a robot or a jointed object from MuJoCo's own format.

MuJoCo simulates the file's own `MjSpec`. What is read here only describes it, to controllers, tasks and cameras.
"""

import math
import os
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Actuator, Articulation, Drive, Joint, Link, Mjcf, Pose
from manibench.envs.scene.mjcf_shapes import shape_of
from manibench.envs.utils.errors import UsageError, say_once

_JOINT, _DISABLE, _DYNAMICS = mujoco.mjtJoint, mujoco.mjtDisableBit, mujoco.mjtDyn
_IMAGE_SIZE = 128
_FROM_OPENGL = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
"""Our camera's axes, as columns in the frame of MuJoCo's, which looks along -z with y up."""


def load_mjcf(
    name: str, path: str | os.PathLike[str] | mujoco.MjSpec, *, gravity: bool = True, cameras: bool = True
) -> Articulation:
    """The bodies of an MJCF file, such as a robot of MuJoCo Menagerie, which then move as they do in MuJoCo.

    Its base is fixed. Joints keep the file's order, each named site is a link, and the first keyframe is the rest
    pose. A joint that a position servo moves, directly or by a fixed tendon, has a `Drive` that describes the servo.

    Args:
        name: what the task calls it.
        path: the robot's own file, and not a scene that includes it. Or an `MjSpec`, which is copied.
        gravity: False makes it weightless, as our own robots are.
        cameras: False leaves its cameras out of the task's sensors.
    """
    label = path.modelname if isinstance(path, mujoco.MjSpec) else str(path)
    try:
        spec = path.copy() if isinstance(path, mujoco.MjSpec) else mujoco.MjSpec.from_file(str(Path(path).absolute()))
        spec.compiler.fusestatic = spec.compiler.discardvisual = False
        _name_the_unnamed(spec)
        model = spec.compile()
        _refuse_what_cannot_run(model)
        qpos = model.key_qpos[0] if model.nkey else model.qpos0
        rest = {model.joint(joint).name: float(qpos[model.jnt_qposadr[joint]]) for joint in range(model.njnt)}
        if left_out := _adapt(spec, model, cameras):
            say_once(f"Of {label}, these are left out: {'; '.join(left_out)}.")
        if not gravity:
            spec.option.gravity = (0.0, 0.0, 0.0)
        model = spec.compile()
        actuators = tuple(_actuator(model, index) for index in range(model.nu))
        links = _links(model, actuators, rest)
        _discard_all_but_physics(spec)
    except ValueError as error:
        raise UsageError(f"Cannot read the MJCF {label}: {' '.join(str(error).split())}") from error
    return Articulation(name, links, mjcf=Mjcf(spec, model, links, actuators))


def cameras_of(articulation: Articulation) -> list[Camera]:
    """Those of its MJCF, if it has one, each mounted on a link. They keep their vertical fields of view."""
    if articulation.mjcf is None:
        return []
    model, cameras = articulation.mjcf.model, []
    for camera in map(model.camera, range(model.ncam)):
        axes = Pose.from_arrays(camera.pos, camera.quat).matrix()[:3, :3] @ _FROM_OPENGL
        name, mount = camera.name.replace("/", "_"), model.body(camera.bodyid[0]).name
        pose, fov = Pose.from_matrix(camera.pos, axes), math.radians(camera.fovy[0])
        cameras.append(Camera(name, pose, _IMAGE_SIZE, _IMAGE_SIZE, fov, mount=mount))
    return cameras


def _name_the_unnamed(spec: mujoco.MjSpec) -> None:
    kinds = {"body": spec.bodies, "joint": spec.joints, "actuator": spec.actuators, "camera": spec.cameras}
    for kind, elements in kinds.items():
        taken = {element.name for element in elements}
        for index, element in enumerate(elements):
            element.name = element.name or _unused(f"{kind}{index}", taken, "_")


def _unused(name: str, taken: set[str], suffix: str) -> str:
    return _unused(name + suffix, taken, suffix) if name in taken else name


def _refuse_what_cannot_run(model: mujoco.MjModel) -> None:
    for joint in map(model.joint, range(model.njnt)):
        if joint.type[0] == _JOINT.mjJNT_BALL:
            raise UsageError(f"{joint.name} is a ball joint. Write it as three hinges.")
        if joint.type[0] == _JOINT.mjJNT_FREE and np.count_nonzero(model.body_parentid[1:] == 0) > 1:
            raise UsageError(
                f"{model.body(joint.bodyid[0]).name} is a free body beside others. Give the robot's own file, and "
                "make each loose object an `Actor`."
            )
    found = {
        "no bodies": model.nbody == 1,
        "a flex": model.nflex,
        "an actuator with several controls": model.nu != model.nactuator,
        "an actuator or a sensor with a delay or a history": model.nhistory,
        "a plugin with a state of its own": model.npluginstate,
        "gravity that is not vertical": model.opt.gravity[:2].any(),
        "contacts disabled": model.opt.disableflags & (_DISABLE.mjDSBL_CONTACT | _DISABLE.mjDSBL_CONSTRAINT),
        "sleep enabled": model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP,
    }
    if refused := [what for what, is_there in found.items() if is_there]:
        raise UsageError(f"it has {' and '.join(refused)}, which a task's scene cannot have.")


def _adapt(spec: mujoco.MjSpec, model: mujoco.MjModel, cameras: bool) -> list[str]:
    """Fix the base, and give each site a massless body, whose pose tasks can read. Returns what is left out."""
    taken = {body.name for body in spec.bodies}
    for site in (site for site in map(model.site, range(model.nsite)) if site.name):
        parent = spec.body(model.body(site.bodyid[0]).name)
        taken.add(parent.add_body(name=_unused(site.name, taken, "_site"), pos=site.pos, quat=site.quat).name)
    for body in spec.bodies:
        body.mocap = False
    free_joints = [joint for joint in spec.joints if joint.type == _JOINT.mjJNT_FREE]
    for root in (joint.parent for joint in free_joints):
        for child in root.bodies:  # MuJoCo lets a fixed body collide with its children, but not a free one.
            spec.add_exclude(bodyname1=root.name, bodyname2=child.name)
    floors = [geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]
    mounted = (mujoco.mjtCamLight.mjCAMLIGHT_FIXED, mujoco.mjtProjection.mjPROJ_PERSPECTIVE)
    others = [camera for camera in spec.cameras if (camera.mode, camera.proj) != mounted or not cameras]
    found = {
        "the root's free joint": free_joints,
        "its planes": floors,
        "its <sensor> elements": spec.sensors,
        f"the cameras {', '.join(c.name for c in others)}, as only fixed pinholes are drawn": cameras and others,
    }
    for element in (*spec.keys, *spec.sensors, *spec.lights, *free_joints, *floors, *others):
        spec.delete(element)
    return [what for what, is_there in found.items() if is_there]


def _discard_all_but_physics(spec: mujoco.MjSpec) -> None:
    """Visual meshes and textures would slow every compilation of the scene. The bodies keep their masses."""
    for camera in spec.cameras:
        spec.delete(camera)
    spec.discard_visual()


def _actuator(model: mujoco.MjModel, index: int) -> Actuator:
    actuator, target = model.actuator(index), int(model.actuator_trnid[index, 0])
    gear, arms = float(actuator.gear[0]), {}
    if int(actuator.trntype[0]) in (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT):
        arms = {model.joint(target).name: gear}
    elif actuator.trntype[0] == mujoco.mjtTrn.mjTRN_TENDON:
        path = model.tendon_adr[target] + np.arange(model.tendon_num[target])
        joints = path[model.wrap_type[path] == mujoco.mjtWrap.mjWRAP_JOINT]
        arms = {model.joint(model.wrap_objid[wrap]).name: gear * float(model.wrap_prm[wrap]) for wrap in joints}
    gain, (bias, spring) = float(actuator.gainprm[0]), actuator.biasprm[:2].tolist()
    is_servo = (
        actuator.gaintype[0] == mujoco.mjtGain.mjGAIN_FIXED
        and actuator.biastype[0] == mujoco.mjtBias.mjBIAS_AFFINE
        and int(actuator.dyntype[0]) in (_DYNAMICS.mjDYN_NONE, _DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT)
        and all((arms, gain, spring < 0, model.actuator_plugin[index] < 0))
    )
    low, high = actuator.ctrlrange.tolist() if actuator.ctrllimited[0] else (-math.inf, math.inf)
    return Actuator(actuator.name, (low, high), arms, (-spring / gain, -bias / gain) if is_servo else None)


def _links(model: mujoco.MjModel, actuators: tuple[Actuator, ...], rest: dict[str, float]) -> tuple[Link, ...]:
    """The root stands where the task places it. It is the file's world, unless the one body in that can stand in."""
    world_is_empty = np.count_nonzero(model.body_parentid[1:] == 0) == 1 and not model.body_geomnum[0]
    world_is_empty = world_is_empty and model.cam_bodyid.all() and model.site_bodyid.all()
    has_place = model.body_pos[1].any() or model.body_quat[1, 1:].any() or model.body_jntnum[1]
    links: list[Link] = []
    for body in map(model.body, range(int(world_is_empty and not has_place), model.nbody)):
        numbers = np.flatnonzero(model.jnt_bodyid == body.id).tolist()
        joints = [_joint(model, number, actuators, rest) for number in numbers]
        link = Link(
            body.name,
            model.body(body.parentid[0]).name if links else None,
            Pose.from_arrays(body.pos, body.quat),
            joints[0] if joints else None,
            shapes=tuple(shape_of(model, geom) for geom in np.flatnonzero(model.geom_bodyid == body.id).tolist()),
            more_joints=tuple(joints[1:]),
        )
        links.append(link)
    return tuple(links)


def _joint(model: mujoco.MjModel, index: int, actuators: tuple[Actuator, ...], rest: dict[str, float]) -> Joint:
    joint, dof = model.joint(index), model.jnt_dofadr[index]
    (x, y, z), (low, high) = joint.axis.tolist(), joint.range.tolist()
    damping = float(np.ravel(model.dof_damping[dof])[0])
    servo = next((actuator for actuator in actuators if actuator.servo and joint.name in actuator.arms), None)
    return Joint(
        joint.name,
        "prismatic" if joint.type[0] == _JOINT.mjJNT_SLIDE else "revolute",
        axis=(x, y, z),
        limits=(low, high) if joint.limited[0] else None,
        drive=_drive(model, servo, index, damping) if servo else None,
        rest=rest[joint.name],
        damping=damping,
        friction=float(model.dof_frictionloss[dof]),
        armature=float(model.dof_armature[dof]),
        **_tie(model, index),
    )


def _drive(model: mujoco.MjModel, servo: Actuator, joint: int, joint_damping: float) -> Drive:
    """The joint's share of the servo, while all the joints on its tendon move alike."""
    actuator, arm = model.actuator(servo.name), abs(servo.arms[model.joint(joint).name])
    share = arm * sum(map(abs, servo.arms.values()))
    limit = arm * float(actuator.forcerange[1]) if actuator.forcelimited[0] else math.inf
    if model.jnt_actfrclimited[joint]:
        limit = min(limit, float(model.jnt_actfrcrange[joint, 1]))
    _, spring, damper = actuator.biasprm[:3].tolist()
    return Drive(-share * spring, joint_damping - share * damper, limit)


def _tie(model: mujoco.MjModel, joint: int) -> dict[str, Any]:
    """The fields of a `Joint` that an equality makes a linear function of another."""
    for index in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_obj1id == joint)):
        offset, multiplier, *curve = model.eq_data[index, :5].tolist()
        if model.eq_active0[index] and model.eq_obj2id[index] >= 0 and not any(curve):
            leader = model.joint(model.eq_obj2id[index])
            offset += float(model.joint(joint).qpos0[0] - multiplier * leader.qpos0[0])
            return {"mimics": leader.name, "multiplier": multiplier, "offset": offset}
    return {}
