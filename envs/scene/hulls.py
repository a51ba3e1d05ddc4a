"""The convex hulls that a mesh collides as."""

from pathlib import Path
from typing import Any

import numpy as np

from manibench.envs.scene.description import Mesh
from manibench.envs.scene.mesh_files import Neighbours, read_meshes, reading
from manibench.envs.utils.cache import OTHER_FILES, cached_arrays
from manibench.envs.utils.errors import UsageError, say_once

_MOST_PARTS = 256
"""A file with more is a detailed drawing, not a set of convex parts, and gets one hull."""
_SAMPLES = 4000


def convex_hulls(mesh: Mesh) -> list[np.ndarray]:
    """The vertices [n, 3] of each hull, scaled."""
    path = Path(mesh.path)

    def compute() -> dict[str, Any]:
        neighbours = Neighbours(path.parent)
        hulls = _hulls(path, _objects(path, neighbours), mesh.collision)
        return {str(index): np.asarray(hull.vertices) for index, hull in enumerate(hulls)} | {
            OTHER_FILES: neighbours.asked
        }

    return [vertices * mesh.scale for vertices in cached_arrays(path, f"hulls 2 {mesh.collision}", compute).values()]


def widest_gap(mesh: Mesh) -> float:
    """About how far, in metres, the hulls' surface gets from the mesh's, as it does across the mouth of a bowl."""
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
        return {"gap": np.max(gaps) - 2 * spacing, OTHER_FILES: neighbours.asked}

    return float(cached_arrays(path, f"gap 1 {mesh.collision} {mesh.scale}", compute)["gap"])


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
    elif collision == "parts":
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
    import trimesh

    try:
        import coacd
    except ImportError as error:
        raise UsageError(f"Cutting {path} into convex parts needs CoACD: pip install coacd") from error
    say_once(f"CoACD is cutting {path} into convex parts. It may take minutes, and the result is cached.")
    coacd.set_log_level("error")
    parts = coacd.run_coacd(coacd.Mesh(whole.vertices, whole.faces), max_convex_hull=_MOST_PARTS)
    return [trimesh.Trimesh(vertices, faces) for vertices, faces in parts]
