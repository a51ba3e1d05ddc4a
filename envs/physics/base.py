"""What a physics backend provides."""

from abc import ABC, abstractmethod

from torch import Tensor


class Physics(ABC):
    """Many copies of one MuJoCo model.

    The state tensors are live views in MuJoCo's layout and the backend's float type: write them in place. Envs are
    selected by masks, never by index lists, so that a GPU backend does not have to wait for the host.
    """

    qpos: Tensor
    """[num_envs, nq]"""
    qvel: Tensor
    """[num_envs, nv]"""
    ctrl: Tensor
    """[num_envs, nu], the drives' targets."""
    mocap_pos: Tensor
    """[num_envs, nmocap, 3]"""
    mocap_quat: Tensor
    """[num_envs, nmocap, 4]"""
    body_poses: Tensor
    """float32 [num_envs, nbody, 7], position and wxyz quaternion. Read only; `step` and `update_poses` refresh it."""

    @abstractmethod
    def step(self, substeps: int) -> None:
        """Advance every env."""

    @abstractmethod
    def clear(self, mask: Tensor) -> None:
        """Put the envs in `mask` (bool [num_envs]) in the model's default state, with no memory of the solver's."""

    @abstractmethod
    def update_poses(self, mask: Tensor) -> None:
        """Refresh `body_poses` after the state of the envs in `mask` was written."""

    @abstractmethod
    def close(self) -> None:
        """Release threads and memory."""
