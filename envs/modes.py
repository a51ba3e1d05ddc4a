"""The observation, reward and render modes."""

from dataclasses import dataclass

from manibench.envs.errors import check_choice

IMAGE_KINDS = ("rgb", "depth", "segmentation")
REWARD_MODES = ("normalized_dense", "dense", "sparse", "none")
RENDER_MODES = ("rgb_array", "sensors", "all")


@dataclass(frozen=True)
class ObsMode:
    images: tuple[str, ...]
    """The kinds of image that each sensor gives."""
    state: bool
    """Whether the task's ground truth is included."""
    flat: bool
    """Whether everything but the images is one vector."""

    @staticmethod
    def parse(name: str) -> "ObsMode":
        """From `none`, `rgbd`, or any of `state`, `state_dict` and the image kinds joined by `+`."""
        parts = {"none": [], "rgbd": ["rgb", "depth"]}.get(name) if isinstance(name, str) else None
        if parts is None:
            parts = str(name).split("+")
            for part in parts:
                alone = ("rgbd", "none") if len(parts) == 1 else ()
                check_choice("obs_mode", part, ("state", "state_dict", *IMAGE_KINDS, *alone))
        images = tuple(kind for kind in IMAGE_KINDS if kind in parts)
        return ObsMode(images, state="state" in parts or "state_dict" in parts, flat="state" in parts)
