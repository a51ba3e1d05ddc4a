"""Forward and inverse kinematics of an arm, for a batch, on the env's device."""

from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.scene.description import Articulation, Joint, Link, Pose
from manibench.envs.utils.warp_runtime import launch, start_warp, to_struct
from manibench.envs.world import kinematics_kernels as kernels


def _around(articulation: Articulation, joint: Joint) -> tuple[np.ndarray, np.ndarray]:
    """The transforms [4, 4] before and after a joint's motion. An MJCF's joint may have a `pos` and a `ref`."""
    if articulation.mjcf is None:
        return np.eye(4), np.eye(4)
    compiled, q = articulation.mjcf.model.joint(joint.name), np.array(Pose().q)
    back = -compiled.qpos0[0] * compiled.axis
    if joint.kind == "prismatic":
        return Pose.from_arrays(back, q).matrix(), np.eye(4)
    mujoco.mju_quatIntegrate(q, back, 1.0)
    return Pose.from_arrays(compiled.pos, q).matrix(), Pose.from_arrays(-compiled.pos, Pose().q).matrix()


class Chain:
    """The joints from an articulation's root to one link. Poses are [num_envs, 7], in the root's frame."""

    def __init__(self, articulation: Articulation, tip: str, device: torch.device) -> None:
        start_warp()
        self._device = device
        by_name = {link.name: link for link in articulation.links}
        path: list[Link] = [by_name[tip]]
        while (parent := path[0].parent) is not None:
            path.insert(0, by_name[parent])
        frames = [np.eye(4)]
        for link in path[1:]:
            frames[-1] = frames[-1] @ link.pose.matrix()
            for joint in link.joints:
                before, after = _around(articulation, joint)
                frames[-1:] = frames[-1] @ before, after
        joints = [joint for link in path for joint in link.joints]
        self.joint_names = [joint.name for joint in joints]
        offsets = [Pose.from_matrix(frame[:3, 3], frame[:3, :3]) for frame in frames]
        slides = any(joint.kind == "prismatic" for joint in joints)
        arrays = {
            "offsets": [(*offset.p, *offset.q[1:], offset.q[0]) for offset in offsets],
            "axes": [np.divide(joint.axis, np.linalg.norm(joint.axis)) for joint in joints],
            "slides": [joint.kind == "prismatic" for joint in joints],
        }
        tensors = {name: torch.from_numpy(np.array(rows, np.float32)) for name, rows in arrays.items()}
        self._chain = to_struct(kernels.Chain, tensors, device)
        self._chain.reach = np.inf if slides else sum(float(np.linalg.norm(offset.p)) for offset in offsets[1:])

    def forward(self, qpos: Tensor) -> Tensor:
        """The tip's pose for joint positions [num_envs, joints]."""
        result = qpos.new_empty(len(qpos), 7)
        self._launch(kernels.forward, qpos, result)
        return result

    def solve(self, qpos: Tensor, goal: Tensor, *, nearest: bool = False) -> Tensor:
        """Joint positions that put the tip at `goal`, found by moving on from `qpos`. Joint limits are ignored.

        Where the goal cannot be reached the answer is `qpos`, as in ManiSkill; or with `nearest`, a compromise that
        favours the position.
        """
        result = qpos.clone(memory_format=torch.contiguous_format)
        self._launch(kernels.inverse, qpos, goal, nearest, result)
        return result

    def _launch(self, kernel: Any, qpos: Tensor, *others: Any) -> None:
        jacobian = wp.from_torch(qpos.new_empty(*qpos.shape, 6), wp.spatial_vector)
        arrays = (wp.from_torch(each) if isinstance(each, Tensor) else each for each in (qpos, *others))
        launch(kernel, len(qpos), self._device, self._chain, jacobian, *arrays)
