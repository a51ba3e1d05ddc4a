# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The rasterizer's loops: project vertices, cover samples with triangles, then shade each visible sample once."""

import warp as wp

from manibench.envs.rendering import stages, textures
from manibench.envs.rendering.stages import Frame, Geometry, Lens, natural, vec3ub

wp.set_module_options({"enable_backward": False})


@wp.struct
class Images:
    """Each is [envs, height, width], or empty when it is not wanted."""

    rgb: wp.array3d[vec3ub]
    depth: wp.array3d[wp.int16]
    segmentation: wp.array3d[wp.int16]


@wp.struct
class Backdrop:
    """What never moves, with one entry for each sample."""

    colors: wp.array[vec3ub]
    keys: wp.array[wp.int64]


@wp.struct
class Scratch:
    """Working memory for one env in each slot, one slot after another. `keys` is all zero between envs."""

    points: wp.array[wp.vec4]  # for each vertex
    visible: wp.array[int]  # a list of faces
    shading: wp.array[wp.vec3]  # for each face
    texturing: wp.array[wp.mat33]  # for each face, if any has a texture
    keys: wp.array[wp.int64]  # for each sample
    covered: wp.array[int]  # a list of samples, as y << 16 | x


@wp.func
def corners(geometry: Geometry, scratch: Scratch, slot: int, face: wp.vec4i):
    first = slot * geometry.vertices.shape[0]
    a, b, c = natural(first + face[0]), natural(first + face[1]), natural(first + face[2])
    return scratch.points[a], scratch.points[b], scratch.points[c]


@wp.func
def sample_index(lens: Lens, slot: int, x: int, y: int) -> int:
    return natural((slot * lens.height + y) * lens.width + x)


@wp.func
def cover_triangle(
    geometry: Geometry, lens: Lens, scratch: Scratch, slot: int, index: int, count: int, shared: bool
) -> int:
    """Give the triangle the samples in which it is nearest, and return the new length of the covered list.

    If other threads draw the same env (`shared`), the keys are updated atomically and there is no list.
    """
    face = geometry.faces[index]
    a, b, c = corners(geometry, scratch, slot, face)
    box = stages.sample_bounds(lens, a, b, c)
    if box[0] >= box[2] or box[1] >= box[3]:
        return count
    at, right, down = stages.triangle_planes(a, b, c, box[0], box[1])
    plane = stages.brightness_plane(a, b, c, at, right, down, box[0], box[1])
    scratch.shading[slot * geometry.faces.shape[0] + index] = plane
    if geometry.part_texture[natural(face[3])][1] > 0:
        first = at - float(box[0]) * right - float(box[1]) * down
        weights = wp.mat33(right[0], down[0], first[0], right[1], down[1], first[1], right[2], down[2], first[2])
        inverse_depths = wp.vec3(wp.abs(a[2]), wp.abs(b[2]), wp.abs(c[2]))
        planes = textures.texture_planes(geometry, face, inverse_depths, weights)
        scratch.texturing[slot * geometry.faces.shape[0] + index] = planes
    left, beyond, slope = stages.edge_crossings(at, right, down)
    y = box[1]
    while y < box[3]:  # Warp's `range` costs more than the body of these short loops.
        row = float(y - box[1])
        column, end = stages.row_span(left, beyond, slope, row, float(box[2] - box[0]))
        while column < end:
            key = stages.sample_key(lens, at[3] + row * down[3] + float(column) * right[3], index)
            sample = sample_index(lens, slot, box[0] + column, y)
            if shared:
                wp.atomic_max(scratch.keys, sample, key)
            else:
                held = scratch.keys[sample]
                scratch.keys[sample] = wp.max(key, held)
                scratch.covered[natural(count)] = (y << 16) | (box[0] + column)
                count += int(held == wp.int64(0)) & int(key != wp.int64(0))
            column += 1
        y += 1
    return count


@wp.func
def shade(
    geometry: Geometry, lens: Lens, frame: Frame, env: int, scratch: Scratch, slot: int, key: wp.int64, x: int, y: int
) -> wp.vec3:
    index = stages.key_face(key)
    part, entry = natural(geometry.faces[index][3]), natural(slot * geometry.faces.shape[0] + index)
    color = geometry.part_color[part]
    texture = geometry.part_texture[part]
    if texture[1] > 0:
        color = textures.sample_texture(geometry, texture, scratch.texturing[entry], x, y, lens.smooth_textures)
    if frame.tints.shape[0] > 0:
        color = wp.min(wp.max(color + frame.tints[env, geometry.part_body[part] - 1], wp.vec3()), wp.vec3(255.0))
    return color * stages.brightness_at(scratch.shading[entry], x, y)


@wp.func
def take_key(lens: Lens, scratch: Scratch, slot: int, x: int, y: int) -> wp.int64:
    sample = sample_index(lens, slot, x, y)
    key = scratch.keys[sample]
    scratch.keys[sample] = wp.int64(0)
    return key


@wp.func
def resolve_sample(
    geometry: Geometry,
    lens: Lens,
    frame: Frame,
    scratch: Scratch,
    slot: int,
    backdrop: Backdrop,
    images: Images,
    env: int,
    x: int,
    y: int,
):
    key = take_key(lens, scratch, slot, x, y)
    if key > backdrop.keys[sample_index(lens, 0, x, y)]:
        if images.rgb.shape[0] > 0:
            images.rgb[env, y, x] = stages.to_bytes(shade(geometry, lens, frame, env, scratch, slot, key, x, y))
        if images.depth.shape[0] > 0:
            images.depth[env, y, x] = stages.key_depth(key)
        if images.segmentation.shape[0] > 0:
            images.segmentation[env, y, x] = wp.int16(geometry.part_body[geometry.faces[stages.key_face(key)][3]])


@wp.func
def resolve_four_samples(
    geometry: Geometry,
    lens: Lens,
    frame: Frame,
    scratch: Scratch,
    slot: int,
    backdrop: Backdrop,
    images: Images,
    env: int,
    x: int,
    y: int,
):
    """Average the 2 x 2 samples of the pixel that holds sample (x, y)."""
    total = wp.vec3()
    for i in range(4):
        column, row = (x & ~1) + (i & 1), (y & ~1) + (i >> 1)
        key, behind = take_key(lens, scratch, slot, column, row), sample_index(lens, 0, column, row)
        if key > backdrop.keys[behind]:
            total += shade(geometry, lens, frame, env, scratch, slot, key, column, row)
        else:
            total += stages.from_bytes(backdrop.colors[behind])
    images.rgb[env, y >> 1, x >> 1] = stages.to_bytes(0.25 * total)


@wp.kernel
def draw_envs(
    geometry: Geometry,
    lens: Lens,
    backdrop: Backdrop,
    frame: Frame,
    envs: wp.array[int],
    antialias: bool,
    kept_keys: wp.array[wp.int64],
    scratch: Scratch,
    images: Images,
):
    """Draw whole envs in turn, over images that already show the backdrop. Keys go to `kept_keys`, if given."""
    env = envs[wp.tid()]
    num_visible, count = int(0), int(0)
    for part in range(geometry.part_body.shape[0]):
        matrix, offset, lights, ambient = stages.part_view(geometry, lens, frame, env, part)
        if not stages.in_sight(lens, matrix, offset, geometry.part_sphere[part]):
            continue
        for i in range(geometry.part_start[part], geometry.part_start[part + 1]):
            vertex, normal = geometry.vertices[natural(i)], geometry.normals[natural(i)]
            scratch.points[natural(i)] = stages.project(matrix, offset, lights, ambient, vertex, normal)
        # Most triangles face away or fall between samples. Listing the others first avoids an unpredictable branch.
        for index in range(geometry.part_first_face[part], geometry.part_first_face[part + 1]):
            a, b, c = corners(geometry, scratch, 0, geometry.faces[natural(index)])
            box = stages.sample_bounds(lens, a, b, c)
            scratch.visible[natural(num_visible)] = index
            num_visible += int(box[0] < box[2]) & int(box[1] < box[3])
    for entry in range(num_visible):
        count = cover_triangle(geometry, lens, scratch, 0, natural(scratch.visible[entry]), count, False)

    for sample in range(kept_keys.shape[0]):
        kept_keys[sample] = scratch.keys[sample]
    for entry in range(count):
        x, y = scratch.covered[entry] & 0xFFFF, scratch.covered[entry] >> 16
        if not antialias:
            resolve_sample(geometry, lens, frame, scratch, 0, backdrop, images, env, x, y)
        elif scratch.keys[sample_index(lens, 0, x, y)] != wp.int64(0):  # Or else its pixel is done.
            resolve_four_samples(geometry, lens, frame, scratch, 0, backdrop, images, env, x, y)
