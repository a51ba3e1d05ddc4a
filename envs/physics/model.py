"""Builds the MuJoCo model of a scene, set up to move the way PhysX moves it. docs/physics.md has the measurements."""

import math
from pathlib import Path

import mujoco
import numpy as np

from manibench.envs.physics.surfaces import (
    CONTACT_IMPEDANCE,
    FRICTION_STIFFNESS,
    add_surfaces_for_fingers,
    geom_name,
    set_surface,
)
from manibench.envs.scene.description import (
    Actor,
    Articulation,
    Box,
    Cylinder,
    Drive,
    Ground,
    Joint,
    Link,
    Mesh,
    Scene,
    Shape,
    Sphere,
)
from manibench.envs.scene.meshes import convex_hull

GRAVITY = 9.81

# Robots feel no gravity. Compensating it costs a Jacobian for each body, and links outnumber objects, so the world
# gets a negligible upward gravity and the objects "compensate" it by the factor that gives them their weight.
_GRAVITY_SCALE = 2.0**-30

_HULL_VERTICES, _MOST_HULL_VERTICES = 64, 256
"""PhysX cuts a hull down to about the first number of vertices. We do so for hulls over the second."""

ANGULAR_DAMPING, FASTEST_SPIN = 0.05, 100.0
"""PhysX slows a free body's spin by this share each second, and limits it to this many rad/s. The backends do so after
each control step. Without the limit, a fast spin gains energy under the Euler integrator until it diverges."""

ARENA_MB = 4
"""Each thread of `mujoco_cpu` has this much room for an env's contacts and solver."""

CONTACT_SLOTS = 12
"""A sensor reports this many of a pair's strongest contacts, each as a force in its own frame and then a normal."""
_STRONGEST = 2
"""The sensor's `reduce="maxforce"`."""


def link_body_name(articulation: Articulation, name: str) -> str:
    """The model's name for a link or a joint. Two robots of one kind share their links' names."""
    return f"{articulation.name}/{name}"


def step_damping(drive: Drive, timestep: float) -> float:
    """PhysX's sub-iterations close a drive's gap as exp(-t k / d). With this damping one implicit step does too."""
    if not drive.stiffness or not drive.damping:
        return drive.damping
    return timestep * drive.stiffness / math.expm1(timestep * drive.stiffness / drive.damping)


def build_spec(scene: Scene, timestep: float, arena_mb: int = ARENA_MB) -> mujoco.MjSpec:
    """Body i of the compiled model is `scene.bodies[i - 1]`, so its id is also its segmentation id."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.memory = arena_mb << 20
    spec.option.timestep = timestep
    spec.option.gravity = (0.0, 0.0, GRAVITY * _GRAVITY_SCALE)
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    spec.option.impratio = FRICTION_STIFFNESS
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_EULER  # `_add_drive` makes the drives implicit.
    spec.option.disableflags = mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    spec.option.tolerance = 1e-6
    spec.default.geom.solref = (2 * timestep, 1.0)
    spec.default.geom.solimp = CONTACT_IMPEDANCE
    spec.default.joint.solref_limit = (2 * timestep, 1.0)
    spec.default.joint.solimp_limit = CONTACT_IMPEDANCE
    for articulation in scene.articulations:
        _add_articulation(spec, articulation)
    for actor in scene.actors:
        _add_actor(spec, actor)
    for first, second in scene.contact_sensors:
        body = mujoco.mjtObj.mjOBJ_BODY
        sensor = spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT, objtype=body, objname=first, reftype=body, refname=second
        )
        fields = (mujoco.mjtConDataField.mjCONDATA_FORCE, mujoco.mjtConDataField.mjCONDATA_NORMAL)
        sensor.intprm[:3] = (sum(1 << field.value for field in fields), _STRONGEST, CONTACT_SLOTS)
    model = spec.compile()
    _limit_drive_forces(spec, scene, model)
    add_surfaces_for_fingers(spec, scene, model)
    return spec


def _add_actor(spec: mujoco.MjSpec, actor: Actor) -> None:
    body = spec.worldbody.add_body(name=actor.name, pos=actor.pose.p, quat=actor.pose.q)
    body.mocap = actor.kind == "kinematic"
    if actor.kind == "dynamic":
        body.add_freejoint()
        body.gravcomp = 1 + actor.gravity_scale / _GRAVITY_SCALE
    _add_shapes(spec, body, actor.shapes)


def _add_articulation(spec: mujoco.MjSpec, articulation: Articulation) -> None:
    bodies: dict[str | None, mujoco.MjsBody] = {None: spec.worldbody}
    for link in articulation.links:
        pose = link.pose if link.parent else articulation.pose
        name = link_body_name(articulation, link.name)
        body = bodies[link.name] = bodies[link.parent].add_body(name=name, pos=pose.p, quat=pose.q)
        _set_inertia(body, link)
        _add_shapes(spec, body, link.shapes, robot=articulation if articulation.driven else None)
        body.mocap = link.parent is None and articulation.kind == "kinematic"
        if not articulation.driven:
            body.gravcomp = 1 + 1 / _GRAVITY_SCALE
        if link.joint is not None:
            _add_joint(spec, body, articulation, link.joint)
    # MuJoCo skips collisions between a child and its parent, except where the parent is fixed to the world.
    root = articulation.links[0].name
    on_root = [(root, link.name) for link in articulation.links if link.parent == root]
    for first, second in sorted({tuple(sorted(pair)) for pair in (*articulation.ignored_collisions, *on_root)}):
        spec.add_exclude(bodyname1=bodies[first].name, bodyname2=bodies[second].name)


def _set_inertia(body: mujoco.MjsBody, link: Link) -> None:
    if link.inertial is None:
        return
    rotation = link.inertial.pose.matrix()[:3, :3]
    inertia = rotation @ np.array(link.inertial.inertia) @ rotation.T
    body.explicitinertial = True
    body.mass, body.ipos = link.inertial.mass, link.inertial.pose.p
    body.fullinertia = inertia[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]


def _add_shapes(
    spec: mujoco.MjSpec, body: mujoco.MjsBody, shapes: tuple[Shape, ...], robot: Articulation | None = None
) -> None:
    for index, shape in enumerate(shapes):
        if not shape.collides:
            continue
        geom = body.add_geom(
            name=geom_name(body.name, index), pos=shape.pose.p, quat=shape.pose.q, density=shape.density
        )
        set_surface(geom, shape, robot)
        if isinstance(shape, Box):
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_BOX, shape.half_size
        elif isinstance(shape, Sphere):
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_SPHERE, (shape.radius, 0.0, 0.0)
        elif isinstance(shape, Cylinder):
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, (shape.radius, shape.half_length, 0.0)
        elif isinstance(shape, Ground):
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_PLANE, (0.0, 0.0, 1.0)
        elif isinstance(shape, Mesh):
            hull = convex_hull(Path(shape.path)) * shape.scale
            mesh = spec.add_mesh(name=geom.name, uservert=hull.ravel())
            mesh.maxhullvert = _HULL_VERTICES if len(hull) > _MOST_HULL_VERTICES else -1
            geom.type, geom.meshname = mujoco.mjtGeom.mjGEOM_MESH, mesh.name
        else:
            raise TypeError(f"{type(shape).__name__} has no collision geometry.")


def _add_joint(spec: mujoco.MjSpec, body: mujoco.MjsBody, articulation: Articulation, joint: Joint) -> None:
    kind = mujoco.mjtJoint.mjJNT_HINGE if joint.kind == "revolute" else mujoco.mjtJoint.mjJNT_SLIDE
    added = body.add_joint(name=link_body_name(articulation, joint.name), type=kind, axis=joint.axis)
    if joint.limits is not None:
        added.range = joint.limits
    if joint.mimics is not None:
        leader = link_body_name(articulation, joint.mimics)
        tie = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=added.name, name2=leader)
        tie.data[:2] = (0.0, 1.0)
    if joint.drive is not None:
        _add_drive(spec, added, joint.drive)
    else:
        added.damping[0], added.frictionloss = joint.damping, joint.friction
        added.armature = spec.option.timestep * joint.damping  # Which makes the damping implicit.


def _add_drive(spec: mujoco.MjSpec, joint: mujoco.MjsJoint, drive: Drive) -> None:
    """An implicit PD servo, written as an explicit one plus armature.

    Taking the force at the end of a step h gives (M + h d + h^2 k) a = k (target - q) - (d + h k) v. With the added
    inertia as armature, contacts are solved against the servo, as under MuJoCo's `discrete` integrator; unlike
    there, it stays when the force saturates, so light links do not blow up.
    """
    h = spec.option.timestep
    stiffness, damping = drive.stiffness, step_damping(drive, h)
    joint.armature = h * damping + h * h * stiffness
    actuator = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    actuator.biastype = mujoco.mjtBias.mjBIAS_AFFINE
    actuator.gainprm[0] = stiffness or damping
    actuator.biasprm[:3] = (0.0, -stiffness, -(damping + h * stiffness))


def _limit_drive_forces(spec: mujoco.MjSpec, scene: Scene, model: mujoco.MjModel) -> None:
    """Raise each force limit by the share that the armature takes, so that a saturated joint accelerates as it should.

    The share depends on the joint's apparent inertia, which is taken in the robot's rest pose.
    """
    data = mujoco.MjData(model)
    joints = {link_body_name(a, joint.name): joint for a in scene.articulations for joint in a.joints}
    for name, joint in joints.items():
        data.joint(name).qpos = joint.rest
    mujoco.mj_forward(model, data)
    inertia = np.empty((model.nv, model.nv))
    mujoco.mj_fullM(model, data, inertia)
    ratios = np.linalg.inv(inertia - np.diag(model.dof_armature)).diagonal() / np.linalg.inv(inertia).diagonal()
    for name, joint in joints.items():
        if joint.drive is None:
            continue
        limit = min(joint.drive.force_limit * ratios[model.joint(name).dofadr[0]], joint.drive.stall_force)
        if math.isfinite(limit):
            spec.actuator(name).forcerange = (-limit, limit)


def spin_dofs(model: mujoco.MjModel) -> list[int]:
    """For each free body, the first of the three entries of `qvel` that hold its angular velocity."""
    return (model.jnt_dofadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE] + 3).tolist()
