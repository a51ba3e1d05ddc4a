"""Varying a task by its fields, and the hooks that a task is written with."""

from dataclasses import replace

import pytest
import torch

from helpers import EVERY_TASK, assert_identical, register_scene
from manibench.baselines import configure, ppo_preset
from manibench.baselines.evaluation.departures import task_departures
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.tasks import TASKS, Actor, Camera, Sphere, look_at, register_task
from manibench.envs.tasks.fields import built_in_parameters
from manibench.envs.utils.plain import plain

MARKER = Actor("marker", (Sphere(0.01, collides=False),), "kinematic")


def departures(env):
    return task_departures(env.env_kwargs)


def test_a_field_changes_the_task_and_labels_it(make_env):
    env = make_env(num_envs=64, half_size=0.03, goal_radius=0.05, spawn_range=0.01)
    for _ in range(5):
        env.step(None)
    cube, goal = env.world.actor("cube").p, env.world.actor("goal_region").p
    assert cube[:, 2].tolist() == pytest.approx([0.03] * 64, abs=2e-4)
    assert (goal - cube)[:, 0].tolist() == pytest.approx([0.15] * 64, abs=1e-4)
    assert 0.005 < cube[:, :2].abs().max() <= 0.01
    assert departures(env) == ["half_size=0.03", "goal_radius=0.05", "spawn_range=0.01"]
    assert_identical(make_env(**env.env_kwargs, num_envs=64).get_obs(), env.reset(seed=2022)[0])


@pytest.mark.parametrize("env_id", EVERY_TASK)
def test_every_tasks_own_values_may_be_given_and_are_no_departure(make_env, env_id):
    usual = plain(built_in_parameters(TASKS[env_id]))
    assert usual
    env = make_env(env_id, **usual)
    assert departures(env) == []
    assert_identical(env.get_obs(), make_env(env_id).get_obs())
    assert not make_env(env_id).env_kwargs.keys() & usual.keys()  # ManiSkill would refuse them.


def test_a_subclass_needs_no_annotation_or_decorator_to_change_a_field(make_env):
    @register_task("Mine-v0")
    class Mine(TASKS["PushCube-v1"]):
        goal_radius = 0.05

    assert (make_env("Mine-v0").task.goal_radius, make_env("Mine-v0", goal_radius=0.2).task.goal_radius) == (0.05, 0.2)
    assert departures(make_env("Mine-v0", goal_radius=0.1)) == ["goal_radius=0.1"]


def test_a_variant_of_a_variant_can_restore_a_value(make_env):
    loose = register_task("Loose-v0")(type("Loose", (TASKS["PickCube-v1"],), {"goal_radius": 0.1, "half_size": 0.01}))
    unregistered = type("Between", (loose,), {"goal_radius": TASKS["PickCube-v1"].goal_radius})
    register_task("Strict-v0")(type("Strict", (unregistered,), {}))
    task = make_env("Strict-v0").task
    assert (task.goal_radius, task.half_size) == (0.025, 0.01)


@pytest.mark.parametrize("env_id", EVERY_TASK)
def test_a_variants_sensors_replace_its_parents(env_id):
    sensors = (Camera("mine", look_at((1, 0, 1), (0, 0, 0)), 8, 8, fov=1.0),)
    assert register_task("Seen-v0")(type("Seen", (TASKS[env_id],), {"sensors": sensors}))().cameras() == sensors


def test_a_variant_trains_under_its_own_default_control_mode_and_its_parents_presets():
    @register_task("ByTool-v0")
    class ByTool(TASKS["PlugCharger-v1"]):
        def robot(self):
            robot = super().robot()
            return replace(robot, control_modes={"pd_ee_delta_pos": None} | robot.control_modes)

    assert configure(env_id="ByTool-v0").control_mode == "pd_ee_delta_pos"
    assert configure(env_id="ByTool-v0", control_mode="pd_joint_vel").control_mode == "pd_joint_vel"
    flags = {"env_id": "ByTool-v0", "demos": "d.h5", "env_kwargs": {}}
    assert ppo_preset(flags, "mujoco_cpu", torch.device("cpu"))["cloned_logstd"] == -3.5


def test_maniskills_name_for_a_field_is_an_error_that_gives_ours():
    with pytest.raises(UsageError, match=r"goal_thresh is ManiSkill's name.*set goal_radius"):
        make("PickCube-v1", goal_thresh=0.05)
    with pytest.raises(UsageError, match="set half_size"):
        register_task("Mine-v0")(type("Mine", (TASKS["PickCube-v1"],), {"cube_half_size": 0.03}))


@pytest.mark.parametrize(
    ("env_id", "arguments", "message"),
    [
        ("PushCube-v1", {"goal_radius": "big"}, "goal_radius must be a number"),
        ("PushCube-v1", {"goal_radius": -1}, "goal_radius must be a number of at least 0"),
        ("PushCube-v1", {"half_size": 0}, "half_size of cube must be a number above 0"),
        ("PickCube-v1", {"spawn_corners": [0, 1]}, "spawn_corners must be like"),
        ("RotateValveLevel1-v1", {"head_counts": [3, 9]}, "from 1 to 5"),
        ("SO100GraspCube-v1", {"base_camera_settings": {"fow": 1}}, "Did you mean 'fov'"),
        ("SO100GraspCube-v1", {"greenscreen_overlay_path": "none.png"}, r"green screen's picture none\.png"),
    ],
)
def test_a_bad_value_is_named(env_id, arguments, message):
    with pytest.raises(UsageError, match=message):
        make(env_id, **arguments)


def test_a_pose_that_is_read_in_a_reset_is_the_new_one(make_env):
    def reset(self, world, rng):
        world.set_variable("before", world.actor("marker").p)
        self.reset_robot(world, rng)
        world.actor("marker").set_pose(world.robot.tcp.p)
        world.set_variable("after", world.actor("marker").p)

    env = make_env(register_scene(actors=(MARKER,), reset=reset, variables={"before": 3, "after": 3}), num_envs=3)
    env.step(torch.ones(3, 8))
    env.reset(options={"env_idx": [0, 2]})
    assert_identical(env.world.variable("after")[[0, 2]], env.world.robot.tcp.p[[0, 2]])
    assert not env.world.variable("before").any()


def test_after_step_runs_once_a_step_with_draws_of_its_own(make_env):
    def after_step(self, world, rng):
        world.set_variable("steps", world.variable("steps") + 1)
        world.actor("marker").set_pose(rng.uniform(3))

    task = register_scene(actors=(MARKER,), after_step=after_step, variables={"steps": 1})
    batch, alone = make_env(task, num_envs=3, reward_mode="none"), make_env(task)
    places = []
    for _ in range(4):
        for env in (batch, alone):
            env.get_reward(env.step(None)[0], None, env.evaluate())
        places.append(batch.world.actor("marker").p.clone())
        assert_identical(places[-1][:1], alone.world.actor("marker").p)
    assert len(torch.stack(places).unique()) == 4 * 3 * 3
    assert batch.world.variable("steps").tolist() == [[4.0]] * 3


@pytest.mark.parametrize("by_name", [False, True])
def test_import_tasks_reads_an_edited_file_again(tmp_path, monkeypatch, make_env, by_name):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"edited_{by_name}.py"
    for steps in (11, 22):
        path.write_text(
            "from manibench.envs import tasks\n@tasks.register_task('Mine-v0')\n"
            f"class Mine(tasks.TASKS['PushCube-v1']):\n    max_episode_steps = {steps}\n"
        )
        import_tasks(path.stem if by_name else path)
        assert make_env("Mine-v0").max_episode_steps == steps
