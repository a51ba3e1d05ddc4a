"""Mesh files as plain arrays. Everything is cached on disk, so that a warm start does not even import trimesh."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manibench.envs.utils.cache import cached_arrays
from manibench.envs.utils.errors import UsageError

_FEWEST_FACES = 32
"""Small parts, such as fingertips, vanish if they are decimated further."""
_CREASE = np.radians(45)
"""Faces that meet at a sharper angle keep their own normals."""


def convex_hull(path: Path) -> np.ndarray:
    """The vertices [n, 3] of the file's convex hull."""

    def compute() -> dict[str, np.ndarray]:
        import trimesh

        with _reading(path):
            return {"vertices": np.asarray(trimesh.load_mesh(path).convex_hull.vertices)}

    return cached_arrays(path, "hull 1", compute)["vertices"]


def visual_parts(path: Path, edge_length: float) -> list[dict[str, np.ndarray]]:
    """One part for each material in the file, with triangles about `edge_length` across (0 keeps them all).

    A part has `vertices`, `normals`, `faces`, a linear `color` and, if it is textured, `uvs` and an sRGB `texture`.
    With normal and roughness maps as well, it has them as `relief`.
    """

    def compute() -> dict[str, np.ndarray]:
        import trimesh

        with _reading(path):
            meshes = [mesh for mesh in trimesh.load_scene(path).dump() if len(getattr(mesh, "faces", ()))]
        if not meshes:
            raise UsageError(f"The mesh file {path} holds no triangles.")
        parts = [_visual_part(mesh, edge_length) for mesh in meshes]
        return {f"{index}/{key}": value for index, part in enumerate(parts) for key, value in part.items()}

    parts: dict[str, dict[str, np.ndarray]] = {}
    for name, value in cached_arrays(path, f"visual 4 {edge_length}", compute).items():
        index, key = name.split("/")
        parts.setdefault(index, {})[key] = value
    return list(parts.values())


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each of trimesh's loaders fails in its own way.
        cause = str(error).partition("\n")[0]
        raise UsageError(f"The mesh file {path} is not a solid in a format that trimesh reads: {cause}") from error


def _visual_part(mesh: Any, edge_length: float) -> dict[str, np.ndarray]:
    material: Any = getattr(mesh.visual, "material", None)
    part = {"color": np.full(3, 0.8) if material is None else material.main_color[:3] / 255}
    if (image := getattr(material, "baseColorTexture", None)) is not None:
        part = {"color": np.ones(3), "uvs": np.asarray(mesh.visual.uv), "texture": np.asarray(image.convert("RGB"))}
        if material.normalTexture is not None and material.metallicRoughnessTexture is not None:
            part["relief"] = _relief(material.normalTexture, material.metallicRoughnessTexture)
    elif edge_length > 0:
        mesh = _decimate(mesh, edge_length)
    if material is None and len(mesh.faces) <= _FEWEST_FACES:
        mesh.unmerge_vertices()  # Few faces are facets, not a curve.
    return part | {
        "vertices": np.asarray(mesh.vertices, np.float32),
        "normals": np.asarray(mesh.vertex_normals, np.float32),
        "faces": np.asarray(mesh.faces, np.int32),
    }


def _relief(normal_map: Any, metallic_roughness: Any) -> np.ndarray:
    """Bytes [height, width, 3]: the unit normal's x and y, and the roughness, which glTF keeps in green."""
    normals = np.asarray(normal_map.convert("RGB")) / 127.5 - 1
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    roughness = np.asarray(metallic_roughness.convert("RGB").resize(normal_map.size))[..., 1]
    return np.dstack([np.rint(127.5 * (normals[..., :2] + 1)), roughness]).astype(np.uint8)


def _decimate(mesh: Any, edge_length: float) -> Any:
    import fast_simplification
    import trimesh

    target = max(_FEWEST_FACES, round(mesh.area / edge_length**2))
    if target >= len(mesh.faces):
        return mesh
    # The library collapses edges in passes, under error thresholds that are absolute. At this scale it takes the best
    # edges first, and stops short of the target rather than spoil an outline.
    scale = 220 / edge_length
    welded = trimesh.Trimesh(mesh.vertices * scale, mesh.faces)
    welded.merge_vertices(digits_vertex=1)
    welded.update_faces(welded.nondegenerate_faces())
    vertices, faces = fast_simplification.simplify(welded.vertices, welded.faces, target_count=target)
    coarse: Any = trimesh.graph.smooth_shade(trimesh.Trimesh(vertices / scale, faces), _CREASE, facet_minarea=None)
    # Weighted by area, so that the slivers left along creases do not darken the large faces beside them.
    coarse.vertex_normals = trimesh.util.unitize(coarse.faces_sparse @ coarse.triangles_cross)
    return coarse
