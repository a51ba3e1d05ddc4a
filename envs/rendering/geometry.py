"""Turns a scene's visible shapes into flat arrays of triangles, with as much detail as a camera can show."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from manibench.envs.meshes import visual_parts
from manibench.envs.scene import Box, Ground, Mesh, Ring, Scene, Shape

_GAMMA = 2.2


@dataclass(frozen=True)
class Part:
    """Triangles of one material on one body. They face the side from which their corners run anticlockwise."""

    vertices: np.ndarray
    normals: np.ndarray
    faces: np.ndarray
    color: np.ndarray
    uvs: np.ndarray | None = None
    texture: np.ndarray | None = None
    body: int = 0


def edge_length_for(focal_length: float) -> float:
    """The triangle size in metres for a camera: a few pixels at arm's length, or 0 for the full meshes.

    Sizes are rounded to half-octaves, so that cameras of similar size share the cached meshes.
    """
    if focal_length > 300:
        return 0.0
    return 0.03 * 2 ** (-round(math.log2(max(focal_length, 32) / 64)) / 2)


def scene_parts(scene: Scene, edge_length: float) -> tuple[list[Part], list[Part]]:
    """The parts that never move, and the parts that do."""
    fixed = [link.parent is None for articulation in scene.articulations for link in articulation.links]
    fixed += [actor.kind == "fixed" for actor in scene.actors]
    static: list[Part] = []
    moving: list[Part] = []
    for index, body in enumerate(scene.bodies):
        for shape in (shape for shape in body.shapes if shape.visible):
            parts = (_placed(part, shape, index + 1) for part in _shape_parts(shape, edge_length))
            (static if fixed[index] else moving).extend(parts)
    return static, moving


def pack(parts: list[Part]) -> dict[str, np.ndarray]:
    """The arrays of `stages.Geometry`."""
    starts = np.cumsum([0, *(len(part.vertices) for part in parts)])
    levels: list[np.ndarray] = []
    textures = []
    for part in parts:
        pyramid = [] if part.texture is None else list(_mipmaps(part.texture))
        textures.append((len(levels), len(pyramid)))
        levels += pyramid
    offsets = np.cumsum([0, *(level.size // 3 for level in levels)])
    return {
        "vertices": _join((part.vertices for part in parts), np.float32, 3),
        "normals": _join((part.normals for part in parts), np.float32, 3),
        "uvs": _join((np.zeros((len(p.vertices), 2)) if p.uvs is None else p.uvs for p in parts), np.float32, 2),
        "faces": _join(
            (np.c_[p.faces + starts[i], np.full(len(p.faces), i)] for i, p in enumerate(parts)), np.int32, 4
        ),
        "vertex_body": np.repeat([part.body for part in parts], np.diff(starts)).astype(np.int32),
        "part_start": starts.astype(np.int32),
        "part_body": np.array([part.body for part in parts], np.int32),
        "part_color": _join((255 * part.color ** (1 / _GAMMA) for part in parts), np.float32, 3),
        "part_texture": _join(textures, np.int32, 2),
        "levels": _join(((offsets[i], *level.shape[1::-1]) for i, level in enumerate(levels)), np.int32, 3),
        "texels": _join(levels, np.uint8, 3),
    }


def _join(arrays: Iterable, dtype: type, width: int) -> np.ndarray:
    return np.concatenate([np.empty((0, width), dtype), *(np.asarray(a, dtype).reshape(-1, width) for a in arrays)])


def _mipmaps(texture: np.ndarray) -> Iterator[np.ndarray]:
    """The texture and its halvings, flipped so that row 0 is v = 0."""
    image = Image.fromarray(texture[::-1])
    yield np.asarray(image)
    while min(image.size) > 1:
        image = image.reduce(2)
        yield np.asarray(image)


def _placed(part: Part, shape: Shape, body: int) -> Part:
    matrix = shape.pose.matrix()
    vertices = part.vertices @ matrix[:3, :3].T + matrix[:3, 3]
    normals = part.normals @ matrix[:3, :3].T
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-12)
    return replace(part, vertices=vertices, normals=normals, body=body)


def _shape_parts(shape: Shape, edge_length: float) -> list[Part]:
    if isinstance(shape, Mesh):
        parts = [Part(**arrays) for arrays in visual_parts(shape.path, edge_length / max(shape.scale))]  # type: ignore[arg-type]
        return [replace(p, vertices=p.vertices * shape.scale, normals=p.normals / shape.scale) for p in parts]
    if isinstance(shape, Box):
        return [_box(shape)]
    if isinstance(shape, Ring):
        return [_ring(shape, edge_length)]
    if isinstance(shape, Ground):
        return [_ground(shape)]
    raise TypeError(f"{type(shape).__name__} cannot be drawn.")


_SQUARE = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])
_SQUARE_FACES = np.array([[0, 1, 2], [0, 2, 3]])


def _box(box: Box) -> Part:
    vertices, normals = [], []
    for axis, sign in itertools.product(range(3), (1, -1)):
        normal, u, v = np.roll(np.eye(3), -axis, axis=0)
        vertices.append(sign * normal + _SQUARE @ np.stack([sign * u, v]))
        normals.append(np.tile(sign * normal, (4, 1)))
    faces = np.concatenate([_SQUARE_FACES + 4 * side for side in range(6)])
    return Part(np.concatenate(vertices) * box.half_size, np.concatenate(normals), faces, np.array(box.color))


def _ring(ring: Ring, edge_length: float) -> Part:
    """Facing -x, which is up once ManiSkill's quarter turn about y has laid it on the table."""
    sides = 24 if edge_length else 96
    angles = np.linspace(0, 2 * np.pi, sides, endpoint=False)
    circle = np.stack([np.zeros(sides), np.sin(angles), np.cos(angles)], axis=1)
    this, following = np.arange(sides), np.roll(np.arange(sides), -1)
    faces = np.concatenate([np.c_[this, following, this + sides], np.c_[following, following + sides, this + sides]])
    vertices = np.concatenate([circle * ring.radius, circle * ring.inner_radius])
    return Part(vertices, np.tile([-1.0, 0.0, 0.0], (2 * sides, 1)), faces, np.array(ring.color))


def _ground(ground: Ground) -> Part:
    corners = _SQUARE * ground.half_size
    with Image.open(ground.texture) as image:
        texture = np.asarray(image.convert("RGB"))
    normals = np.tile([0.0, 0.0, 1.0], (4, 1))
    uvs = corners / ground.tile + 0.5
    return Part(np.c_[corners, np.zeros(4)], normals, _SQUARE_FACES, np.ones(3), uvs, texture)
