"""A script is a list of stages. Each env is at its own stage, and moves on when that one is done."""

from dataclasses import dataclass

import torch
from torch import Tensor

OPEN, CLOSED = 1.0, 0.0


@dataclass(frozen=True)
class Move:
    """Bring a robot's tool to a pose, in a straight line."""

    pose: Tensor
    """[num_envs, 7], in the world frame."""
    grip: float | Tensor = OPEN
    """How far open the gripper is, for all envs or [num_envs]. `CLOSED` squeezes."""
    within: float = 0.005
    """The move is done this near the pose, in metres. A radian counts as 0.1 m."""
    until: Tensor | None = None
    """bool [num_envs]. If given, it says when the move is done."""
    wait: int = 0
    """The fewest steps that the move takes."""
    patience: int = 80
    """The most steps."""
    speed: float | Tensor = 1.0
    """Metres a second, at most, for all envs or [num_envs]."""
    then: int | None = None
    """The stage that follows, if not the next."""


Stage = Move | tuple[Move, ...]
"""With several robots, a move for each. The stage is done when they all are."""


class Progress:
    """Where each env is in a script."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.stage = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.steps = torch.zeros_like(self.stage)
        """Since the stage began."""
        self._held: dict[str, Tensor] = {}

    def held(self, name: str, value: Tensor, since: int = 0) -> Tensor:
        """`value` [num_envs, ...], as it was when each env began stage number `since`."""
        self._held[name] = torch.where(self._not_past(since, value), value, self._held.get(name, value))
        return self._held[name]

    def summed(self, name: str, value: Tensor, since: int = 0) -> Tensor:
        """The sum of `value` [num_envs, ...] over the steps since each env began stage number `since`."""
        total = self._held.get(name, torch.zeros_like(value)) + value
        self._held[name] = total.masked_fill(self._not_past(since, value), 0)
        return self._held[name]

    def _not_past(self, stage: int, like: Tensor) -> Tensor:
        """Whether each env has yet to take its first step of that stage, shaped to broadcast with `like`."""
        waiting = (self.stage < stage) | ((self.stage == stage) & (self.steps == 0))
        return waiting.view(-1, *[1] * (like.ndim - 1))
