"""What describes a robot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from manibench.envs.robots.control_modes import ControlMode, JointControl
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Articulation, Drive, Joint, Link, Mesh, Pose, Vec3
from manibench.envs.utils.errors import UsageError, check_choice


@dataclass(frozen=True)
class Gripper:
    """Two fingers, which give a robot `is_grasping`."""

    joints: tuple[str, ...]
    """Those that open it as they increase, and any that mimic them."""
    fingers: tuple[str, str]
    """The two links that hold an object."""
    opening_axis: Vec3 = (0.0, 1.0, 0.0)
    """The way that a held object pushes the first finger, in that link's frame. For the second it is the opposite."""
    max_angle: float = 85.0
    """How many degrees a force may be off that axis, for `is_grasping`."""


@dataclass(frozen=True)
class Robot:
    """A robot's description: its links and drives, its tool, and what its actions mean."""

    articulation: Articulation
    """With drives: see `with_drives`. A joint without one is passive."""
    tcp_link: str | None = None
    """The link, or the MJCF's site, at the tool centre point. A hand needs none."""
    control_modes: Mapping[str, ControlMode] = field(default_factory=dict)
    """The first is the default. Each names every driven joint once, in any order."""
    gripper: Gripper | None = None
    cameras: tuple[Camera, ...] = ()
    """Each `mount` is the name of a link. They follow an MJCF's own cameras, and replace any of the same name."""
    opposite_tip: str | None = None
    """If given, the tool centre point is halfway between this link and `tcp_link`."""

    @property
    def uid(self) -> str:
        """ManiSkill's key for the robot's actions and observations."""
        return self.articulation.name.replace("-agent-", "-")

    def placed(self, pose: Pose) -> "Robot":
        return replace(self, articulation=replace(self.articulation, pose=pose))

    def resting_at(self, qpos: Sequence[float]) -> "Robot":
        """With these joint positions as the ones that episodes start around."""
        if len(qpos) != len(joints := self.articulation.joints):
            raise UsageError(f"resting_at needs a position for each of {[j.name for j in joints]}, got {len(qpos)}.")
        pairs = zip(joints, qpos, strict=True)
        return self._with_joints({joint.name: replace(joint, rest=rest) for joint, rest in pairs})

    def under(self, control_mode: str) -> "Robot":
        """With the drives that the mode needs: a joint under velocity control has no stiffness."""
        parts = self.control_modes[control_mode]
        names = {name for p in parts if isinstance(p, JointControl) and p.sets == "velocity" for name in p.joints}
        freed = (joint for joint in self.articulation.joints if joint.name in names)
        return self._with_joints({j.name: replace(j, drive=replace(j.drive, stiffness=0.0)) for j in freed if j.drive})

    def _with_joints(self, joints: Mapping[str, Joint]) -> "Robot":
        return replace(self, articulation=with_joints(self.articulation, joints))


def with_drives(articulation: Articulation, drives: Drive | Mapping[str, Drive]) -> Articulation:
    """Give every joint the same drive, or each named joint its own, which leaves the others as they are.

    On a joint of an MJCF, the drive replaces the file's actuators, damping and friction.
    """
    joints = {joint.name: joint for joint in articulation.joints}
    chosen = dict.fromkeys(joints, drives) if isinstance(drives, Drive) else drives
    driven = {name: replace(joints[check_choice("joint", name, joints)], drive=d) for name, d in chosen.items()}
    return with_joints(articulation, driven)


def with_grip(articulation: Articulation, links: Sequence[str], friction: float, patch_radius: float) -> Articulation:
    """Give the named links' shapes this friction and torsional patch."""
    by_name = {link.name: link for link in articulation.links}
    for name in links:
        link = by_name[check_choice("link", name, by_name)]
        shapes = tuple(replace(shape, friction=friction, patch_radius=patch_radius) for shape in link.shapes)
        by_name[name] = replace(link, shapes=shapes)
    return replace(articulation, links=tuple(by_name.values()))


def with_detail(articulation: Articulation, links: Sequence[str], detail: float) -> Articulation:
    """Give the named links' meshes this `Mesh.detail`."""

    def refined(link: Link) -> Link:
        return replace(link, shapes=tuple(replace(s, detail=detail) if isinstance(s, Mesh) else s for s in link.shapes))

    return replace(
        articulation, links=tuple(refined(link) if link.name in links else link for link in articulation.links)
    )


def with_joints(articulation: Articulation, joints: Mapping[str, Joint]) -> Articulation:
    """Put these joints in place of those of the same names."""

    def changed(link: Link) -> Link:
        own = tuple(joints.get(joint.name, joint) for joint in link.joints)
        return replace(link, joint=own[0], more_joints=own[1:]) if own else link

    return replace(articulation, links=tuple(map(changed, articulation.links)))
