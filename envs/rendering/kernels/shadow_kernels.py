# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""Looks each pixel up in a shadow map, on either device."""

import warp as wp

from manibench.envs.rendering.kernels import stages
from manibench.envs.rendering.kernels.samples import Images
from manibench.envs.rendering.kernels.stages import Frame, Lens, natural

wp.set_module_options({"enable_backward": False})


@wp.func_native("""
const short* const corner = depths.data + first;
short nearest[4] = {};
for (int row = 0; row < 4; row++) {
    for (int column = 0; column < 4; column++) {
        const short held = corner[row * width + column];
        nearest[column] = held < nearest[column] ? held : nearest[column];
    }
}
if (!((nearest[0] < depth) | (nearest[1] < depth) | (nearest[2] < depth) | (nearest[3] < depth))) {
    return 0.0f;
}
const float across[4] = {1.0f - right, 1.0f, 1.0f, right}, along[4] = {1.0f - down, 1.0f, 1.0f, down};
float totals[4] = {};
for (int row = 0; row < 4; row++) {
    for (int column = 0; column < 4; column++) {
        totals[column] += corner[row * width + column] < depth ? along[row] : 0.0f;
    }
}
return (totals[0] * across[0] + totals[1] * across[1] + totals[2] * across[2] + totals[3] * across[3]) / 9.0f;
""")
def share_in_front(depths: wp.array[wp.int16], first: int, width: int, right: float, down: float, depth: int) -> float:
    """The share of a square of 3 x 3 texels that is nearer than `depth`. Warp's own indexing is too slow for it.

    The square's corner is `right` and `down` of that of texel `first`, by less than a texel.
    """


@wp.kernel
def darken(
    lens: Lens,
    frame: Frame,
    light: Lens,
    light_frame: Frame,
    changed: wp.array[bool],
    maps: wp.array[wp.int16],
    shaded: Images,
    images: Images,
    first_row: int,
    span: int,
):
    """Blend the colours of `images` towards the `shaded` ones. A thread takes `span` pixels of a row."""
    env, row, piece = wp.tid()
    if changed.shape[0] > 0 and not changed[env]:
        return
    projection, eye = stages.camera_view(lens, frame, env)
    to_map, source = stages.camera_view(light, light_frame, env)
    rays, start = 0.001 * to_map * wp.inverse(projection), to_map * (eye - source)
    y, samples = natural(first_row + row), float(lens.width // images.depth.shape[2])
    first_ray, step = rays * wp.vec3(0.5, samples * float(y) + 0.5, 1.0), rays * wp.vec3(samples, 0.0, 0.0)
    for column in range(piece * span, (piece + 1) * span):
        x = natural(column)
        millimetres = int(images.depth[natural(env), y, x])
        if millimetres > 0 and millimetres < 32767:
            point = start + (float(millimetres) + 0.5) * (first_ray + float(x) * step)  # Depths are rounded down.
            scale = 1.0 / point[2]
            u, v = point[0] * scale - 1.5, point[1] * scale - 1.5
            if u >= 0.0 and v >= 0.0 and u < float(light.width - 3) and v < float(light.height - 3):
                first = (env * light.height + int(v)) * light.width + int(u)
                depth = int(stages.lesser(1000.0 * point[2] - light.depth_origin, 0.0))
                share = share_in_front(maps, first, light.width, u - float(int(u)), v - float(int(v)), depth)
                if share > 0.0:
                    lit, unlit = stages.from_bytes(images.rgb[env, y, x]), stages.from_bytes(shaded.rgb[env, y, x])
                    images.rgb[env, y, x] = stages.to_bytes(wp.lerp(lit, unlit, share))
