# mypy: ignore-errors
# Warp compiles these functions to CUDA and reads their annotations at run time; they are not Python types.
"""`keypoints.weighted_sums` for a GPU, where torch would write every pixel's scores to memory.

It has run on Warp's CPU device, and never on a GPU.
"""

import warp as wp

wp.set_module_options({"enable_backward": False})

PLACES = 4
"""1, x, y and depth."""
VALUES = 5
"""1, and what the filters read of red, green, blue and depth."""

Values = wp.types.vector(VALUES, float)
Totals = wp.types.matrix((PLACES, VALUES), float)


@wp.func
def contrast_at(image: wp.array3d[wp.uint8], y: int, x: int, channel: int, reach: int) -> float:
    beside = int(image[y, x - reach, channel]) + int(image[y, x + reach, channel])
    above_and_below = int(image[y - reach, x, channel]) + int(image[y + reach, x, channel])
    return float(4 * int(image[y, x, channel]) - beside - above_and_below)


@wp.func
def colour_at(image: wp.array3d[wp.uint8], y: int, x: int, first: int) -> wp.vec3:
    """As `keypoints.colour_of`."""
    rgb = wp.vec3(float(image[y, x, first]), float(image[y, x, first + 1]), float(image[y, x, first + 2]))
    mean = (rgb[0] + rgb[1] + rgb[2]) / 3.0
    return 640.0 * (rgb - wp.vec3(mean)) / (mean + 80.0) + wp.vec3(1.5 * (mean - 128.0))


@wp.kernel
def column_sums(
    images: wp.array4d[wp.uint8],
    filters: wp.array3d[float],
    reach: int,
    faintest: float,
    by_colour: bool,
    largest_score: float,
    sums: wp.array4d[float],
):
    """Write `sums` [n, cameras, columns, PLACES * VALUES * filters], for all but the `reach` columns at each edge.

    A thread adds up one column for one filter. No two write to the same place, so the order in which they run changes
    nothing. Neighbouring threads read the same pixel or the next one, and write side by side.
    """
    image_index, camera, column, filter_index = wp.tid()
    image = images[image_index]
    height, width = image.shape[0], image.shape[1]
    cameras, filter_count = filters.shape[0], filters.shape[2]
    depth_channel = 3 * cameras + camera
    has_depth = depth_channel < image.shape[2]
    x = reach + column

    coefficients = wp.vec4()
    for channel in range(4):
        coefficients[channel] = filters[camera, channel, filter_index]

    totals = Totals()
    for y in range(reach, height - reach):
        red = contrast_at(image, y, x, 3 * camera, reach)
        green = contrast_at(image, y, x, 3 * camera + 1, reach)
        blue = contrast_at(image, y, x, 3 * camera + 2, reach)
        depth, depth_contrast = 0.0, 0.0
        if has_depth:
            depth = float(image[y, x, depth_channel]) / 255.0
            depth_contrast = contrast_at(image, y, x, depth_channel, reach)
        if wp.abs(red) + wp.abs(green) + wp.abs(blue) + wp.abs(depth_contrast) >= faintest:
            if by_colour:
                colour = colour_at(image, y, x, 3 * camera)
                red, green, blue = colour[0], colour[1], colour[2]
            score = wp.dot(coefficients, wp.vec4(red, green, blue, depth_contrast))
            weight = wp.exp(wp.clamp(score, -largest_score, largest_score))
            places = wp.vec4(1.0, float(2 * x + 1) / float(width) - 1.0, float(2 * y + 1) / float(height) - 1.0, depth)
            totals += wp.outer(weight * places, Values(1.0, red, green, blue, depth_contrast))

    for place in range(PLACES):
        for value in range(VALUES):
            entry = (place * VALUES + value) * filter_count + filter_index
            sums[image_index, camera, column, entry] = totals[place, value]
