# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The rasterizer's buffers, and the shading of the samples that triangles have covered."""

import warp as wp

from manibench.envs.rendering.kernels import patterns, relief, stages, textures
from manibench.envs.rendering.kernels.stages import Frame, Geometry, Lens, Lighting, natural, vec3ub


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

    shading: wp.array[wp.vec3]  # for each face
    texturing: wp.array[wp.mat33]  # for each face, if any has a texture
    rays: wp.array[wp.mat33]  # for each face, if any has relief: the two matrices of `relief_frame`
    lamps: wp.array[wp.mat33]
    keys: wp.array[wp.int64]  # for each sample
    points: wp.array[wp.vec4]  # on a GPU: for each vertex
    large: wp.array[int]  # on a GPU: a list of the faces that are left to `cover_tiles`, with room for all
    large_bounds: wp.array[wp.vec4i]  # on a GPU: their `sample_bounds`
    num_large: wp.array[int]  # on a GPU: one for each slot
    textured: wp.array[int]  # on a CPU: a list of faces
    drawn: wp.array[int]  # on a CPU: the bounds of the keys that are not zero, as (x0, y0, x1, y1)
    changes: wp.array[
        int
    ]  # on a CPU: for each pixel of a row, what its samples add to the backdrop's; zero between rows


@wp.func
def sample_index(lens: Lens, slot: int, x: int, y: int) -> int:
    return natural((slot * lens.height + y) * lens.width + x)


@wp.func
def prepare_relief(
    geometry: Geometry, face: wp.vec4i, matrix: wp.mat33, lighting: Lighting, scratch: Scratch, entry: int
):
    rays, lamps = relief.relief_frame(geometry, face, matrix, lighting)
    scratch.rays[entry] = rays
    scratch.lamps[entry] = lamps


@wp.func
def shade(
    geometry: Geometry, lens: Lens, frame: Frame, env: int, scratch: Scratch, slot: int, key: wp.int64, x: int, y: int
) -> wp.vec3:
    index = stages.key_face(key)
    part, entry = natural(geometry.faces[index][3]), natural(slot * geometry.faces.shape[0] + index)
    color = geometry.part_color[part]
    texture, maps, smooth = geometry.part_texture[part], geometry.part_relief[part], lens.smooth_textures
    brightness = stages.brightness_at(scratch.shading[entry], x, y)
    if maps >= 0:
        color = textures.sample_level(geometry, texture[0], scratch.texturing[entry], x, y, smooth)
        texel = textures.sample_level(geometry, maps, scratch.texturing[entry], x, y, smooth)
        brightness = relief.relief_brightness(scratch.rays[entry], scratch.lamps[entry], texel, x, y)
    elif texture[1] > 0:
        color = textures.sample_texture(geometry, texture, scratch.texturing[entry], x, y, smooth)
    if frame.patterns.shape[0] > 0 and geometry.part_body[part] == lens.table:
        color = patterns.painted(color, lens, frame, env, key, x, y)
    if frame.tints.shape[0] > 0:
        color = wp.min(wp.max(color + frame.tints[env, geometry.part_body[part] - 1], wp.vec3()), wp.vec3(255.0))
    if frame.lights.shape[1] > 5:
        for i in range(3):
            color[i] = color[i] * stages.with_more_light(brightness, frame.lights[env, 5 + i])
        return color
    return color * brightness


@wp.func
def take_key(lens: Lens, scratch: Scratch, slot: int, x: int, y: int) -> wp.int64:
    sample = sample_index(lens, slot, x, y)
    key = scratch.keys[sample]
    scratch.keys[sample] = wp.int64(0)
    return key


@wp.func
def write_depth_and_id(geometry: Geometry, lens: Lens, key: wp.int64, images: Images, env: int, x: int, y: int):
    if images.depth.shape[0] > 0:
        images.depth[env, y, x] = stages.key_depth(lens, key)
    if images.segmentation.shape[0] > 0:
        images.segmentation[env, y, x] = wp.int16(geometry.part_body[geometry.faces[stages.key_face(key)][3]])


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
        write_depth_and_id(geometry, lens, key, images, env, x, y)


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
    """Average the colours of pixel (x, y)'s 2 x 2 samples. Its depth and id are those of the first."""
    total = wp.vec3()
    for i in range(4):
        column, row = 2 * x + (i & 1), 2 * y + (i >> 1)
        key, behind = take_key(lens, scratch, slot, column, row), sample_index(lens, 0, column, row)
        if key > backdrop.keys[behind]:
            total += wp.min(shade(geometry, lens, frame, env, scratch, slot, key, column, row), wp.vec3(255.0))
            if i == 0:
                write_depth_and_id(geometry, lens, key, images, env, x, y)
        else:
            total += stages.from_bytes(backdrop.colors[behind])
    images.rgb[env, y, x] = stages.to_bytes(0.25 * total)
