"""Builds the MuJoCo model of a scene, set up to move the way PhysX moves it. docs/physics.md has the measurements."""

import math
from typing import Any

import mujoco
import numpy as np

from manibench.envs.physics.attachments import adopt_options, attach, joints_with_our_drives, weight_share
from manibench.envs.physics.force_limits import raise_force_limits
from manibench.envs.physics.guards import add_guards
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
    Capsule,
    Cylinder,
    Drive,
    Ground,
    Inertial,
    Joint,
    Link,
    Mesh,
    Mjcf,
    Scene,
    Shape,
    Sphere,
)
from manibench.envs.scene.hulls import convex_hulls
from manibench.envs.scene.inertia import WEIGHTLESS

GRAVITY = 9.81
PASSIVE = Drive(0.0, 0.0)
"""What a robot's joint without a drive has in its place."""

# Robots feel no gravity. Compensating it costs a Jacobian for each body, and links outnumber objects, so the world
# gets a negligible upward gravity and the objects "compensate" it by the factor that gives them their weight.
_GRAVITY_SCALE = 2.0**-30

_HULL_VERTICES, _MOST_HULL_VERTICES = 64, 256
"""PhysX cuts a hull down to about the first number of vertices. We do so for hulls over the second."""

_TIE_IMPEDANCE = 0.9999
_LOCKED_RANGE = 1e-9
"""MuJoCo takes a range of no width for no limits."""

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
    adopt_options(spec, scene)
    for member in scene.members:
        if isinstance(member, Actor):
            _add_actor(spec, member)
        elif member.mjcf:
            _add_mjcf(spec, member, member.mjcf)
        else:
            _add_articulation(spec, member)
    if any(articulation.mjcf for articulation in scene.articulations):
        _use_true_gravity(spec, scene)
    for first, second in scene.contact_sensors:
        body = mujoco.mjtObj.mjOBJ_BODY
        sensor = spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT, objtype=body, objname=first, reftype=body, refname=second
        )
        fields = (mujoco.mjtConDataField.mjCONDATA_FORCE, mujoco.mjtConDataField.mjCONDATA_NORMAL)
        sensor.intprm[:3] = (sum(1 << field.value for field in fields), _STRONGEST, CONTACT_SLOTS)
    model = spec.compile()
    joints = {link_body_name(a, joint.name): joint for a in scene.articulations if not a.mjcf for joint in a.joints}
    drives = {name: joint.drive for name, joint in joints.items() if joint.drive}
    rest = _at_rest(model, joints)
    raise_force_limits(spec, model, rest, drives)
    add_guards(spec, scene, model, rest, drives)
    add_surfaces_for_fingers(spec, scene, model)
    return spec


def _add_actor(spec: mujoco.MjSpec, actor: Actor) -> None:
    body = spec.worldbody.add_body(name=actor.name, pos=actor.pose.p, quat=actor.pose.q)
    body.mocap = actor.kind == "kinematic"
    if actor.kind == "dynamic":
        body.add_freejoint()
        body.gravcomp = 1 + actor.gravity_scale / _GRAVITY_SCALE
    _add_shapes(spec, body, actor.shapes, friction_varies=actor.friction_varies)


def _add_articulation(spec: mujoco.MjSpec, articulation: Articulation) -> None:
    bodies: dict[str | None, mujoco.MjsBody] = {None: spec.worldbody}
    weightless = _weightless_links(articulation)
    for link in articulation.links:
        pose = link.pose if link.parent else articulation.pose
        name = link_body_name(articulation, link.name)
        body = bodies[link.name] = bodies[link.parent].add_body(name=name, pos=pose.p, quat=pose.q)
        _set_inertia(body, WEIGHTLESS if link.name in weightless else link.inertial)
        _add_shapes(spec, body, link.shapes, robot=articulation if articulation.driven else None)
        body.mocap = link.parent is None and articulation.kind == "kinematic"
        if not articulation.driven:
            body.gravcomp = 1 + 1 / _GRAVITY_SCALE
        if link.joint is not None:
            _add_joint(spec, body, articulation, link.joint)
    for joint in articulation.joints if articulation.driven else ():  # So that `ctrl` has the columns of `qpos`.
        name = link_body_name(articulation, joint.name)
        _add_drive(spec, spec.joint(name), joint.drive or PASSIVE, name)
    _relate_links(spec, articulation, _pairs_that_never_collide(articulation))


def _add_mjcf(spec: mujoco.MjSpec, articulation: Articulation, mjcf: Mjcf) -> None:
    """Each joint still has a column of `ctrl` for its target. Where the file's servo moves it, that has no force."""
    attach(spec, articulation, mjcf)
    drives = {joint.name: joint.drive for joint in joints_with_our_drives(articulation)}
    for joint in articulation.joints if articulation.driven else ():
        drive = drives.get(joint.name) or PASSIVE
        target = spec.joint(link_body_name(articulation, joint.name))
        actuator = _add_drive(spec, target, drive, drive_name(articulation, joint.name))
        if math.isfinite(limit := min(drive.force_limit, drive.stall_force)):
            actuator.forcerange = (-limit, limit)
    _relate_links(spec, articulation, list(articulation.ignored_collisions))


def drive_name(articulation: Articulation, joint: str) -> str:
    """The model's name for the actuator that holds a joint's target. An MJCF's own often has its joint's name."""
    return link_body_name(articulation, f"{joint}#target" if articulation.mjcf else joint)


def _use_true_gravity(spec: mujoco.MjSpec, scene: Scene) -> None:
    """An MJCF's `gravcomp` and `actuatorgravcomp` mean what they say only without the trick of `_GRAVITY_SCALE`."""
    spec.option.gravity = (0.0, 0.0, -GRAVITY)
    files = {link_body_name(a, link.name): a.mjcf for a in scene.articulations if a.mjcf for link in a.links}
    for body in map(spec.body, scene.body_names):
        if body.name in files:
            body.gravcomp = 1 - weight_share(files[body.name], GRAVITY) * (1 - body.gravcomp)
        else:
            body.gravcomp = 1 - (body.gravcomp - 1) * _GRAVITY_SCALE if body.gravcomp else 1.0


def _relate_links(spec: mujoco.MjSpec, articulation: Articulation, never_colliding: list[tuple[str, str]]) -> None:
    bodies = {link.name: spec.body(link_body_name(articulation, link.name)) for link in articulation.links}
    for first, second in sorted({tuple(sorted(pair)) for pair in never_colliding}):
        spec.add_exclude(bodyname1=bodies[first].name, bodyname2=bodies[second].name)
    for pin in articulation.pins:
        names = {"name1": bodies[pin.first].name, "name2": bodies[pin.second].name}
        loop = spec.add_equality(type=mujoco.mjtEq.mjEQ_CONNECT, objtype=mujoco.mjtObj.mjOBJ_BODY, **names)
        loop.data[:3] = pin.anchor
        _stiffen(spec, loop)


def _carriers(articulation: Articulation) -> dict[str | None, str | None]:
    """For each link, the nearest link at or above it that has a joint. One that is welded to the root has None."""
    carriers: dict[str | None, str | None] = {None: None}
    for link in articulation.links:
        carriers[link.name] = link.name if link.joint else carriers[link.parent]
    return carriers


def static_links(articulation: Articulation) -> list[Link]:
    """The links that are welded to the world: a fixed root, and those with no joint between it and them."""
    carriers = _carriers(articulation)
    return [link for link in articulation.links if articulation.kind == "fixed" and carriers[link.name] is None]


def _weightless_links(articulation: Articulation) -> set[str]:
    """Those that move, and have no mass of their own or welded to them. MuJoCo cannot simulate that."""
    carriers = _carriers(articulation)
    heavy = (link for link in articulation.links if link.inertial or any(shape.collides for shape in link.shapes))
    return {link.name for link in articulation.links if link.joint} - {carriers[link.name] for link in heavy}


def _pairs_that_never_collide(articulation: Articulation) -> list[tuple[str, str]]:
    """MuJoCo skips collisions between a child and its parent, except where the parent is fixed to the world."""
    carriers = _carriers(articulation)
    on_the_base = [
        (link.parent, link.name) for link in articulation.links if link.parent and carriers[link.parent] is None
    ]
    return [*articulation.ignored_collisions, *on_the_base]


def _set_inertia(body: mujoco.MjsBody, inertial: Inertial | None) -> None:
    if inertial is None:
        return
    rotation = inertial.pose.matrix()[:3, :3]
    inertia = rotation @ np.array(inertial.inertia) @ rotation.T
    body.explicitinertial = True
    body.mass, body.ipos = inertial.mass, inertial.pose.p
    body.fullinertia = inertia[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]


def _add_shapes(
    spec: mujoco.MjSpec,
    body: mujoco.MjsBody,
    shapes: tuple[Shape, ...],
    robot: Articulation | None = None,
    friction_varies: bool = False,
) -> None:
    for index, shape in enumerate(shapes):
        for part, form in enumerate(_forms(spec, shape) if shape.collides else ()):
            name = geom_name(body.name, index, part)
            geom = body.add_geom(name=name, pos=shape.pose.p, quat=shape.pose.q, density=shape.density, **form)
            set_surface(geom, shape, robot, friction_varies)


def _forms(spec: mujoco.MjSpec, shape: Shape) -> list[dict[str, Any]]:
    """The type and size of each geom that a shape becomes."""
    if isinstance(shape, Box):
        return [{"type": mujoco.mjtGeom.mjGEOM_BOX, "size": shape.half_size}]
    if isinstance(shape, Sphere):
        return [{"type": mujoco.mjtGeom.mjGEOM_SPHERE, "size": (shape.radius, 0.0, 0.0)}]
    if isinstance(shape, Cylinder):
        return [{"type": mujoco.mjtGeom.mjGEOM_CYLINDER, "size": (shape.radius, shape.half_length, 0.0)}]
    if isinstance(shape, Capsule):
        return [{"type": mujoco.mjtGeom.mjGEOM_CAPSULE, "size": (shape.radius, shape.half_length, 0.0)}]
    if isinstance(shape, Ground):
        return [{"type": mujoco.mjtGeom.mjGEOM_PLANE, "size": (0.0, 0.0, 1.0)}]
    if isinstance(shape, Mesh):
        return [{"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": _add_hull(spec, h)} for h in convex_hulls(shape)]
    raise TypeError(f"{type(shape).__name__} has no collision geometry.")


def _add_hull(spec: mujoco.MjSpec, vertices: np.ndarray) -> str:
    mesh = spec.add_mesh(name=f"hull {len(spec.meshes)}", uservert=vertices.ravel())
    mesh.maxhullvert = _HULL_VERTICES if len(vertices) > _MOST_HULL_VERTICES else -1
    return mesh.name


def _add_joint(spec: mujoco.MjSpec, body: mujoco.MjsBody, articulation: Articulation, joint: Joint) -> None:
    kind = mujoco.mjtJoint.mjJNT_HINGE if joint.kind == "revolute" else mujoco.mjtJoint.mjJNT_SLIDE
    added = body.add_joint(name=link_body_name(articulation, joint.name), type=kind, axis=joint.axis)
    added.armature = joint.armature
    if joint.limits is not None:
        low, high = joint.limits
        added.range = (low, max(high, low + _LOCKED_RANGE))
    if joint.mimics is not None:
        leader = link_body_name(articulation, joint.mimics)
        tie = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=added.name, name2=leader)
        tie.data[:2] = (joint.offset, joint.multiplier)
        if not joint.loose_tie:
            _stiffen(spec, tie)
    if joint.drive is None:
        added.damping[0], added.frictionloss = joint.damping, joint.friction
        added.armature += spec.option.timestep * joint.damping  # Which makes the damping implicit.


def _stiffen(spec: mujoco.MjSpec, equality: mujoco.MjsEquality) -> None:
    equality.solref = (2 * spec.option.timestep, 1.0)
    equality.solimp[:2] = _TIE_IMPEDANCE


def _add_drive(spec: mujoco.MjSpec, joint: mujoco.MjsJoint, drive: Drive, name: str) -> mujoco.MjsActuator:
    """An implicit PD servo, written as an explicit one plus armature.

    Taking the force at the end of a step h gives (M + h d + h^2 k) a = k (target - q) - (d + h k) v. With the added
    inertia as armature, contacts are solved against the servo, as under MuJoCo's `discrete` integrator; unlike
    there, it stays when the force saturates, so light links do not blow up.
    """
    h = spec.option.timestep
    stiffness, damping = drive.stiffness, step_damping(drive, h)
    joint.armature += h * damping + h * h * stiffness
    actuator = spec.add_actuator(name=name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    actuator.biastype = mujoco.mjtBias.mjBIAS_AFFINE
    actuator.gainprm[0] = stiffness or damping
    actuator.biasprm[:3] = (0.0, -stiffness, -(damping + h * stiffness))
    return actuator


def _at_rest(model: mujoco.MjModel, joints: dict[str, Joint]) -> mujoco.MjData:
    data = mujoco.MjData(model)
    for name, joint in joints.items():
        data.joint(name).qpos = joint.rest
    mujoco.mj_forward(model, data)
    return data
