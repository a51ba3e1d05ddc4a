"""What is in a scene, in terms that no backend owns. The physics model and the rasterizer are both built from it.

Lengths are metres, angles radians, quaternions wxyz, and z is up.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import mujoco
import numpy as np

Vec3 = tuple[float, float, float]
Quat = tuple[float, float, float, float]

DEFAULT_FRICTION = 0.3


@dataclass(frozen=True)
class Pose:
    """A rigid transform that is the same in every env."""

    p: Vec3 = (0.0, 0.0, 0.0)
    q: Quat = (1.0, 0.0, 0.0, 0.0)

    @staticmethod
    def from_arrays(p: Iterable[float], q: Iterable[float]) -> "Pose":
        (x, y, z), (w, i, j, k) = map(float, p), map(float, q)
        return Pose((x, y, z), (w, i, j, k))

    @staticmethod
    def from_rpy(p: Vec3 = (0.0, 0.0, 0.0), roll: float = 0.0, pitch: float = 0.0, yaw: float = 0.0) -> "Pose":
        """Roll, pitch and yaw about the fixed x, y and z axes, in that order, as in URDF."""
        q = np.empty(4)
        mujoco.mju_euler2Quat(q, [roll, pitch, yaw], "XYZ")
        return Pose.from_arrays(p, q)

    @staticmethod
    def from_matrix(p: Iterable[float], rotation: np.ndarray) -> "Pose":
        q = np.empty(4)
        mujoco.mju_mat2Quat(q, np.ravel(rotation))
        return Pose.from_arrays(p, q)

    def matrix(self) -> np.ndarray:
        """[4, 4], from this frame to its parent's."""
        rotation, matrix = np.empty(9), np.eye(4)
        mujoco.mju_quat2Mat(rotation, self.q)
        matrix[:3, :3], matrix[:3, 3] = rotation.reshape(3, 3), self.p
        return matrix


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One piece of a body, placed by `pose` in the body's frame. The defaults are ManiSkill's."""

    pose: Pose = Pose()
    color: Vec3 = (1.0, 1.0, 1.0)
    """Linear RGB."""
    metallic: float = 0.0
    """From 0 to 1. A metal scatters none of the distant lights, and so looks dark and flat."""
    friction: float = DEFAULT_FRICTION
    patch_radius: float = 0.0
    """PhysX's torsional patch: a contact resists twisting as if it had this radius."""
    density: float = 1000.0
    visible: bool = True
    collides: bool = True


@dataclass(frozen=True)
class Box(Shape):
    """A box, by half its lengths along x, y and z, in metres."""

    half_size: Vec3


@dataclass(frozen=True)
class Sphere(Shape):
    """A ball, by its radius in metres."""

    radius: float


@dataclass(frozen=True)
class Cylinder(Shape):
    """Its axis is z, as in URDF."""

    radius: float
    half_length: float


@dataclass(frozen=True)
class Mesh(Shape):
    """A mesh file. It collides as its convex hull."""

    path: Path | str
    scale: Vec3 = (1.0, 1.0, 1.0)
    painted: bool = False
    """Draw it in `color`, and not in the file's own colours and textures."""
    detail: float = 1.0
    """Small cameras draw it with triangles a few pixels across. Raise this for a thin or intricate one."""
    relief: bool = False
    """Light it as a metal, by the normal and roughness maps in its file. Each triangle is taken to be flat."""


@dataclass(frozen=True)
class Ring(Shape):
    """A flat marking that faces along x, the axis of ManiSkill's cylinders. It never collides."""

    radius: float
    inner_radius: float = 0.0
    collides: bool = field(default=False, init=False)


@dataclass(frozen=True)
class Ground(Shape):
    """The half-space below z = 0, drawn as a square that repeats `texture` every `tile` metres."""

    texture: Path
    half_size: float
    tile: float


@dataclass(frozen=True)
class Actor:
    """A rigid body. Physics moves a dynamic one, the task places a kinematic one, and a fixed one stays at `pose`."""

    name: str
    shapes: tuple[Shape, ...]
    kind: Literal["dynamic", "kinematic", "fixed"] = "dynamic"
    pose: Pose = Pose()
    in_state_dict: bool = True
    gravity_scale: float = 1.0
    """Multiplies its weight, but not its mass."""
    hidden: bool = False
    """Videos show it, but sensors do not."""
    resizable: bool = False
    """Its shapes, which are all unrotated boxes, differ between envs as `Task.boxes` says."""

    def invisible(self) -> "Actor":
        return replace(self, shapes=tuple(replace(shape, visible=False) for shape in self.shapes))


@dataclass(frozen=True)
class Drive:
    """A PD servo with PhysX's meaning: force = stiffness * (target - position) - damping * velocity, up to a limit.

    With no stiffness the target is a velocity: force = damping * (target - velocity).
    """

    stiffness: float
    damping: float
    force_limit: float = math.inf
    stall_force: float = math.inf
    """The most that it pushes with when it is blocked. MuJoCo's drives need more than `force_limit` to accelerate as
    PhysX's do, and on a very light joint so much more that it would force its way into the table."""


@dataclass(frozen=True)
class Joint:
    """How a link moves in its parent: about or along `axis`, in radians or metres."""

    name: str
    kind: Literal["revolute", "prismatic"]
    axis: Vec3
    limits: tuple[float, float] | None = None
    mimics: str | None = None
    """The joint whose position this one is tied to."""
    drive: Drive | None = None
    rest: float = 0.0
    """The position that episodes start around."""
    damping: float = 0.0
    friction: float = 0.0
    """A force or torque that resists motion at any speed. A drive replaces both this and `damping`, as in SAPIEN."""


@dataclass(frozen=True)
class Inertial:
    mass: float
    pose: Pose
    """The centre of mass, and the frame of `inertia`."""
    inertia: tuple[Vec3, Vec3, Vec3]


@dataclass(frozen=True)
class Link:
    """A body of an articulation, at `pose` in its parent's frame. Without a joint it is welded to the parent."""

    name: str
    parent: str | None = None
    pose: Pose = Pose()
    joint: Joint | None = None
    inertial: Inertial | None = None
    """By default it comes from the shapes' density."""
    shapes: tuple[Shape, ...] = ()


@dataclass(frozen=True)
class Articulation:
    """A tree of links whose root is at `pose`. As in ManiSkill, gravity acts on it only if it has no drives."""

    name: str
    links: tuple[Link, ...]
    """Parents before children, in ManiSkill's order, which sets the order of joints and segmentation ids."""
    pose: Pose = Pose()
    ignored_collisions: tuple[tuple[str, str], ...] = ()
    kind: Literal["fixed", "kinematic"] = "fixed"
    """The task can place a kinematic one's root at each reset."""
    contact_depth: float = 0.002
    """How far a robot's links sink into a thing before the contact is fully stiff. A slow arm can have less."""

    @property
    def joints(self) -> tuple[Joint, ...]:
        return tuple(link.joint for link in self.links if link.joint is not None)

    @property
    def driven(self) -> bool:
        return any(joint.drive is not None for joint in self.joints)


@dataclass(frozen=True)
class Scene:
    articulations: tuple[Articulation, ...]
    actors: tuple[Actor, ...]
    contact_sensors: tuple[tuple[str, str], ...] = ()
    """Pairs of bodies, each an actor's name or ROBOT/LINK, whose contact force is measured."""

    @property
    def bodies(self) -> tuple[Link | Actor, ...]:
        """Every link and actor. A body's segmentation id is its position here, counted from 1."""
        return (*(link for articulation in self.articulations for link in articulation.links), *self.actors)

    @property
    def body_names(self) -> list[str]:
        """Of `bodies`: ARTICULATION/LINK, or an actor's name."""
        links = [
            f"{articulation.name}/{link.name}" for articulation in self.articulations for link in articulation.links
        ]
        return links + [actor.name for actor in self.actors]

    @property
    def resizable(self) -> tuple[Actor, ...]:
        return tuple(actor for actor in self.actors if actor.resizable)
