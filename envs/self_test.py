"""Compares `mujoco_warp` on one device with `mujoco_cpu`. `python -m manibench.envs.self_test DEVICE` prints how.

On a GPU, MuJoCo Warp has another solver and other kinematics than on the CPU, where the tests run it. So the scene has
what tasks rely on: a grasp, contact sensors, each env's own mass and friction, and a fixed and a moving camera.
"""

import json
import sys
from typing import Any

import torch
from torch import Tensor

from manibench.envs.core.base import BatchedEnv
from manibench.envs.factory import make
from manibench.envs.native.expert import Expert

ARGUMENTS: dict[str, Any] = {
    "env_id": "PickCube-v1",
    "num_envs": 8,
    "robot_uids": "panda_wristcam",
    "obs_mode": "rgb+segmentation",
    "sensor_configs": {"width": 64, "height": 64},
    "randomization": {"mass": 0.5, "friction": 0.2},
}
_FREE_STEPS, _SLIDING_SPEED, _EXPERT_STEPS = 5, 0.3, 45

Measured = dict[str, tuple[float, float]]
"""What differs, by how much, and the limit."""


def differences(device: str) -> list[str]:
    """What disagrees. Empty if all is well."""
    return [f"{what} differ by {value:.2g}" for what, (value, limit) in measure(device).items() if not value <= limit]


def measure(device: str) -> Measured:
    with (
        make(sim_backend="mujoco_cpu", **ARGUMENTS) as reference,
        make(sim_backend="mujoco_warp", device=device, **ARGUMENTS) as tested,
    ):
        results = [stage(reference, tested) for stage in (_resets, _free_motion, _grasp, _images)]
    return {what: result for stage in results for what, result in stage.items()}


def _resets(reference: BatchedEnv, tested: BatchedEnv) -> Measured:
    error = (tested.get_state().cpu() - reference.get_state()).abs().max().item()
    return {"the states after a reset": (error, 1e-5)}


def _free_motion(reference: BatchedEnv, tested: BatchedEnv) -> Measured:
    """The arm takes random actions, and the cube slides as far as its env's friction lets it."""
    state = reference.get_state_dict()
    state["actors"]["cube"][:, 7] = _SLIDING_SPEED
    actions = torch.rand(_FREE_STEPS, reference.num_envs, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    for env in (reference, tested):
        env.set_state_dict(state)
        for action in actions:
            env.step(action)
        env.check_faults()
    return {
        "joint positions (rad)": ((_joints(tested) - _joints(reference)).abs().max().item(), 1e-4),
        "the sliding cubes' positions (m)": ((_cubes(tested) - _cubes(reference)).abs().max().item(), 1e-3),
    }


def _grasp(reference: BatchedEnv, tested: BatchedEnv) -> Measured:
    """Both take the expert's actions, by which the cube is lifted. Medians leave room for one chaotic env."""
    for env in (reference, tested):
        env.reset(seed=0)
    expert = Expert(reference)
    for _ in range(_EXPERT_STEPS):
        action = expert()
        for env in (reference, tested):
            env.step(action)
    tested.check_faults()
    expected, got = (env.get_state_dict()["contacts"]["forces"].cpu() for env in (reference, tested))
    force_errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    return {
        "the lifted cubes' positions (m)": ((_cubes(tested) - _cubes(reference)).norm(dim=1).median().item(), 2e-3),
        "the fingers' forces (as a share)": (force_errors.median().item(), 0.05),
    }


def _images(reference: BatchedEnv, tested: BatchedEnv) -> Measured:
    reference.set_state_dict(tested.get_state_dict())
    expected, got = (env.get_obs()["sensor_data"] for env in (reference, tested))
    return {f"{name}'s pixels (as a share)": (_wrong_pixels(got[name], expected[name]), 2e-3) for name in expected}


def _wrong_pixels(got: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The share of one camera's pixels that show another body, or whose colour is off by more than rounding."""
    colors = (got["rgb"].cpu().int() - expected["rgb"]).abs().amax(dim=-1, keepdim=True)
    return ((colors > 2) | (got["segmentation"].cpu() != expected["segmentation"])).float().mean().item()


def _joints(env: BatchedEnv) -> Tensor:
    (robot,) = env.get_state_dict()["articulations"].values()
    return robot[:, 13:22].cpu()


def _cubes(env: BatchedEnv) -> Tensor:
    return env.get_state_dict()["actors"]["cube"][:, :3].cpu()


if __name__ == "__main__":
    print(json.dumps(differences(sys.argv[1])))
