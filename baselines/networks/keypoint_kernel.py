# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""`keypoints.weighted_sums` for a CPU. It visits each pixel once and skips the plain ones, which torch cannot do."""

from importlib import resources

import warp as wp

wp.set_module_options({"enable_backward": False})

_BODY = resources.files(__package__).joinpath("keypoint_sums.h").read_text()


# Nothing launches this on a GPU, but `wp.force_load` compiles every module for every device.
@wp.func_native(f"#ifndef __CUDACC__\n{_BODY}\n#endif\n")
def add_up(
    images: wp.array4d[wp.uint8],
    filters: wp.array3d[float],
    reach: int,
    faintest: int,
    by_colour: bool,
    largest_score: float,
    sums: wp.array[float],
    row: int,
    camera: int,
):
    """Write the sums of one image from one camera. All arrays are contiguous."""


@wp.kernel
def weighted_sums(
    images: wp.array4d[wp.uint8],
    filters: wp.array3d[float],
    reach: int,
    faintest: int,
    by_colour: bool,
    largest_score: float,
    sums: wp.array[float],
):
    row, camera = wp.tid()
    add_up(images, filters, reach, faintest, by_colour, largest_score, sums, row, camera)
