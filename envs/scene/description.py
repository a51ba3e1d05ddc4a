"""What is in a scene, in terms that no backend owns. The physics model and the rasterizer are both built from it.

Lengths are metres, angles radians, quaternions wxyz, and z is up.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import mujoco
import numpy as np

Vec3 = tuple[float, float, float]
Quat = tuple[float, float, float, float]
MeshCollision = Literal["auto", "parts", "hull", "decompose"]

DEFAULT_FRICTION = 0.3
TABLE = "table-workspace"
"""The name of ManiSkill's table, which randomisation can paint and put things on."""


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
class Capsule(Shape):
    """A cylinder along z with a half ball on each end. `half_length` is the cylinder's alone."""

    radius: float
    half_length: float


@dataclass(frozen=True)
class Mesh(Shape):
    """A mesh file, drawn in its own colours and textures unless it is given a `color`. A negative scale mirrors it."""

    path: Path | str
    scale: Vec3 = (1.0, 1.0, 1.0)
    painted: bool = False
    """Draw it in `color` even if that is the default white."""
    detail: float = 1.0
    """Small cameras draw it with triangles a few pixels across. Raise this for a thin or intricate one."""
    relief: bool = False
    """Light it as a metal, by the normal and roughness maps in its file. Each triangle is taken to be flat."""
    collision: MeshCollision = "auto"
    """It collides as convex hulls: one for each separate solid in the file ("parts"), one in all ("hull"), or those
    into which CoACD cuts it ("decompose"). "auto" is "parts", unless those would close a hollow in it."""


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
    """Its shapes, which are boxes or capsules, differ between envs as `Task.boxes` says."""
    friction_varies: bool = False
    """Its friction differs between envs as `Task.frictions` says."""
    clearance: float | None = None
    """For a fixed or kinematic body whose boxes surround a hole: the metres to spare on each side of what goes in. A
    body that is further off is then stopped at the rim, however hard it is pushed. It slows the simulation nearby."""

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
    """The joint whose position this one is tied to: it is `multiplier` times that, plus `offset`."""
    drive: Drive | None = None
    """Without one the joint is passive."""
    rest: float = 0.0
    """The position that episodes start around."""
    damping: float = 0.0
    friction: float = 0.0
    """A force or torque that resists motion at any speed. A drive replaces both this and `damping`, as in SAPIEN."""
    multiplier: float = 1.0
    offset: float = 0.0
    loose_tie: bool = False
    """Let the tie to `mimics` give way by millimetres under load."""
    armature: float = 0.0
    """The inertia of its motor's rotor, in kg m^2, or kg for a sliding joint."""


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
    resizable: bool = False
    """As for an `Actor`, but a link's mass stays that of the shapes given here."""
    more_joints: tuple[Joint, ...] = ()
    """Those that follow `joint`. Only a body of an MJCF has several."""

    @property
    def joints(self) -> tuple[Joint, ...]:
        return (self.joint, *self.more_joints) if self.joint else ()


@dataclass(frozen=True)
class Pin:
    """A ball joint that closes a loop between two links, at `anchor` in the first one's frame."""

    first: str
    second: str
    anchor: Vec3


@dataclass(frozen=True)
class Actuator:
    """An actuator of an MJCF."""

    name: str
    control_range: tuple[float, float]
    arms: Mapping[str, float]
    """The joints that it moves directly or by a fixed tendon. Its length is their positions times these, summed."""
    servo: tuple[float, float] | None
    """For a position servo on such joints, the slope and the offset that turn a length into the control for it."""


@dataclass(frozen=True, eq=False)
class Mjcf:
    """The file behind an articulation. MuJoCo simulates `spec`, and the articulation's links only describe it."""

    spec: mujoco.MjSpec
    model: mujoco.MjModel
    """The file compiled on its own, with its cameras and visual geoms."""
    links: tuple[Link, ...]
    """As they were loaded."""
    actuators: tuple[Actuator, ...]


@dataclass(frozen=True)
class Articulation:
    """A tree of links whose root is at `pose`.

    As in ManiSkill, gravity acts on it only if it has no drives. One from an MJCF has the file's gravity.
    """

    name: str
    links: tuple[Link, ...]
    """Branch by branch, each parent before its children. It is the order of the segmentation ids."""
    pose: Pose = Pose()
    ignored_collisions: tuple[tuple[str, str], ...] = ()
    kind: Literal["fixed", "kinematic"] = "fixed"
    """The task can place a kinematic one's root at each reset."""
    contact_depth: float = 0.002
    """How far a robot's links sink into a thing before the contact is fully stiff. A slow arm can have less."""
    breadth_first: bool = False
    """Order the joints by their depth in the tree, as SAPIEN does, and not as `links` has them."""
    pins: tuple[Pin, ...] = ()
    after: str | None = None
    """The actor that its segmentation ids follow. By default they come before all actors'."""
    mjcf: Mjcf | None = field(default=None, repr=False)
    """Set by `load_mjcf`."""

    @property
    def joints(self) -> tuple[Joint, ...]:
        """In the order of the columns of `qpos`."""
        depths: dict[str | None, int] = {}
        for link in self.links:
            depths[link.name] = depths.get(link.parent, 0) + 1
        links = sorted(self.links, key=lambda link: depths[link.name]) if self.breadth_first else self.links
        return tuple(joint for link in links for joint in link.joints)

    @property
    def actuators(self) -> tuple[str, ...]:
        """The names of its MJCF's actuators, in the file's order."""
        return tuple(actuator.name for actuator in self.mjcf.actuators) if self.mjcf else ()

    @property
    def driven(self) -> bool:
        return bool(self.actuators) or any(joint.drive is not None for joint in self.joints)


@dataclass(frozen=True)
class Scene:
    articulations: tuple[Articulation, ...]
    actors: tuple[Actor, ...]
    contact_sensors: tuple[tuple[str, str], ...] = ()
    """Pairs of bodies, each an actor's name or ROBOT/LINK, whose contact force is measured."""

    @property
    def members(self) -> list[Articulation | Actor]:
        """In the order in which ManiSkill builds them."""
        members: list[Articulation | Actor] = [each for each in self.articulations if each.after is None]
        for actor in self.actors:
            members += [actor, *(each for each in self.articulations if each.after == actor.name)]
        return members

    @property
    def bodies(self) -> tuple[Link | Actor, ...]:
        """Every link and actor. A body's segmentation id is its position here, counted from 1."""
        return tuple(body for each in self.members for body in ((each,) if isinstance(each, Actor) else each.links))

    @property
    def body_names(self) -> list[str]:
        """Of `bodies`: ARTICULATION/LINK, or an actor's name."""
        names = []
        for each in self.members:
            names += [each.name] if isinstance(each, Actor) else [f"{each.name}/{link.name}" for link in each.links]
        return names

    @property
    def resizable(self) -> dict[str, Link | Actor]:
        """The bodies whose shapes differ between envs, by their `body_names`."""
        return {name: body for name, body in zip(self.body_names, self.bodies, strict=True) if body.resizable}

    @property
    def turns_shapes(self) -> bool:
        """Whether `Task.boxes` gives rotations too, as it must once a resizable shape is rotated."""
        return any(shape.pose.q != Pose().q for body in self.resizable.values() for shape in body.shapes)
