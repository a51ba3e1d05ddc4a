"""What the viewer keeps of each step."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Moment:
    """The envs that are shown, at one step. It holds no images: the cameras draw them again from the poses."""

    poses: Tensor
    """`body_poses` [envs, 1 + bodies, 7]."""
    looks: dict[str, Tensor]
    """As `CameraRig.draw` takes them."""
    steps: list[int]
    """Since each env's reset."""
    success: list[bool]
    rewards: dict[str, list[float]]
    """The reward of the step that led here, and then its terms. They mean nothing for an env at step 0."""
