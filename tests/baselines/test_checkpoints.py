import errno
import json
import zipfile
from pathlib import Path

import pytest
import torch

from helpers import ROOT, assert_identical, read_metrics, run_ppo
from manibench.baselines import configure, load_policy
from manibench.baselines.policies.checkpoints import read_checkpoint, write_checkpoint
from manibench.envs import UsageError
from manibench.wrappers import FlattenRGBDObservationWrapper

VERSION_1 = ROOT / "tests/data/run_v1"


@pytest.fixture(scope="module")
def rgb_checkpoint(tmp_path_factory):
    flags = ["--no_capture_video", "--control_mode=pd_joint_pos", "--image_size=48"]
    flags += ["--env_kwargs", "robot_init_qpos_noise=0.1", "max_episode_steps=3"]
    return run_ppo("rgb", tmp_path_factory.mktemp("rgb"), *flags) / "final_ckpt.pt"


def test_a_policy_rebuilds_its_env_and_acts_in_bounds(make_env, rgb_checkpoint):
    policy = load_policy(rgb_checkpoint)
    env = make_env(**policy.env_kwargs, num_envs=3)
    assert (env.control_mode, env.task.robot_init_qpos_noise, env.max_episode_steps) == ("pd_joint_pos", 0.1, 3)
    action = policy(env.get_obs())
    assert env.action_space.contains(action.numpy())  # The fourth joint's range excludes the untrained mean of 0.
    assert_identical(policy(FlattenRGBDObservationWrapper(env).get_obs()), action)
    with pytest.raises(UsageError, match=r"48, 48, 3.*128, 128, 3"):
        policy(make_env(obs_mode="rgb").get_obs())


def test_a_checkpoint_from_cuda_evaluates_on_a_cpu(rgb_checkpoint, tmp_path, capsys):
    tagged = tmp_path / "cuda.pt"
    with zipfile.ZipFile(rgb_checkpoint) as source, zipfile.ZipFile(tagged, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                content = content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            target.writestr(name, content)
    locations = set()
    torch.load(tagged, weights_only=True, map_location=lambda storage, location: locations.add(location) or storage)
    assert locations == {"cuda:0"}
    assert_identical(load_policy(tagged).state_dict(), load_policy(rgb_checkpoint).state_dict())
    run_ppo("rgb", tmp_path, "--evaluate", f"--checkpoint={tagged}", "--no_capture_video", "--no_cuda")
    assert "over 2 episodes" in capsys.readouterr().out


def test_training_starts_from_a_checkpoint(rgb_checkpoint, tmp_path):
    folder = run_ppo("rgb", tmp_path, f"--checkpoint={rgb_checkpoint}", "--no_capture_video")
    assert_identical(load_policy(folder / "ckpt_1.pt").state_dict(), load_policy(rgb_checkpoint).state_dict())


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"obs_mode": "state"}, "other PPO script"), ({"control_mode": "pd_joint_delta_pos"}, "--control_mode")],
)
def test_flags_that_contradict_the_checkpoint_are_refused(rgb_checkpoint, flags, message):
    with pytest.raises(UsageError, match=message):
        configure(checkpoint=rgb_checkpoint, **flags)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_that_is_not_a_whole_checkpoint_is_named(rgb_checkpoint, tmp_path):
    path, whole, content = (
        tmp_path / "bad.pt",
        rgb_checkpoint.read_bytes(),
        torch.load(rgb_checkpoint, weights_only=True),
    )
    for length in (0, 10, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"bad\.pt is truncated"):
            load_policy(path)
    for saved, message in [
        ([1, 2], "not a manibench checkpoint"),
        (content | {"format_version": 99}, "version 99"),
        ({key: value for key, value in content.items() if key != "spec"}, "damaged"),
        (content | {"step": Trap(tmp_path / "ran")}, "not a checkpoint"),
    ]:
        torch.save(saved, path)
        with pytest.raises(UsageError, match=rf"bad\.pt.*{message}"):
            load_policy(path)
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_leaves_the_old_file(rgb_checkpoint, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "final_ckpt.pt"
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(path, read_checkpoint(rgb_checkpoint))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"old"}


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_a_version_1_checkpoint_still_acts_as_it_did(make_env, obs_mode):
    policy = load_policy(VERSION_1 / f"{obs_mode}.pt")
    state = torch.linspace(-1, 1, policy.agent.spec.state_size)[None]
    action = policy({"state": state, "rgb": torch.arange(192, dtype=torch.uint8).view(1, 8, 8, 3)})
    assert action[0].tolist() == pytest.approx(json.loads((VERSION_1 / "actions.json").read_text())[obs_mode], abs=1e-5)
    assert policy(make_env(**policy.env_kwargs).get_obs()).shape == (1, 8)


def test_a_checkpoint_says_what_has_changed_since_it_was_saved(rgb_checkpoint, capsys):
    notices = []
    for path in (VERSION_1 / "state.pt", VERSION_1 / "rgb.pt", rgb_checkpoint):
        capsys.readouterr()
        load_policy(path)
        printed = capsys.readouterr().err
        notices.append(("PushCube-v1 has changed from version 1" in printed, "lighting has changed" in printed))
    assert notices == [(True, False), (True, True), (False, False)]


def test_a_run_still_writes_every_field_of_version_1(tmp_path):
    folder = run_ppo("state", tmp_path, "--no_capture_video", "--num_eval_steps=1")
    old, new = (json.loads((each / "config.json").read_text()) for each in (VERSION_1, folder))
    assert old.keys() <= new.keys()
    assert old["config"].keys() <= new["config"].keys()
    assert set().union(*read_metrics(VERSION_1)) <= set().union(*read_metrics(folder))
