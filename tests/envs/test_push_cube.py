"""PushCube and the Panda against numbers worked out by hand, and against C MuJoCo."""

import math

import mujoco
import numpy as np
import pytest
import torch

from helpers import edit_state, random_actions
from manibench.envs.physics.model import build_spec
from manibench.envs.scene.description import Scene

REST = torch.tensor([0, math.pi / 8, 0, -5 * math.pi / 8, 0, 3 * math.pi / 4, math.pi / 4, 0.04, 0.04])


def cube_state(env):
    return env.get_state_dict()["actors"]["cube"]


def test_the_reset_distribution(make_env):
    observation, _ = make_env(num_envs=4000, obs_mode="state_dict").reset(seed=0)
    qpos, cube, goal = observation["agent"]["qpos"], observation["extra"]["obj_pose"], observation["extra"]["goal_pos"]
    torch.testing.assert_close(qpos.mean(0), REST, rtol=0, atol=1.5e-3)
    torch.testing.assert_close(qpos.std(0), torch.tensor([0.02] * 7 + [0.0] * 2), rtol=0, atol=1e-3)
    torch.testing.assert_close(
        torch.stack(cube[:, :2].aminmax(dim=0)).abs(), torch.full((2, 2), 0.1), rtol=0, atol=1e-3
    )
    torch.testing.assert_close(cube[:, 2:], torch.tensor([0.02, 1, 0, 0, 0]).expand(4000, 5))
    torch.testing.assert_close(goal - cube[:, :3], torch.tensor([0.2, 0, -0.019]).expand(4000, 3))


@pytest.mark.parametrize(
    ("offset", "success"),
    [((0.099, 0, 0.02), True), ((0.071, 0.071, 0.02), False), ((0, 0, 0.0249), True), ((0, 0, 0.0251), False)],
)
def test_the_success_rule(make_env, offset, success):
    env = make_env(reward_mode="dense")
    edit_state(env, "goal_region", slice(0, 2), [0.0, 0.0])
    edit_state(env, "cube", slice(0, 3), offset)
    info = env.evaluate()
    assert info["success"].item() is success
    assert (env.get_reward(None, None, info).item() == 4) is success


@pytest.mark.parametrize("gap", [0.009, 0.011])
def test_the_push_reward_starts_within_a_centimetre(make_env, gap):
    env = make_env(reward_mode="dense", obs_mode="state_dict")
    x, y, z = env.get_obs()["extra"]["tcp_pose"][0, :3].tolist()
    edit_state(env, "cube", slice(0, 3), [x + 0.025 + gap, y, z])
    edit_state(env, "goal_region", slice(0, 2), [x + 0.025 + gap, y + 0.15])
    pushing = (1 - math.tanh(0.75)) * (2 - math.tanh(5 * (z - 0.02))) if gap < 0.01 else 0
    assert env.get_reward(None, None, env.evaluate()).item() == pytest.approx(
        1 - math.tanh(5 * gap) + pushing, abs=1e-5
    )


def test_a_delta_action_is_clipped_and_closes_its_gap_at_the_drives_rate(make_env):
    env = make_env(num_envs=2)
    action = torch.zeros(2, 8)
    action[:, 6], action[:, 7] = torch.tensor([1.0, 5.0]), -1
    before = env.get_obs()
    moved = env.step(action)[0] - before
    share = 1 - math.exp(-0.05 * 1000 / 100)
    assert moved[:, 6].tolist() == pytest.approx([0.1 * share] * 2, rel=0.01)
    assert moved[:, 7:9].flatten().tolist() == pytest.approx([-0.05 * share] * 4, rel=0.01)


def test_full_range_jumps_settle_under_the_force_limit(make_env):
    env = make_env(num_envs=32, control_mode="pd_joint_pos")
    low, high = (torch.from_numpy(bound) for bound in (env.single_action_space.low, env.single_action_space.high))
    target = torch.where(random_actions(env, 1)[0] > 0, high, low)
    target[:, 1], target[:, 3], target[:, 5] = 0.0, -0.5, 2.0  # Upright, clear of the table and of itself.
    for sign in (1, -1):
        target[:, [0, 2, 4, 6]] *= sign
        speeds = torch.stack([env.step(target)[0][:, 9:16] for _ in range(60)])
        assert speeds.abs().max() < 60  # The drives aim at 10 rad/s for each radian, and the range is under 6.
        torch.testing.assert_close(env.get_obs()[:, :7], target[:, :7], rtol=0, atol=0.01)


def test_the_cube_falls_and_slides_and_the_robot_floats(make_env):
    env = make_env(num_envs=3)
    edit_state(env, "cube", slice(0, 3), [[0.3, 0.5, 1.0], [0.0, 0.5, 0.02], [0.6, 0.0, 0.02]])
    edit_state(env, "cube", 7, [0.0, 0.5, 0.0])
    joints = env.get_obs()[:, :9]
    env.step(None)
    assert cube_state(env)[0, 9].item() == pytest.approx(-9.81 * 0.05, rel=1e-5)
    for _ in range(30):
        env.step(None)
    assert cube_state(env)[1, 0].item() == pytest.approx(0.5**2 / (2 * 0.3 * 9.81), abs=0.005)
    assert cube_state(env)[2, 2].item() == pytest.approx(0.02 - 0.9196, abs=0.001)  # Off the edge, on the floor.
    torch.testing.assert_close(env.get_obs()[:, :9], joints, rtol=0, atol=1e-6)


def test_angular_velocity_is_in_the_world_frame(make_env):
    env = make_env()
    half = math.sqrt(0.5)
    edit_state(env, "cube", slice(0, 13), [0.3, 0.5, 1.0, half, half, 0, 0, 0, 0, 0, 0, 0, 2.0])
    env.step(None)
    cos, sin = math.cos(0.05), math.sin(0.05)  # A tenth of a radian about z, after a quarter turn about x.
    assert cube_state(env)[0, 3:7].tolist() == pytest.approx([half * cos, half * cos, half * sin, half * sin], abs=1e-5)
    assert cube_state(env)[0, 10:].tolist() == pytest.approx([0, 0, 2 * math.exp(-0.05 * 0.05)], abs=1e-5)  # Damped.


def test_the_arm_collides_with_itself(make_env):
    env = make_env(control_mode="pd_joint_pos")
    folded = torch.tensor([0, -0.6, 0, -3.07, 0, 0.5, 0.8, 1.0])  # It would put the hand inside the shoulder.
    for _ in range(60):
        observation, *_ = env.step(folded)
    assert (observation[0, :7] - folded[:7]).abs().max() > 0.05


def test_the_batch_moves_as_one_plain_mujoco_simulation(make_env):
    env = make_env(num_envs=2, obs_mode="state_dict")
    model = build_spec(Scene((env.task.robot().articulation,), env.task.actors()), 0.01).compile()
    data, start = mujoco.MjData(model), env.get_obs()
    data.qpos = np.concatenate([start["agent"]["qpos"][1], start["extra"]["obj_pose"][1]])
    for action in random_actions(env, 15):
        observation, *_ = env.step(action)
        data.ctrl[:7], data.ctrl[7:] = data.qpos[:7] + 0.1 * action[1, :7].numpy(), 0.015 + 0.025 * action[1, 7].item()
        mujoco.mj_step(model, data, nstep=5)
    mujoco.mj_forward(model, data)
    tcp = data.body("panda/panda_hand_tcp")
    np.testing.assert_allclose(observation["agent"]["qpos"][1], data.qpos[:9], atol=1e-5)
    np.testing.assert_allclose(observation["extra"]["tcp_pose"][1], np.r_[tcp.xpos, tcp.xquat], atol=1e-5)
