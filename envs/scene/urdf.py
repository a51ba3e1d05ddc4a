"""Reads a URDF file, and the SRDF beside it, the way SAPIEN does."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from manibench.envs.scene.description import (
    Articulation,
    Box,
    Capsule,
    Cylinder,
    Inertial,
    Joint,
    Link,
    Mesh,
    MeshCollision,
    Pose,
    Shape,
    Sphere,
)
from manibench.envs.scene.inertia import repaired
from manibench.envs.utils.errors import UsageError, check_choice, say_once


def load_urdf(
    name: str, path: str | os.PathLike[str], *, collision: MeshCollision = "parts", quiet: bool = False
) -> Articulation:
    """The links and joints in a URDF file, in SAPIEN's order, without drives and with the root fixed.

    Args:
        name: what the task calls it.
        path: mesh files are looked for from its folder, and a `package://` one also from each folder above.
        collision: the `Mesh.collision` of its meshes. SAPIEN's is "hull".
        quiet: do not say which links' inertias were repaired.
    """
    try:
        robot = ElementTree.parse(path).getroot()
        as_written = _Reader(robot, Path(path).absolute(), collision).links()
        ignored = _ignored_collisions(Path(path).with_suffix(".srdf"), {link.name for link in as_written})
        links = tuple(map(repaired, as_written))
    except KeyError as error:
        raise UsageError(f"Cannot read the URDF {path}: it lacks the attribute or link {error}.") from error
    except (OSError, ElementTree.ParseError, ValueError, TypeError, IndexError) as error:
        raise UsageError(f"Cannot read the URDF {path}: {error}") from error
    if absent := [s for link in links for s in link.shapes if _is_absent_visual(s)]:  # SAPIEN does without them too.
        say_once(
            f"In {path}, {len(absent)} visual meshes do not exist and are not drawn. The first is {absent[0].path}."
        )
    changed = [link.name for link, old in zip(links, as_written, strict=True) if link is not old]
    if changed and not quiet:
        say_once(f"In {path}, no solid has the mass or inertia of {', '.join(changed)}. They have been repaired.")
    if robot.find(".//material/texture") is not None and not quiet:
        say_once(f"In {path}, the materials' <texture> is not drawn. Put the texture in the mesh file.")
    links = tuple(replace(each, shapes=tuple(s for s in each.shapes if s not in absent)) for each in links)
    return Articulation(name, links, ignored_collisions=ignored, breadth_first=True)


def _is_absent_visual(shape: Shape) -> TypeGuard[Mesh]:
    return isinstance(shape, Mesh) and not shape.collides and not Path(shape.path).is_file()


class _Reader:
    def __init__(self, robot: Element, path: Path, collision: MeshCollision) -> None:
        if robot.tag != "robot":
            raise UsageError(f"it begins with <{robot.tag}>, not <robot>. MuJoCo's files are read by `load_mjcf`.")
        if any("xacro" in element.tag for element in robot.iter()):
            raise UsageError("it still has xacro's macros. Expand them first: xacro FILE > robot.urdf")
        self._path, self._collision = path, collision
        self._materials = {material.get("name"): material for material in robot.findall("material")}
        self._links = _by_name(robot.findall("link"))
        self._joints = _by_name(robot.findall("joint"))
        self._joint_above = {_child(joint, "child").attrib["link"]: joint for joint in self._joints.values()}
        self._parents = {link: _child(joint, "parent").attrib["link"] for link, joint in self._joint_above.items()}

    def links(self) -> list[Link]:
        if len(self._joint_above) < len(self._joints):
            raise UsageError("a link is the child of two joints. Remove one, and close the loop with a `Pin`.")
        roots = sorted({*self._links, *self._parents.values()} - self._parents.keys())
        if len(roots) != 1:
            raise UsageError(f"its joints must join all links into one tree, but these have no parent: {roots}.")
        links = list(self._subtree(roots[0]))
        if apart := sorted(self._links.keys() - {link.name for link in links}):
            raise UsageError(f"its joints must join all links into one tree, but these are not in it: {apart}.")
        return links

    def _subtree(self, name: str) -> Iterator[Link]:
        link, joint = self._links[name], self._joint_above.get(name)
        yield Link(
            name=name,
            parent=self._parents.get(name),
            pose=Pose() if joint is None else _with_sapiens_sign(_origin(joint)),
            joint=None if joint is None else _joint(joint),
            inertial=_inertial(link.find("inertial")),
            shapes=tuple(self._shape(part) for part in link if part.tag in ("visual", "collision")),
        )
        for child in (child for child, parent in self._parents.items() if parent == name):
            yield from self._subtree(child)

    def _shape(self, part: Element) -> Shape:
        geometry, visible = _child(part, "geometry")[0], part.tag == "visual"
        common: dict[str, Any] = {"pose": _origin(part), "visible": visible, "collides": not visible}
        if (material := part.find("material")) is not None:
            color = (material if len(material) else self._materials.get(material.get("name"), material)).find("color")
            common |= {} if color is None else {"color": _numbers(color, "rgba", "1 1 1 1")[:3]}
        kind = check_choice("URDF geometry", geometry.tag, ("box", "sphere", "cylinder", "capsule", "mesh"))
        if kind == "box":
            x, y, z = _numbers(geometry, "size")
            return Box((x / 2, y / 2, z / 2), **common)
        if kind == "sphere":
            return Sphere(float(geometry.attrib["radius"]), **common)
        if kind == "mesh":
            file, scale = self._mesh_file(geometry.attrib["filename"]), _numbers(geometry, "scale", "1 1 1")
            return Mesh(file, scale, painted="color" in common, collision=self._collision, **common)
        rod = Cylinder if kind == "cylinder" else Capsule
        return rod(float(geometry.attrib["radius"]), float(geometry.attrib["length"]) / 2, **common)

    def _mesh_file(self, name: str) -> Path:
        """A collision mesh that does not exist is named when the task is checked."""
        if not name.startswith("package://"):
            return self._path.parent / name.removeprefix("file://")
        with_package = name.removeprefix("package://")
        within_package = with_package.partition("/")[2]  # Its folder may have been renamed.
        places = [folder / file for file in (with_package, within_package) for folder in self._path.parents]
        return next((place for place in places if place.is_file()), places[0])


def _by_name(elements: list[Element]) -> dict[str, Element]:
    for name, count in Counter(element.attrib["name"] for element in elements).most_common(1):
        if count > 1:
            raise UsageError(f"it has {count} of <{elements[0].tag} name={name!r}>. Give each its own name.")
    return {element.attrib["name"]: element for element in elements}


def _child(element: Element, tag: str) -> Element:
    child = element.find(tag)
    if child is None:
        raise UsageError(f"its <{element.tag} name={element.get('name')!r}> has no <{tag}>.")
    return child


def _numbers(element: Element | None, attribute: str, default: str = "0 0 0") -> Any:
    """As many as `default` has."""
    text = default if element is None else element.get(attribute, default)
    numbers = tuple(map(float, text.split()))
    if len(numbers) != len(default.split()) or any(map(math.isnan, numbers)):
        raise UsageError(f'{attribute}="{text}" must be numbers like "{default}".')
    return numbers


def _origin(element: Element) -> Pose:
    origin = element.find("origin")
    return Pose.from_rpy(_numbers(origin, "xyz"), *_numbers(origin, "rpy"))


def _with_sapiens_sign(pose: Pose) -> Pose:
    """Policies see the sign of a link's quaternion. SAPIEN gets it from a matrix, which makes one part positive."""
    rotation = pose.matrix()[:3, :3].astype(np.float32)
    positive = 0 if rotation.trace() > 0 else 1 + int(rotation.diagonal().argmax())
    return pose if pose.q[positive] > 0 else Pose.from_arrays(pose.p, np.negative(pose.q))


def _joint(joint: Element) -> Joint | None:
    name = joint.attrib["name"]
    advice = f"Write {name} as several of those, with empty links between them. A loose object is an `Actor`."
    kind = check_choice("URDF joint type", joint.get("type"), ("fixed", "revolute", "continuous", "prismatic"), advice)
    if kind == "fixed":
        return None
    mimic, dynamics = joint.find("mimic"), joint.find("dynamics")
    axis = _numbers(joint.find("axis"), "xyz", "1 0 0")
    return Joint(
        name=name,
        kind="prismatic" if kind == "prismatic" else "revolute",
        axis=axis if math.hypot(*axis) >= 1e-3 else (1.0, 0.0, 0.0),  # As in SAPIEN.
        limits=None if kind == "continuous" else _limits(joint),
        mimics=None if mimic is None else mimic.attrib["joint"],
        multiplier=_numbers(mimic, "multiplier", "1")[0],
        offset=_numbers(mimic, "offset", "0")[0],
        damping=_numbers(dynamics, "damping", "0")[0],
        friction=_numbers(dynamics, "friction", "0")[0],
    )


def _limits(joint: Element) -> tuple[float, float]:
    limit = joint.find("limit")
    if limit is None or not {"lower", "upper"} & limit.attrib.keys():
        raise UsageError(
            f'the joint {joint.get("name")} has no limits. Give it <limit lower="..." upper="..."/>, or if it turns '
            'freely, type="continuous".'
        )
    lower, upper = _numbers(limit, "lower", "0") + _numbers(limit, "upper", "0")
    if lower > upper:
        raise UsageError(f"the joint {joint.get('name')} has its lower limit, {lower}, above its upper. Swap them.")
    return lower, upper


def _inertial(inertial: Element | None) -> Inertial | None:
    if inertial is None:
        return None
    moments = inertial.find("inertia")
    xx, xy, xz, yy, yz, zz = (_numbers(moments, key, "0")[0] for key in ("ixx", "ixy", "ixz", "iyy", "iyz", "izz"))
    (mass,) = _numbers(inertial.find("mass"), "value", "0")
    return Inertial(mass, _origin(inertial), ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz)))


def _ignored_collisions(srdf: Path, links: set[str]) -> tuple[tuple[str, str], ...]:
    """ManiSkill honours only the pairs whose reason is "Default"; those marked "Never" still collide."""
    if not srdf.exists():
        return ()
    entries = ElementTree.parse(srdf).getroot().findall("disable_collisions")
    pairs = ((e.attrib["link1"], e.attrib["link2"]) for e in entries if e.get("reason", "").lower() == "default")
    return tuple(pair for pair in pairs if links.issuperset(pair))
