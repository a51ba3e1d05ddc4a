"""Turns a scene's visible shapes into flat arrays of triangles, with as much detail as a camera can show."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from manibench.envs.rendering.parts import GAMMA, Part, shape_parts, unit_part
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Actor, Mesh, Scene

LANES = 8
"""As in lanes.h."""
_CLOSE_UP = 4
"""How much finer a mounted camera's neighbours are."""


def _edge_length_for(focal_length: float) -> float:
    """The triangle size in metres for a camera: a few pixels at arm's length, or 0 for the full meshes.

    Sizes are rounded to half-octaves, so that cameras of similar size share the cached meshes.
    """
    if focal_length > 300:
        return 0.0
    octaves = round(math.log2(max(focal_length, 32) / 64))
    return 0.06 if octaves < 0 else 0.03 * 2 ** (-octaves / 2)


def scene_parts(scene: Scene, camera: Camera, unchanging: bool) -> tuple[list[Part], list[Part]]:
    """The parts that an `unchanging` view can draw once for all, and the parts that it cannot."""
    fixed = []
    for member in scene.members:
        bodies = (member,) if isinstance(member, Actor) else member.links
        fixed += [member.kind == "fixed" and body is bodies[0] and not body.resizable for body in bodies]
    static: list[Part] = []
    moving: list[Part] = []
    boxes, close = 0, _neighbours(scene, camera.mount)
    edge_length = _edge_length_for(camera.focal_length) / (2 if camera.close_up else 1)
    for index, (name, body) in enumerate(zip(scene.body_names, scene.bodies, strict=True)):
        for shape in body.shapes:
            box, edges = -1, edge_length / (_CLOSE_UP if name in close else 1)
            if body.resizable:
                box, boxes = boxes, boxes + 1
            if not shape.visible:
                continue
            parts = [unit_part(shape, edges)] if body.resizable else shape_parts(shape, edges)
            if camera.close_up and isinstance(shape, Mesh) and not fixed[index]:
                parts += [replace(p, faces=p.faces[:, ::-1], normals=-p.normals, inside=True) for p in parts]
            (static if unchanging and fixed[index] else moving).extend(
                replace(p, body=index + 1, box=box) for p in parts
            )
    return static, moving


def _neighbours(scene: Scene, mount: str | None) -> set[str]:
    """The mount's siblings and their descendants, such as the hand and fingers beside a wrist camera."""
    links = {f"{each.name}/{link.name}": link for each in scene.articulations for link in each.links}
    if mount is None or mount not in links:
        return set()
    robot, top = mount.removesuffix(links[mount].name), mount
    while links[top].joint is None and links[top].parent is not None:
        top = f"{robot}{links[top].parent}"
    found = {top}
    for name, link in links.items():
        if name.startswith(robot) and f"{robot}{link.parent}" in found:
            found.add(name)
    return found - {top}


def pack(parts: list[Part]) -> dict[str, np.ndarray]:
    """The arrays of `stages.Geometry`."""
    starts = np.cumsum([0, *(len(part.vertices) for part in parts)])
    levels: list[np.ndarray] = []
    textures, reliefs = [], []
    for part in parts:
        pyramid = [] if part.texture is None else list(_mipmaps(_in_display_gamma(part.texture), part.mipmaps))
        textures.append((len(levels), len(pyramid)))
        levels += pyramid
        reliefs.append(-1 if part.relief is None else len(levels))
        levels += [] if part.relief is None else _mipmaps(Image.fromarray(part.relief), 1)
    offsets = np.cumsum([0, *(level.size for level in levels)])
    return {
        "vertices": _join((part.vertices for part in parts), np.float32, 3),
        "normals": _join((part.normals for part in parts), np.float32, 3),
        "uvs": _join((np.zeros((len(p.vertices), 2)) if p.uvs is None else p.uvs for p in parts), np.float32, 2),
        "faces": _join(
            (np.c_[p.faces + starts[i], np.full(len(p.faces), i)] for i, p in enumerate(parts)), np.int32, 4
        ),
        "vertex_part": np.repeat(np.arange(len(parts), dtype=np.int32), np.diff(starts)),
        "part_start": starts.astype(np.int32),
        "part_first_face": np.cumsum([0, *(len(part.faces) for part in parts)], dtype=np.int32),
        "blocks": np.concatenate([np.empty((0, 18, LANES), np.float32), *map(_blocks, parts)]),
        "part_first_block": np.cumsum([0, *(-(-len(part.faces) // LANES) for part in parts)], dtype=np.int32),
        "part_box": np.array([part.box for part in parts], np.int32),
        "part_sphere": _join((_bounding_sphere(part) for part in parts), np.float32, 4),
        "part_body": np.array([part.body for part in parts], np.int32),
        "part_color": _join((255 * part.color ** (1 / GAMMA) for part in parts), np.float32, 3),
        "part_metallic": np.array([part.metallic for part in parts], np.float32),
        "part_texture": _join(textures, np.int32, 2),
        "part_relief": np.array(reliefs, np.int32),
        "levels": _join(((offsets[i], *level.shape[1::-1]) for i, level in enumerate(levels)), np.int32, 3),
        "texels": _join(levels, np.int32, 1)[:, 0],
    }


def _blocks(part: Part) -> np.ndarray:
    """The spare lanes hold triangles of no size."""
    corners = np.concatenate([part.vertices[part.faces], part.normals[part.faces]], axis=1, dtype=np.float32)
    return (
        np.pad(corners.reshape(-1, 18), ((0, -len(corners) % LANES), (0, 0)))
        .reshape(-1, LANES, 18)
        .swapaxes(1, 2)
        .copy()
    )


def _bounding_sphere(part: Part) -> np.ndarray:
    centre = (part.vertices.min(axis=0) + part.vertices.max(axis=0)) / 2
    radius = 1.001 * np.linalg.norm(part.vertices - centre, axis=1).max()
    return np.append(centre, -radius if part.inside else radius)


def _join(arrays: Iterable, dtype: type, width: int) -> np.ndarray:
    return np.concatenate([np.empty((0, width), dtype), *(np.asarray(a, dtype).reshape(-1, width) for a in arrays)])


def _in_display_gamma(texture: np.ndarray) -> Image.Image:
    """ManiSkill decodes a texture as sRGB, but encodes its picture with a plain power, which lifts dark colours."""
    srgb = np.arange(256) / 255
    linear = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    return Image.fromarray(texture).point(np.rint(255 * linear ** (1 / GAMMA)).astype(int).tolist() * 3)


def _mipmaps(image: Image.Image, count: int) -> Iterator[np.ndarray]:
    """The image and its halvings, flipped so that row 0 is v = 0. Each is [height, width] of packed texels."""
    for level in range(count):
        image = image.reduce(2) if level else image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        yield np.frombuffer(image.tobytes("raw", "RGBX"), "<i4").reshape(image.height, image.width)
