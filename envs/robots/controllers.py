"""Controllers turn an action into the targets of a robot's drives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from manibench.envs.scene import Joint


@dataclass(frozen=True)
class JointControl:
    """One part of an action, which sets position targets for some joints."""

    joints: tuple[str, ...]
    action_range: tuple[float, float] | None = None
    """Actions are clipped to [-1, 1] and stretched to this range. With None they are positions, used as they are."""
    delta: bool = False
    """The target is relative to where the joint is now."""
    shared: bool = False
    """One number drives all the joints."""


class Controller:
    """All the parts of a control mode, as one affine map: target = scale * clip(action) + offset + delta * qpos."""

    def __init__(self, parts: Sequence[JointControl], joints: Sequence[Joint], device: torch.device) -> None:
        limits = {joint.name: joint.limits or (-math.inf, math.inf) for joint in joints}
        bounds: list[tuple[float, float]] = []
        rows: dict[str, tuple[float, ...]] = {}
        for part in parts:
            low, high = part.action_range or (-1.0, 1.0)
            clip = 1.0 if part.action_range else math.inf
            for index, name in enumerate(part.joints):
                if index == 0 or not part.shared:
                    bounds.append((-1.0, 1.0) if part.action_range else limits[name])
                rows[name] = (len(bounds) - 1, clip, (high - low) / 2, (high + low) / 2, part.delta)
        self.action_space = spaces.Box(*np.array(bounds, np.float32).T, dtype=np.float32)
        table = torch.tensor([rows[joint.name] for joint in joints], dtype=torch.float32, device=device)
        columns, self._clip, self._scale, self._offset, self._delta = table.T.contiguous()
        self._columns = columns.long()

    def targets(self, action: Tensor, qpos: Tensor) -> Tensor:
        """From actions [num_envs, action size] and joint positions [num_envs, dof] to targets [num_envs, dof]."""
        clipped = action[:, self._columns].clamp(-self._clip, self._clip)
        return self._scale * clipped + self._offset + self._delta * qpos
