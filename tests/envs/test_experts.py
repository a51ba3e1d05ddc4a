"""The scripted experts, and the physics that they lead into."""

import pytest
import torch

from helpers import TASKS_WITH_EXPERTS, assert_identical, edit_state
from manibench.cli.parity.episodes import play, play_expert
from manibench.envs import Expert, UsageError
from manibench.envs.tasks import CLOSED, TASKS, Move, moves
from manibench.envs.utils import poses
from manibench.wrappers import ManiSkillVectorEnv


@pytest.mark.parametrize("env_id", TASKS_WITH_EXPERTS)
def test_the_expert_solves_the_task(make_env, env_id):
    """docs/benchmarks.md has the rates over 256 seeds."""
    env = make_env(env_id, num_envs=96 if env_id == "PushT-v1" else 16)  # Its rate is too near the limit for fewer.
    assert play_expert(env, env, seed=0).success_once.float().mean() > 0.8


@pytest.mark.parametrize("control_mode", TASKS["PickCube-v1"]().robot().control_modes)
def test_the_expert_works_in_every_control_mode(make_env, control_mode):
    env = make_env("PickCube-v1", num_envs=8, control_mode=control_mode)
    episodes = play_expert(env, env, seed=0)
    assert episodes.success_once.sum() >= 6
    if "delta" in control_mode:
        assert torch.stack(episodes.actions).abs().max() <= 1 + 1e-6


def test_the_expert_only_reads_and_starts_again_with_each_episode(make_env):
    env = ManiSkillVectorEnv(make_env("PickCube-v1", num_envs=4, max_episode_steps=80))
    expert, before = Expert(env), env.base_env.snapshot()
    action = expert()
    assert_identical(env.base_env.snapshot(), before)
    solved = torch.zeros(4)
    for _ in range(130):
        solved += env.step(action)[2]
        action = expert()
    assert solved.min() >= 2


def test_a_task_without_an_expert_says_so(make_env, monkeypatch):
    monkeypatch.delattr(TASKS["PushCube-v1"], "expert")
    with pytest.raises(UsageError, match="PushCube has no scripted expert"):
        Expert(make_env())


def test_a_held_cube_does_not_creep_and_the_grip_is_the_drives_force(make_env, monkeypatch):
    def grasp_squarely(self, world, progress):
        """The task's own expert takes the cube at any angle, and then it goes on turning between the fingers."""
        robot, cube = world.robot, world.actor("cube")
        grasp = moves.pointing_down(cube.p, moves.grasp_yaw(robot, cube))
        return [*moves.pick(grasp), Move(moves.carrying(robot, cube, world.actor("goal_site").p), CLOSED)]

    monkeypatch.setattr(TASKS["PickCube-v1"], "expert", grasp_squarely)
    env = make_env("PickCube-v1", num_envs=8)
    play_expert(env, env, seed=0)
    world, squeeze = env.world, torch.tensor([0.0] * 7 + [-1.0]).repeat(8, 1)
    held = []
    for _ in range(105):
        env.step(squeeze)
        held.append(poses.to_local(world.robot.tool.pose, world.actor("cube").p))
    assert (held[-1] - held[4]).norm(dim=1).max() < 2e-4  # In five seconds.
    forces = torch.stack([world.contact_force(finger, world.actor("cube")) for finger in world.robot.fingers])
    nominal = 1000 * (world.robot.qpos[:, 7] + 0.01)  # Stiffness times the way to the target.
    torch.testing.assert_close(forces.norm(dim=2).mean(dim=0), nominal, rtol=0.03, atol=0)
    torch.testing.assert_close(world.robot.torques[:, 7:].mean(dim=1), -nominal, rtol=0.03, atol=0)


def test_fingers_that_drag_on_a_cubes_top_do_not_grasp_it(make_env):
    """Friction pushes them apart there. If it counted, policies would settle for this."""
    env = make_env("PickCube-v1", control_mode="pd_ee_target_delta_pos", robot_init_qpos_noise=0.0)
    robot, cube = env.world.robot, env.world.actor("cube")
    edit_state(env, "cube", slice(0, 7), [*robot.tcp.p[0, :2], 0.02, 1, 0, 0, 0])
    for action in [[0, 0, -0.0625, -0.05]] * 20 + [[0, 0, 0, -0.05]] * 10 + [[0, 0, 0, -1]] * 2:
        info = env.step(torch.tensor(action))[4]
    assert all(env.world.contact_force(finger, cube)[0, 2] > 1 for finger in robot.fingers)
    assert not info["is_grasped"]


def test_joint_torques_balance_a_load(make_env):
    """The second joint holds the cube's weight at its lever. The robot's own weight is compensated."""
    env = make_env("PickCube-v1", num_envs=8, control_mode="pd_joint_pos")
    hold = play_expert(env, env, seed=0).actions[-1]
    for _ in range(40):
        env.step(hold)
    robot, cube = env.world.robot, env.world.actor("cube")
    joint = robot.link("panda_link2")
    axis, weight = (
        poses.rotate(joint.q, torch.tensor([0.0, 0.0, 1.0])),
        torch.tensor([0, 0, -0.064 * 9.81]).expand(8, 3),
    )
    expected = -(torch.linalg.cross(cube.p - joint.p, weight) * axis).sum(dim=1)
    aloft = cube.p[:, 2] > 0.04
    assert aloft.sum() >= 4
    torch.testing.assert_close(robot.torques[aloft, 1], expected[aloft], rtol=0.05, atol=0)


def test_nothing_is_driven_through_the_table(make_env):
    env = make_env("PickCube-v1", num_envs=16, control_mode="pd_ee_delta_pos")
    expert = Expert(env)
    play(env, expert, seed=0, steps=40)
    lowest = []
    for _ in range(40):
        env.step(torch.tensor([0.0, 0.0, -1.0, -1.0]).repeat(16, 1))
        lowest.append(torch.minimum(env.world.actor("cube").p[:, 2] - 0.02, env.world.robot.tcp.p[:, 2] - 0.009).min())
    assert -0.008 < min(lowest) < 0.001
    env.reset(seed=0)
    edit_state(env, "cube", [0, 2, 9], [0.3, 0.3, -5.0])
    assert min(env.step(None)[0][:, 31].min() for _ in range(10)) > 0


@pytest.mark.slow
def test_the_peg_is_not_driven_through_the_holes_wall(make_env):
    env = make_env("PegInsertionSide-v1", num_envs=16, control_mode="pd_ee_delta_pose")
    inserted = play_expert(env, env, seed=0).infos[-1]["success"]
    (length, radius, _), worst = env.world.variable("peg_half_sizes").unbind(1), []
    for axis, sign in ((0, 1), (2, -1), (0, -1), (2, 1)):
        action = torch.zeros(16, 7)
        action[:, axis], action[:, 6] = sign, -1
        for _ in range(12):
            head = env.step(action)[4]["peg_head_pos_at_hole"]
            inserted &= head[:, 0] > -length  # One that is drawn out of the mouth may then pass beside the box.
            worst += (head[:, 1:].abs().amax(dim=1) / radius)[inserted].tolist()
    assert len(worst) > 16 * 12
    assert max(worst) < 1
