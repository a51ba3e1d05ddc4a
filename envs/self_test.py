"""Compares `mujoco_warp` on one device with `mujoco_cpu`. `python -m manibench.envs.self_test DEVICE` prints how."""

import json
import sys

import torch

from manibench.envs.factory import make


def differences(device: str) -> list[str]:
    """What disagrees after the arm has moved and the cube has slid. Empty if all is well."""
    arguments: dict = {
        "num_envs": 8,
        "obs_mode": "rgb+segmentation+state",
        "sensor_configs": {"width": 64, "height": 64},
    }
    actions = torch.rand(5, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with (
        make("PushCube-v1", sim_backend="mujoco_cpu", **arguments) as reference,
        make("PushCube-v1", sim_backend="mujoco_warp", device=device, **arguments) as tested,
    ):
        state = reference.get_state_dict()
        state["actors"]["cube"][:, 7] = 0.3
        for env in (reference, tested):
            env.set_state_dict(state)
            for action in actions:
                env.step(action)
            env.check_faults()
        error = (tested.get_obs()["state"].cpu() - reference.get_obs()["state"]).abs()
        reference.set_state_dict(tested.get_state_dict())
        expected, got = (env.get_obs()["sensor_data"]["base_camera"] for env in (reference, tested))
    colors = (got["rgb"].cpu().int() - expected["rgb"]).abs().amax(dim=-1, keepdim=True)
    wrong_pixels = ((colors > 1) | (got["segmentation"].cpu() != expected["segmentation"])).float().mean()
    measured = {
        "joint positions (rad)": (error[:, :9].max().item(), 1e-4),
        "the cube's position (m)": (error[:, 28:31].max().item(), 1e-3),
        "pixels (as a share of all)": (wrong_pixels.item(), 1e-3),
    }
    return [f"{what} differ by {value:.2g}" for what, (value, limit) in measured.items() if not value <= limit]


if __name__ == "__main__":
    print(json.dumps(differences(sys.argv[1])))
