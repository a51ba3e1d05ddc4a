# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The GPU's launch shape: the work of `kernels.draw_envs`, with a thread for each vertex, triangle and pixel.

Each kernel covers the envs from `first` on, one for each slot of the scratch memory, and skips those not `changed`.
"""

import warp as wp

from manibench.envs.rendering import stages
from manibench.envs.rendering.kernels import (
    Backdrop,
    Images,
    Scratch,
    cover_triangle,
    resolve_four_samples,
    resolve_sample,
)
from manibench.envs.rendering.stages import Frame, Geometry, Lens

wp.set_module_options({"enable_backward": False})


@wp.kernel
def project_vertices(
    geometry: Geometry, lens: Lens, first: int, changed: wp.array[bool], scratch: Scratch, frame: Frame
):
    slot, vertex = wp.tid()
    if changed[first + slot]:
        part = geometry.vertex_part[vertex]
        matrix, offset, lights, ambient = stages.part_view(geometry, lens, frame, first + slot, part)
        point = stages.project(matrix, offset, lights, ambient, geometry.vertices[vertex], geometry.normals[vertex])
        scratch.points[slot * geometry.vertices.shape[0] + vertex] = point


@wp.kernel
def cover_triangles(geometry: Geometry, lens: Lens, first: int, changed: wp.array[bool], scratch: Scratch):
    slot, face = wp.tid()
    if changed[first + slot]:
        cover_triangle(geometry, lens, scratch, slot, face, 0, True)


@wp.func
def copy_pixel(source: Images, source_env: int, images: Images, env: int, x: int, y: int):
    if images.rgb.shape[0] > 0:
        images.rgb[env, y, x] = source.rgb[source_env, y, x]
    if images.depth.shape[0] > 0:
        images.depth[env, y, x] = source.depth[source_env, y, x]
    if images.segmentation.shape[0] > 0:
        images.segmentation[env, y, x] = source.segmentation[source_env, y, x]


@wp.kernel
def resolve_pixels(
    geometry: Geometry,
    lens: Lens,
    first: int,
    changed: wp.array[bool],
    scratch: Scratch,
    frame: Frame,
    backdrop: Backdrop,
    antialias: bool,
    blank: Images,
    previous: Images,
    images: Images,
):
    slot, y, x = wp.tid()
    env = first + slot
    if not changed[env]:
        copy_pixel(previous, env, images, env, x, y)
        return
    copy_pixel(blank, 0, images, env, x, y)
    if antialias:
        resolve_four_samples(geometry, lens, frame, scratch, slot, backdrop, images, env, 2 * x, 2 * y)
    else:
        resolve_sample(geometry, lens, frame, scratch, slot, backdrop, images, env, x, y)
