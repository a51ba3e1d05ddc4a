"""Each mistake gives one message that names it, a non-zero exit, and no new file."""

import shlex

import pytest

from helpers import SCRIPTS, run_ppo, run_python
from manibench import cli


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("pop", ["Did you mean 'ppo'"]),
        ("ppo --env_id PushCub-v1", ["Did you mean 'PushCube-v1'"]),
        ("ppo --num_env 3", ["--num_env", "--num_envs"]),
        ("ppo --control_mode pd_joint_poss", ["control_mode", "Did you mean 'pd_joint_pos'"]),
        ("ppo --render_mode al", ["--render_mode", "Did you mean 'all'"]),
        ("ppo --preset tund", ["--preset", "tuned"]),
        ("ppo --num_envs 0", ["--num_envs", "at least 1"]),
        ("ppo --num_envs many", ["--num_envs"]),
        ("ppo --num_steps -3", ["--num_steps"]),
        ("ppo --eval_freq 0", ["--eval_freq"]),
        ("ppo --seed -1", ["--seed"]),
        ("ppo --gamma 1.5", ["--gamma", "from 0 to 1"]),
        ("ppo --learning_rate nan", ["--learning_rate"]),
        ("ppo --exp_name ../elsewhere", ["--exp_name", "inside runs"]),
        ("ppo --exp_name /absolute", ["--exp_name"]),
        ("ppo --exp_name .", ["--exp_name"]),
        ("ppo --exp_name ''", ["--exp_name"]),
        (f"ppo --exp_name {'x' * 300}", ["x" * 300]),
        ("ppo --run_dir /dev/null/runs", ["--run_dir"]),
        ("ppo --num_envs 2 --num_steps 2 --num_minibatches 5", ["--num_minibatches is 5", "4 samples"]),
        ("ppo --total_timesteps 5", ["--total_timesteps"]),
        ("ppo --evaluate", ["--checkpoint"]),
        ("ppo --evaluate --checkpoint missing.pt", ["missing.pt", "does not exist"]),
        ("ppo --checkpoint .", ["is a folder"]),
        ("ppo --privileged", ["--privileged"]),
        ("ppo-rgb --relative_poses", ["--relative_poses"]),
        ("sac --two_way_gripper", ["--two_way_gripper"]),
        ("ppo --env_id StackCube-v1 --gamma 1", ["--no_lasting_success"]),
        ("ppo --env_kwargs \"{'a': 1}\"", ["--env_kwargs", "double quotes"]),
        ("ppo --env_kwargs max_episode_steps", ["--env_kwargs"]),
        ("ppo --env_kwargs num_envs=3", ["--env_kwargs", "--num_envs"]),
        ("ppo --env_kwargs max_episode_step=3", ["Did you mean 'max_episode_steps'"]),
        ("ppo-rgb --preset maniskill --image_size 20", ["--image_size", "36x36"]),
        (
            "ppo-rgb --num_envs 500000 --num_steps 500 --total_timesteps 1_000_000_000",
            [" GB", "--num_steps", "--image_size"],
        ),
        ("bench --num_envs 0", ["--num_envs"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_a_mistake_on_the_command_line(tmp_path, monkeypatch, capsys, command, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        cli.main(shlex.split(command))
    message = capsys.readouterr().err
    assert stop.value.code != 0
    assert [word for word in words if word not in message] == [], message
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_the_script_prints_one_line_and_no_traceback(tmp_path):
    process = run_python(SCRIPTS["state"], "--gamma", "1.5", cwd=tmp_path)
    assert (process.returncode, process.stderr) == (2, "error: --gamma must be a number from 0 to 1, got 1.5.\n")


def test_a_run_never_overwrites_another(tmp_path, capsys, monkeypatch):
    flags = ["--no_capture_video", "--num_eval_steps=1"]
    folder = run_ppo("state", tmp_path, *flags, name="my run [é]")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SystemExit):
        run_ppo("state", tmp_path, *flags, "--seed=2", name="my run [é]")
    assert "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    monkeypatch.setattr("time.time", lambda: 1e9)  # Unnamed runs that start in the same second.
    for _ in range(2):
        run_ppo("state", tmp_path / "unnamed", *flags, "--exp_name=None")
    assert len(list(tmp_path.glob("unnamed/*/final_ckpt.pt"))) == 2
