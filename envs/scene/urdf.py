"""Reads a URDF file, and the SRDF beside it, the way SAPIEN does."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from manibench.envs.scene.description import (
    Articulation,
    Box,
    Cylinder,
    Inertial,
    Joint,
    Link,
    Mesh,
    Pose,
    Shape,
    Sphere,
)
from manibench.envs.utils.errors import UsageError, check_choice


def load_urdf(name: str, path: str | os.PathLike[str]) -> Articulation:
    """The links and joints in `path`, without drives. Mesh files are looked for from the URDF's own folder."""
    try:
        return _articulation(name, Path(path))
    except KeyError as error:
        raise UsageError(f"Cannot read the URDF {path}: it lacks the attribute or link {error}.") from error
    except (OSError, ElementTree.ParseError, ValueError, TypeError, IndexError) as error:
        raise UsageError(f"Cannot read the URDF {path}: {error}") from error


def _articulation(name: str, path: Path) -> Articulation:
    robot = ElementTree.parse(path).getroot()
    materials = {material.get("name"): material for material in robot.findall("material")}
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
            shapes=tuple(_shape(part, path, materials) for part in links[link] if part.tag in ("visual", "collision")),
        )
        for child in (child for child, parent in parents.items() if parent == link):
            yield from subtree(child)

    roots = sorted({*links, *parents.values()} - parents.keys())
    if len(roots) != 1:
        raise UsageError(f"its joints must join all links into one tree, but these have no parent: {roots}.")
    return Articulation(
        name, tuple(subtree(roots[0])), ignored_collisions=_ignored_collisions(path.with_suffix(".srdf"))
    )


def _child(element: Element, tag: str) -> Element:
    child = element.find(tag)
    if child is None:
        raise UsageError(f"its <{element.tag} name={element.get('name')!r}> has no <{tag}>.")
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
    limit, mimic, dynamics = joint.find("limit"), joint.find("mimic"), joint.find("dynamics")
    if mimic is not None and _numbers(mimic, "multiplier", "1") + _numbers(mimic, "offset", "0") != (1, 0):
        raise UsageError(f"{joint.get('name')} mimics with a multiplier or an offset, which is not supported.")
    return Joint(
        name=joint.attrib["name"],
        kind="prismatic" if kind == "prismatic" else "revolute",
        axis=_numbers(joint.find("axis"), "xyz", "1 0 0"),
        limits=None if kind == "continuous" else _numbers(limit, "lower", "0") + _numbers(limit, "upper", "0"),
        mimics=None if mimic is None else mimic.attrib["joint"],
        damping=_numbers(dynamics, "damping", "0")[0],
        friction=_numbers(dynamics, "friction", "0")[0],
    )


def _inertial(inertial: Element | None) -> Inertial | None:
    if inertial is None:
        return None
    moments = _child(inertial, "inertia").attrib
    xx, xy, xz, yy, yz, zz = (float(moments[key]) for key in ("ixx", "ixy", "ixz", "iyy", "iyz", "izz"))
    mass = float(_child(inertial, "mass").attrib["value"])
    return Inertial(mass, _origin(inertial), ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz)))


def _shape(part: Element, urdf: Path, materials: dict[str | None, Element]) -> Shape:
    geometry, visible = _child(part, "geometry")[0], part.tag == "visual"
    common: dict[str, Any] = {"pose": _origin(part), "visible": visible, "collides": not visible}
    if (material := part.find("material")) is not None:
        color = (material if len(material) else materials.get(material.get("name"), material)).find("color")
        common |= {} if color is None else {"color": _numbers(color, "rgba")[:3]}
    kind = check_choice("URDF geometry", geometry.tag, ("box", "sphere", "cylinder", "mesh"))
    if kind == "box":
        x, y, z = _numbers(geometry, "size")
        return Box((x / 2, y / 2, z / 2), **common)
    if kind == "sphere":
        return Sphere(float(geometry.attrib["radius"]), **common)
    if kind == "cylinder":
        return Cylinder(float(geometry.attrib["radius"]), float(geometry.attrib["length"]) / 2, **common)
    file = urdf.parent / geometry.attrib["filename"].removeprefix("package://").removeprefix("file://")
    return Mesh(file, _numbers(geometry, "scale", "1 1 1"), painted="color" in common, **common)


def _ignored_collisions(srdf: Path) -> tuple[tuple[str, str], ...]:
    """SAPIEN honours only the pairs whose reason is "Default"; those marked "Never" still collide."""
    if not srdf.exists():
        return ()
    pairs = ElementTree.parse(srdf).getroot().findall("disable_collisions")
    return tuple((p.attrib["link1"], p.attrib["link2"]) for p in pairs if p.get("reason", "").lower() == "default")
