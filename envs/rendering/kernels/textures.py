# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""Looks up a texture for one sample. A wrist camera does so for nearly every pixel, so it is kept to integers.

A texel is red | green << 8 | blue << 16, and its top byte is ignored. Spread over 64 bits, its three channels are
blended in one multiplication.
"""

import warp as wp

from manibench.envs.rendering.kernels.stages import Geometry, greater, lesser, natural


@wp.func
def texture_planes(geometry: Geometry, face: wp.vec4i, planes: wp.mat33) -> wp.mat33:
    """The map from a sample (x, y, 1) to (u w, v w, w). The rows of `planes` give each corner's share of w."""
    a, b, c = geometry.uvs[face[0]], geometry.uvs[face[1]], geometry.uvs[face[2]]
    corners = wp.mat33(a[0], b[0], c[0], a[1], b[1], c[1], 1.0, 1.0, 1.0) * planes
    # Scaled so that a sample covers 1 / |w|^3 texels of the finest level.
    finest = geometry.levels[geometry.part_texture[face[3]][0]]
    return corners / wp.cbrt(greater(wp.abs(wp.determinant(corners)) * float(finest[1] * finest[2]), 1e-30))


@wp.func
def texel(geometry: Geometry, index: int) -> wp.int64:
    packed = wp.int64(geometry.texels[natural(index)])
    return (packed & wp.int64(0xFF00FF)) | ((packed & wp.int64(0xFF00)) << wp.int64(24))


@wp.func
def blend(first: wp.int64, second: wp.int64, share: int) -> wp.int64:
    """`share` of the second is in 256ths."""
    total = first * wp.int64(256 - share) + second * wp.int64(share) + wp.int64(0x8000800080)
    return (total >> wp.int64(8)) & wp.int64(0xFF00FF00FF)


@wp.func
def bilinear(geometry: Geometry, level: wp.vec3i, u: float, v: float) -> wp.int64:
    """`u` and `v` are from 0 to 1, and the texture repeats."""
    width, height = level[1], level[2]
    x, y = int(u * float(width << 8)) + 128, int(v * float(height << 8)) + 128
    right, top = x >> 8, y >> 8
    left, bottom = wp.where(right == 0, width, right) - 1, wp.where(top == 0, height, top) - 1
    right, top = wp.where(right == width, 0, right), wp.where(top == height, 0, top)
    lower, upper = level[0] + bottom * width, level[0] + top * width
    below = blend(texel(geometry, lower + left), texel(geometry, lower + right), x & 255)
    above = blend(texel(geometry, upper + left), texel(geometry, upper + right), x & 255)
    return blend(below, above, y & 255)


@wp.func
def fraction(value: float) -> float:
    """Between 0 and 1, even for NaN."""
    return lesser(greater(value - wp.floor(value), 0.0), 1.0)


@wp.func
def unpacked(color: wp.int64) -> wp.vec3:
    return wp.vec3(float(int(color) & 255), float(int(color >> wp.int64(32))), float((int(color) >> 16) & 255))


@wp.func
def locate(planes: wp.mat33, x: int, y: int):
    """A sample's u and v, from 0 to 1, and the 1 / w of `texture_planes`."""
    point = planes * wp.vec3(float(x), float(y), 1.0)
    scale = 1.0 / point[2]
    return fraction(point[0] * scale), fraction(point[1] * scale), scale


@wp.func
def sample_level(geometry: Geometry, index: int, planes: wp.mat33, x: int, y: int, smooth: bool) -> wp.vec3:
    """From one level; unless `smooth`, from its nearest texel."""
    level = geometry.levels[index]
    u, v, _scale = locate(planes, x, y)
    if smooth:
        return unpacked(bilinear(geometry, level, u, v))
    column, row = wp.min(int(u * float(level[1])), level[1] - 1), wp.min(int(v * float(level[2])), level[2] - 1)
    return unpacked(texel(geometry, level[0] + row * level[1] + column))


@wp.func
def sample_texture(geometry: Geometry, texture: wp.vec2i, planes: wp.mat33, x: int, y: int, smooth: bool) -> wp.vec3:
    """From the mipmap level whose texels are the sample's size; if `smooth`, from the two nearest levels."""
    u, v, scale = locate(planes, x, y)
    # A float's bits are its logarithm, near enough. The level is in 256ths.
    logarithm = (wp.cast(wp.abs(scale), wp.int32) >> 15) - (127 << 8) + 11
    detail = wp.clamp((3 * logarithm) >> 1, 0, (texture[1] - 1) << 8)
    level = natural(texture[0] + ((detail + wp.where(smooth, 0, 128)) >> 8))
    color = bilinear(geometry, geometry.levels[level], u, v)
    if smooth and (detail & 255) > 0:
        color = blend(color, bilinear(geometry, geometry.levels[level + 1], u, v), detail & 255)
    return unpacked(color)
