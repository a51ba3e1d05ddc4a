"""Calibrated cameras, the images that are worked out from others, and green screens."""

import pytest
import torch
from PIL import Image

from helpers import WARP_DEVICES, assert_image
from manibench.envs import UsageError, make

MATRIX = [[100.0, 0.0, 50.0], [0.0, 120.0, 75.0], [0.0, 0.0, 1.0]]
CALIBRATED = {"base_camera": {"fov": None, "intrinsic": MATRIX}}


def test_a_calibrated_camera_puts_the_cube_where_its_matrix_says(make_env):
    env = make_env(num_envs=4, obs_mode="position+segmentation", sensor_configs=CALIBRATED)
    observation = env.get_obs()
    images, matrices = observation["sensor_data"]["base_camera"], observation["sensor_param"]["base_camera"]
    assert matrices["intrinsic_cv"][0].tolist() == MATRIX
    assert_image(images["position"], (4, 128, 128, 3), torch.int16)
    (cube,) = (index for index, body in env.segmentation_id_map.items() if body.name == "cube")
    for index, centre in enumerate(torch.nn.functional.pad(env.world.actor("cube").p, (0, 1), value=1.0)):
        mask = images["segmentation"][index, ..., 0] == cube
        x, y, z = (torch.tensor(MATRIX) @ matrices["extrinsic_cv"][index] @ centre).tolist()
        assert (mask.nonzero().float().mean(dim=0) + 0.5).tolist() == pytest.approx([y / z, x / z], abs=0.7)
        points = torch.nn.functional.pad(images["position"][index][mask] / 1000, (0, 1), value=1.0)
        from_centre = (points @ matrices["cam2world_gl"][index].T - centre).abs().amax(dim=1)
        assert from_centre.tolist() == pytest.approx([0.02] * len(points), abs=0.003)  # They lie on its faces.


def test_a_calibrated_camera_and_its_images_are_maniskills(vulkan, make_env):
    configs = {"base_camera": CALIBRATED["base_camera"] | {"shader_pack": "default"}}
    ours, theirs = (
        make_env(obs_mode="position+albedo", sensor_configs=configs, sim_backend=name, num_threads=1)
        for name in ("mujoco_cpu", "physx_cpu")
    )
    ours.set_state_dict(theirs.get_state_dict())
    here, there = (env.get_obs()["sensor_data"]["base_camera"] for env in (ours, theirs))
    for kind, limit in (("position", 1), ("albedo", 4)):
        assert here[kind].dtype == there[kind].dtype
        assert (here[kind].float() - there[kind]).abs().amax(dim=3).median() <= limit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensor_configs": {"fov": 1.0, "intrinsic": MATRIX}}, "both a fov and an intrinsic"),
        ({"sensor_configs": {"intrinsic": list(zip(*MATRIX, strict=True))}}, r"must be \[\[fx"),
        ({"sensor_configs": {"intrinsic": [1, 2, 3]}}, r"must be \[\[fx"),
        ({"obs_mode": "rgb+normal"}, "no obs_mode 'normal'.*physx_cpu"),
    ],
)
def test_what_cannot_be_drawn_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        make("PushCube-v1", **arguments)


def test_a_green_screen_replaces_all_but_the_robot_and_the_cube(tmp_path, make_env):
    Image.new("RGB", (300, 200), (0, 255, 0)).save(path := tmp_path / "kitchen.png")
    plain = make_env("SO100GraspCube-v1", num_envs=2, obs_mode="rgb+segmentation")
    screened = make_env("SO100GraspCube-v1", num_envs=2, obs_mode="rgb", greenscreen_overlay_path=path)
    images = plain.get_obs()["sensor_data"]["base_camera"]
    behind = [0, *(i for i, body in plain.segmentation_id_map.items() if body.name in ("table-workspace", "ground"))]
    is_behind = torch.isin(images["segmentation"], torch.tensor(behind))
    expected = torch.where(is_behind, torch.tensor([0, 255, 0], dtype=torch.uint8), images["rgb"])
    assert 0.5 < is_behind.float().mean() < 0.95
    for observation in (screened.get_obs(), screened.reset(options={"env_idx": [], "reuse_images": True})[0]):
        assert torch.equal(observation["sensor_data"]["base_camera"]["rgb"], expected)


@pytest.mark.parametrize("device", WARP_DEVICES)
def test_both_rasterizers_give_the_same_derived_images(make_env, device):
    arguments = {"num_envs": 2, "obs_mode": "position+albedo", "sensor_configs": CALIBRATED}
    cpu, warp = make_env(**arguments, device="cpu"), make_env(**arguments, sim_backend="mujoco_warp", device=device)
    for kind, image in warp.get_obs()["sensor_data"]["base_camera"].items():
        expected = cpu.get_obs()["sensor_data"]["base_camera"][kind]
        assert ((image.cpu().int() - expected).abs().amax(dim=3) > 4).float().mean() < 0.002
