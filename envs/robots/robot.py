"""What describes a robot."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from manibench.envs.robots.controllers import JointControl
from manibench.envs.scene import Articulation, Pose


@dataclass(frozen=True)
class Robot:
    articulation: Articulation
    tcp_link: str
    """The link at the tool centre point."""
    control_modes: Mapping[str, tuple[JointControl, ...]]
    """For each mode, the parts of the action in order. The first mode is the default."""

    def placed(self, pose: Pose) -> "Robot":
        return replace(self, articulation=replace(self.articulation, pose=pose))
