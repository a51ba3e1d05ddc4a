"""What a user gives is used, refused or named in a warning."""

import pytest

from helpers import PICK_CUBE, ROOT
from manibench import cli
from manibench.baselines import configure, started
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS, Camera, look_at, register_task
from manibench.envs.utils.errors import say_once

PUSH_CUBE = TASKS["PushCube-v1"]
TRAJECTORY = ROOT / "tests/data/trajectory_v1.h5"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    say_once.cache_clear()


@pytest.mark.parametrize(
    ("hook", "ours"),
    [("compute_dense_reward", "reward_terms"), ("_get_obs_extra", "observe"), ("_after_control_step", "after_step")],
)
def test_one_of_maniskills_hooks_is_refused_with_our_name_even_from_a_mixin(hook, ours):
    mixin = type("Mixin", (), {hook: lambda self: None})
    with pytest.raises(UsageError, match=f"in place of {hook}, use `{ours}`"):
        register_task("Ported-v0")(type("Ported", (mixin, PUSH_CUBE), {}))


def test_a_misspelt_name_of_a_task_gets_a_warning_and_a_helper_does_not(capsys):
    register_task("Mine-v0")(type("Mine", (PUSH_CUBE,), {"goal_raduis": 0.05, "distance_to_wall": lambda self: 0}))
    assert capsys.readouterr().err == "Warning: manibench does not read Mine.goal_raduis. Did you mean goal_radius?\n"


def test_arguments_of_make_that_change_nothing_get_a_warning(make_env, capsys):
    make_env(shader_dir="rt", sim_config={"njmax": 99, "sim_freq": 200}, sensor_configs={"shader_pack": "rt"})
    named = ("shader_dir", "sim_config njmax", "sensor_configs shader_pack")
    assert capsys.readouterr().err.splitlines() == [f"Warning: {name} has no effect on mujoco_cpu." for name in named]


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ({"num_video_envs": 2, "keep_checkpoints": 3, "gamma": 0.5}, []),
        ({"image_size": 32, "wandb_group": "g"}, ["image_size", "wandb_group"]),
        (
            {"capture_video": False, "num_video_envs": 2, "tf32": True},
            ["num_video_envs", "tf32"],
        ),
        ({"evaluate": True, "checkpoint": PICK_CUBE, "gamma": 0.5, "seed": 2}, ["gamma"]),
    ],
)
def test_flags_that_a_run_will_not_read_get_a_warning(capsys, flags, idle):
    with started(configure(num_eval_envs=1, **flags)):
        lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines if "has no effect" in line] == [f"--{name}" for name in idle]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["evaluate", PICK_CUBE, "--pictures=p"], "--pictures needs --robustness"),
        (["evaluate", PICK_CUBE, "--robustness", "--videos=v"], "makes no videos"),
        (["evaluate", PICK_CUBE, "--randomize", "--env_kwargs=randomization=robustness-v1"], "would have no effect"),
        (["replay", TRAJECTORY, "--successes_only"], "need --output"),
        (["replay", TRAJECTORY, "--obs_mode=rgb"], "need --output or --video"),
        (["bench", "--seeds=1"], "need --learn"),
        (["parity", "--train", f"--checkpoint={PICK_CUBE}"], "Give one of them"),
        (["list", "PushCube-v1", "--maniskill"], "Give only one"),
        (["report", ROOT / "tests/data/score_v2.json", "nowhere"], "nowhere, which does not exist"),
    ],
)
def test_a_command_refuses_a_flag_that_it_would_not_use(capsys, words, message):
    with pytest.raises(SystemExit):
        cli.main(list(map(str, words)))
    assert message in capsys.readouterr().err


def test_demos_warns_of_an_image_size_without_images(tmp_path, capsys):
    cli.main(["demos", "PushCube-v1", "--count=1", "--image_size=32", f"--output={tmp_path / 'd.h5'}"])
    assert "--image_size has no effect" in capsys.readouterr().err


def test_a_calibrated_camera_keeps_its_view_at_another_size(make_env):
    matrix = ((150.0, 0.0, 82.0), (0.0, 150.0, 58.0), (0.0, 0.0, 1.0))
    camera = Camera("side", look_at((0.0, 0.6, 0.4), (0.0, 0.0, 0.1)), 159, 120, intrinsic=matrix)
    register_task("Calibrated-v0")(type("Calibrated", (PUSH_CUBE,), {"sensors": (camera,)}))
    whole, narrow = (
        make_env("Calibrated-v0", obs_mode="segmentation", sensor_configs=size).get_obs()["sensor_data"]["side"]
        for size in ({}, {"width": 53, "height": 40})
    )
    assert (whole["segmentation"][:, 1::3, 1::3] == narrow["segmentation"]).float().mean() > 0.98
