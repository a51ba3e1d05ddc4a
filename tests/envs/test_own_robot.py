"""Robots that are not like the Panda, at work."""

from dataclasses import replace

import mujoco
import pytest
import torch

from helpers import random_actions, register_scene
from manibench.envs import UsageError
from manibench.envs.tasks import ROBOTS, Drive, Gripper, JointControl, Pose, Robot, load_urdf, with_drives

DRIVE = Drive(1000.0, 100.0, 100.0)


def part(name, parent, xyz, kind="revolute", axis="0 1 0", more=""):
    return f"""<link name="{name}"><collision><origin xyz="0.03 0 0"/>
    <geometry><box size="0.04 0.04 0.04"/></geometry></collision></link>
    <joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{name}"/><origin xyz="{xyz}"/>
    <axis xyz="{axis}"/><limit lower="-1" upper="1"/>{more}</joint>"""


@pytest.fixture
def load(tmp_path):
    def load(*parts):
        (tmp_path / "hand.urdf").write_text(f'<robot name="hand"><link name="palm"/>{"".join(parts)}</robot>')
        return replace(load_urdf("hand", tmp_path / "hand.urdf"), pose=Pose((0.0, 0.0, 0.5)))

    return load


@pytest.fixture
def branching(load):
    """Its joints' order, breadth first, is a, b, a2, b2."""
    return load(
        part("a", "palm", "0 0.2 0"),
        part("a2", "a", "0.1 0 0", axis="0 0 1"),
        part("b", "palm", "0 -0.2 0"),
        part("b2", "b", "0.1 0 0", "prismatic", "1 0 0"),
    )


@pytest.fixture
def with_robot(make_env):
    def build(hand, *parts, gripper=None, **arguments):
        robot = Robot(hand, control_modes={"mine": parts}, gripper=gripper)
        return make_env(register_scene(robot=lambda self: robot), obs_mode="state_dict", **arguments)

    return build


def settled(env, action):
    for _ in range(25):
        observation = env.step(torch.tensor([action]))[0]
    return observation["agent"]["qpos"][0].tolist()


def test_an_action_may_name_a_branching_robots_joints_in_any_order(with_robot, branching):
    env = with_robot(with_drives(branching, DRIVE), JointControl(("b2", "a")), JointControl(("a2", "b")))
    assert settled(env, [0.1, 0.2, 0.3, 0.4]) == pytest.approx([0.2, 0.4, 0.3, 0.1], abs=1e-3)
    assert env.world.robot.link("a").q[0, 2] == pytest.approx(0.1, abs=1e-3)  # The sine of half of 0.2.
    assert env.get_obs()["extra"] == {}
    with pytest.raises(UsageError, match="no tool"):
        _ = env.world.robot.tcp


def test_a_links_velocity_is_mujocos(with_robot, branching):
    env = with_robot(with_drives(branching, DRIVE), JointControl(("a", "b", "a2", "b2")))
    env.step(torch.tensor([[0.5, -0.5, 0.7, 0.3]]))
    model = env.world.physics.model
    data = mujoco.MjData(model)
    data.qpos, data.qvel = env.world.physics.qpos[0], env.world.physics.qvel[0]
    mujoco.mj_forward(model, data)
    for name in ("a2", "b2"):
        expected = torch.zeros(6, dtype=torch.float64)
        mujoco.mj_objectVelocity(
            model, data, mujoco.mjtObj.mjOBJ_BODY, model.body(f"hand/{name}").id, expected.numpy(), 0
        )
        assert expected[3:].norm() > 0.1
        torch.testing.assert_close(env.world.robot.link(name).linear_velocity[0], expected[3:].float())
    assert not env.world.robot.root.linear_velocity.any()


def test_a_passive_joint_is_observed_but_not_driven(with_robot, branching):
    hand = with_drives(branching, dict.fromkeys(("a", "a2", "b2"), DRIVE))
    env = with_robot(hand, JointControl(("a", "a2", "b2")), robot_init_qpos_noise=0.0)
    assert settled(env, [0.2, 0.3, 0.0]) == pytest.approx([0.2, 0.0, 0.3, 0.0], abs=1e-3)
    with pytest.raises(UsageError, match="must drive the joints"):
        with_robot(hand, JointControl(("a", "b", "a2", "b2")))


@pytest.mark.parametrize("driven", [("a",), ("b", "a")])
def test_a_mimic_joint_follows_with_its_multiplier_and_offset(with_robot, load, driven):
    tie = '<mimic joint="a" multiplier="-2" offset="0.1"/>'
    hand = load(part("b", "palm", "0 -0.2 0", more=tie), part("a", "palm", "0 0.2 0"))
    gripper = Gripper(("a", "b"), ("a", "b"))
    env = with_robot(
        with_drives(hand, dict.fromkeys(driven, DRIVE)), JointControl(driven, shared=True), gripper=gripper
    )
    follower, leader = env.world.robot.qpos[0].tolist()
    assert follower == pytest.approx(0.1 - 2 * leader)
    assert settled(env, [0.3]) == pytest.approx([-0.5, 0.3], abs=1e-3)
    assert env.world.robot.openness.item() == pytest.approx(0.3, abs=1e-3)


def test_tied_fingers_stay_together_when_their_drives_disagree(with_robot, load):
    fingers = (
        part("a", "palm", "0 0 0", "prismatic"),
        part("b", "palm", "0.1 0 0", "prismatic", more='<mimic joint="a"/>'),
    )
    first, second = settled(with_robot(with_drives(load(*fingers), DRIVE), JointControl(("a", "b"))), [0.04, 0.0])
    assert (first, second) == pytest.approx((0.02, 0.02), abs=5e-4)


def test_a_dummy_world_link_does_not_jam_the_first_joint(with_robot, load):
    hand = load(part("base", "palm", "0 0 0", "fixed"), part("a", "base", "0 0 0.035", axis="0 0 1"))
    assert settled(with_robot(with_drives(hand, DRIVE), JointControl(("a",))), [0.8]) == pytest.approx([0.8], abs=1e-3)


def test_two_robots_may_differ_and_each_starts_at_its_own_rest(make_env):
    robots = ROBOTS["panda"]().placed(Pose((-0.615, 0.0, 0.0))), ROBOTS["so100"]().placed(Pose((0.2, 0.6, 0.0)))
    task = register_scene(robots=lambda self: robots)
    env, twin = (make_env(task, num_envs=2, robot_init_qpos_noise=0.0) for _ in range(2))
    for view, robot in zip(env.world.robots, robots, strict=True):
        assert view.qpos[1].tolist() == pytest.approx([joint.rest for joint in robot.articulation.joints])
    env.step(random_actions(env, 1)[0])
    twin.set_state_dict(env.get_state_dict())
    torch.testing.assert_close(twin.get_obs(), env.get_obs(), rtol=0, atol=1e-6)
    with pytest.raises(UsageError, match="Unknown control_mode"):
        make_env(task, control_mode="pd_ee_pose")
