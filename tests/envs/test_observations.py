"""Wrist cameras, point clouds and raw textures, and PPO on them."""

import pytest
import torch

from helpers import assert_identical, assert_image, random_actions, run_ppo
from manibench.baselines import load_policy
from manibench.envs.utils import poses
from manibench.envs.utils.tensors import tree_map


@pytest.mark.parametrize(
    "obs_mode", ["state", "rgb", "rgbd", "depth+segmentation", "none", "sensor_data", "pointcloud"]
)
def test_observations_lie_in_their_spaces(make_env, obs_mode):
    env = make_env("StackCube-v1", num_envs=3, obs_mode=obs_mode, sensor_configs={"width": 32, "height": 24})
    assert env.observation_space.contains(tree_map(torch.Tensor.numpy, env.step(env.action_space.sample())[0]))


def test_points_lie_on_the_things_that_they_show(make_env):
    """From a fixed camera and from the wrist's, with both moved at random."""
    env = make_env("StackCube-v1", num_envs=3, obs_mode="pointcloud", randomization={"camera_angle": 0.1})
    for action in random_actions(env, 5):
        cloud = env.step(action)[0]["pointcloud"]
    names = {body.name: index for index, body in env.segmentation_id_map.items()}
    points, ids = cloud["xyzw"], cloud["segmentation"][..., 0]
    assert_identical(points[..., 3], (ids != 0).float())
    for camera in (slice(0, 128 * 128), slice(128 * 128, None)):
        table = points[:, camera][ids[:, camera] == names["table-workspace"]]
        assert len(table) > 10_000
        assert table[:, 2].abs().quantile(0.9) < 0.002
    on_cube = ids == names["cubeA"]
    local = poses.to_local(env.world.actor("cubeA").pose[:, None], points[..., :3])[on_cube]
    assert on_cube.any(dim=1).all()
    assert (local.abs().amax(dim=1) - 0.02).abs().max() < 0.002
    assert (cloud["rgb"][on_cube].argmax(dim=1) == 0).all()


def test_raw_textures_hold_the_other_modes_images(make_env):
    raw, plain = (
        make_env(obs_mode=mode).get_obs()["sensor_data"]["base_camera"]
        for mode in ("sensor_data", "rgb+depth+segmentation")
    )
    assert_image(raw["Color"], (1, 128, 128, 4))
    assert_identical(raw["Color"][..., :3], plain["rgb"])
    assert_identical(raw["PositionSegmentation"][..., 2:], torch.cat([-plain["depth"], plain["segmentation"]], dim=3))
    x, y, z = raw["PositionSegmentation"][0, 70, 80, :3].tolist()
    assert (x, y) == pytest.approx((-z * 16.5 / 64, z * 6.5 / 64), abs=1)


def test_a_wrist_cameras_pose_is_set_in_its_links_frame(make_env):
    configs = {"hand_camera": {"pose": [0.01, 0, 0.02, 1, 0, 0, 0], "fov": 1.0, "width": 40}}
    env = make_env("StackCube-v1", obs_mode="rgb", sensor_configs=configs)
    camera = env.get_obs()["sensor_param"]["hand_camera"]
    expected = poses.to_world(env.world.robot.link("camera_link").pose, torch.tensor([0.01, 0, 0.02]))
    torch.testing.assert_close(camera["cam2world_gl"][:, :3, 3], expected)
    assert camera["intrinsic_cv"][0, 0].tolist() == pytest.approx([117.151, 0, 20], abs=1e-3)


def test_a_goal_site_is_in_videos_but_not_in_sensors(make_env):
    env = make_env("PickCube-v1", num_envs=4, obs_mode="segmentation", render_mode="rgb_array")
    assert env.segmentation_id_map[19].name == "goal_site"
    assert not (env.get_obs()["sensor_data"]["base_camera"]["segmentation"] == 19).any()
    red, green, blue = env.render().int().unbind(3)
    assert ((green > 100) & (red + blue < 20)).sum() > 200


@pytest.mark.parametrize("preset", ["tuned", "maniskill"])
@pytest.mark.slow
def test_ppo_takes_several_cameras_and_depth(tmp_path, make_env, preset):
    flags = ["--env_id=TwoRobotPickCube-v1", "--include_depth", "--image_size=36", f"--preset={preset}"]
    flags += ["--control_mode=pd_joint_delta_pos"]
    short = ["--no_capture_video", "--num_eval_steps=2"]
    checkpoint = run_ppo("rgb", tmp_path, *flags, *short) / "final_ckpt.pt"
    policy = load_policy(checkpoint)
    assert policy.agent.spec.image_shape == (36, 36, 12)
    observation = make_env(**policy.env_kwargs).get_obs()
    action = policy(observation)
    observation["sensor_data"]["panda_wristcam-1-hand_camera"]["depth"] += 500
    assert action.shape == (1, 16)
    assert not torch.equal(policy(observation), action)
    run_ppo(
        "rgb", tmp_path, f"--checkpoint={checkpoint}", "--env_kwargs", "sensor_configs.fov=1.2", *short, name="again"
    )


def test_tuned_policies_ignore_the_fingers_velocities(tmp_path, make_env):
    flags = [
        "--env_id=TwoRobotPickCube-v1",
        "--control_mode=pd_joint_target_delta_pos",
        "--no_capture_video",
        "--num_eval_steps=1",
    ]
    policy = load_policy(run_ppo("state", tmp_path, *flags) / "final_ckpt.pt")
    observation = make_env(**policy.env_kwargs | {"obs_mode": "state_dict"}).get_obs()
    action = policy(observation)
    for robot in observation["agent"].values():
        robot["qvel"][:, 7:] = 0.3
    assert_identical(policy(observation), action)
    robot["qvel"][:, 6] = 0.3
    assert not torch.equal(policy(observation), action)


def test_ppo_says_when_there_is_no_dense_reward(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_ppo("state", tmp_path, "--env_id=PlugCharger-v1")
    assert "PlugCharger-v1 has no dense reward" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
    run_ppo(
        "state",
        tmp_path,
        "--env_id=PlugCharger-v1",
        "--no_capture_video",
        "--num_eval_steps=1",
        "--env_kwargs",
        "reward_mode=sparse",
    )
