# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The rasterizer's arithmetic for one vertex, one triangle or one sample. `cover.h` has it for eight triangles.

A projected vertex is (x, y, 1 / z, brightness), with x and y in samples. Behind the camera, x and y are divided by
|z|, and coverage is tested in homogeneous coordinates, so triangles that cross the near plane need no clipping.

A sample's key is the bits of its inverse depth above its triangle's index. The largest key wins, which settles ties
in depth the same way in any drawing order. Zero means empty.
"""

import warp as wp

from manibench.envs.rendering import parts

vec3ub = wp.types.vector(3, wp.uint8)

SLANTING_LIGHT = wp.constant(wp.vec3(parts.SLANTING_LIGHT))
TOP_LIGHT = wp.constant(wp.vec3(0.0, 0.0, 1.0))
AMBIENT_LIGHT = wp.constant(parts.AMBIENT_LIGHT)


@wp.struct
class Geometry:
    vertices: wp.array[wp.vec3]
    normals: wp.array[wp.vec3]
    uvs: wp.array[wp.vec2]
    vertex_part: wp.array[int]
    faces: wp.array[wp.vec4i]  # three vertices, then the part
    part_start: wp.array[int]  # the part's first vertex; one more entry marks the end
    part_first_face: wp.array[int]  # likewise
    blocks: wp.array3d[float]  # [blocks, 18, LANES]: a triangle's three vertices, then its three normals, in each lane
    part_first_block: wp.array[int]  # as `part_start`
    part_body: wp.array[int]
    part_box: wp.array[int]  # which of the frame's boxes stretches the part, or -1
    part_sphere: wp.array[wp.vec4]  # the centre and radius of a sphere around it; negative for a solid's inside
    part_color: wp.array[wp.vec3]  # sRGB, 0 to 255
    part_metallic: wp.array[float]
    part_texture: wp.array[wp.vec2i]  # first mipmap level and number of levels
    part_relief: wp.array[int]  # the level that holds its normal and roughness maps, or -1
    levels: wp.array[wp.vec3i]  # first texel, width and height
    texels: wp.array[int]


@wp.struct
class Frame:
    """What differs between envs. All but the poses may be empty. `CameraRig.draw` describes them."""

    poses: wp.array3d[float]
    boxes: wp.array3d[float]
    tints: wp.array2d[wp.vec3]
    lights: wp.array2d[float]
    cameras: wp.array2d[float]
    patterns: wp.array2d[float]


@wp.struct
class Lens:
    projection: wp.mat33  # from a world offset to (x z, y z, z)
    intrinsics: wp.mat33  # the same, from an offset in the camera's frame
    eye: wp.vec3
    width: int  # in samples
    height: int
    inverse_near: float
    inverse_far: float
    inverse_middle: float  # depths are interpolated relative to this, or a distant camera's would be lost in rounding
    depth_origin: float  # the millimetres that are taken off each depth
    smooth_textures: bool
    shaded: bool  # whether the slanting light is off
    relief_dimming: float  # the share of all other light that a part with relief then loses too
    table: int  # its body, or -1


@wp.struct
class Lighting:
    """ManiSkill's ambient light and its two distant ones, as one part gets them."""

    top: wp.vec3  # towards the light, in the part's frame
    slanting: wp.vec3
    ambient: float
    strength: float  # of each distant light
    diffuse: float  # what the part scatters of a distant light that falls straight on it


@wp.func
def natural(index: int) -> int:
    """Tells the compiler that an index is not negative, which spares Warp's test for Python's negative indices."""
    return index & 0x7FFFFFFF


@wp.func
def lesser(a: float, b: float) -> float:
    """One instruction, where `wp.min` also handles NaN."""
    return wp.where(a < b, a, b)


@wp.func
def greater(a: float, b: float) -> float:
    return wp.where(a > b, a, b)


@wp.func
def position_and_rotation(pose: wp.array[float]):
    return wp.vec3(pose[0], pose[1], pose[2]), wp.quat_to_matrix(wp.quat(pose[4], pose[5], pose[6], pose[3]))


@wp.func
def camera_view(lens: Lens, frame: Frame, env: int):
    """The env's own `Lens.projection` and `Lens.eye`."""
    projection = lens.projection
    eye = lens.eye
    if frame.cameras.shape[0] > 0:
        place, turn = position_and_rotation(frame.cameras[env])
        projection = lens.intrinsics * wp.transpose(turn)
        if frame.cameras.shape[1] > 7:
            zoom = frame.cameras[env, 7]
            projection = lens.intrinsics * wp.diag(wp.vec3(1.0, zoom, zoom)) * wp.transpose(turn)
        eye = place
    return projection, eye


@wp.func
def part_view(geometry: Geometry, lens: Lens, frame: Frame, env: int, part: int):
    """The part's projection matrix and offset, and its `Lighting`."""
    projection, eye = camera_view(lens, frame, env)
    slanting, ambient, strength = wp.vec3(SLANTING_LIGHT), float(AMBIENT_LIGHT), float(1.0)
    if frame.lights.shape[0] > 0:
        change = frame.lights[env]
        slanting = wp.normalize(SLANTING_LIGHT + wp.vec3(change[0], change[1], change[2]))
        ambient, strength = ambient * (1.0 + change[3]), 1.0 + change[4]
    if lens.shaded:
        slanting = wp.vec3()
        if geometry.part_relief[part] >= 0:
            ambient, strength = ambient * (1.0 - lens.relief_dimming), strength * (1.0 - lens.relief_dimming)
    position, rotation = position_and_rotation(frame.poses[env, geometry.part_body[part]])
    matrix, offset = projection * rotation, projection * (position - eye)
    if geometry.part_box[part] >= 0:
        box = frame.boxes[env, geometry.part_box[part]]
        offset += matrix * wp.vec3(box[0], box[1], box[2])
        if frame.boxes.shape[2] > 6:
            turned = wp.quat_to_matrix(wp.quat(box[7], box[8], box[9], box[6]))
            matrix, rotation = matrix * turned, rotation * turned
        matrix = matrix * wp.diag(wp.vec3(box[3], box[4], box[5]))
    diffuse = strength * (1.0 - geometry.part_metallic[part]) / wp.pi
    return matrix, offset, Lighting(TOP_LIGHT * rotation, slanting * rotation, ambient, strength, diffuse)


@wp.func
def in_sight(lens: Lens, matrix: wp.mat33, offset: wp.vec3, sphere: wp.vec4) -> bool:
    """Whether the sphere reaches inside all four sides of the view, or with a negative radius, holds the camera."""
    centre, radius = matrix * wp.vec3(sphere[0], sphere[1], sphere[2]) + offset, sphere[3]
    if radius < 0.0:
        return wp.length(wp.inverse(lens.intrinsics) * centre) < 1.0 / lens.inverse_near - radius
    width, height = float(lens.width), float(lens.height)
    return (
        centre[0] >= -radius * wp.length(matrix[0])
        and centre[1] >= -radius * wp.length(matrix[1])
        and centre[0] - width * centre[2] <= radius * wp.length(matrix[0] - width * matrix[2])
        and centre[1] - height * centre[2] <= radius * wp.length(matrix[1] - height * matrix[2])
    )


@wp.func
def brightness_of(light: float) -> float:
    """The display's gamma. It is within 0.5 % of `light ** (1 / 2.2)` from 0.3 to 1.2, and far quicker."""
    return 0.07 + 0.93 * wp.sqrt(light)


@wp.func
def with_more_light(brightness: float, added: float) -> float:
    root = (brightness - 0.07) / 0.93
    return brightness_of(greater(root * root + added, 0.0))


@wp.func
def project(matrix: wp.mat33, offset: wp.vec3, lighting: Lighting, vertex: wp.vec3, normal: wp.vec3):
    point = matrix * vertex + offset
    scale = 1.0 / greater(wp.abs(point[2]), 1e-6)
    lit = greater(wp.dot(lighting.top, normal), 0.0) + greater(wp.dot(lighting.slanting, normal), 0.0)
    brightness = brightness_of(lighting.ambient + lighting.diffuse * lit)
    return wp.vec4(point[0] * scale, point[1] * scale, wp.where(point[2] < 0.0, -scale, scale), brightness)


@wp.func
def first_sample_after(position: float, size: int) -> int:
    return int(wp.ceil(lesser(greater(position - 0.5, 0.0), float(size))))


@wp.func
def sample_bounds(lens: Lens, a: wp.vec4, b: wp.vec4, c: wp.vec4) -> wp.vec4i:
    """The samples that a triangle may cover, as (x0, y0, x1, y1), ends excluded. Empty if it faces away."""
    if lesser(lesser(a[2], b[2]), c[2]) < 0.0:
        return wp.vec4i(0, 0, wp.where(greater(greater(a[2], b[2]), c[2]) < 0.0, 0, lens.width), lens.height)
    area = (b[1] - a[1]) * (c[0] - a[0]) - (b[0] - a[0]) * (c[1] - a[1])
    return wp.vec4i(
        first_sample_after(lesser(lesser(a[0], b[0]), c[0]), lens.width),
        first_sample_after(lesser(lesser(a[1], b[1]), c[1]), lens.height),
        first_sample_after(greater(greater(a[0], b[0]), c[0]), lens.width) * int(area > 0.0),
        first_sample_after(greater(greater(a[1], b[1]), c[1]), lens.height),
    )


@wp.func
def triangle_planes(lens: Lens, a: wp.vec4, b: wp.vec4, c: wp.vec4, x: int, y: int):
    """Each corner's weight, and the inverse depth, at sample (x, y); then their changes for a step in x and in y.

    All four are linear on the screen, and no weight is negative inside the triangle.
    """
    sa, sb, sc = wp.where(a[2] < 0.0, -1.0, 1.0), wp.where(b[2] < 0.0, -1.0, 1.0), wp.where(c[2] < 0.0, -1.0, 1.0)
    u, v = float(x) + 0.5, float(y) + 0.5
    ax, ay, bx, by, cx, cy = a[0] - u * sa, a[1] - v * sa, b[0] - u * sb, b[1] - v * sb, c[0] - u * sc, c[1] - v * sc
    at = wp.vec3(by * cx - bx * cy, cy * ax - cx * ay, ay * bx - ax * by)
    right = wp.vec3(sb * cy - sc * by, sc * ay - sa * cy, sa * by - sb * ay)
    down = wp.vec3(sc * bx - sb * cx, sa * cx - sc * ax, sb * ax - sa * bx)
    depths = wp.vec3(wp.abs(a[2]), wp.abs(b[2]), wp.abs(c[2])) - wp.vec3(lens.inverse_middle)
    depths = depths * (1.0 / wp.dot(at, wp.vec3(sa, sb, sc)))
    return (
        wp.vec4(at[0], at[1], at[2], wp.dot(at, depths) + lens.inverse_middle),
        wp.vec4(right[0], right[1], right[2], wp.dot(right, depths)),
        wp.vec4(down[0], down[1], down[2], wp.dot(down, depths)),
    )


@wp.func
def faces_camera(a: wp.vec4, b: wp.vec4, c: wp.vec4, at: wp.vec4) -> bool:
    """From the weights of `triangle_planes`. It holds for a triangle that crosses the camera's plane too."""
    sa, sb, sc = wp.where(a[2] < 0.0, -1.0, 1.0), wp.where(b[2] < 0.0, -1.0, 1.0), wp.where(c[2] < 0.0, -1.0, 1.0)
    return at[0] * sa + at[1] * sb + at[2] * sc > 0.0


@wp.func
def edge_crossings(at: wp.vec4, right: wp.vec4, down: wp.vec4):
    """Where each edge crosses the first row, as a left bound and as a right bound, and how that moves with the row.

    An edge bounds only one side; its other bound is out of reach. Neighbouring triangles round their shared edge
    differently, so both bounds give way by a thousandth of a sample, which closes the cracks.
    """
    left, beyond, slope = wp.vec3(), wp.vec3(), wp.vec3()
    for i in range(3):
        inverse = -1.0 / wp.where(wp.abs(right[i]) < 1e-9, 1e-9, right[i])
        left[i] = wp.where(inverse < 0.0, at[i] * inverse - 1e-3, -1e30)
        beyond[i] = wp.where(inverse < 0.0, 1e30, at[i] * inverse + 1e-3)
        slope[i] = down[i] * inverse
    return left, beyond, slope


@wp.func
def row_span(left: wp.vec3, beyond: wp.vec3, slope: wp.vec3, row: float, length: float):
    """The samples of a row that are inside the triangle, end excluded, counted from the corner of its bounds."""
    low, high = left + row * slope, beyond + row * slope
    first = lesser(greater(greater(low[0], low[1]), greater(low[2], 0.0)), length)
    last = greater(lesser(lesser(high[0], high[1]), lesser(high[2], length)), 0.0)
    return int(wp.ceil(first)), int(wp.ceil(last))


@wp.func
def sample_key(lens: Lens, inverse_depth: float, face: int) -> wp.int64:
    if inverse_depth >= lens.inverse_far and inverse_depth <= lens.inverse_near:
        return (wp.int64(wp.cast(inverse_depth, wp.int32)) << wp.int64(32)) | wp.int64(face)
    return wp.int64(0)


@wp.func
def key_face(key: wp.int64) -> int:
    return int(key & wp.int64(0x7FFFFFFF))


@wp.func
def key_inverse_depth(key: wp.int64) -> float:
    return wp.cast(wp.int32(key >> wp.int64(32)), wp.float32)


@wp.func
def key_depth(lens: Lens, key: wp.int64) -> wp.int16:
    """In whole millimetres along the camera's axis."""
    return wp.int16(lesser(1000.0 / key_inverse_depth(key) - lens.depth_origin, 32767.0))


@wp.func
def brightness_plane(a: wp.vec4, b: wp.vec4, c: wp.vec4, at: wp.vec4, right: wp.vec4, down: wp.vec4, x: int, y: int):
    """(value at sample (0, 0), change in x, change in y), from the `triangle_planes` at (x, y)."""
    if lesser(lesser(a[2], b[2]), c[2]) < 0.0:
        return wp.vec3((a[3] + b[3] + c[3]) / 3.0, 0.0, 0.0)
    corners = wp.vec4(a[3], b[3], c[3], 0.0) * (1.0 / (at[0] + at[1] + at[2]))
    dx, dy = wp.dot(right, corners), wp.dot(down, corners)
    return wp.vec3(wp.dot(at, corners) - dx * float(x) - dy * float(y), dx, dy)


@wp.func
def brightness_at(plane: wp.vec3, x: int, y: int) -> float:
    return greater(plane[0] + plane[1] * float(x) + plane[2] * float(y), 0.0)


@wp.func
def from_bytes(color: vec3ub) -> wp.vec3:
    return wp.vec3(float(color[0]), float(color[1]), float(color[2]))


@wp.func
def to_bytes(color: wp.vec3) -> vec3ub:
    red, green, blue = lesser(color[0] + 0.5, 255.0), lesser(color[1] + 0.5, 255.0), lesser(color[2] + 0.5, 255.0)
    return vec3ub(wp.uint8(red), wp.uint8(green), wp.uint8(blue))
