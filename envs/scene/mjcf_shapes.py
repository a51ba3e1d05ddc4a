"""An MJCF's geoms as shapes for our cameras to draw."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from PIL import Image

from manibench.envs.scene.description import Box, Capsule, Cylinder, Mesh, Pose, Shape, Sphere
from manibench.envs.utils.cache import cache_dir, writable
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.files import atomic_path

_GEOM = mujoco.mjtGeom
_FIRST_HIDDEN_GROUP = 3
"""MuJoCo draws the groups below it. MuJoCo Menagerie keeps collision shapes in this one."""
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
"""A geom of any other colour overrides its material's."""
_GAMMA = 2.2


def shape_of(model: mujoco.MjModel, index: int) -> Shape:
    """Geom number `index`. A texture is drawn on a mesh that has coordinates for it, and elsewhere as its mean."""
    geom = model.geom(index)
    kind, material, mesh, (x, y, z) = _GEOM(geom.type[0]), geom.matid[0], geom.dataid[0], geom.size.tolist()
    rgba = model.mat_rgba[material] if material >= 0 and tuple(geom.rgba) == _DEFAULT_RGBA else geom.rgba
    texture = _texture(model, material) if material >= 0 else None
    color = rgba[:3] if texture is None else rgba[:3] * texture[::8, ::8].mean(axis=(0, 1)) / 255
    common: dict[str, Any] = {
        "pose": Pose.from_arrays(geom.pos, geom.quat),
        "color": tuple((color**_GAMMA).tolist()),
        "friction": float(geom.friction[0]),
        "visible": bool(geom.group[0] < _FIRST_HIDDEN_GROUP and rgba[3] > 0),
        "collides": bool(geom.contype[0] or geom.conaffinity[0]),
    }
    if kind == _GEOM.mjGEOM_BOX:
        return Box((x, y, z), **common)
    if kind == _GEOM.mjGEOM_SPHERE:
        return Sphere(x, **common)
    if kind in (_GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_CAPSULE):
        return (Cylinder if kind == _GEOM.mjGEOM_CYLINDER else Capsule)(x, y, **common)
    if kind == _GEOM.mjGEOM_ELLIPSOID:
        return Mesh(_mesh_file(_unit_ball() * (x, y, z)), painted=True, **common)
    if kind not in (_GEOM.mjGEOM_MESH, _GEOM.mjGEOM_SDF):
        owner, what = model.body(geom.bodyid[0]).name, kind.name.removeprefix("mjGEOM_").lower()
        raise UsageError(f"{owner} has a geom of type {what}, which our cameras cannot draw. Use a mesh.")
    faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    triangles = model.mesh_vert[model.mesh_vertadr[mesh] + model.mesh_face[faces]]
    if texture is None or model.mesh_texcoordadr[mesh] < 0:
        return Mesh(_mesh_file(triangles), painted=True, **common)
    uvs = model.mesh_texcoord[model.mesh_texcoordadr[mesh] + model.mesh_facetexcoord[faces]]
    del common["color"]
    return Mesh(_mesh_file(triangles, uvs, texture, rgba[:3]), **common)


def _texture(model: mujoco.MjModel, material: int) -> np.ndarray | None:
    """Bytes [height, width, 3]."""
    if (index := model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]) < 0:
        return None
    texels = model.texture(index).data
    return texels[..., :3] if texels.shape[2] >= 3 else texels[..., :1].repeat(3, axis=2)


@functools.cache
def _unit_ball() -> np.ndarray:
    import trimesh

    return np.asarray(trimesh.creation.icosphere(3).triangles)


def _mesh_file(triangles: np.ndarray, *paint: np.ndarray) -> Path:
    """A cached file of the triangles [faces, 3, 3] as MuJoCo compiled them, whatever their source was.

    `paint` is nothing, or the corners' texture coordinates, the texture and an sRGB factor on it.
    """
    digest = hashlib.sha256(b"".join(array.tobytes() for array in (triangles, *paint))).hexdigest()[:24]
    name = f"mjcf-{digest}.{'glb' if paint else 'stl'}"
    if (path := cache_dir() / name).is_file() or (path := writable(cache_dir()) / name).is_file():
        return path
    import trimesh

    mesh = trimesh.Trimesh(triangles.reshape(-1, 3), np.arange(triangles.size // 3).reshape(-1, 3), process=False)
    if paint:
        uvs, texture, factor = paint
        image = Image.fromarray(np.rint(texture * factor.clip(0, 1)).astype(np.uint8))
        material = trimesh.visual.material.PBRMaterial(baseColorTexture=image)
        mesh.visual = trimesh.visual.TextureVisuals(uvs.reshape(-1, 2) * (1, -1) + (0, 1), material)
    with atomic_path(path) as scratch:
        mesh.export(scratch, file_type=path.suffix[1:])
    return path
