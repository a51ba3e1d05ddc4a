# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""Lights one sample of a surface that has normal and roughness maps, such as the table's top.

SAPIEN reads the table's material as a metal, so all of its light beyond the ambient is a highlight in its own colour.
The highlight is the GGX microfacet model, less its Fresnel term, which shows only at grazing angles.
"""

import warp as wp

from manibench.envs.rendering.kernels.stages import Geometry, Lighting, brightness_of, greater


@wp.func
def relief_frame(geometry: Geometry, face: wp.vec4i, matrix: wp.mat33, lighting: Lighting):
    """Two matrices in the frame of the face's maps. `matrix` and `lighting` are those of `part_view`.

    The first takes a sample (x, y, 1) to the direction of the camera. The second's rows are the two lights'
    directions, and then (ambient, strength, 0).
    """
    origin, origin_uv = geometry.vertices[face[0]], geometry.uvs[face[0]]
    first, second = geometry.vertices[face[1]] - origin, geometry.vertices[face[2]] - origin
    first_uv, second_uv = geometry.uvs[face[1]] - origin_uv, geometry.uvs[face[2]] - origin_uv
    handedness = wp.sign(first_uv[0] * second_uv[1] - first_uv[1] * second_uv[0])
    along_u = wp.normalize(first * second_uv[1] - second * first_uv[1]) * handedness
    along_v = wp.normalize(second * first_uv[0] - first * second_uv[0]) * handedness
    axes = wp.matrix_from_rows(along_u, -along_v, wp.normalize(wp.cross(first, second)))
    to_centre = wp.mat33(1.0, 0.0, 0.5, 0.0, 1.0, 0.5, 0.0, 0.0, 1.0)
    levels = wp.vec3(lighting.ambient, lighting.strength, 0.0)
    rays = -axes * wp.inverse(matrix) * to_centre
    return rays, wp.matrix_from_rows(axes * lighting.top, axes * lighting.slanting, levels)


@wp.func
def relief_brightness(rays: wp.mat33, lamps: wp.mat33, texel: wp.vec3, x: int, y: int) -> float:
    """`texel` is the normal's x and y, and the roughness, each from 0 to 255."""
    tilt_x, tilt_y, roughness = texel[0] / 127.5 - 1.0, texel[1] / 127.5 - 1.0, texel[2] / 255.0
    normal = wp.vec3(tilt_x, tilt_y, wp.sqrt(greater(1.0 - tilt_x * tilt_x - tilt_y * tilt_y, 0.0)))
    view = wp.normalize(rays * wp.vec3(float(x), float(y), 1.0))
    spread, masking = roughness * roughness * roughness * roughness, (roughness + 1.0) * (roughness + 1.0) / 8.0
    seen = greater(wp.dot(normal, view), 0.0)
    total = 0.0
    for i in range(2):
        lit = greater(wp.dot(normal, lamps[i]), 0.0)
        halfway = 2.0 + 2.0 * wp.dot(view, lamps[i])  # The squared length of their sum.
        peak = (lit + seen) * (lit + seen) * (spread - 1.0) + halfway
        total += lit * halfway * halfway / greater(peak * peak * (lit * (1.0 - masking) + masking), 1e-9)
    highlight = total * spread / (4.0 * wp.pi * (seen * (1.0 - masking) + masking))
    return brightness_of(lamps[2, 0] + lamps[2, 1] * highlight)
