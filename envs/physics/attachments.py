"""Attaches an MJCF's own `MjSpec` to a scene's, and gives the scene the options that the file was written for."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace

import mujoco

from manibench.envs.physics.surfaces import FINGER_BIT, LINK_BIT, ORDINARY_BIT, geom_name, set_surface
from manibench.envs.scene.description import Actuator, Articulation, Joint, Link, Mesh, Mjcf, Scene, Shape
from manibench.envs.utils.errors import UsageError, say_once

_DISABLE = mujoco.mjtDisableBit
_OPTIONS = tuple(name for name in dir(mujoco.MjSpec().option) if not name.startswith("_"))
_FLAGS_OF_THE_SCENE = int(_DISABLE.mjDSBL_SENSOR | _DISABLE.mjDSBL_AUTORESET | _DISABLE.mjDSBL_GRAVITY)


def steps_needed(articulations: Iterable[Articulation], frequency: int) -> int:
    """Into how many steps to cut one of `frequency` Hz, so that none is longer than an MJCF's `timestep`."""
    timesteps = (each.mjcf.model.opt.timestep for each in articulations if each.mjcf)
    return max((math.ceil(round(1 / (frequency * timestep), 6)) for timestep in timesteps), default=1)


def adopt_options(spec: mujoco.MjSpec, scene: Scene) -> None:
    """If the first robot is an MJCF, its options become the scene's. If not, the first MJCF picks the integrator."""
    files = {each.name: each.mjcf.model.opt for each in scene.articulations if each.mjcf}
    if not files:
        return
    first, option = next(iter(files.items()))
    spec.option.integrator = option.integrator
    spec.option.disableflags = option.disableflags & int(_DISABLE.mjDSBL_EULERDAMP)
    if scene.articulations[0].mjcf:
        for name in set(_OPTIONS) - {"timestep", "gravity"}:
            setattr(spec.option, name, getattr(option, name))
        spec.option.disableflags &= ~_FLAGS_OF_THE_SCENE
    for name, other in files.items():
        if other.integrator != option.integrator:
            say_once(f"A scene has one integrator, so {name} runs under that of {first}, and not its own.")


def attach(spec: mujoco.MjSpec, articulation: Articulation, mjcf: Mjcf) -> None:
    """Add its bodies in the order of its links, and all that refers to them, each named ARTICULATION/NAME."""
    _check_edits(articulation, mjcf)
    child, kept = mjcf.spec.copy(), kept_actuators(articulation)
    for name in _OPTIONS:  # Or MuJoCo warns that they conflict.
        setattr(child.option, name, getattr(spec.option, name))
    child.memory = spec.memory
    for actuator in mjcf.actuators:
        if actuator not in kept:
            child.delete(child.actuator(actuator.name))
    for joint in joints_with_our_drives(articulation):
        child.joint(joint.name).damping[0] = child.joint(joint.name).frictionloss = 0.0
    _set_surfaces(child, articulation, mjcf)
    root_name = f"{articulation.name}/{articulation.links[0].name}"
    parent = spec.worldbody.add_body(name=root_name) if articulation.links[0].name == "world" else spec.worldbody
    spec.attach(child, prefix=f"{articulation.name}/", frame=parent.add_frame())
    root = spec.body(root_name)
    root.pos, root.quat, root.mocap = articulation.pose.p, articulation.pose.q, articulation.kind == "kinematic"
    root.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT


def weight_share(mjcf: Mjcf, gravity: float) -> float:
    """The file's gravity, as a multiple of a downward one of `gravity` m/s^2."""
    option = mjcf.model.opt
    return 0.0 if option.disableflags & _DISABLE.mjDSBL_GRAVITY else -float(option.gravity[2]) / gravity


def kept_actuators(articulation: Articulation) -> list[Actuator]:
    """Its MJCF's actuators, but for those on joints that have been given other drives."""
    if articulation.mjcf is None:
        return []
    loaded = {joint.name: joint.drive for link in articulation.mjcf.links for joint in link.joints}
    changed = {joint.name for joint in articulation.joints if joint.drive != loaded[joint.name]}
    return [actuator for actuator in articulation.mjcf.actuators if changed.isdisjoint(actuator.arms)]


def joints_with_our_drives(articulation: Articulation) -> list[Joint]:
    """Those whose `Drive` does not stand for a servo of an MJCF."""
    served = {name for actuator in kept_actuators(articulation) if actuator.servo for name in actuator.arms}
    return [joint for joint in articulation.joints if joint.drive and joint.name not in served]


def _set_surfaces(child: mujoco.MjSpec, articulation: Articulation, mjcf: Mjcf) -> None:
    """Keep the file's contact filters clear of our own bits, and apply `with_grip`."""
    for geom in child.geoms:
        touches_the_scene = (geom.contype | geom.conaffinity) & ORDINARY_BIT
        geom.contype, geom.conaffinity = (
            (bits & ORDINARY_BIT | (bits & ~ORDINARY_BIT) << 1) & (LINK_BIT - 1)
            for bits in (geom.contype, geom.conaffinity)
        )
        geom.conaffinity |= FINGER_BIT if touches_the_scene else 0
    for link, loaded in zip(articulation.links, mjcf.links, strict=True):
        geoms = (geom for geom in child.body(link.name).geoms if geom.contype or geom.conaffinity)
        solids = (index for index, shape in enumerate(loaded.shapes) if shape.collides)
        for index, geom in zip(solids, geoms, strict=True):
            shape, before = link.shapes[index], loaded.shapes[index]
            geom.name = geom.name or geom_name(link.name, index)
            if (shape.friction, shape.patch_radius) != (before.friction, before.patch_radius):
                geom.solref = (2 * child.option.timestep, 1.0)
                set_surface(geom, shape, articulation if articulation.driven else None, friction_varies=False)


def _check_edits(articulation: Articulation, mjcf: Mjcf) -> None:
    """MuJoCo runs the file, so other changes to its description would silently do nothing."""
    for link in (*articulation.links, *mjcf.links):
        now, loaded = (
            [_physical(each) for each in links if each.name == link.name] for links in (articulation.links, mjcf.links)
        )
        if now != loaded:
            raise UsageError(
                f"{articulation.name}/{link.name} differs from its MJCF in more than its drives, rest pose, grip and "
                "looks. Make that change in the file, or in an `mujoco.MjSpec` that you give to `load_mjcf`."
            )


def _physical(link: Link) -> tuple[object, ...]:
    free = {field.name for cls in (Shape, Mesh) for field in fields(cls)} - {"pose", "density", "path", "scale"}
    solids = [
        (index, {key: value for key, value in vars(shape).items() if key not in free})
        for index, shape in enumerate(link.shapes)
        if shape.collides
    ]
    joints = [replace(joint, drive=None, rest=0.0) for joint in link.joints]
    return link.parent, link.pose, link.inertial, link.resizable, joints, solids
