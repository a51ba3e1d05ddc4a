# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""The CPU's launch shape: whole envs in turn. Warp has no SIMD, so the two hot loops are C++, which it compiles."""

from importlib import resources

import warp as wp

from manibench.envs.rendering.kernels import patterns, stages, textures
from manibench.envs.rendering.kernels.samples import Backdrop, Images, Scratch, prepare_relief
from manibench.envs.rendering.kernels.stages import Frame, Geometry, Lens, Lighting

wp.set_module_options({"enable_backward": False})


def _native(name: str, on_a_gpu: str) -> str:
    """Nothing launches these on a GPU, but `wp.force_load` compiles every module for every device."""
    shared, body = (resources.files(__package__).joinpath(file).read_text() for file in ("lanes.h", name))
    return f"#ifdef __CUDACC__\n{on_a_gpu}\n#else\n{shared}\n{body}\n#endif\n"


@wp.func_native(_native("cover.h", "return 0;"))
def cover_part(
    geometry: Geometry,
    lens: Lens,
    scratch: Scratch,
    part: int,
    matrix: wp.mat33,
    offset: wp.vec3,
    lighting: Lighting,
) -> int:
    """Give the part's triangles the samples in which they are nearest. Returns how many it listed in `textured`."""


@wp.func_native(_native("resolve.h", "return;"))
def resolve_drawn(
    geometry: Geometry,
    lens: Lens,
    frame: Frame,
    scratch: Scratch,
    backdrop: Backdrop,
    images: Images,
    env: int,
    antialias: bool,
    waves: wp.mat33,
):
    """Write the pixels in which something is in front of the backdrop, and clear the keys.

    `waves` are the env's `patterns.wave_planes`, if it has a pattern.
    """


@wp.kernel
def draw_envs(
    geometry: Geometry,
    lens: Lens,
    backdrop: Backdrop,
    frame: Frame,
    envs: wp.array[int],
    antialias: bool,
    kept_keys: wp.array[wp.int64],
    scratch: Scratch,
    images: Images,
):
    """Draw over contiguous images that already show the backdrop. Keys go to `kept_keys`, if given."""
    env, drawn = envs[wp.tid()], scratch.drawn
    drawn[0] = lens.width
    drawn[1] = lens.height
    drawn[2] = 0
    drawn[3] = 0
    for part in range(geometry.part_body.shape[0]):
        matrix, offset, lighting = stages.part_view(geometry, lens, frame, env, part)
        if stages.in_sight(lens, matrix, offset, geometry.part_sphere[part]):
            for entry in range(cover_part(geometry, lens, scratch, part, matrix, offset, lighting)):
                index = scratch.textured[entry]
                planes = textures.texture_planes(geometry, geometry.faces[index], scratch.texturing[index])
                scratch.texturing[index] = planes
                if geometry.part_relief[part] >= 0:
                    prepare_relief(geometry, geometry.faces[index], matrix, lighting, scratch, index)

    for sample in range(kept_keys.shape[0]):
        kept_keys[sample] = scratch.keys[sample]
    waves = wp.mat33()
    if frame.patterns.shape[0] > 0:
        waves = patterns.wave_planes(lens, frame, env)
    resolve_drawn(geometry, lens, frame, scratch, backdrop, images, env, antialias, waves)
