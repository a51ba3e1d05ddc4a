"""The convex hulls that a mesh collides as."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manibench.envs.scene.description import Mesh
from manibench.envs.scene.mesh_files import Neighbours, read_meshes, reading
from manibench.envs.utils.cache import OTHER_FILES, cached_arrays
from manibench.envs.utils.errors import say_once

_MOST_PARTS = 256
"""A file with more is a detailed drawing, not a set of convex parts, and gets one hull."""
_SAMPLES = 4000
_HOLLOW_SHARE, _SMALLEST_HOLLOW, _LARGEST_DENT = 0.1, 0.002, 0.01
"""A gap under a hull is a hollow if it is this share of the mesh's size, within these bounds in metres."""
_PLAIN_VERTICES = 32
"""A hull with no more was drawn, and not scanned."""
_FLAT_ANGLE, _FLAT_SHARE = np.radians(3), 0.04
"""Facets within this angle that are this share of a hull are one flat face. A cylinder's side has half the share."""


def convex_hulls(mesh: Mesh) -> list[np.ndarray]:
    """The vertices [n, 3] of each hull, scaled."""
    if mesh.collision == "auto" and _closes_a_hollow(replace(mesh, collision="parts")):
        mesh = replace(mesh, collision="decompose")
    path = Path(mesh.path)

    def compute() -> dict[str, Any]:
        neighbours = Neighbours(path.parent)
        hulls = _hulls(path, _objects(path, neighbours), mesh.collision)
        corners = [_with_flat_faces(hull) if mesh.collision == "auto" else hull.vertices for hull in hulls]
        return {str(index): np.asarray(each) for index, each in enumerate(corners)} | {OTHER_FILES: neighbours.asked}

    return [vertices * mesh.scale for vertices in cached_arrays(path, f"hulls 2 {mesh.collision}", compute).values()]


def _closes_a_hollow(mesh: Mesh) -> bool:
    """Whether the hulls' surface gets far from the mesh's, as it does across the mouth of a bowl."""
    path = Path(mesh.path)

    def compute() -> dict[str, Any]:
        import trimesh
        from scipy.spatial import KDTree

        neighbours = Neighbours(path.parent)
        surface: Any = trimesh.util.concatenate(_objects(path, neighbours)).apply_scale(mesh.scale)
        hulls = trimesh.util.concatenate([trimesh.convex.convex_hull(each) for each in convex_hulls(mesh)])
        on_surface = trimesh.sample.sample_surface(surface, 10 * _SAMPLES, seed=0)[0]
        gaps, _ = KDTree(on_surface).query(trimesh.sample.sample_surface(hulls, _SAMPLES, seed=0)[0])
        spacing = np.sqrt(surface.area / len(on_surface))
        return {"gap": np.max(gaps) - 2 * spacing, "size": surface.extents.max(), OTHER_FILES: neighbours.asked}

    found = cached_arrays(path, f"gap 2 {mesh.collision} {mesh.scale}", compute)
    return bool(found["gap"] > np.clip(_HOLLOW_SHARE * found["size"], _SMALLEST_HOLLOW, _LARGEST_DENT))


def _with_flat_faces(hull: Any) -> np.ndarray:
    """The hull's vertices, once each nearly flat side has been planed. On a scan's facets it would rock for ever."""
    from scipy.spatial import ConvexHull, HalfspaceIntersection

    if len(hull.vertices) <= _PLAIN_VERTICES:
        return hull.vertices
    normals, areas, planes = hull.face_normals, hull.area_faces.copy(), []
    for facet in np.argsort(-areas)[: round(10 / _FLAT_SHARE)]:
        side = (normals @ normals[facet] > np.cos(_FLAT_ANGLE)) & (areas > 0)
        if areas[side].sum() >= _FLAT_SHARE * hull.area:
            normal = areas[side] @ normals[side]
            normal /= np.linalg.norm(normal)
            planes.append([*normal, -(hull.triangles_center[side] @ normal).min()])
            areas[side] = 0
    cuts, inside = np.reshape(planes, (-1, 4)), hull.center_mass
    cuts = cuts[cuts @ [*inside, 1] < 0]  # Otherwise a thin, bent sheet could be planed away.
    if not len(cuts):
        return hull.vertices
    corners = HalfspaceIntersection(np.vstack([ConvexHull(hull.vertices).equations, cuts]), inside).intersections
    return corners[ConvexHull(corners).vertices]


def _objects(path: Path, neighbours: Neighbours) -> list[Any]:
    """The file's named objects, without their looks."""
    import trimesh

    apart = {"split_objects": True, "split_groups": True} if path.suffix.lower() == ".obj" else {}
    return [trimesh.Trimesh(mesh.vertices, mesh.faces) for mesh in read_meshes(path, neighbours, **apart)]


def _hulls(path: Path, objects: list[Any], collision: str) -> list[Any]:
    import trimesh

    whole: Any = trimesh.util.concatenate(objects)
    pieces = [whole]
    if collision == "decompose":
        pieces = _decomposed(path, whole)
    elif collision != "hull":
        pieces = _solids(objects)
    with reading(path):
        return [piece.convex_hull for piece in (pieces if 1 < len(pieces) <= _MOST_PARTS else [whole])]


def _solids(objects: list[Any]) -> list[Any]:
    """Each closed surface. The open ones, such as a solid's patches of different materials, are together one more."""
    import trimesh

    pieces = [piece for each in objects for piece in each.split(only_watertight=False, repair=False)]
    solids = [piece for piece in pieces if piece.is_watertight]
    if patches := [piece for piece in pieces if not piece.is_watertight]:
        solids.append(trimesh.util.concatenate(patches))
    return [solid for solid in solids if np.linalg.matrix_rank(solid.vertices - solid.vertices[0], rtol=1e-5) == 3]


def _decomposed(path: Path, whole: Any) -> list[Any]:
    import coacd
    import trimesh

    say_once(
        f"CoACD is cutting {path} into convex parts. It may take minutes, and the result is cached. "
        'To keep a hollow closed, give the Mesh collision="parts".'
    )
    coacd.set_log_level("error")
    parts = coacd.run_coacd(coacd.Mesh(whole.vertices, whole.faces), max_convex_hull=_MOST_PARTS)
    return [trimesh.Trimesh(vertices, faces) for vertices, faces in parts]
