"""What a run does for `physx_cuda`, which draws and rebuilds all its envs together. MuJoCo stands in for it."""

import dataclasses

import pytest

from helpers import decode, read_metrics, run_ppo
from manibench.baselines import TrainingEnv, configure, train
from manibench.baselines.runs import setup
from manibench.baselines.runs.environments import make_env
from manibench.envs import UsageError
from manibench.envs.backends import choose_backend
from manibench.envs.native.env import TaskEnv

CPU = choose_backend("PushCube-v1", "mujoco_cpu")


@pytest.fixture
def draws_all(monkeypatch):
    monkeypatch.setattr(TaskEnv, "draws_envs_singly", False)


def test_videos_come_from_a_small_env_and_an_evaluation_resets_once(draws_all, tmp_path, monkeypatch):
    calls = []
    for name in ("_capture", "reset"):
        original = getattr(TaskEnv, name)
        monkeypatch.setattr(
            TaskEnv,
            name,
            lambda env, *a, name=name, f=original, **k: calls.append((name, env.num_envs)) or f(env, *a, **k),
        )
    flags = ["--num_eval_envs=7", "--num_video_envs=2", "--render_mode=sensors", "--no_eval_untrained", "--eval_freq=9"]
    folder = run_ppo("state", tmp_path, *flags, "--env_kwargs", "max_episode_steps=3")
    assert {size for name, size in calls if name == "_capture"} == {2}
    assert calls.count(("reset", 7)) == 2  # As it is made, and as the one evaluation starts.
    assert read_metrics(folder)[-1]["eval/episodes"] == 7
    assert len(decode(folder / "videos/0.mp4")[0]) == 4


def test_staggered_envs_reach_their_limit_in_few_groups(draws_all):
    config = configure(num_envs=100)
    with make_env(config, CPU, 100, None) as env:
        TrainingEnv(env, config, seed=0)
        assert [each.tolist() for each in env.base_env.elapsed_steps.unique(return_counts=True)] == [
            [0, 10, 20, 30, 40],
            [20] * 5,
        ]


def test_evaluation_with_partial_resets_does_not_rebuild_unless_told_to(monkeypatch):
    class Built(Exception):
        pass

    def build(config, backend, num_envs, frequency, *_):
        raise Built(frequency)

    monkeypatch.setattr(
        setup.devices, "choose_devices", lambda *_: (dataclasses.replace(CPU, name="physx_cuda"), CPU.device)
    )
    monkeypatch.setattr(setup, "make_env", build)
    with pytest.raises(Built, match="0"):
        train(configure(eval_partial_reset=True))
    with pytest.raises(UsageError, match="needs --eval_reconfiguration_freq 0"):
        train(configure(eval_partial_reset=True, eval_reconfiguration_freq=1))
