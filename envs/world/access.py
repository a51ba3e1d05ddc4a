"""Reads and writes the physics' state, for the views of bodies and robots and for `World`."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from manibench.envs.physics.base import Physics
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import UsageError

Columns = slice | Tensor
"""Picks columns of a tensor [num_envs, n]. Consecutive ones are a slice, which costs no copy."""


class StateAccess:
    def __init__(self, scene: Scene, physics: Physics) -> None:
        self.scene = scene
        self.physics = physics
        self.num_envs = len(physics.qpos)
        self.device = physics.qpos.device
        self._sensors = {pair: index for index, pair in enumerate(scene.contact_sensors)}
        self._constants: dict[tuple[float, ...], Tensor] = {}
        self._editing: Tensor | None = None
        self.poses_are_stale = False
        """Whether the envs that are being edited have moved since `physics.body_poses` was worked out."""

    @property
    def body_poses(self) -> Tensor:
        """[num_envs, bodies, 7], with whatever has just been set."""
        self.catch_up()
        return self.physics.body_poses

    def catch_up(self) -> None:
        if self.poses_are_stale and self._editing is not None:
            self.physics.update_poses(self._editing)
            self.poses_are_stale = False

    def columns(self, numbers: Sequence[int]) -> Columns:
        first = numbers[0] if numbers else 0
        if list(numbers) == list(range(first, first + len(numbers))):
            return slice(first, first + len(numbers))
        return self.constant(*numbers).long()

    def force_between(self, on: str, by: str) -> Tensor:
        """`World.contact_force`, by the bodies' names."""
        for pair, sign in (((by, on), 1), ((on, by), -1)):
            if pair in self._sensors:
                return sign * self.physics.contact_forces[:, self._sensors[pair]].float()
        raise UsageError(
            f"The force between {on} and {by} is not measured. Add the pair to the task's `contact_pairs`, "
            "or for `is_grasping`, the object to its `graspable`."
        )

    def constant(self, *values: float) -> Tensor:
        """A float32 vector on the device, made once. Do not write to it."""
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32, device=self.device)
        return self._constants[values]

    @contextlib.contextmanager
    def editing(self, mask: Tensor) -> Iterator[None]:
        """Let setters change the envs in `mask` (bool [num_envs])."""
        outer, self._editing = self._editing, mask
        try:
            yield
        finally:
            self._editing = outer

    def write(self, target: Tensor, value: Tensor | Sequence[float], what: str = "A value") -> None:
        """Copy `value` into `target` [num_envs, n] for the envs that are being edited."""
        if self._editing is None:
            raise UsageError(f"{what} can be set only during a reset, or in `after_step`.")
        value = value if isinstance(value, Tensor) else self.constant(*value)
        if value.shape not in (target.shape, target.shape[1:], (1, *target.shape[1:])):
            raise UsageError(f"{what} must have shape [num_envs, {target.shape[1]}], got {list(value.shape)}.")
        torch.where(self._editing[:, None], value.to(target.dtype), target, out=target)

    def write_columns(
        self, target: Tensor, columns: Columns, value: Tensor | Sequence[float], what: str = "A value"
    ) -> None:
        """As `write`, to some columns of `target`."""
        chosen = target[:, columns]
        self.write(chosen, value, what)
        if isinstance(columns, Tensor):
            target[:, columns] = chosen
