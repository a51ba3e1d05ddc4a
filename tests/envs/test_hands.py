"""What is particular to the valves, the TriFinger and SO100GraspCube. `manibench parity` judges the rest."""

import math

import mujoco
import pytest
import torch
import trimesh

from helpers import edit_state, random_actions
from manibench.envs.tasks import TASKS

VALVE = "valve_station_0"


def test_uneven_heads_keep_their_distance(make_env):
    angles = make_env("RotateValveLevel2-v1", num_envs=300).world.variable("head_angles")
    assert set((angles >= 0).sum(dim=1).tolist()) == {3, 4, 5}
    gaps = torch.nn.functional.pad(angles.where(angles >= 0, 2 * math.pi), (0, 1), value=2 * math.pi).diff(dim=1)
    assert math.pi / 6 - 1e-5 <= gaps[angles >= 0].min() < math.pi / 6 + 0.02


def test_a_resized_valve_turns_and_looks_as_one_that_was_built_so(make_env):
    arguments = {"num_envs": 8, "obs_mode": "depth", "head_length": 0.08}
    built = make_env("RotateValveLevel0-v1", **arguments)
    resized = make_env("RotateValveLevel3-v1", **arguments | {"head_length": 0.05})
    resized.set_state_dict(built.get_state_dict())
    first, second = (env.get_obs()["sensor_data"]["base_camera"]["depth"].int() for env in (built, resized))
    assert ((first - second).abs() > 8).float().mean() < 0.002
    closing = torch.tensor([-1.0, 1.0, 1.0, 0, 0, 0, 0, 0, 0]).expand(8, 9)
    for env in (built, resized):
        turned = [env.step(closing)[4]["valve_rotation"] for _ in range(20)][-1]
        if env is built:
            expected = turned
    assert expected.abs().max() > 0.1
    assert (turned - expected).abs().median() < 0.01


def test_the_valves_angle_jumps_as_in_physx(make_env):
    env = make_env("RotateValveLevel4-v1", num_envs=3, obs_mode="state_dict")
    edit_state(env, VALVE, 13, [6.2, 6.4, -6.4])
    expected = [6.2, 6.4 - 4 * math.pi, 4 * math.pi - 6.4]
    assert env.get_obs()["extra"]["valve_qpos"][:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_arenas_planks_follow_its_walls_mesh():
    wall, *planks = TASKS["TriFingerRotateCubeLevel0-v1"]().actors()[1].shapes
    spec = mujoco.MjSpec()
    for box in planks:
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=box.half_size, pos=box.pose.p, quat=box.pose.q)
    data = mujoco.MjData(model := spec.compile())
    mujoco.mj_kinematics(model, data)
    mesh = trimesh.load(wall.path)
    for height in (0.015, 0.06, 0.1):
        inside = min(math.hypot(x, y) for x, y, _ in mesh.section((0, 0, 1), (0, 0, height)).vertices)
        for yaw in torch.linspace(0, 6, 25).tolist():
            reach = mujoco.mj_ray(model, data, (0, 0, height), (math.cos(yaw), math.sin(yaw), 0), None, 1, -1, None)
            assert reach == pytest.approx(inside, abs=0.004)


@pytest.mark.parametrize("env_id", ["RotateValveLevel3-v1", "TriFingerRotateCubeLevel4-v1", "SO100GraspCube-v1"])
def test_saturated_actions_break_nothing(make_env, env_id):
    env = make_env(env_id, num_envs=12, control_mode="pd_joint_delta_pos")
    for action in random_actions(env, 6).sign().repeat_interleave(12, dim=0):
        env.step(action)  # It raises if an env diverges.
    for rows in env.get_state_dict()["actors"].values():
        assert rows[:, 7:10].norm(dim=1).max() < 5


def test_each_cube_slides_as_far_as_its_own_friction_says(make_env):
    env = make_env("SO100GraspCube-v1", num_envs=6, domain_randomization_config={"cube_friction_std": 0.15})
    edit_state(env, "cube", [0, 1, 7], [0.5, 0.5, 0.6])
    for _ in range(10):
        env.step(None)
    friction = (env.world.variable("cube_friction")[:, 0] + 0.3) / 2  # With the table's.
    assert friction.std() > 0.03
    torch.testing.assert_close(env.world.actor("cube").p[:, 0] - 0.5, 0.6**2 / (2 * 9.81 * friction), rtol=0.1, atol=0)


@pytest.mark.parametrize("robot_color", [None, "random"])
def test_only_domain_randomization_varies_the_looks(make_env, robot_color):
    def pictures(**arguments):
        env = make_env("SO100GraspCube-v1", num_envs=2, obs_mode="rgb", robot_init_qpos_noise=0.0, **arguments)
        edit_state(env, "cube", [0, 1, 3, 6], [0.3, 0.0, 1.0, 0.0])
        return env.get_obs()["sensor_data"]["base_camera"]["rgb"].float()

    same = pictures(domain_randomization=False)
    varied = pictures(domain_randomization_config={"robot_color": robot_color})
    assert torch.equal(same[0], same[1])
    assert (varied[0] - varied[1]).abs().mean() > 3
