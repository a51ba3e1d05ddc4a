# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The GPU's launch shape: the work of `cpu_kernels.draw_envs`, with a thread for each vertex, triangle and pixel.

Each kernel covers the envs from `first` on, one for each slot of the scratch memory, and skips those not `changed`.
"""

import warp as wp

from manibench.envs.rendering.kernels import stages, textures
from manibench.envs.rendering.kernels.samples import (
    Backdrop,
    Images,
    Scratch,
    resolve_four_samples,
    resolve_sample,
    sample_index,
)
from manibench.envs.rendering.kernels.stages import Frame, Geometry, Lens, natural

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
    """Give each triangle the samples in which it is nearest."""
    slot, index = wp.tid()
    if not changed[first + slot]:
        return
    face, start = geometry.faces[index], slot * geometry.vertices.shape[0]
    a, b, c = scratch.points[start + face[0]], scratch.points[start + face[1]], scratch.points[start + face[2]]
    box = stages.sample_bounds(lens, a, b, c)
    if box[0] >= box[2] or box[1] >= box[3]:
        return
    at, right, down = stages.triangle_planes(a, b, c, box[0], box[1])
    entry = slot * geometry.faces.shape[0] + index
    scratch.shading[entry] = stages.brightness_plane(a, b, c, at, right, down, box[0], box[1])
    if geometry.part_texture[natural(face[3])][1] > 0:
        corner = at - float(box[0]) * right - float(box[1]) * down
        weights = wp.mat33(right[0], down[0], corner[0], right[1], down[1], corner[1], right[2], down[2], corner[2])
        inverse_depths = wp.vec3(wp.abs(a[2]), wp.abs(b[2]), wp.abs(c[2]))
        scratch.texturing[entry] = textures.texture_planes(geometry, face, wp.diag(inverse_depths) * weights)
    left, beyond, slope = stages.edge_crossings(at, right, down)
    for y in range(box[1], box[3]):
        row = float(y - box[1])
        begin, end = stages.row_span(left, beyond, slope, row, float(box[2] - box[0]))
        for column in range(begin, end):
            key = stages.sample_key(lens, at[3] + row * down[3] + float(column) * right[3], index)
            wp.atomic_max(scratch.keys, sample_index(lens, slot, box[0] + column, y), key)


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
