"""Reads a URDF file, and the SRDF beside it, the way SAPIEN does."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from manibench.envs.errors import UsageError, check_choice
from manibench.envs.scene import Articulation, Box, Inertial, Joint, Link, Mesh, Pose, Shape


def load_urdf(name: str, path: Path) -> Articulation:
    """The robot in `path`, without drives. SAPIEN replaces a URDF's joint damping with the drive's, so we skip it."""
    robot = ElementTree.parse(path).getroot()
    links = {link.attrib["name"]: link for link in robot.findall("link")}
    joint_above = {_child(joint, "child").attrib["link"]: joint for joint in robot.findall("joint")}
    parents = {link: _child(joint, "parent").attrib["link"] for link, joint in joint_above.items()}

    def subtree(link: str) -> Iterator[Link]:
        joint = joint_above.get(link)
        yield Link(
            name=link,
            parent=parents.get(link),
            pose=Pose() if joint is None else _origin(joint),
            joint=None if joint is None else _joint(joint),
            inertial=_inertial(links[link].find("inertial")),
            shapes=tuple(_shape(part, path) for part in links[link] if part.tag in ("visual", "collision")),
        )
        for child in (child for child, parent in parents.items() if parent == link):
            yield from subtree(child)

    (root,) = (link for link in links if link not in parents)
    return Articulation(name, tuple(subtree(root)), ignored_collisions=_ignored_collisions(path.with_suffix(".srdf")))


def _child(element: Element, tag: str) -> Element:
    child = element.find(tag)
    if child is None:
        raise UsageError(f"The URDF's <{element.tag} name={element.get('name')!r}> has no <{tag}>.")
    return child


def _numbers(element: Element | None, attribute: str, default: str = "0 0 0") -> Any:
    return tuple(map(float, (default if element is None else element.get(attribute, default)).split()))


def _origin(element: Element) -> Pose:
    origin = element.find("origin")
    return Pose.from_rpy(_numbers(origin, "xyz"), *_numbers(origin, "rpy"))


def _joint(joint: Element) -> Joint | None:
    kind = check_choice("URDF joint type", joint.get("type"), ("fixed", "revolute", "continuous", "prismatic"))
    if kind == "fixed":
        return None
    limit, mimic = joint.find("limit"), joint.find("mimic")
    return Joint(
        name=joint.attrib["name"],
        kind="prismatic" if kind == "prismatic" else "revolute",
        axis=_numbers(joint.find("axis"), "xyz", "1 0 0"),
        limits=None if kind == "continuous" else _numbers(limit, "lower", "0") + _numbers(limit, "upper", "0"),
        mimics=None if mimic is None else mimic.attrib["joint"],
    )


def _inertial(inertial: Element | None) -> Inertial | None:
    if inertial is None:
        return None
    moments = _child(inertial, "inertia").attrib
    xx, xy, xz, yy, yz, zz = (float(moments[key]) for key in ("ixx", "ixy", "ixz", "iyy", "iyz", "izz"))
    mass = float(_child(inertial, "mass").attrib["value"])
    return Inertial(mass, _origin(inertial), ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz)))


def _shape(part: Element, urdf: Path) -> Shape:
    geometry = _child(part, "geometry")[0]
    pose, visible = _origin(part), part.tag == "visual"
    if check_choice("URDF geometry", geometry.tag, ("box", "mesh")) == "box":
        x, y, z = _numbers(geometry, "size")
        return Box((x / 2, y / 2, z / 2), pose=pose, visible=visible, collides=not visible)
    file = urdf.parent / geometry.attrib["filename"].removeprefix("package://")
    return Mesh(file, _numbers(geometry, "scale", "1 1 1"), pose=pose, visible=visible, collides=not visible)


def _ignored_collisions(srdf: Path) -> tuple[tuple[str, str], ...]:
    """SAPIEN honours only the pairs whose reason is "Default"; those marked "Never" still collide."""
    if not srdf.exists():
        return ()
    pairs = ElementTree.parse(srdf).getroot().findall("disable_collisions")
    return tuple((p.attrib["link1"], p.attrib["link2"]) for p in pairs if p.get("reason", "").lower() == "default")
