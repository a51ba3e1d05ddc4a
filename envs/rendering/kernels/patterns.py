# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""Paints a pattern on the table, by where each sample lies in the world.

An env's row of `Frame.patterns` has two triangle waves, each as waves in a metre along x and y and then a phase; two
sRGB colours; how much the second wave crosses the first, from 0 (stripes) to 1 (checks); the sharpness of the edges;
and the share of the table's own colour that the pattern replaces.
"""

import warp as wp

from manibench.envs.rendering.kernels import stages
from manibench.envs.rendering.kernels.stages import Frame, Lens
from manibench.envs.rendering.kernels.textures import fraction


@wp.func
def wave_planes(lens: Lens, frame: Frame, env: int) -> wp.mat33:
    """Wave i's phase is row i times the sample (x, y, 1), times its depth, plus entry i of the last row."""
    row = frame.patterns[env]
    projection, eye = stages.camera_view(lens, frame, env)
    rays = wp.inverse(projection) * wp.mat33(1.0, 0.0, 0.5, 0.0, 1.0, 0.5, 0.0, 0.0, 1.0)
    first, second = wp.vec3(row[0], row[1], 0.0), wp.vec3(row[3], row[4], 0.0)
    at_the_eye = wp.vec3(wp.dot(first, eye) + row[2], wp.dot(second, eye) + row[5], 0.0)
    return wp.matrix_from_rows(first * rays, second * rays, at_the_eye)


@wp.func
def wave(planes: wp.mat33, index: int, sample: wp.vec3, depth: float) -> float:
    """From -1 to 1."""
    return wp.abs(4.0 * fraction(wp.dot(planes[index], sample) * depth + planes[2, index]) - 2.0) - 1.0


@wp.func
def painted(color: wp.vec3, lens: Lens, frame: Frame, env: int, key: wp.int64, x: int, y: int) -> wp.vec3:
    row, planes = frame.patterns[env], wave_planes(lens, frame, env)
    sample, depth = wp.vec3(float(x), float(y), 1.0), 1.0 / stages.key_inverse_depth(key)
    height = wave(planes, 0, sample, depth) * wp.lerp(1.0, wave(planes, 1, sample, depth), row[12])
    mixture = wp.clamp(0.5 + row[13] * height, 0.0, 1.0)
    return wp.lerp(color, wp.lerp(wp.vec3(row[6], row[7], row[8]), wp.vec3(row[9], row[10], row[11]), mixture), row[14])
