"""Inverse kinematics against MuJoCo's forward kinematics. test_parity.py compares the modes with ManiSkill's."""

import mujoco
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from helpers import assert_identical, edit_state, random_actions
from manibench.envs import make
from manibench.envs.physics.model import build_spec
from manibench.envs.robots import ROBOTS
from manibench.envs.scene.description import Scene
from manibench.envs.utils import poses
from manibench.envs.world.kinematics import Chain

EE_MODES = [mode for mode in ROBOTS["panda"]().control_modes if "_ee_" in mode]


def turn_between(first, second):
    return poses.angle_of(poses.multiply(first, poses.conjugate(second)))


@pytest.mark.parametrize("name", ["panda", "panda_stick", "so100"])
def test_kinematics_agree_with_mujoco(name):
    robot = ROBOTS[name]()
    chain = Chain(robot.articulation, robot.tcp_link, torch.device("cpu"))
    model = build_spec(Scene((robot.articulation,), ()), 0.01).compile()
    data, count = mujoco.MjData(model), len(chain.joint_names)

    def tip(qpos):
        data.qpos[:count] = qpos[0]
        mujoco.mj_kinematics(model, data)
        body = data.body(f"{name}/{robot.tcp_link}")
        return torch.tensor([[*body.xpos, *body.xquat]], dtype=torch.float32)

    @given(st.integers(0, 10**6))
    def check(seed):
        offsets = torch.rand(2, 1, count, generator=torch.Generator().manual_seed(seed)) - 0.5
        start = torch.tensor([joint.rest for joint in robot.articulation.joints[:count]]) + offsets[0]
        goal = tip(start + offsets[1] / 2)
        for got, expected in ((chain.forward(start), tip(start)), (tip(chain.solve(start, goal)), goal)):
            assert (got - expected)[:, :3].norm() < 2e-4
            assert turn_between(got[:, 3:], expected[:, 3:]) < 2e-4

    check()


@given(st.lists(st.floats(-1.5, 1.5), min_size=9, max_size=9))
def test_poses_agree_with_scipy(numbers):
    first, second, point = torch.tensor(numbers).view(3, 1, 3)
    a, b = (poses.join(angles.flip(1), poses.from_euler(angles)) for angles in (first, second))
    turn_a, turn_b = (Rotation.from_euler("XYZ", angles[0]) for angles in (first, second))
    expected = turn_a.apply(turn_b.apply(point[0]) + second.flip(1).numpy()) + first.flip(1).numpy()
    moved = poses.to_world(poses.compose(a, b), point)
    assert moved[0].tolist() == pytest.approx(expected[0], abs=1e-5)
    torch.testing.assert_close(poses.to_world(poses.invert(b), poses.to_local(a, moved)), point, rtol=0, atol=1e-5)
    torch.testing.assert_close(poses.to_euler(a[:, 3:]), first, rtol=0, atol=1e-4)
    assert poses.angle_of(a[:, 3:]).item() == pytest.approx(turn_a.magnitude(), abs=1e-5)


@pytest.mark.parametrize("axis", range(3))
def test_the_tool_moves_with_its_action_and_turns_against_it(make_env, axis):
    env = make_env(control_mode="pd_ee_target_delta_pose")
    before, action = env.world.robot.tcp.pose.clone(), torch.zeros(7)
    action[[axis, 3 + axis]] = 0.5
    for each in (action, *[0 * action] * 20):
        env.step(each)
    after = env.world.robot.tcp.pose
    torch.testing.assert_close((after - before)[0, :3], 0.1 * action[:3], rtol=0, atol=5e-4)
    turn = poses.to_euler(poses.multiply(after[:, 3:], poses.conjugate(before[:, 3:])))
    torch.testing.assert_close(turn[0], -0.1 * action[3:6], rtol=0, atol=1e-3)


@pytest.mark.parametrize("control_mode", ["pd_ee_delta_pos", "pd_ee_delta_pose"])
def test_the_so100s_five_joints_move_its_tool_along_each_axis(make_env, control_mode):
    env = make_env("PickCubeSO100-v1", num_envs=6, control_mode=control_mode)
    robot, directions = env.world.robot, torch.cat([torch.eye(3), -torch.eye(3)])
    before, action = robot.in_root_frame(robot.tool.pose), torch.zeros(env.action_space.shape)
    action[:, :3] = 0.5 * directions
    for _ in range(5):
        env.step(action)
    moved = (robot.in_root_frame(robot.tool.pose) - before)[:, :3]
    assert (moved.norm(dim=1) > 0.01).all()
    assert (torch.cosine_similarity(moved, directions) > 0.97).all()


@pytest.mark.parametrize("control_mode", EE_MODES)
def test_it_stays_finite_at_singularities_and_out_of_reach(make_env, control_mode):
    env = make_env(num_envs=32, control_mode=control_mode)
    edit_state(env, "panda", slice(13, 20), [0.0, 0.0, 0.0, -0.467, 0.0, 0.0, 0.0])  # Stretched, with axes in line.
    for action in (3 * random_actions(env, 1)).repeat(40, 1, 1):
        assert env.step(action)[0].isfinite().all()


def test_out_of_reach_the_arm_holds_still(make_env):
    env = make_env(control_mode="pd_ee_pose")
    before = env.world.robot.qpos
    for x in (1.9, 0.95):
        env.step(torch.tensor([x, 0.0, 0.1, 3.14, 0.0, 0.0, 1.0]))
    torch.testing.assert_close(env.world.robot.qpos, before, rtol=0, atol=1e-5)


@pytest.mark.parametrize("control_mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose", "pd_ee_pose"])
def test_an_env_moves_alone_as_in_a_batch(control_mode):
    with make("PushCube-v1", num_envs=37, control_mode=control_mode) as batch, make(**batch.env_kwargs) as alone:
        batch.reset(seed=list(range(37)))
        alone.reset(seed=35)
        for action in random_actions(batch, 10):
            assert_identical(alone.step(action[[35]])[0], batch.step(action)[0][[35]])


def test_a_state_without_targets_holds_the_new_pose(make_env):
    env = make_env(control_mode="pd_joint_target_delta_pos")
    state = env.get_state_dict()
    env.step(torch.ones(8))
    env.set_state_dict({key: state[key] for key in ("actors", "articulations")})
    assert_identical(env.get_state_dict()["controller"], state["controller"])


def test_two_robots_take_a_dict_or_one_array(make_env):
    first, second = (make_env("TwoRobotPickCube-v1", num_envs=2) for _ in range(2))
    (action,) = random_actions(first, 1)
    by_name = {"panda_wristcam-1": action[:, 8:], "panda_wristcam-0": action[:, :8]}
    assert_identical(first.step(action)[0], second.step(by_name)[0])
