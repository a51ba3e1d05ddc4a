"""How shapes touch: friction and stiffness that make MuJoCo's contacts act as PhysX's do. See docs/physics.md.

MuJoCo takes a contact's parameters from one of its two geoms. Where fingers must feel a body differently than the rest
of the scene does, the body gets copies of its geoms that only fingers touch.
"""

from typing import Any

import mujoco

from manibench.envs.scene.description import DEFAULT_FRICTION, Actor, Articulation, Box, Scene, Shape, Sphere

# MuJoCo's contacts are soft in proportion to the lighter body's mass. These impedances stiffen within millimetres, so
# that a grip does not sink into a 64 g cube. MuJoCo finds a contact only after shapes overlap, and then drives them
# apart; a link's gentler onset keeps that from kicking an object ahead of it.
CONTACT_IMPEDANCE = (0.9, 0.995, 0.001, 0.5, 2.0)
_LINK_IMPEDANCE = (0.5, 0.999)
_LINK_DAMPING_RATIO = 2.0

HEAVY = 0.1
"""Kilograms. A lighter body's weight cannot make a grip slip."""
_HEAVY_FRICTION_SHARE = 0.59
"""PhysX applies weight at the start of a step, but builds up a finger's squeeze over the step. So a weight slips
through a grip at about this share of Coulomb's limit."""
_HEAVY_PATCH_RADIUS = 0.005
_HEAVY_IMPEDANCE = 0.9999
"""A body that pivots in a grip is a lever, with which an arm could drive its far end into a wall."""

FRICTION_STIFFNESS, _FRICTION_STIFFNESS_FOR_HEAVY = 20, 250
"""MuJoCo's `impratio`. Below its limit friction creeps, in proportion to the load divided by this."""

_CUSHION_IMPEDANCE = 0.02
_CUSHION_STIFFNESS = 0.72
"""In units of one over the time step squared. Much more would be unstable."""

# Two geoms collide if one's `contype` shares a bit with the other's `conaffinity`.
ORDINARY_BIT, FINGER_BIT = 1, 2
LINK_BIT, THIN_BIT, LOOSE_BIT = 1 << 28, 1 << 29, 1 << 30
"""What each kind of guard stops has its bit."""


def geom_name(body: str, index: int, part: int = 0) -> str:
    """The model's name for the body's shape number `index`, or for a later one of that mesh's hulls."""
    return f"{body}/{index}#{part}" if part else f"{body}/{index}"


def geoms_of_shape(model: mujoco.MjModel, body: str, index: int) -> list[int]:
    """The ids of a shape's geoms, and of their copies."""
    return [geom for geom in range(model.ngeom) if model.geom(geom).name.partition("#")[0] == geom_name(body, index)]


def against_usual_surface(friction: Any) -> Any:
    """PhysX averages the two surfaces' friction. Here an unusual surface takes priority, averaged with the usual."""
    return (friction + DEFAULT_FRICTION) / 2


def set_surface(geom: mujoco.MjsGeom, shape: Shape, robot: Articulation | None, friction_varies: bool) -> None:
    """`robot` is the driven articulation that the shape is on, if any."""
    _set_friction(geom, against_usual_surface(shape.friction), shape.patch_radius)
    geom.priority = int(friction_varies or shape.friction != DEFAULT_FRICTION)
    if robot is not None:
        _soften_onset(geom, robot.contact_depth)
    elif geom.priority:  # It also decides how a link's touch begins.
        _soften_onset(geom, Articulation.contact_depth)
    if robot is not None and _grips(shape):
        geom.contype, geom.conaffinity = FINGER_BIT, FINGER_BIT
    else:
        geom.contype, geom.conaffinity = ORDINARY_BIT, ORDINARY_BIT | FINGER_BIT


def add_surfaces_for_fingers(spec: mujoco.MjSpec, scene: Scene, model: mujoco.MjModel) -> None:
    """`model` is `spec` compiled, which knows the bodies' masses."""
    robots = [articulation for articulation in scene.articulations if articulation.driven]
    fingers = [(robot, shape) for robot in robots for link in robot.links for shape in link.shapes if _grips(shape)]
    if not fingers:
        return
    finger_friction = max(shape.friction for _, shape in fingers)
    depth = min(robot.contact_depth for robot, _ in fingers)
    for actor in scene.actors:
        for index, shape in enumerate(actor.shapes):
            friction = (finger_friction + shape.friction) / 2
            if shape.collides and _is_fixed_box(actor, shape, depth):
                _cushion(spec, spec.geom(geom_name(actor.name, index)), friction, depth)
            elif shape.collides and _can_pivot_in_a_grip(actor, shape, model):
                for geom in geoms_of_shape(model, actor.name, index):
                    _weaken_grip(spec, spec.geom(model.geom(geom).name), friction, depth)


def _grips(shape: Shape) -> bool:
    return shape.collides and shape.patch_radius > 0


def _is_fixed_box(actor: Actor, shape: Shape, depth: float) -> bool:
    return actor.kind == "fixed" and not actor.resizable and isinstance(shape, Box) and min(shape.half_size) > 2 * depth


def _can_pivot_in_a_grip(actor: Actor, shape: Shape, model: mujoco.MjModel) -> bool:
    return actor.kind == "dynamic" and model.body(actor.name).mass[0] > HEAVY and not isinstance(shape, Sphere)


def _weaken_grip(spec: mujoco.MjSpec, geom: mujoco.MjsGeom, friction: float, depth: float) -> None:
    held = _copy_for_fingers(geom, "held")
    _set_friction(held, _HEAVY_FRICTION_SHARE * friction, _HEAVY_PATCH_RADIUS)
    _soften_onset(held, depth)
    spec.option.impratio = _FRICTION_STIFFNESS_FOR_HEAVY
    geom.solimp[1] = _HEAVY_IMPEDANCE


def _cushion(spec: mujoco.MjSpec, geom: mujoco.MjsGeom, friction: float, depth: float) -> None:
    """Give a box a springy outer layer, `depth` thick.

    A stiff contact that slides in MuJoCo also lifts off, at the friction times the sliding speed. Fingers that close
    while they brush the table would hop by 2 mm, and take a flat object too high. A spring does not do that.
    """
    layer = _copy_for_fingers(geom, "cushion")
    _set_friction(layer, friction, 0.0)
    step = spec.option.timestep
    layer.solimp[:2] = _CUSHION_IMPEDANCE
    layer.solref = (-_CUSHION_STIFFNESS / step**2, -_CUSHION_IMPEDANCE / step)  # Negative: stiffness and damping.
    core = _copy_for_fingers(geom, "core")
    core.size -= depth
    _set_friction(core, friction, 0.0)
    core.solimp[1:3] = (_LINK_IMPEDANCE[1], depth)


def _copy_for_fingers(geom: mujoco.MjsGeom, role: str) -> mujoco.MjsGeom:
    """Fingers no longer touch the original, and the copy decides their contacts' parameters."""
    geom.conaffinity = ORDINARY_BIT
    form = {"type": geom.type, "size": geom.size, "pos": geom.pos, "quat": geom.quat, "meshname": geom.meshname}
    return geom.parent.add_geom(
        name=f"{geom.name}#{role}", **form, density=0.0, contype=0, conaffinity=FINGER_BIT, priority=2
    )


def _set_friction(geom: mujoco.MjsGeom, friction: float, patch_radius: float) -> None:
    geom.friction = (friction, friction * patch_radius, 0.0)
    geom.condim = 4 if patch_radius else 3


def _soften_onset(geom: mujoco.MjsGeom, depth: float) -> None:
    geom.solimp[:3] = (*_LINK_IMPEDANCE, depth)
    geom.solref[1] = _LINK_DAMPING_RATIO
