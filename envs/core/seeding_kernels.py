# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The draws of `seeding.EpisodeRandom` as one kernel, with the same bits."""

import warp as wp

wp.set_module_options({"enable_backward": False})

GOLDEN_GAMMA = wp.constant(wp.uint64(0x9E3779B97F4A7C15))
FIRST_FACTOR = wp.constant(wp.uint64(0xBF58476D1CE4E5B9))
SECOND_FACTOR = wp.constant(wp.uint64(0x94D049BB133111EB))
SPACING = wp.constant(wp.float64(2.0**-52))


@wp.func
def mix(value: wp.uint64) -> wp.uint64:
    x = value + GOLDEN_GAMMA
    x = (x ^ (x >> wp.uint64(30))) * FIRST_FACTOR
    x = (x ^ (x >> wp.uint64(27))) * SECOND_FACTOR
    return x ^ (x >> wp.uint64(31))


@wp.kernel
def draw_units(seeds: wp.array[wp.int64], episodes: wp.array[wp.int64], first: wp.int64, units: wp.array2d[wp.float64]):
    env, column = wp.tid()
    key = mix(mix(wp.uint64(seeds[env])) + wp.uint64(episodes[env]))
    bits = mix(key + (wp.uint64(first) + wp.uint64(column)) * GOLDEN_GAMMA)
    units[env, column] = (wp.float64(bits >> wp.uint64(12)) + wp.float64(0.5)) * SPACING
