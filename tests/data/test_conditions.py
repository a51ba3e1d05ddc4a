"""A file's rate, randomisation, cameras and seeds hold wherever it is used, or the command names the difference."""

import json
import math

import h5py
import pytest
import torch

from helpers import EVERY_TASK, PICK_CUBE, assert_identical, random_actions
from manibench.baselines import configure
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.runs.config import DemoSettings
from manibench.baselines.runs.demonstrations import load_demonstrations
from manibench.envs import UsageError
from manibench.envs.utils import poses
from manibench.envs.world.euler_actions import ContinuousAngles
from manibench.wrappers import ManiSkillVectorEnv, TrajectoryDataset
from recordings import command, demos, episodes_of, load, recorder, refusal

CAMERAS = {"width": 24, "height": 16, "fov": 1.2}
CONDITIONS = {"sim_config": {"control_freq": 10}, "randomization": {"color": 0.4}, "sensor_configs": CAMERAS}


def record(env, folder, steps=2, **options):
    env = ManiSkillVectorEnv(recorder(env, folder, **options))
    env.reset(seed=5)
    for action in random_actions(env, steps):
        env.step(action)
    env.close()
    return env.env.output_dir / f"{options.get('trajectory_name', 't')}.h5"


def edit_index(path, edit):
    index = json.loads(path.with_suffix(".json").read_text())
    edit(index)
    path.with_suffix(".json").write_text(json.dumps(index))


@pytest.mark.parametrize("env_id", EVERY_TASK)
def test_every_tasks_recordings_replay_exactly_with_their_seeds(make_env, tmp_path, capsys, env_id):
    """Two episodes of each of two envs, with every kind of randomisation."""
    arguments = {"obs_mode": "state+rgb", "sensor_configs": CAMERAS, "randomization": "robustness-v1"}
    source = record(make_env(env_id, num_envs=2, max_episode_steps=3, **arguments), tmp_path, steps=6)
    command(capsys, "replay", source, f"--output={tmp_path / 'again.h5'}", "--num_envs=3")
    assert_identical(episodes_of(tmp_path / "again.h5"), episodes_of(source))
    for new, old in zip(load(tmp_path / "again.h5")[1]["episodes"], load(source)[1]["episodes"], strict=True):
        assert new == old | {"manibench": old["manibench"] | {"replay_of": old["episode_id"]}}


def test_a_recording_that_begins_within_an_episode_keeps_its_clock(make_env, tmp_path, capsys):
    env = recorder(make_env(max_episode_steps=3), tmp_path)
    for step in range(3):
        env.step(torch.zeros(8))
        if step == 0:
            env.flush_trajectory(save=False)
    env.close()
    command(capsys, "replay", tmp_path / "t.h5", f"--output={tmp_path / 'again.h5'}")
    assert load(tmp_path / "again.h5")[0][0]["truncated"].tolist() == [False, True]


def test_the_conditions_pass_through_a_replay_that_draws_nothing(make_env, tmp_path, capsys):
    source = record(make_env(obs_mode="rgb", **CONDITIONS), tmp_path)
    command(capsys, "replay", source, "--obs_mode=state", f"--output={tmp_path / 'state.h5'}")
    command(capsys, "replay", tmp_path / "state.h5", "--obs_mode=rgb", f"--output={tmp_path / 'rgb.h5'}")
    assert_identical(episodes_of(tmp_path / "rgb.h5"), episodes_of(source))


def test_other_conditions_are_named_and_more_randomisation_may_be_added(make_env, tmp_path, capsys):
    source, output = record(make_env(**CONDITIONS), tmp_path), tmp_path / "out/t.h5"
    for change, message in (
        ("sim_config.control_freq=20", "control_freq 10, not 20"),
        ("randomization.color=0.1", "randomization.color 0.4, not 0.1"),
        ("randomization=false", "randomization.color 0.4, not 0"),
    ):
        assert message in refusal(capsys, "replay", source, f"--output={output}", "--env_kwargs", change)
        assert message in refusal(
            capsys, "bc", f"--demos={source}", f"--run_dir={output.parent}", "--env_kwargs", change
        )
    assert not output.parent.exists()
    command(capsys, "replay", source, f"--output={output}", "--env_kwargs", "randomization.lighting=0.5")
    (before,), (after,) = (load(path)[0] for path in (source, output))
    drawn, kept = after["env_states"]["randomization"], before["env_states"]["randomization"]
    assert drawn.keys() > kept.keys()
    assert_identical({name: drawn[name] for name in kept}, kept)
    with pytest.raises(UsageError, match="control_freq 20, not 10"):
        TrajectoryDataset([source, record(make_env(), tmp_path, trajectory_name="fast")])


def test_a_run_takes_the_conditions_of_its_demonstrations(make_env, tmp_path):
    path = str(record(make_env("PickCube-v1", obs_mode="rgb", enable_shadow=True, **CONDITIONS), tmp_path))
    config = configure(demos=path, obs_mode="rgb")
    assert config.env_kwargs["enable_shadow"] is True
    assert ({name: config.env_kwargs[name] for name in CONDITIONS}, config.image_size) == (CONDITIONS, None)
    resized = configure(demos=path, obs_mode="rgb", image_size=32)
    assert (resized.env_kwargs["sensor_configs"], resized.image_size) == ({"fov": 1.2}, 32)
    with pytest.raises(UsageError, match="control_freq 10, not 20"):
        configure(demos=path, checkpoint=str(PICK_CUBE))


@pytest.mark.parametrize(
    ("env_id", "arguments", "lost"),
    [
        ("PegInsertionSide-v1", {}, "task/peg_half_sizes"),
        ("PushCube-v1", {"randomization": True}, "randomization"),
        ("PushCube-v1", {"control_mode": "pd_joint_target_delta_pos"}, "controller"),
    ],
)
def test_a_start_that_cannot_be_restored_is_neither_replayed_nor_cloned(
    make_env, tmp_path, capsys, env_id, arguments, lost
):
    source = record(make_env(env_id, **arguments), tmp_path)
    with h5py.File(source, "a") as file:
        del file[f"traj_0/env_states/{lost}"]
    edit_index(source, lambda index: index["episodes"][0].update(success=True))
    flags = ["--by=states", f"--output={tmp_path / 'out/t.h5'}", f"--video={tmp_path / 'out'}"]
    assert f"lack {lost}" in refusal(capsys, "replay", source, *flags)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match=f"lack {lost}"):
        cloned_actions(source, make_env(env_id, **arguments))


@pytest.mark.parametrize("seed", [[1791095845, 2135392491], [7], None])
def test_maniskills_other_forms_of_a_seed_are_read(make_env, tmp_path, capsys, seed):
    def as_maniskills(index):
        del index["manibench"], index["episodes"][0]["manibench"]
        index["episodes"][0]["episode_seed"] = seed

    edit_index(source := record(make_env(), tmp_path), as_maniskills)
    assert "1 repeat every recorded state" in command(capsys, "replay", source)


@pytest.mark.long
def test_on_physx_a_start_that_its_seed_does_not_give_is_written_only_on_trust(vulkan, make_env, tmp_path, capsys):
    source = record(make_env("RotateValveLevel0-v1", sim_backend="physx_cpu"), tmp_path)
    with h5py.File(source, "a") as file:
        file["traj_0/env_states/actors/table-workspace"][:, 0] += 0.01
    replay = ["replay", source, f"--output={tmp_path / 'out/t.h5'}"]
    assert "--trust_states" in refusal(capsys, *replay)
    assert not (tmp_path / "out").exists()
    assert "Wrote" in command(capsys, *replay, "--trust_states")


def cloned_actions(path, env):
    return load_demonstrations(DemoSettings(demos=str(path)), lambda _: AgentInputs(env), torch.device("cpu")).actions


def test_absolute_angles_are_continuous_from_the_expert_a_conversion_and_a_file_that_jumps(make_env, tmp_path, capsys):
    expert = demos(capsys, tmp_path / "expert.h5", "PushCube-v1", 2, "--control_mode=pd_ee_pose")
    joints, converted = demos(capsys, tmp_path / "joints.h5", "PushCube-v1", 2), tmp_path / "converted.h5"
    command(capsys, "replay", joints, "--control_mode=pd_ee_pose", f"--output={converted}")
    down = torch.tensor([math.pi, 0, 0])
    for path in (converted, expert):
        actions = torch.cat([each["actions"] for each in load(path)[0]])
        assert (actions[:, 3:6] - down).abs().max() < 0.2
    with h5py.File(expert, "a") as file:
        for episode in file.values():
            episode["actions"][::2, 3] -= 2 * math.pi
    torch.testing.assert_close(cloned_actions(expert, make_env(num_envs=2, control_mode="pd_ee_pose")), actions)


def test_angles_follow_a_turn_across_every_cut(make_env):
    """Each of the three angles passes its cut, and the second passes a right angle, where the other two flip."""
    controllers = make_env(control_mode="pd_ee_pose").simulation.controllers.values()
    continuous = ContinuousAngles(controllers)
    for step in range(30):
        angles = torch.tensor([[3.0, 0.2, -0.4]]) + 0.11 * step * torch.tensor([1.0, 1.0, -1.0])
        angles[:, 0].clamp_(max=6)
        action = torch.nn.functional.pad(poses.to_euler(poses.from_euler(angles)), (3, 1))
        torch.testing.assert_close(continuous(action, step == 0)[:, 3:6], angles, rtol=0, atol=1e-4)
