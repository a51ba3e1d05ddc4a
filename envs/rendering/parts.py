"""Each kind of shape as triangles."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from manibench.envs.scene.description import Box, Capsule, Cylinder, Ground, Mesh, Ring, Shape, Sphere
from manibench.envs.scene.meshes import visual_parts
from manibench.envs.utils.cache import cached_arrays

AMBIENT_LIGHT, GAMMA = 0.3, 2.2
SLANTING_LIGHT = (-0.57735, -0.57735, 0.57735)
"""The direction towards the one light that casts shadows."""


@dataclass(frozen=True)
class Part:
    """Triangles of one material on one body. They face the side from which their corners run anticlockwise."""

    vertices: np.ndarray
    normals: np.ndarray
    faces: np.ndarray
    color: np.ndarray
    uvs: np.ndarray | None = None
    texture: np.ndarray | None = None
    relief: np.ndarray | None = None
    """Bytes [height, width, 3]: the normal map's x and y, and the roughness."""
    mipmaps: int = 1
    """Levels of the texture. ManiSkill makes more than one only for the floor, so its distant wood grain shimmers."""
    metallic: float = 0.0
    body: int = 0
    box: int = -1
    """Which of the per-env boxes stretches it, if any."""
    inside: bool = False
    """Whether it is the inside of a solid, which only a camera within its bounding sphere draws."""


def shape_parts(shape: Shape, edge_length: float) -> list[Part]:
    """In the body's frame, with triangles about `edge_length` across, or as fine as can be with 0."""
    matrix, placed = shape.pose.matrix(), []
    for part in _unplaced(shape, edge_length):
        normals = part.normals @ matrix[:3, :3].T
        normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-12)
        vertices = part.vertices @ matrix[:3, :3].T + matrix[:3, 3]
        placed.append(replace(part, vertices=vertices, normals=normals, metallic=shape.metallic))
    return placed


def _unplaced(shape: Shape, edge_length: float) -> list[Part]:
    if isinstance(shape, Mesh):
        return [_mesh_part(shape, part) for part in _file_parts(shape, edge_length)]
    if isinstance(shape, Box):
        return [_box(shape)]
    if isinstance(shape, Sphere):
        latitudes = np.linspace(-np.pi / 2, np.pi / 2, 11 if edge_length else 25)
        normals = np.c_[np.cos(latitudes), np.sin(latitudes)]
        return [_lathe(shape, shape.radius * normals, normals, edge_length)]
    if isinstance(shape, Cylinder):
        outline = np.array([(0, -1), (1, -1), (1, -1), (1, 1), (1, 1), (0, 1)]) * (shape.radius, shape.half_length)
        return [_lathe(shape, outline, np.repeat([(0, -1), (1, 0), (0, 1)], 2, axis=0), edge_length)]
    if isinstance(shape, Capsule):
        quarter = np.linspace(0, np.pi / 2, 5 if edge_length else 13)
        latitudes = np.r_[quarter - np.pi / 2, quarter]
        normals = np.c_[np.cos(latitudes), np.sin(latitudes)]
        centres = np.repeat([(0, -shape.half_length), (0, shape.half_length)], len(quarter), axis=0)
        return [_lathe(shape, centres + shape.radius * normals, normals, edge_length)]
    if isinstance(shape, Ring):
        return [_ring(shape, edge_length)]
    if isinstance(shape, Ground):
        return [_ground(shape)]
    raise TypeError(f"{type(shape).__name__} cannot be drawn.")


def unit_part(shape: Shape, edge_length: float) -> Part:
    """A resizable shape, fitted to the box from -1 to 1, which each env then stretches. Its normals stay the same."""
    (part,) = _unplaced(Box((1.0, 1.0, 1.0), color=shape.color) if isinstance(shape, Box) else shape, edge_length)
    return replace(part, vertices=part.vertices / part.vertices.max(axis=0), metallic=shape.metallic)


def _file_parts(mesh: Mesh, edge_length: float) -> list[Part]:
    edge_length /= mesh.detail * max(map(abs, mesh.scale))
    return [Part(**arrays) for arrays in visual_parts(Path(mesh.path), edge_length)]  # type: ignore[arg-type]


def _mesh_part(mesh: Mesh, part: Part) -> Part:
    if mesh.painted or tuple(mesh.color) != Shape.color:
        part = replace(part, color=np.array(mesh.color), uvs=None, texture=None, relief=None)
    if not mesh.relief:
        part = replace(part, relief=None)
    if np.prod(mesh.scale) < 0:  # A mirror reverses the way that corners run.
        part = replace(part, faces=part.faces[:, ::-1])
    return replace(part, vertices=part.vertices * mesh.scale, normals=part.normals / mesh.scale)


def _lathe(shape: Shape, outline: np.ndarray, normals: np.ndarray, edge_length: float) -> Part:
    """Turn an outline of (radius, z) points, from bottom to top, about z."""
    sides = 20 if edge_length else 48
    angles = np.linspace(0, 2 * np.pi, sides, endpoint=False)
    circle = np.c_[np.cos(angles), np.sin(angles), np.ones(sides)]
    this = np.arange((len(outline) - 1) * sides)
    following = this - this % sides + (this + 1) % sides
    faces = np.concatenate([np.c_[this, following, this + sides], np.c_[following, following + sides, this + sides]])
    vertices, normals = ((each[:, None, [0, 0, 1]] * circle).reshape(-1, 3) for each in (outline, normals))
    return Part(vertices, normals, faces, np.array(shape.color))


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
    normals = np.tile([0.0, 0.0, 1.0], (4, 1))
    uvs = corners * (1, -1) / ground.tile + 0.5
    texture = _read_texture(Path(ground.texture))
    return Part(np.c_[corners, np.zeros(4)], normals, _SQUARE_FACES, np.ones(3), uvs, texture, mipmaps=4)


def _read_texture(path: Path) -> np.ndarray:
    """From the disk cache, which is many times quicker than decoding a large PNG."""

    def decode() -> dict[str, np.ndarray]:
        with Image.open(path) as image:
            return {"texture": np.asarray(image.convert("RGB"))}

    return cached_arrays(path, "texture 2", decode)["texture"]
