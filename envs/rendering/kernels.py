# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The rasterizer: project vertices, cover samples with triangles, then shade each visible sample once.

A projected vertex is (x, y, 1 / z) with x and y in samples. Behind the camera, x and y are divided by |z|, and
coverage is tested in homogeneous coordinates, so triangles that cross the near plane need no clipping.

A sample's key is the bits of its inverse depth above its triangle's index. The largest key wins, which settles ties
in depth the same way in any drawing order. Zero means empty.
"""

import warp as wp

# Without fused multiply-adds, two triangles compute exactly opposite values on their shared edge: there are no cracks.
wp.set_module_options({"enable_backward": False, "fuse_fp": False})

vec3ub = wp.types.vector(3, wp.uint8)

LIGHT = wp.constant(wp.vec3(-0.57735, -0.57735, 0.57735))
"""Towards ManiSkill's slanting light. Its other light is straight above."""


@wp.struct
class Geometry:
    vertices: wp.array[wp.vec3]
    normals: wp.array[wp.vec3]
    uvs: wp.array[wp.vec2]
    faces: wp.array[wp.vec4i]  # three vertices, then the part
    part_start: wp.array[int]  # the part's first vertex; one more entry marks the end
    part_body: wp.array[int]
    part_color: wp.array[wp.vec3]  # sRGB, 0 to 255
    part_texture: wp.array[wp.vec2i]  # first mipmap level and number of levels
    levels: wp.array[wp.vec3i]  # first texel, width and height
    texels: wp.array[vec3ub]


@wp.struct
class Lens:
    projection: wp.mat33  # from a world offset to (x z, y z, z)
    eye: wp.vec3
    forward: wp.vec3
    width: int  # in samples
    height: int
    samples: int  # along each side of a pixel
    inverse_near: float
    inverse_far: float


@wp.struct
class Images:
    """Each is [envs, height, width], or empty when it is not wanted."""

    rgb: wp.array3d[vec3ub]
    depth: wp.array3d[wp.int16]
    segmentation: wp.array3d[wp.int16]


@wp.func
def smallest(a: float, b: float, c: float) -> float:
    ab = wp.where(a < b, a, b)
    return wp.where(ab < c, ab, c)


@wp.func
def largest(a: float, b: float, c: float) -> float:
    ab = wp.where(a > b, a, b)
    return wp.where(ab > c, ab, c)


@wp.func
def body_rotation(poses: wp.array3d[float], env: int, body: int) -> wp.quat:
    return wp.quat(poses[env, body, 4], poses[env, body, 5], poses[env, body, 6], poses[env, body, 3])


@wp.func
def body_projection(lens: Lens, poses: wp.array3d[float], env: int, body: int):
    position = wp.vec3(poses[env, body, 0], poses[env, body, 1], poses[env, body, 2])
    return lens.projection * wp.quat_to_matrix(body_rotation(poses, env, body)), lens.projection * (position - lens.eye)


@wp.func
def project(matrix: wp.mat33, offset: wp.vec3, vertex: wp.vec3) -> wp.vec3:
    point = matrix * vertex + offset
    scale = 1.0 / largest(point[2], -point[2], 1e-6)
    return wp.vec3(point[0] * scale, point[1] * scale, wp.where(point[2] < 0.0, -scale, scale))


@wp.func
def sample_bounds(lens: Lens, a: wp.vec3, b: wp.vec3, c: wp.vec3) -> wp.vec4i:
    """The samples that a triangle may cover, as (x0, y0, x1, y1), ends excluded. Empty if it faces away."""
    if smallest(a[2], b[2], c[2]) < 0.0:
        return wp.vec4i(0, 0, wp.where(largest(a[2], b[2], c[2]) < 0.0, 0, lens.width), lens.height)
    width, height = float(lens.width), float(lens.height)
    x0 = wp.ceil(smallest(largest(smallest(a[0], b[0], c[0]) - 0.5, 0.0, 0.0), width, width))
    y0 = wp.ceil(smallest(largest(smallest(a[1], b[1], c[1]) - 0.5, 0.0, 0.0), height, height))
    x1 = wp.ceil(smallest(largest(largest(a[0], b[0], c[0]) - 0.5, 0.0, 0.0), width, width))
    y1 = wp.ceil(smallest(largest(largest(a[1], b[1], c[1]) - 0.5, 0.0, 0.0), height, height))
    area = (b[1] - a[1]) * (c[0] - a[0]) - (b[0] - a[0]) * (c[1] - a[1])
    return wp.vec4i(int(x0), int(y0), int(x1) * int(area > 0.0), int(y1))


@wp.func
def sides(a: wp.vec3, b: wp.vec3, c: wp.vec3) -> wp.vec3:
    """1 for each corner in front of the camera, -1 for each behind it."""
    return wp.vec3(wp.where(a[2] < 0.0, -1.0, 1.0), wp.where(b[2] < 0.0, -1.0, 1.0), wp.where(c[2] < 0.0, -1.0, 1.0))


@wp.func
def edges(a: wp.vec3, b: wp.vec3, c: wp.vec3, side: wp.vec3, x: float, y: float) -> wp.vec3:
    """Each corner's weight at (x, y), up to a factor. None is negative inside the triangle."""
    ax, ay = a[0] - x * side[0], a[1] - y * side[0]
    bx, by = b[0] - x * side[1], b[1] - y * side[1]
    cx, cy = c[0] - x * side[2], c[1] - y * side[2]
    return wp.vec3(by * cx - bx * cy, cy * ax - cx * ay, ay * bx - ax * by)


@wp.func
def row_span(a: wp.vec3, b: wp.vec3, c: wp.vec3, side: wp.vec3, x0: int, x1: int, y: int):
    """Narrow [x0, x1) to where row y can be inside the triangle, with a margin for rounding."""
    length = float(x1 - x0)
    left = edges(a, b, c, side, float(x0) + 0.5, float(y) + 0.5)
    right = edges(a, b, c, side, float(x1) + 0.5, float(y) + 0.5)
    first, last = float(0.0), length
    for i in range(3):
        if left[i] < 0.0 and right[i] < 0.0:
            last = -2.0
        elif left[i] < 0.0:
            first = wp.max(first, length * left[i] / (left[i] - right[i]))
        elif right[i] < 0.0:
            last = wp.min(last, length * left[i] / (left[i] - right[i]))
    return x0 + int(wp.max(first - 0.25, 0.0)), wp.min(x0 + int(last + 1.25), x1)


@wp.func
def sample_key(lens: Lens, a: wp.vec3, b: wp.vec3, c: wp.vec3, side: wp.vec3, face: int, x: int, y: int) -> wp.int64:
    weights = edges(a, b, c, side, float(x) + 0.5, float(y) + 0.5)
    if smallest(weights[0], weights[1], weights[2]) >= 0.0:
        inverse_depth = wp.dot(weights, wp.cw_mul(side, wp.vec3(a[2], b[2], c[2]))) / wp.dot(weights, side)
        if inverse_depth >= lens.inverse_far and inverse_depth <= lens.inverse_near:
            return (wp.int64(wp.cast(inverse_depth, wp.int32)) << wp.int64(32)) | wp.int64(face)
    return wp.int64(0)


@wp.func
def key_face(key: wp.int64) -> int:
    return int(key & wp.int64(0x7FFFFFFF))


@wp.func
def barycentric(a: wp.vec3, b: wp.vec3, c: wp.vec3, x: float, y: float) -> wp.vec3:
    """The corners' shares of the surface point seen at (x, y), corrected for perspective."""
    side = sides(a, b, c)
    weights = wp.cw_mul(edges(a, b, c, side, x, y), wp.cw_mul(side, wp.vec3(a[2], b[2], c[2])))
    return weights * (1.0 / (weights[0] + weights[1] + weights[2]))


@wp.func
def texture_coordinates(geometry: Geometry, face: wp.vec4i, share: wp.vec3) -> wp.vec2:
    return share[0] * geometry.uvs[face[0]] + share[1] * geometry.uvs[face[1]] + share[2] * geometry.uvs[face[2]]


@wp.func
def texel(geometry: Geometry, level: wp.vec3i, x: int, y: int) -> wp.vec3:
    color = geometry.texels[level[0] + (y % level[2]) * level[1] + x % level[1]]
    return wp.vec3(float(color[0]), float(color[1]), float(color[2]))


@wp.func
def bilinear(geometry: Geometry, level: wp.vec3i, uv: wp.vec2) -> wp.vec3:
    u = (uv[0] - wp.floor(uv[0]) + 1.0) * float(level[1]) - 0.5
    v = (uv[1] - wp.floor(uv[1]) + 1.0) * float(level[2]) - 0.5
    x, y = int(u), int(v)
    below = wp.lerp(texel(geometry, level, x, y), texel(geometry, level, x + 1, y), u - float(x))
    above = wp.lerp(texel(geometry, level, x, y + 1), texel(geometry, level, x + 1, y + 1), u - float(x))
    return wp.lerp(below, above, v - float(y))


@wp.func
def sample_texture(geometry: Geometry, face: wp.vec4i, a: wp.vec3, b: wp.vec3, c: wp.vec3, x: float, y: float) -> wp.vec3:
    """Trilinear, from the mipmap levels whose texels cover as much of the surface as the sample does."""
    texture = geometry.part_texture[face[3]]
    uv = texture_coordinates(geometry, face, barycentric(a, b, c, x, y))
    across = texture_coordinates(geometry, face, barycentric(a, b, c, x + 1.0, y)) - uv
    down = texture_coordinates(geometry, face, barycentric(a, b, c, x, y + 1.0)) - uv
    finest = geometry.levels[texture[0]]
    area = wp.abs(across[0] * down[1] - across[1] * down[0]) * float(finest[1] * finest[2])
    detail = smallest(0.5 * wp.log2(largest(area, 1.0, 1.0)), float(texture[1] - 1), 30.0)
    level = texture[0] + int(detail)
    coarser = wp.min(level + 1, texture[0] + texture[1] - 1)
    sharp, blurred = bilinear(geometry, geometry.levels[level], uv), bilinear(geometry, geometry.levels[coarser], uv)
    return wp.lerp(sharp, blurred, detail - wp.floor(detail))


@wp.func
def shade(
    geometry: Geometry, lens: Lens, poses: wp.array3d[float], env: int,
    points: wp.array2d[wp.vec3], slot: int, index: int, x: int, y: int,
) -> wp.vec3:  # fmt: skip
    """The sRGB colour of triangle `index` at a sample: ambient light, two distant lights, a soft fill and a sheen."""
    face = geometry.faces[index]
    a, b, c = points[slot, face[0]], points[slot, face[1]], points[slot, face[2]]
    share = barycentric(a, b, c, float(x) + 0.5, float(y) + 0.5)
    local = share[0] * geometry.normals[face[0]] + share[1] * geometry.normals[face[1]]
    local += share[2] * geometry.normals[face[2]]
    normal = wp.quat_rotate(body_rotation(poses, env, geometry.part_body[face[3]]), local)
    normal *= 1.0 / wp.sqrt(wp.dot(normal, normal) + 1e-12)
    direct = largest(normal[2], 0.0, 0.0) + largest(wp.dot(normal, LIGHT), 0.0, 0.0)
    facing = largest(-wp.dot(normal, lens.forward), 0.0, 0.0)
    brightness = wp.sqrt(0.2 + 0.36 * direct + 0.34 * facing)  # The root stands in for the display's gamma.
    if geometry.part_texture[face[3]][1] > 0:
        return brightness * sample_texture(geometry, face, a, b, c, float(x) + 0.5, float(y) + 0.5)
    sheen = facing * facing
    sheen *= sheen
    return brightness * geometry.part_color[face[3]] + wp.vec3(14.0 * sheen * sheen)


@wp.func
def resolve_pixel(
    geometry: Geometry, lens: Lens, poses: wp.array3d[float], env: int,
    points: wp.array2d[wp.vec3], keys: wp.array3d[wp.int64], slot: int,
    backdrop: wp.array2d[vec3ub], images: Images, column: int, row: int,
):  # fmt: skip
    """Write the pixel from its samples, and empty them. Empty samples show the backdrop."""
    key = keys[slot, row * lens.samples, column * lens.samples]
    if key != wp.int64(0):
        if images.depth.shape[0] > 0:
            inverse_depth = wp.cast(wp.int32(key >> wp.int64(32)), wp.float32)
            images.depth[env, row, column] = wp.int16(wp.min(1000.0 / inverse_depth, 32767.0))
        if images.segmentation.shape[0] > 0:
            images.segmentation[env, row, column] = wp.int16(geometry.part_body[geometry.faces[key_face(key)][3]])
    total, color, shaded = wp.vec3(), wp.vec3(), int(-1)
    for y in range(row * lens.samples, (row + 1) * lens.samples):
        for x in range(column * lens.samples, (column + 1) * lens.samples):
            key = keys[slot, y, x]
            keys[slot, y, x] = wp.int64(0)
            if key == wp.int64(0):
                behind = backdrop[y, x]
                total += wp.vec3(float(behind[0]), float(behind[1]), float(behind[2]))
            elif images.rgb.shape[0] > 0:
                if key_face(key) != shaded:
                    shaded = key_face(key)
                    color = shade(geometry, lens, poses, env, points, slot, shaded, x, y)
                total += color
    if images.rgb.shape[0] > 0:
        mean = total * (1.0 / float(lens.samples * lens.samples))
        images.rgb[env, row, column] = vec3ub(to_byte(mean[0]), to_byte(mean[1]), to_byte(mean[2]))


@wp.func
def to_byte(value: float) -> wp.uint8:
    return wp.uint8(smallest(value + 0.5, 255.0, 255.0))


@wp.kernel
def draw_envs(
    geometry: Geometry,
    lens: Lens,
    poses: wp.array3d[float],
    envs: wp.array[int],
    backdrop: wp.array2d[vec3ub],
    backdrop_keys: wp.array2d[wp.int64],
    keep_keys: bool,
    slot: int,
    points: wp.array2d[wp.vec3],
    visible: wp.array2d[int],
    keys: wp.array3d[wp.int64],
    covered: wp.array2d[int],
    images: Images,
):
    """Draw whole envs one after another, over images that already show the backdrop. Row `slot` is its scratch.

    The backdrop itself is drawn with `keep_keys`, which records what it hides.
    """
    env = envs[wp.tid()]
    for part in range(geometry.part_body.shape[0]):
        matrix, offset = body_projection(lens, poses, env, geometry.part_body[part])
        for vertex in range(geometry.part_start[part], geometry.part_start[part + 1]):
            points[slot, vertex] = project(matrix, offset, geometry.vertices[vertex])

    # Most triangles face away or fall between samples. Listing the others first avoids an unpredictable branch.
    num_visible = int(0)
    for index in range(geometry.faces.shape[0]):
        face = geometry.faces[index]
        box = sample_bounds(lens, points[slot, face[0]], points[slot, face[1]], points[slot, face[2]])
        visible[slot, num_visible] = index
        num_visible += int(box[0] < box[2]) * int(box[1] < box[3])

    num_covered = int(0)
    for entry in range(num_visible):
        index = visible[slot, entry]
        face = geometry.faces[index]
        a, b, c = points[slot, face[0]], points[slot, face[1]], points[slot, face[2]]
        box, side = sample_bounds(lens, a, b, c), sides(a, b, c)
        for y in range(box[1], box[3]):
            x0, x1 = box[0], box[2]
            if x1 - x0 > 8:
                x0, x1 = row_span(a, b, c, side, x0, x1, y)
            for x in range(x0, x1):
                key = sample_key(lens, a, b, c, side, index, x, y)
                held = keys[slot, y, x]
                if key > held and key > backdrop_keys[y, x]:
                    keys[slot, y, x] = key
                    covered[slot, num_covered] = (y << 16) | x
                    num_covered += int(held == wp.int64(0))

    for entry in range(num_covered):
        x, y = covered[slot, entry] & 0xFFFF, covered[slot, entry] >> 16
        if keep_keys:
            backdrop_keys[y, x] = keys[slot, y, x]
        if keys[slot, y, x] != wp.int64(0):
            resolve_pixel(
                geometry, lens, poses, env, points, keys, slot, backdrop, images, x // lens.samples, y // lens.samples
            )
