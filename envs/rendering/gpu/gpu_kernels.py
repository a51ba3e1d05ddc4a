# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The GPU's launch shape: the work of `cpu_kernels.draw_envs`, with a thread for each vertex, triangle and pixel.

Each kernel covers the envs from `first` on, one for each slot of the scratch memory, and skips those not `changed`.

No thread fills more than `MOST_SAMPLES` of a triangle. A larger one, such as the table in a wrist camera, is listed,
and a thread for each tile of the image fills its own part.
"""

import warp as wp

from manibench.envs.rendering.kernels import stages, textures
from manibench.envs.rendering.kernels.samples import (
    Backdrop,
    Images,
    Scratch,
    prepare_relief,
    resolve_four_samples,
    resolve_sample,
    sample_index,
)
from manibench.envs.rendering.kernels.stages import Frame, Geometry, Lens, natural

wp.set_module_options({"enable_backward": False})

TILE = wp.constant(8)
MOST_SAMPLES = wp.constant(TILE * TILE)
BEHIND_THE_CAMERA = wp.constant(wp.vec4(0.0, 0.0, -1.0, 0.0))


@wp.kernel
def project_vertices(
    geometry: Geometry, lens: Lens, first: int, changed: wp.array[bool], scratch: Scratch, frame: Frame
):
    slot, vertex = wp.tid()
    if not changed[first + slot]:
        return
    if vertex == 0:
        scratch.num_large[slot] = 0
    part = geometry.vertex_part[vertex]
    matrix, offset, lighting = stages.part_view(geometry, lens, frame, first + slot, part)
    point = wp.vec4(BEHIND_THE_CAMERA)  # Which culls its triangles.
    if stages.in_sight(lens, matrix, offset, geometry.part_sphere[part]):
        point = stages.project(matrix, offset, lighting, geometry.vertices[vertex], geometry.normals[vertex])
    scratch.points[slot * geometry.vertices.shape[0] + vertex] = point


@wp.func
def corners(geometry: Geometry, scratch: Scratch, slot: int, index: int):
    face, start = geometry.faces[index], slot * geometry.vertices.shape[0]
    return scratch.points[start + face[0]], scratch.points[start + face[1]], scratch.points[start + face[2]]


@wp.func
def fill(
    lens: Lens,
    scratch: Scratch,
    slot: int,
    index: int,
    box: wp.vec4i,
    at: wp.vec4,
    right: wp.vec4,
    down: wp.vec4,
    window: wp.vec4i,
):
    """Give a triangle the samples within `window` in which it is nearest. Its planes start at the corner of `box`."""
    left, beyond, slope = stages.edge_crossings(at, right, down)
    for y in range(window[1], window[3]):
        row = float(y - box[1])
        begin, end = stages.row_span(left, beyond, slope, row, float(box[2] - box[0]))
        for column in range(wp.max(begin, window[0] - box[0]), wp.min(end, window[2] - box[0])):
            key = stages.sample_key(lens, at[3] + row * down[3] + float(column) * right[3], index)
            wp.atomic_max(scratch.keys, sample_index(lens, slot, box[0] + column, y), key)


@wp.kernel
def cover_triangles(
    geometry: Geometry, lens: Lens, first: int, changed: wp.array[bool], scratch: Scratch, frame: Frame
):
    """Work out each triangle's shading, and fill it if it is small."""
    slot, index = wp.tid()
    if not changed[first + slot]:
        return
    a, b, c = corners(geometry, scratch, slot, index)
    box = stages.sample_bounds(lens, a, b, c)
    if box[0] >= box[2] or box[1] >= box[3]:
        return
    at, right, down = stages.triangle_planes(lens, a, b, c, box[0], box[1])
    if not stages.faces_camera(a, b, c, at):
        return
    face, start = geometry.faces[index], slot * geometry.faces.shape[0]
    scratch.shading[start + index] = stages.brightness_plane(a, b, c, at, right, down, box[0], box[1])
    if geometry.part_texture[natural(face[3])][1] > 0:
        corner = at - float(box[0]) * right - float(box[1]) * down
        weights = wp.mat33(right[0], down[0], corner[0], right[1], down[1], corner[1], right[2], down[2], corner[2])
        inverse_depths = wp.vec3(wp.abs(a[2]), wp.abs(b[2]), wp.abs(c[2]))
        scratch.texturing[start + index] = textures.texture_planes(geometry, face, wp.diag(inverse_depths) * weights)
    if geometry.part_relief[natural(face[3])] >= 0:
        matrix, _offset, lighting = stages.part_view(geometry, lens, frame, first + slot, face[3])
        prepare_relief(geometry, face, matrix, lighting, scratch, start + index)
    if (box[2] - box[0]) * (box[3] - box[1]) <= MOST_SAMPLES:
        fill(lens, scratch, slot, index, box, at, right, down, box)
    else:
        entry = start + wp.atomic_add(scratch.num_large, slot, 1)
        scratch.large[entry] = index
        scratch.large_bounds[entry] = box


@wp.kernel
def cover_tiles(geometry: Geometry, lens: Lens, first: int, changed: wp.array[bool], scratch: Scratch):
    """Fill the large triangles. The order of their list changes nothing, as the largest key wins."""
    slot, tile_row, tile_column = wp.tid()
    if not changed[first + slot]:
        return
    x, y, start = TILE * tile_column, TILE * tile_row, slot * geometry.faces.shape[0]
    for entry in range(start, start + scratch.num_large[slot]):
        box = scratch.large_bounds[entry]
        window = wp.vec4i(wp.max(x, box[0]), wp.max(y, box[1]), wp.min(x + TILE, box[2]), wp.min(y + TILE, box[3]))
        if window[0] < window[2] and window[1] < window[3]:
            a, b, c = corners(geometry, scratch, slot, scratch.large[entry])
            at, right, down = stages.triangle_planes(lens, a, b, c, box[0], box[1])
            fill(lens, scratch, slot, scratch.large[entry], box, at, right, down, window)


@wp.func
def copy_pixel(source: Images, source_env: int, images: Images, env: int, x: int, y: int):
    if images.rgb.shape[0] > 0 and source.rgb.shape[0] > 0:
        images.rgb[env, y, x] = source.rgb[source_env, y, x]
    if images.depth.shape[0] > 0 and source.depth.shape[0] > 0:
        images.depth[env, y, x] = source.depth[source_env, y, x]
    if images.segmentation.shape[0] > 0 and source.segmentation.shape[0] > 0:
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
        resolve_four_samples(geometry, lens, frame, scratch, slot, backdrop, images, env, x, y)
    else:
        resolve_sample(geometry, lens, frame, scratch, slot, backdrop, images, env, x, y)
