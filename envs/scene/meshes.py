"""Mesh files as plain arrays to draw."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from manibench.envs.scene.mesh_files import Neighbours, read_meshes
from manibench.envs.utils.cache import OTHER_FILES, cached_arrays

_FEWEST_FACES = 32
"""Small parts, such as fingertips, vanish if they are decimated further."""
_CREASE = np.radians(45)
"""Faces that meet at a sharper angle keep their own normals."""
_MOST_COLOURS = 32
"""A part has one colour, so a mesh with a colour for each vertex or face is cut into at most this many."""


def visual_parts(path: Path, edge_length: float) -> list[dict[str, np.ndarray]]:
    """One part for each material in the file, with triangles about `edge_length` across (0 keeps them all).

    A part has `vertices`, `normals`, `faces`, a linear `color` and, if it is textured, `uvs` and an sRGB `texture`.
    With normal and roughness maps as well, it has them as `relief`.
    """

    def compute() -> dict[str, Any]:
        neighbours = Neighbours(path.parent)
        parts = [part for mesh in read_meshes(path, neighbours) for part in _parts_of(mesh, edge_length)]
        arrays = {f"{index}/{key}": value for index, part in enumerate(parts) for key, value in part.items()}
        return arrays | {OTHER_FILES: neighbours.asked}

    parts: dict[str, dict[str, np.ndarray]] = {}
    for name, value in cached_arrays(path, f"visual 6 {edge_length}", compute).items():
        index, key = name.split("/")
        parts.setdefault(index, {})[key] = value
    return list(parts.values())


def _parts_of(mesh: Any, edge_length: float) -> list[dict[str, np.ndarray]]:
    material: Any = getattr(mesh.visual, "material", None)
    image = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
    if image is not None and mesh.visual.uv is not None and (hasattr(material, "baseColorTexture") or _is_file(image)):
        return [_textured_part(mesh, material, image)]
    if (colors := _face_colors(mesh)) is not None:
        palette = Image.fromarray(colors[None]).quantize(_MOST_COLOURS).convert("RGB")
        shades, shade_of_face = np.unique(np.asarray(palette)[0], axis=0, return_inverse=True)
        pieces = mesh.submesh([np.flatnonzero(shade_of_face == index) for index in range(len(shades))], repair=False)
        # Decimating the pieces one by one would open cracks between them.
        edge_length = edge_length if len(shades) == 1 else 0.0
        return [_plain_part(piece, shade / 255, edge_length) for piece, shade in zip(pieces, shades, strict=True)]
    if material is None:
        return [_plain_part(mesh, np.full(3, 0.8), edge_length, has_normals=False)]
    return [_plain_part(mesh, material.main_color[:3] / 255, edge_length)]


def _is_file(image: Any) -> bool:
    """trimesh gives an .obj that has texture coordinates, but no texture, a grey one of its own."""
    return image.format is not None or "file_path" in image.info


def _face_colors(mesh: Any) -> np.ndarray | None:
    """Bytes [faces, 3], if the file has a colour for each vertex or face."""
    if mesh.visual.kind in ("vertex", "face"):
        return np.array(mesh.visual.face_colors[:, :3])
    if (colors := getattr(mesh.visual, "vertex_attributes", {}).get("color")) is None:  # glTF's, beside a material.
        return None
    full = np.iinfo(colors.dtype).max if colors.dtype.kind == "u" else 1.0
    return np.rint(colors[mesh.faces, :3].mean(axis=1) / full * mesh.visual.material.main_color[:3]).astype(np.uint8)


def _textured_part(mesh: Any, material: Any, image: Any) -> dict[str, np.ndarray]:
    texture = np.asarray(image.convert("RGB"))
    if (factor := getattr(material, "baseColorFactor", None)) is not None:
        texture = np.rint(texture * (factor[:3] / 255) ** (1 / 2.2)).astype(np.uint8)
    part = {"color": np.ones(3), "uvs": np.asarray(mesh.visual.uv), "texture": texture}
    if getattr(material, "normalTexture", None) is not None and material.metallicRoughnessTexture is not None:
        part["relief"] = _relief(material.normalTexture, material.metallicRoughnessTexture)
    return part | _triangles(mesh)


def _plain_part(mesh: Any, color: np.ndarray, edge_length: float, has_normals: bool = True) -> dict[str, np.ndarray]:
    if edge_length > 0 and (target := max(_FEWEST_FACES, round(mesh.area / edge_length**2))) < len(mesh.faces):
        mesh = _creased(_decimated(mesh, edge_length, target))
    elif _has_averaged_normals(mesh):
        mesh = _creased(mesh)
    if not has_normals and len(mesh.faces) <= _FEWEST_FACES:
        mesh.unmerge_vertices()  # Few faces are facets, not a curve.
    return {"color": color} | _triangles(mesh)


def _triangles(mesh: Any) -> dict[str, np.ndarray]:
    return {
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


def _decimated(mesh: Any, edge_length: float, target: int) -> Any:
    import fast_simplification
    import trimesh

    # The library collapses edges in passes, under error thresholds that are absolute. At this scale it takes the best
    # edges first, and stops short of the target rather than spoil an outline.
    scale = 220 / edge_length
    welded = trimesh.Trimesh(mesh.vertices * scale, mesh.faces)
    welded.merge_vertices(digits_vertex=1)
    welded.update_faces(welded.nondegenerate_faces())
    vertices, faces = fast_simplification.simplify(welded.vertices, welded.faces, target_count=target)
    return trimesh.Trimesh(vertices / scale, faces)


def _has_averaged_normals(mesh: Any) -> bool:
    """As trimesh gives to a file that has none. They round off every edge."""
    import trimesh

    return np.allclose(mesh.vertex_normals, trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).vertex_normals)


def _creased(mesh: Any) -> Any:
    import trimesh

    creased: Any = trimesh.graph.smooth_shade(mesh, _CREASE, facet_minarea=None)
    # Weighted by area, so that the slivers left along creases do not darken the large faces beside them.
    creased.vertex_normals = trimesh.util.unitize(creased.faces_sparse @ creased.triangles_cross)
    return creased
