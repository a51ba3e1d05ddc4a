"""What is handed to LeRobot. It needs Python 3.12, so test_lerobot_round_trip.py has all that runs the library."""

import importlib.util
import json
import math
import shutil

import numpy as np
import pytest
import torch

from helpers import ROOT
from manibench import cli
from manibench.baselines import evaluate
from manibench.data.lerobot_columns import plan_dataset, plan_record
from manibench.data.lerobot_export import episode_table
from manibench.data.lerobot_record import DatasetRecord
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS, register_task
from manibench.wrappers import FrameStack, RecordEpisode

HAS_LEROBOT = importlib.util.find_spec("lerobot") is not None
STATE, ENVIRONMENT_STATE = "observation.state", "observation.environment_state"
SMALL = {"width": 16, "height": 16}


@pytest.fixture
def record(tmp_path, make_env):
    def write(env_id="PickCube-v1", wrap=lambda env: env, **arguments):
        env, name = make_env(env_id, **arguments), f"d{len(list(tmp_path.glob('*.h5')))}"
        with RecordEpisode(wrap(env), tmp_path, save_trajectory=True, trajectory_name=name, save_video=False) as env:
            env.reset(seed=7)
            for _ in range(3):
                env.step(torch.full(env.action_space.shape, 0.1))
        return tmp_path / f"{name}.h5"

    return write


def named_columns(path, **flags):
    """Under each of LeRobot's keys, the first episode's columns by name; and its simulator's states."""
    with TrajectoryFile(path) as file:
        plan = plan_dataset(file, **flags)
        table, states = episode_table(file, 0, plan), file.read(0, "env_states")
    names = plan.vectors | {"action": plan.action_names}
    return {key: dict(zip(names[key], table[key].T, strict=True)) for key in names}, states


@pytest.mark.parametrize(
    ("obs_mode", "goal_key", "has_cube"),
    [
        ("state", ENVIRONMENT_STATE, True),
        ("state_dict", ENVIRONMENT_STATE, True),
        ("rgb", STATE, False),
        ("rgb+state", STATE, True),
    ],
)
def test_columns_hold_what_they_are_named_and_pixel_policies_get_the_goal(record, obs_mode, goal_key, has_cube):
    columns, states = named_columns(record(obs_mode=obs_mode, **{"sensor_configs": SMALL} if "rgb" in obs_mode else {}))
    robot = states["articulations"]["panda"][:-1]
    np.testing.assert_array_equal(columns[STATE]["qpos.panda_joint4"], robot[:, 13 + 3])
    np.testing.assert_array_equal(columns[STATE]["qvel.panda_joint2"], robot[:, 13 + 9 + 1])
    np.testing.assert_array_equal(columns[goal_key]["goal_pos.z"], states["actors"]["goal_site"][:-1, 2])
    assert "obj_pose.qz" not in columns[STATE]
    assert (ENVIRONMENT_STATE in columns) == has_cube
    if has_cube:
        np.testing.assert_array_equal(columns[ENVIRONMENT_STATE]["obj_pose.qz"], states["actors"]["cube"][:-1, 6])


@pytest.mark.parametrize(
    ("env_id", "control_mode"),
    [
        ("TwoRobotPickCube-v1", "pd_ee_target_delta_pose"),
        ("PushCube-v1", "pd_joint_pos_vel"),
        *(pytest.param(name, None, marks=[pytest.mark.slow, pytest.mark.long]) for name in TASKS),
    ],
)
def test_every_column_has_a_name_of_its_own(make_env, env_id, control_mode):
    plan = plan_record({"env_id": env_id, "obs_mode": "state", "control_mode": control_mode})
    env = make_env(**plan.env_kwargs)
    places = [place for columns in plan.vectors.values() for place in columns.values()]
    assert sorted(places) == list(range(env.get_obs().shape[1]))
    assert len(set(plan.action_names)) == sum(each.size for each in env.simulation.controllers.values())
    assert all(name.startswith(env.control_mode) for name in plan.action_names)


def test_the_real_arms_units_are_degrees_and_a_share_of_the_jaws_range(record):
    path = record("PickCubeSO100-v1", obs_mode="rgb", control_mode="pd_joint_pos", sensor_configs=SMALL)
    columns, states = named_columns(path, real_arm=True, keep=["goal_pos"])
    joints = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
    assert list(columns["action"]) == [f"{joint}.pos" for joint in joints]
    assert list(columns[STATE]) == [*columns["action"], "goal_pos.x", "goal_pos.y", "goal_pos.z"]
    assert columns[STATE]["wrist_flex.pos"] == pytest.approx(np.degrees(states["articulations"]["so100"][:-1, 16]))
    np.testing.assert_array_equal(columns[STATE]["goal_pos.x"], states["actors"]["goal_site"][:-1, 0])
    assert columns["action"]["elbow_flex.pos"] == pytest.approx(math.degrees(0.1) + 6.8)
    with TrajectoryFile(path) as file:
        radians = plan_dataset(file, real_arm=True).action_for_env(
            torch.tensor([[90, -90, 6.8, 0, 0, j] for j in (0, 100)])
        )
    assert radians.numpy() == pytest.approx(
        np.array([[math.pi / 2, -math.pi / 2, 0, 0, 0, j] for j in (-1.1, 1.1)]), abs=1e-6
    )


def test_the_files_conditions_reach_the_evaluation_and_a_mismatch_names_both_values(record, make_env, tmp_path):
    given = {"sim_config": {"control_freq": 25}, "randomization": {"mass": 0.5}, "sensor_configs": SMALL}
    with TrajectoryFile(record(obs_mode="rgb", max_episode_steps=80, **given)) as file:
        plan_dataset(file).save(tmp_path)
    plan = DatasetRecord.load(tmp_path)
    arguments = plan.evaluation_kwargs({})
    assert arguments.items() >= given.items()
    assert plan.episodes[0]["seed"] == 7
    plan.check_env(env := make_env(**arguments))
    assert env.max_episode_steps == 50
    for change, message in [
        ({"sim_config": {}}, "control_freq is 25 in the data and 20 here"),
        ({"sensor_configs": SMALL | {"fov": 1}}, "base_camera fov is 1.570796 in the data and 1 here"),
        ({"control_mode": "pd_joint_pos"}, "control_mode is 'pd_joint_delta_pos' in the data and 'pd_joint_pos' here"),
        ({"robot_uids": "panda_wristcam"}, "robot is 'panda' in the data and 'panda_wristcam' here"),
    ]:
        with pytest.raises(UsageError, match=message):
            plan.check_env(make_env(**arguments | change))


def test_a_stored_record_opens_and_a_later_or_damaged_one_says_so(tmp_path, make_env):
    (path := tmp_path / "meta/manibench.json").parent.mkdir()
    shutil.copy(ROOT / "tests/data/lerobot_record_v1.json", path)
    plan = DatasetRecord.load(tmp_path)
    plan.check_env(make_env(**plan.evaluation_kwargs({})))
    for content, message in ((json.dumps({"format_version": 2}), "version 2"), ("{", "damaged"), ("[]", "damaged")):
        path.write_text(content)
        with pytest.raises(UsageError, match=message):
            DatasetRecord.load(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "flags", "message"),
    [
        ({"obs_mode": "none"}, [], "has no observations"),
        ({"obs_mode": "rgb+segmentation"}, [], "has segmentation images"),
        ({"wrap": lambda env: FrameStack(env, 2)}, [], "state of shape [2, 42], where its task gives [42]"),
        ({"obs_mode": "rgb", "sensor_configs": SMALL}, ["--storage=video"], "64 or more"),
        ({"obs_mode": "rgb", "sensor_configs": SMALL}, ["--camera_names", "front=top"], "Unknown camera 'front'"),
        ({}, ["--real_arm"], "needs the robot so100"),
        ({"env_id": "PickCubeSO100-v1"}, ["--real_arm"], "needs pd_joint_pos"),
        ({}, ["--keep", "goal_pos"], "needs --real_arm"),
        ({}, ["--real_arm", "--format=onnx"], "needs --format lerobot"),
        pytest.param({}, [], "Python 3.12", marks=pytest.mark.skipif(HAS_LEROBOT, reason="LeRobot is installed")),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_nothing(record, tmp_path, capsys, arguments, flags, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", str(record(**arguments)), "--format=lerobot", *flags])
    assert message in capsys.readouterr().err
    assert {path.suffix for path in tmp_path.iterdir()} == {".h5", ".json"}


def test_each_task_has_an_instruction_which_a_policy_gets_by_asking():
    assert all(task.instruction for task in TASKS.values())
    heard = set()

    def policy(observation, instruction):
        heard.add(instruction)
        return torch.zeros(len(observation), 8)

    evaluate(policy, "PushCube-v1", episodes=1, max_episode_steps=2)
    assert heard == {"Push the blue cube onto the target."}


def test_a_task_without_an_instruction_is_asked_for_one(record):
    register_task("Silent-v0")(type("Silent", (TASKS["PushCube-v1"],), {"instruction": None, "__module__": __name__}))
    with pytest.raises(UsageError, match="Silent-v0 has no instruction"):
        evaluate(lambda observation, instruction: None, "Silent-v0", episodes=1)
    with TrajectoryFile(record("Silent-v0")) as file:
        with pytest.raises(UsageError, match="--instruction"):
            plan_dataset(file)
        assert plan_dataset(file, instruction="Nudge it.").instruction == "Nudge it."
