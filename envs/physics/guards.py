"""Guards: hard, frictionless boxes just inside the scene's solid ones, which stop what would go deep in one step.

MuJoCo finds a contact only once shapes overlap, by when a fast link is centimetres into the table, and a thin part is
past the edge that should have stopped it. A guard's contact begins a `gap` away, and lets the other shape come exactly
as far as the guard in the step. So it has no effect on motion that the ordinary contact stops in time.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import mujoco
import numpy as np

from manibench.envs.physics.force_limits import servo_gains
from manibench.envs.physics.surfaces import LINK_BIT, LOOSE_BIT, THIN_BIT, geom_name
from manibench.envs.scene.description import Actor, Box, Drive, Scene

GUARD_PRIORITY = 3
"""Above every other geom's, so that a guard decides its contacts' parameters."""
_ADHESION = 1e-9
"""Newtons. MuJoCo keeps a contact in force across its gap only if it has some adhesion."""
_IMPEDANCE = 0.999

_INSET_FOR_LINKS = 0.004
UNGUARDED_TRAVEL, WIDEST_GAP = 0.015, 0.3
"""Contacts across a gap take time, so the gap for links is only what `Travel` bounds a step by, less the first."""

_THIN = 0.005
"""A body with a box of a smaller half size is thin. Pinched against the table, it would spin into it and shoot out."""
_INSET_FOR_THIN_BODIES, _GAP_FOR_THIN_BODIES = 0.002, 0.03

_SHARE_OF_CLEARANCE, _MOST_INSET_AT_HOLES, _GAP_AT_HOLES = 0.4, 0.0005, 0.02

_REACHES = "reaches"


def add_guards(
    spec: mujoco.MjSpec, scene: Scene, model: mujoco.MjModel, rest: mujoco.MjData, drives: Mapping[str, Drive]
) -> None:
    """Guard fixed boxes against the links that `drives` move, and against thin bodies. Guard the rims of holes.

    `model` is `spec` compiled, and `rest` its data in the rest pose. `drives` are by their joints' names.
    """
    for actor in (each for each in scene.actors if each.kind == "dynamic"):
        for geom in spec.body(actor.name).geoms:
            geom.contype |= LOOSE_BIT | (THIN_BIT if _is_thin(actor) else 0)

    reaches = np.zeros(model.nu)
    for name in drives:
        moved = _geoms_moved_by(model, name)
        reaches[model.actuator(name).id] = _reach(model, rest, name, moved)
        for geom in moved:
            spec.geom(model.geom(geom).name).contype |= LINK_BIT
    if reaches.any():
        spec.add_numeric(name=_REACHES, data=reaches, size=model.nu)

    has_thin_bodies = any(map(_is_thin, scene.actors))
    for actor in scene.actors:
        boxes = (index for index, shape in enumerate(actor.shapes) if shape.collides and isinstance(shape, Box))
        for box in (spec.geom(geom_name(actor.name, index)) for index in boxes):
            if actor.kind == "fixed" and reaches.any():
                _add_guard(spec, box, LINK_BIT, _INSET_FOR_LINKS, WIDEST_GAP)
            if actor.kind == "fixed" and has_thin_bodies:
                _add_guard(spec, box, THIN_BIT, _INSET_FOR_THIN_BODIES, _GAP_FOR_THIN_BODIES)
            if actor.clearance is not None:
                inset = min(_SHARE_OF_CLEARANCE * actor.clearance, _MOST_INSET_AT_HOLES)
                _add_guard(spec, box, LOOSE_BIT, inset, _GAP_AT_HOLES)


def _is_thin(actor: Actor) -> bool:
    boxes = (shape for shape in actor.shapes if shape.collides and isinstance(shape, Box))
    return actor.kind == "dynamic" and any(min(box.half_size) < _THIN for box in boxes)


def _geoms_moved_by(model: mujoco.MjModel, joint: str) -> np.ndarray:
    bodies = {int(model.joint(joint).bodyid[0])}
    for body in range(min(bodies), model.nbody):  # A child comes after its parent.
        if model.body_parentid[body] in bodies:
            bodies.add(body)
    return np.flatnonzero(np.isin(model.geom_bodyid, list(bodies)))


def _reach(model: mujoco.MjModel, rest: mujoco.MjData, joint: str, geoms: np.ndarray) -> float:
    """How far the furthest of these geoms moves for a unit of the joint's motion, in the rest pose."""
    if model.joint(joint).type[0] == mujoco.mjtJoint.mjJNT_SLIDE:
        return 1.0
    offsets = rest.geom_xpos[geoms] - rest.joint(joint).xanchor
    radii = np.linalg.norm(np.cross(offsets, rest.joint(joint).xaxis), axis=1)
    return float((radii + model.geom_rbound[geoms]).max(initial=0.0))


def _add_guard(spec: mujoco.MjSpec, box: mujoco.MjsGeom, bit: int, inset: float, gap: float) -> None:
    size = box.size - min(inset, box.size.min() / 2)
    guard = box.parent.add_geom(name=f"{box.name}#guard{bit:x}", type=box.type, size=size, pos=box.pos, quat=box.quat)
    guard.density, guard.contype, guard.conaffinity, guard.priority = 0.0, 0, bit, GUARD_PRIORITY
    guard.condim, guard.gap, guard.adhesion = 1, gap, _ADHESION
    step = spec.option.timestep
    guard.solref = (-1 / step**2, -1 / step)  # The stiffness and damping that close the gap in exactly one step.
    guard.solimp[:2] = _IMPEDANCE


@dataclass(frozen=True)
class Travel:
    """Bounds how far any link goes in one of MuJoCo's steps, and so gives the gap of the guards for links."""

    guards: np.ndarray
    """Their geoms."""
    actuators: np.ndarray
    """This array and the others have a row for each drive."""
    positions: np.ndarray
    """Indices into `qpos`."""
    dofs: np.ndarray
    speed_gains: np.ndarray
    """[drives, 2]. The speed that a drive heads for is these times its target and its joint's position."""
    reaches: np.ndarray
    """[drives, kinematic trees], in metres a step for a unit of the joint's speed."""

    @classmethod
    def of(cls, model: mujoco.MjModel) -> "Travel | None":
        """None for a model that has no guards for links."""
        guards = np.flatnonzero((model.geom_priority == GUARD_PRIORITY) & (model.geom_conaffinity == LINK_BIT))
        if not len(guards):
            return None
        reaches = model.numeric(_REACHES).data
        actuators = np.flatnonzero(reaches)
        joints = model.actuator_trnid[actuators, 0]
        dofs, gains = model.jnt_dofadr[joints], servo_gains(model, actuators)
        damping = np.where(gains[:, 2:] < 0, -gains[:, 2:], np.inf)
        trees = model.dof_treeid[dofs]
        by_tree = (trees[:, None] == np.unique(trees)) * reaches[actuators, None] * model.opt.timestep
        return cls(guards, actuators, model.jnt_qposadr[joints], dofs, gains[:, :2] / damping, by_tree)

    def gaps(self, ctrl: np.ndarray, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        """[num_envs], for the control step that starts from this state."""
        on_target, on_position = self.speed_gains.T
        heading_for = on_target * ctrl[:, self.actuators] + on_position * qpos[:, self.positions]
        speeds = np.maximum(abs(heading_for), abs(qvel[:, self.dofs]))
        travel = (speeds[:, :, None] * self.reaches).sum(axis=1).max(axis=1)  # A matrix product rounds by batch size.
        return (travel - UNGUARDED_TRAVEL).clip(0.0, WIDEST_GAP)
