"""Recording, reading and replaying trajectories."""

import json
import pickle
import re
import shutil
import sys

import h5py
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import PICK_CUBE, ROOT, assert_identical, decode, random_actions, rows, run_ppo, run_python
from manibench import cli
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.writer import TrajectoryWriter, describe_recording
from manibench.envs import Expert, UsageError, make
from manibench.envs.utils.tensors import tree_map
from manibench.wrappers import ActionRepeatWrapper, CPUGymWrapper, ManiSkillVectorEnv, RecordEpisode, TrajectoryDataset
from recordings import command, demos, load, recorder

VERSION_1 = ROOT / "tests/data/trajectory_v1.h5"
SMALL = {"width": 24, "height": 16}


def test_episodes_are_cut_right_under_any_resets(tmp_path_factory):
    """Against a list for each env, kept by hand."""

    @settings(max_examples=8)
    @given(st.lists(st.none() | st.sets(st.integers(0, 2)), min_size=5, max_size=20))
    def check(script):
        folder = tmp_path_factory.mktemp("cuts")
        base = make("PushCube-v1", num_envs=3, max_episode_steps=4, obs_mode="state+rgb", sensor_configs=SMALL)
        env = ManiSkillVectorEnv(recorder(base, folder))
        observation, _ = env.reset(seed=1)
        running, finished = [([rows(observation, i)], []) for i in range(3)], []
        for chosen, action in zip(script, random_actions(env, len(script)), strict=True):
            if chosen is None:
                observation, _, _, truncated, info = env.step(action)
                for i, (observations, actions) in enumerate(running):
                    observations.append(rows(info.get("final_observation", observation), i))
                    actions.append(action[i])
                chosen = truncated.nonzero()[:, 0].tolist()
            else:
                observation, _ = env.reset(options={"env_idx": sorted(chosen)})
            for i in sorted(chosen):
                finished.append(running[i])
                running[i] = [rows(observation, i)], []
        env.close()
        expected, (episodes, index) = [each for each in finished + running if each[1]], load(folder / "t.h5")
        assert [entry["elapsed_steps"] for entry in index["episodes"]] == [len(actions) for _, actions in expected]
        for episode, (observations, actions) in zip(episodes, expected, strict=True):
            assert_identical(episode["obs"], tree_map(lambda *steps: torch.stack(steps), *observations))
            assert_identical(episode["actions"], torch.stack(actions))
            assert_identical(episode["env_states"]["articulations"]["panda"][:, 13:31], episode["obs"]["state"][:, :18])
            assert episode["truncated"].tolist() == [step == 3 for step in range(len(actions))]

    check()


def test_one_plain_env_is_recorded_from_the_state_that_it_was_put_in(make_env, tmp_path):
    env = recorder(CPUGymWrapper(make_env()), tmp_path)
    env.reset(seed=7)
    state = make_env().get_state_dict()
    env.base_env.set_state_dict(state)
    env.step(np.zeros(8, np.float32))
    env.close()
    ((episode,), index) = load(tmp_path / "t.h5")
    assert_identical(rows(episode["env_states"], [0]), state)
    assert_identical(episode["obs"][:1], make_env().get_obs())
    assert index["episodes"][0]["episode_seed"] == 7


def test_successes_only_and_a_video_for_each_env_or_camera(make_env, tmp_path):
    views = {"render_mode": "all", "sensor_configs": SMALL, "human_render_camera_configs": {"width": 32, "height": 32}}
    base = make_env(num_envs=3, **views)
    inner = recorder(base, tmp_path, successes_only=True, save_video=True, video_per="env")
    env, expert, lengths = ManiSkillVectorEnv(inner), Expert(base), {}
    for step in range(50):
        solved = env.step(expert() * torch.tensor([[1.0], [0.0], [1.0]]))[2]
        lengths = dict.fromkeys(solved.nonzero()[:, 0].tolist(), step + 1) | lengths
    env.close()
    assert sorted(len(episode["actions"]) for episode in load(tmp_path / "t.h5")[0])[:2] == sorted(lengths.values())
    assert {path.name: len(decode(path)[0]) for path in tmp_path.glob("0_*.mp4")} == {
        f"0_env{index}.mp4": length + 1 for index, length in lengths.items()
    }
    assert lengths.keys() == {0, 2}

    with RecordEpisode(make_env(num_envs=2, **views), tmp_path / "cameras", False, video_per="camera") as env:
        env.step(None)
    shapes = {path.name: decode(path)[0].shape for path in (tmp_path / "cameras").iterdir()}
    assert shapes == {"0_render_camera.mp4": (2, 32, 64, 3), "0_base_camera.mp4": (2, 16, 96, 3)}


@pytest.mark.parametrize(
    ("env_id", "flags"),
    [
        ("PegInsertionSide-v1", ["--randomize", "--control_mode=pd_ee_target_delta_pose"]),
        ("TwoRobotPickCube-v1", []),
        ("RollBall-v1", []),
    ],
)
@pytest.mark.slow
def test_our_recordings_replay_exactly(tmp_path, capsys, env_id, flags):
    source = demos(capsys, tmp_path / "démo 1.h5", env_id, 3, *flags)
    report = command(capsys, "replay", source, f"--output={tmp_path / 'actions.h5'}", "--num_envs=2")
    assert "3 end in success (3 in the recording)" in report
    assert "3 repeat every recorded state exactly" in report
    command(capsys, "replay", source, "--by=states", f"--output={tmp_path / 'states.h5'}")
    expected, by_actions, by_states = (
        dict(enumerate(load(tmp_path / name)[0])) for name in (source.name, "actions.h5", "states.h5")
    )
    assert_identical(by_actions, expected)
    torch.testing.assert_close(by_states, expected, rtol=0, atol=1e-4)


def test_a_replay_gives_images_videos_and_other_actions(tmp_path, capsys):
    source = demos(capsys, tmp_path / "t.h5", "PickCube-v1", 6)
    flags = ["--obs_mode=rgbd", "--image_size=20", "--reward_mode=sparse", "--count=1", f"--video={tmp_path}"]
    command(capsys, "replay", source, "--by=states", f"--output={tmp_path / 'rgb.h5'}", *flags)
    (episode,), _ = load(tmp_path / "rgb.h5")
    steps = len(episode["actions"])
    assert episode["obs"]["sensor_data"]["base_camera"]["depth"].shape == (steps + 1, 20, 20, 1)
    assert episode["rewards"].tolist() == [0] * (steps - 1) + [1]
    assert len(decode(tmp_path / "traj_0.mp4")[0]) == steps + 1
    for mode, size in (("pd_ee_delta_pose", 7), ("pd_joint_pos", 8), ("pd_joint_vel", 8), ("pd_ee_pose", 7)):
        command(capsys, "replay", source, f"--control_mode={mode}", f"--output={tmp_path / mode}.h5")
        episodes, index = load(tmp_path / f"{mode}.h5")
        assert (index["episodes"][0]["control_mode"], episodes[0]["actions"].shape[1]) == (mode, size)
        assert np.median([each["obs"][-1, -3:].norm() for each in episodes]) < 0.025  # The cube's way to the goal.


def test_demos_are_in_seed_order_and_the_same_for_any_batch_size(tmp_path, capsys):
    """With this time limit the slower half fail, and the next seeds take their places."""
    found, flags = [], ["--noise=0.1", "--env_kwargs", "max_episode_steps=32"]
    for size in (2, 5):
        episodes, index = load(demos(capsys, tmp_path / f"{size}.h5", "PickCube-v1", 5, f"--num_envs={size}", *flags))
        found.append(dict(enumerate(episodes)))
        numbers = [entry["manibench"]["seed"] >> 32 for entry in index["episodes"]]
        assert numbers == sorted(set(numbers)) != list(range(5))
        assert all(each["success"].nonzero().flatten().tolist() == [len(each["actions"]) - 1] for each in episodes)
    assert_identical(*found)
    command(capsys, "demos", f"--checkpoint={PICK_CUBE}", "--count=3", f"--output={tmp_path / 'rl.h5'}")
    assert [entry["success"] for entry in load(tmp_path / "rl.h5")[1]["episodes"]] == [True] * 3


def test_noisy_demos_keep_the_experts_labels_and_replay_exactly_and_in_order(tmp_path, capsys, make_env):
    source = demos(capsys, tmp_path / "t.h5", "PickCube-v1", 4, "--noise=0.1")
    episodes, index = load(source)
    assert (lengths := [len(each["actions"]) for each in episodes]) != sorted(lengths)
    env = make_env("PickCube-v1")
    env.reset(seed=index["episodes"][0]["manibench"]["seed"])
    expert = Expert(env)
    for label, executed in zip(episodes[0]["actions"], episodes[0]["executed_actions"], strict=True):
        torch.testing.assert_close(expert()[0], label)
        env.step(executed)
    noise = torch.cat([(each["executed_actions"] - each["actions"])[each["actions"].abs() < 0.6] for each in episodes])
    assert noise.std() == pytest.approx(0.1, rel=0.1)
    assert "4 repeat every recorded state" in command(capsys, "replay", source, f"--output={tmp_path / 'again.h5'}")
    assert_identical(dict(enumerate(load(tmp_path / "again.h5")[0])), dict(enumerate(episodes)))


def test_a_recorder_around_repeated_actions_writes_the_tasks_own_steps(tmp_path, capsys, make_env):
    env = ManiSkillVectorEnv(recorder(ActionRepeatWrapper(make_env(num_envs=2, max_episode_steps=6), 3), tmp_path))
    for action in (1.0, -1.0):
        env.step(torch.full((2, 8), action))
    env.close()
    assert [each["actions"][:, 0].tolist() for each in load(tmp_path / "t.h5")[0]] == [[1] * 3 + [-1] * 3] * 2
    assert "2 repeat every recorded state" in command(capsys, "replay", tmp_path / "t.h5")


def test_a_replay_that_draws_nothing_needs_nothing_of_how_the_file_was_drawn(tmp_path, capsys):
    source = demos(capsys, tmp_path / "t.h5", "PushCube-v1", 1)
    index = json.loads(source.with_suffix(".json").read_text())
    del index["manibench"]
    index["env_info"]["env_kwargs"] |= {"parallel_in_single_scene": True, "sensor_configs": {"shader_pack": "rt"}}
    source.with_suffix(".json").write_text(json.dumps(index))
    assert "1 end in success" in command(capsys, "replay", source, f"--output={tmp_path / 'state.h5'}")
    with pytest.raises(SystemExit, match="2"):
        command(capsys, "replay", source, f"--video={tmp_path}")
    assert "parallel_in_single_scene" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts the bytes.")
def test_ten_times_the_episodes_write_about_ten_times_the_bytes(tmp_path, make_env):
    header, written = describe_recording(make_env()), []
    for count in (100, 1000):
        before, writer = psutil.Process().io_counters().write_chars, TrajectoryWriter(tmp_path / f"{count}.h5", header)
        for i in range(count):
            writer.add({"actions": np.zeros((1, 8), np.float32)}, {"elapsed_steps": 1, "note": "x" * 200})
            if i % 4 == 3:
                writer.commit()
        writer.finish()
        written.append(psutil.Process().io_counters().write_chars - before)
    assert written[1] < 15 * written[0]


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_the_datasets_windows_stay_within_their_episodes(tmp_path, capsys, obs_mode):
    path = demos(capsys, tmp_path / "t.h5", "PushCube-v1", 2, f"--obs_mode={obs_mode}", "--image_size=24")
    dataset = TrajectoryDataset(path, obs_horizon=2, action_horizon=3)
    dataset[0]
    episodes = load(path)[0]  # With the dataset's file open.
    length = len(episodes[0]["actions"])
    last, first = dataset[length - 2], dataset[length]
    assert [(item["episode"], item["step"]) for item in (last, first)] == [(0, length - 2), (1, 0)]
    assert_identical(last["action"], episodes[0]["actions"][[-2, -1, -1]])
    assert_identical(last["obs"], rows(episodes[0]["obs"], [length - 3, length - 2]))
    assert_identical(first["obs"], rows(episodes[1]["obs"], [0, 0]))
    assert (last["action_is_pad"].tolist(), first["obs_is_pad"].tolist()) == ([False, False, True], [True, False])
    stored = pickle.dumps(dataset)
    del dataset  # Its temporary files go with it.
    assert_identical(pickle.loads(stored)[length], first)


def test_the_dataset_has_each_step_of_each_file(tmp_path, capsys):
    paths = [demos(capsys, tmp_path / f"{n}.h5", "PushCube-v1", n, "--obs_mode=rgb", "--image_size=24") for n in (1, 2)]
    episodes, dataset = [each for path in paths for each in load(path)[0]], TrajectoryDataset(paths)
    assert len(dataset) == sum(len(each["actions"]) for each in episodes)
    assert_identical(dataset[-1]["obs"], rows(episodes[-1]["obs"], -2))
    loader = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=50)
    assert_identical(
        torch.cat([batch["action"] for batch in loader]), torch.cat([each["actions"] for each in episodes])
    )
    with pytest.raises(UsageError, match="obs_mode 'state'"):
        TrajectoryDataset([paths[0], VERSION_1])


def test_evaluating_with_a_script_records_a_trajectory(tmp_path):
    flags = ["--render_mode=sensors", "--env_kwargs", "max_episode_steps=3"]
    folder = run_ppo("state", tmp_path, *flags)
    run_ppo("state", tmp_path, *flags, "--evaluate", f"--checkpoint={folder / 'final_ckpt.pt'}")
    assert [each["obs"].shape for each in load(folder / "test_videos/trajectory.h5")[0]] == [(4, 35)] * 2


def test_a_version_1_file_opens_and_replays(capsys):
    assert TrajectoryDataset(VERSION_1)[0]["obs"].shape == (35,)
    assert "1 end in success" in command(capsys, "replay", VERSION_1, "--by=states")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_json_saved_on_windows_is_read(tmp_path, encoding):
    shutil.copy(VERSION_1, tmp_path / "t.h5")
    (tmp_path / "t.json").write_text(VERSION_1.with_suffix(".json").read_text(), encoding=encoding, newline="\r\n")
    with TrajectoryFile(tmp_path / "t.h5") as copy, TrajectoryFile(VERSION_1) as original:
        assert (copy.episodes, copy.env_kwargs) == (original.episodes, original.env_kwargs)


def edit_json(old, new):
    return lambda path: path.with_suffix(".json").write_text(path.with_suffix(".json").read_text().replace(old, new))


def link_outside(path):
    with h5py.File(path, "a") as file:
        del file["traj_0/actions"]
        file["traj_0/actions"] = h5py.ExternalLink(str(VERSION_1), "traj_0/actions")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.with_suffix(".json").unlink(), "t.json is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.write_text("a letter"), "not one"),
        (lambda path: h5py.File(path, "w").close(), "does not hold"),
        (lambda path: path.with_suffix(".json").write_text('{"episodes": ['), "Cannot read"),
        (lambda path: path.with_suffix(".json").write_text("{}"), "has no 'env_info'"),
        (edit_json('"format_version": 1', '"format_version": 2'), "format version 2.*Upgrade"),
        (edit_json("PushCube-v1", "StackCube-v1"), "cube"),
        (edit_json("PushCube-v1", "os:PushCube-v1"), "Unknown env_id"),
        (edit_json("pd_joint_delta_pos", "pd_ee_delta_pos"), "actions must be 4"),
        (edit_json('"elapsed_steps": ', '"elapsed_steps": 1'), "should have"),
        (link_outside, "is a link"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, capsys, damage, message):
    for ending in (".h5", ".json"):
        shutil.copy(VERSION_1.with_suffix(ending), tmp_path / f"t{ending}")
    damage(tmp_path / "t.h5")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(SystemExit):
        cli.main(["replay", str(tmp_path / "t.h5"), f"--output={tmp_path / 'new/out.h5'}"])
    error = capsys.readouterr().err
    assert re.search(message, error)
    assert str(tmp_path / "t.") in error
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("arguments", [["replay", str(VERSION_1)], ["demos", "PushCube-v1", "--count=1"]])
def test_an_output_that_cannot_be_written_is_named(tmp_path, capsys, arguments):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        cli.main([*arguments, f"--output={tmp_path / 'file/out.h5'}"])
    assert str(tmp_path / "file/out.h5") in capsys.readouterr().err


def test_maniskill_and_we_read_each_others_files(vulkan, tmp_path, capsys):
    steps = {}
    for env_id in ("PickCube-v1", "TwoRobotStackCube-v1", "PickCubeSO100-v1"):
        episodes, _ = load(demos(capsys, tmp_path / f"ours/{env_id}.h5", env_id, 2, "--control_mode=pd_joint_pos"))
        steps[env_id] = sum(len(episode["actions"]) for episode in episodes)
    process = run_python(ROOT / "tests/data/maniskill_trajectories.py", tmp_path)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert {env_id: result["steps"] for env_id, result in results.items()} == steps
    assert results["PickCube-v1"]["replayed"] >= 1  # Its tool keeps the episodes that succeed.

    for env_id in ("PickCube-v1", "PegInsertionSide-v1"):
        source, output = tmp_path / f"theirs/{env_id}.h5", tmp_path / f"{env_id}.h5"
        report = command(capsys, "replay", source, "--by=states", f"--output={output}")
        assert re.search(r"([12]) end in success \(\1 in the recording", report)
        theirs, ours = (sorted(load(path)[0], key=lambda each: len(each["actions"])) for path in (source, output))
        for first, second in zip(theirs, ours, strict=True):
            differs = (first["obs"] - second["obs"]).abs() >= 1e-4  # Only `is_grasped` may, as it begins or ends.
            assert differs.any(dim=0).sum() <= 1
            assert differs.sum() <= 2
            assert ((first["rewards"] - second["rewards"]).abs() < 1e-4).float().mean() > 0.8
    command(capsys, "replay", tmp_path / "theirs/PickCube-v1.h5", f"--output={tmp_path / 'actions.h5'}")
    assert all(episode["obs"][-1, -3:].norm() < 0.035 for episode in load(tmp_path / "actions.h5")[0])
