"""Keeps the Euler angles of absolute end-effector actions from jumping between equivalent values."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from manibench.envs.world.controllers import Controller

_TURN = 2 * math.pi
_CENTRE = math.pi / 4
"""An episode's first angles lie within half a turn of this, so that no multiple of a right angle is near the cut."""


class ContinuousAngles:
    """Given a batch's actions step by step, it returns those with the same effect that are nearest to the last ones.

    An end effector that points down has a first angle of pi, which is also -pi. A network cannot learn from both.
    """

    def __init__(self, controllers: Iterable[Controller]) -> None:
        self._columns: list[int] = []
        offset = 0
        for controller in controllers:
            self._columns += [offset + column for column in controller.euler_columns]
            offset += controller.size
        self._last: Tensor | None = None

    def __call__(self, action: Tensor, is_first: Tensor | bool) -> Tensor:
        """`action` is [num_envs, size], and `is_first`, bool [num_envs], marks the envs whose episodes begin."""
        if not self._columns:
            return action
        action, last = action.clone(), action if self._last is None else self._last
        starts = torch.as_tensor(is_first, device=action.device).reshape(-1, 1) | (self._last is None)
        for column in self._columns:
            angles, before = action[:, column : column + 3], last[:, column : column + 3]
            angles.copy_(torch.where(starts, _unwrapped(angles, _CENTRE), _nearest(angles, before)))
        self._last = action.clone()
        return action


def _nearest(angles: Tensor, before: Tensor) -> Tensor:
    """Of the "XYZ" angles [n, 3] of the same rotation, within the action's bounds of one turn either way."""
    x, y, z = angles.unbind(1)
    mirrored = torch.stack([x + math.pi, math.pi - y, z + math.pi], dim=1)
    first, second = _unwrapped(angles, before), _unwrapped(mirrored, before)
    is_nearer = (second - before).abs().sum(1, keepdim=True) < (first - before).abs().sum(1, keepdim=True)
    return torch.where(is_nearer, second, first).fmod(_TURN)


def _unwrapped(angles: Tensor, centre: Tensor | float) -> Tensor:
    return angles - _TURN * ((angles - centre) / _TURN).round()
