"""Export, training and both evaluations, against the real LeRobot. `.ci/run` makes a Python 3.12 for these."""

import errno
import importlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from helpers import decode
from manibench import cli
from manibench.baselines.evaluation.lerobot_data import load_data
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs.utils.tensors import tree_map

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("lerobot") is None, reason="needs the lerobot extra"),
    pytest.mark.filterwarnings("ignore"),
]

TINY_ACT = """--policy.type=act --policy.push_to_hub=false --trackio.enable=false --policy.device=cpu --num_workers=0
--policy.pretrained_backbone_weights=null --policy.use_vae=false --policy.dim_model=32 --policy.dim_feedforward=32
--policy.n_encoder_layers=1 --policy.chunk_size=4 --policy.n_action_steps=3 --steps=2 --batch_size=2""".split()  # noqa: SIM905
STEPS = 7
"""No multiple of the chunk, so that one is left unfinished."""


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        yield


def lerobot(command, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [f"lerobot-{command}", *map(str, flags)])
        importlib.import_module(f"lerobot.scripts.lerobot_{command}").main()


def demos(folder, env_id, *flags, count=1):
    cli.main(["demos", env_id, f"--count={count}", "--num_threads=1", f"--output={folder / 'd.h5'}", *flags])
    return folder / "d.h5"


def export(path, *flags, name="set"):
    cli.main(["export", str(path), "--format=lerobot", f"--output={path.parent / name}", *flags])
    return path.parent / name


def load(folder):
    from lerobot.datasets import LeRobotDataset

    return LeRobotDataset("local/set", root=folder, video_backend="pyav")


def train(folder, *flags):
    """With relative paths, as the manual has them, and from another directory than the evaluations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        lerobot("train", "--dataset.repo_id=local/set", "--dataset.root=set", "--output_dir=run", *TINY_ACT, *flags)
    return folder / "run/checkpoints/last/pretrained_model"


def our_score(policy, folder, *flags):
    arguments = ["--episodes=4", "--num_envs=2", f"--json={folder / 'ours.json'}", *flags]
    cli.main(["evaluate", str(policy), *arguments, "--env_kwargs", f"max_episode_steps={STEPS}"])
    return json.loads((folder / "ours.json").read_text())


def eval_flags(policy, folder):
    episodes = [
        "--seed=0",
        "--eval.n_episodes=4",
        "--eval.batch_size=2",
        f'--env.kwargs={{"max_episode_steps": {STEPS}}}',
    ]
    return ["--env.type=manibench", f"--policy.path={policy}", f"--output_dir={folder / 'eval'}", *episodes]


def assert_same_returns(ours, folder):
    theirs = json.loads((folder / "eval/eval_info.json").read_text())["per_task"][0]["metrics"]["sum_rewards"]
    assert theirs == pytest.approx([episode["return"] for episode in ours["episodes"]], rel=1e-4)
    assert len(set(theirs)) == 4


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    export(demos(folder, "PickCube-v1", "--obs_mode=rgb", "--image_size=32", "--control_mode=pd_ee_delta_pos", count=2))
    return train(folder)


def test_lerobot_eval_and_our_protocol_play_the_same_episodes(policy, tmp_path, capsys):
    command = [Path(sys.executable).with_name("lerobot-eval"), "--env.task=PickCube-v1", *eval_flags(policy, tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    ours = our_score(policy.parents[2], tmp_path, f"--videos={tmp_path / 'videos'}", "--max_videos=1", "--name=ACT")
    assert_same_returns(ours, tmp_path)
    assert "Pick up the red cube" in (tmp_path / "eval/task_descriptions.json").read_text()
    assert len(decode(tmp_path / "videos/episode_0.mp4")[0]) == STEPS + 1
    assert ours["step"] == 2
    cli.main(["report", str(tmp_path / "ours.json"), f"--output={tmp_path / 'report'}"])
    assert "ACT, rgb, from demonstrations" in capsys.readouterr().out


def test_the_robustness_suite_takes_it(policy, tmp_path):
    ours = our_score(policy, tmp_path, "--robustness", "--episodes=1", f"--pictures={tmp_path}")
    assert ours["conditions"]["lighting"]["return"]["mean"] != ours["return"]["mean"]


def test_a_mismatch_names_both_values(policy, tmp_path, capsys):
    for flags, message in [
        (["--env_id=PushCube-v1"], "env_id is 'PickCube-v1' in the data and 'PushCube-v1' here"),
        (["--env_kwargs", "sensor_configs.width=64"], "base_camera width is 32 in the data and 64 here"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["evaluate", str(policy), "--episodes=1", *flags])
        assert message in capsys.readouterr().err
    for flag, message in [
        ("--env.fps=30", "control_freq is 20 in the data and 30 here"),
        ("--env.control_mode=pd_joint_pos", "'pd_ee_delta_pos' in the data and 'pd_joint_pos' here"),
    ]:
        with pytest.raises(ValueError, match=message):
            lerobot("eval", *eval_flags(policy, tmp_path), flag)


def test_a_moved_policy_is_not_scored_by_another_dataset_of_the_same_name(policy, tmp_path, monkeypatch, capsys):
    moved = shutil.copytree(policy, tmp_path / "moved", copy_function=os.link)
    monkeypatch.chdir(tmp_path)
    export(demos(tmp_path, "PushCube-v1", "--obs_mode=rgb", "--image_size=32", "--control_mode=pd_ee_delta_pos"))
    for flags, message in (([], "other actions in"), (["--dataset=set"], "has the shape [29]")):
        with pytest.raises(SystemExit, match="2"):
            our_score(moved, tmp_path, *flags)
        assert message in capsys.readouterr().err
    assert our_score(moved, tmp_path, f"--dataset={policy.parents[3] / 'set'}")["env_kwargs"]["env_id"] == "PickCube-v1"


def test_a_state_policy_is_evaluated_in_training_and_after_it(tmp_path):
    export(demos(tmp_path, "PushCube-v1"))
    during = ["--env.type=manibench", "--env_eval_freq=2", "--eval.n_episodes=1", "--eval.max_episode_steps=2"]
    policy = train(tmp_path, *during)
    assert list((tmp_path / "run/eval").rglob("*.mp4"))
    lerobot("eval", *eval_flags(policy, tmp_path), "--eval.use_async_envs=false")
    assert_same_returns(our_score(policy, tmp_path), tmp_path)


@pytest.mark.parametrize(("storage", "most_error", "most_millimetres"), [("images", 1e-4, 0), ("video", 6, 5)])
def test_lerobot_loads_what_was_recorded(tmp_path, storage, most_error, most_millimetres):
    rate = "--env_kwargs", "sim_config.control_freq=25"
    path = demos(tmp_path, "PickCube-v1", "--obs_mode=rgbd", "--image_size=64", *rate, count=2)
    dataset = load(export(path, f"--storage={storage}"))
    assert (dataset.fps, dataset.meta.robot_type, dataset.num_episodes) == (25, "panda", 2)
    with h5py.File(path) as file:
        first, second = file["traj_0"], file["traj_1"]
        assert len(dataset) == len(first["actions"]) + len(second["actions"])
        item, camera = dataset[len(first["actions"]) + 10], second["obs/sensor_data/base_camera"]
        assert item["task"] == "Pick up the red cube and hold it still at the goal."
        np.testing.assert_array_equal(item["action"], second["actions"][10])
        np.testing.assert_array_equal(item["observation.state"][:18], second["env_states/articulations/panda"][10, 13:])
        decoded = 255 * item["observation.images.base_camera"].permute(1, 2, 0).numpy()
        errors = np.abs(camera["rgb"][:] - decoded).mean(axis=(1, 2, 3))
        assert errors.argmin() == 10
        assert errors[10] < most_error
        depth = camera["depth"][10, :, :, 0]
        depth_errors = np.abs(item["observation.images.base_camera_depth"][0].numpy() - depth)
        assert depth_errors[(depth > 0) & (depth < 2000)].max() <= most_millimetres
    with TrajectoryFile(path) as file:
        seen = tree_map(torch.from_numpy, file.read(1, "obs", slice(10, 11)))
    in_evaluation = load_data(dataset.root).inputs(seen)["observation.images.base_camera_depth"]
    np.testing.assert_array_equal(in_evaluation, depth[None, None])
    assert in_evaluation.shape[1:] == item["observation.images.base_camera_depth"].shape


def test_simulated_episodes_merge_with_a_real_arms_and_replay_in_its_units(tmp_path):
    from lerobot.datasets import LeRobotDataset
    from lerobot.datasets.aggregate import aggregate_datasets
    from lerobot.envs import make_env_config, make_task_env
    from lerobot.robots.so_follower import SOFollower
    from lerobot.utils.feature_utils import hw_to_dataset_features
    from lerobot.utils.import_utils import register_third_party_plugins

    rate = "--env_kwargs", "sim_config.sim_freq=150", "sim_config.control_freq=30"
    path = demos(
        tmp_path, "PickCubeSO100-v1", "--obs_mode=rgb", "--image_size=64", "--control_mode=pd_joint_pos", *rate
    )
    simulated = export(path, "--real_arm", "--camera_names", "base_camera=front")
    motors = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
    joints = {f"{motor}.pos": float for motor in motors}
    features = hw_to_dataset_features(joints, "action") | hw_to_dataset_features(
        joints | {"front": (64, 64, 3)}, "observation"
    )
    real = LeRobotDataset.create("local/real", 30, features, tmp_path / "real", SOFollower.name)
    for _ in range(3):
        frame = {
            key: np.zeros(each["shape"], "uint8" if "images" in key else "float32") for key, each in features.items()
        }
        real.add_frame(frame | {"task": "Rest."})
    real.save_episode()
    real.finalize()
    aggregate_datasets(["local/set", "local/real"], "local/both", [simulated, real.root], tmp_path / "both")
    assert load(tmp_path / "both").num_episodes == 2

    register_third_party_plugins()
    env = make_task_env(make_env_config("manibench", dataset=str(simulated)))
    env.reset(seed=0)
    wanted = np.float32([[20, -10, 10, 60, 45, 80]])
    for _ in range(45):
        observation, *_ = env.step(wanted)
    env.close()
    assert observation["observation.state"] == pytest.approx(wanted, abs=0.5)
    assert observation.keys() == features.keys() - {"action"}


def test_a_full_disk_or_a_kill_leaves_no_dataset_and_the_same_command_finishes(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    path, save = demos(tmp_path, "PushCube-v1", "--obs_mode=rgb", "--image_size=64", count=2), Image.Image.save
    before = set(tmp_path.iterdir())

    def cut_short(image, file, **options):
        save(image, file, **options)
        if Path(file).stem.endswith("05"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(Image.Image, "save", cut_short)
        export(path)
    assert set(tmp_path.iterdir()) == before

    script = """
import os, signal, sys, tempfile
from lerobot.datasets import dataset_writer
from manibench import cli
def die(*_):
    tempfile.mkstemp()
    os.kill(os.getpid(), signal.SIGKILL)
dataset_writer.concatenate_video_files = die
cli.main(sys.argv[1:])
"""
    command = [sys.executable, "-c", script, "export", path, "--format=lerobot", "--storage=video", "--output=set"]
    killed = subprocess.run(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path / "temporary")})
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "set").exists()
    assert not list((tmp_path / "temporary").glob("tmp*"))
    assert load(export(path, "--storage=video")).num_episodes == 2
    assert set(tmp_path.iterdir()) == before | {tmp_path / "set"}
