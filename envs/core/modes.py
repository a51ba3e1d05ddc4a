"""The observation, reward and render modes."""

from dataclasses import dataclass

from manibench.envs.utils.errors import UsageError, check_choice

DRAWN_KINDS = ("rgb", "depth", "segmentation")
IMAGE_KINDS = (*DRAWN_KINDS, "position", "albedo")
REWARD_MODES = ("normalized_dense", "dense", "sparse", "none")
RENDER_MODES = ("rgb_array", "sensors", "all")
"""Those that give images. `make` also takes "human"."""

_WHOLE_MODES = {"none": (), "rgbd": ("rgb", "depth"), "sensor_data": DRAWN_KINDS, "pointcloud": DRAWN_KINDS}


@dataclass(frozen=True)
class ObsMode:
    images: tuple[str, ...]
    """The kinds of image that each sensor draws."""
    state: bool
    """Whether the task's ground truth is included."""
    flat: bool
    """Whether everything but the images is one vector."""

    @staticmethod
    def parse(name: str) -> "ObsMode":
        """From one of `_WHOLE_MODES`, or any of `state`, `state_dict` and the image kinds joined by `+`."""
        parts = _WHOLE_MODES.get(name) if isinstance(name, str) else None
        if parts is None:
            parts = tuple(str(name).split("+"))
            if "normal" in parts:
                raise UsageError(
                    "The MuJoCo backends have no obs_mode 'normal', as they keep no normal for each pixel. Use "
                    "'position', or sim_backend 'physx_cpu' with sensor_configs shader_pack 'default'."
                )
            for part in parts:
                check_choice(
                    "obs_mode", part, ("state", "state_dict", *IMAGE_KINDS, *(_WHOLE_MODES if len(parts) == 1 else ()))
                )
        images = tuple(kind for kind in IMAGE_KINDS if kind in parts)
        return ObsMode(images, state="state" in parts or "state_dict" in parts, flat="state" in parts)
