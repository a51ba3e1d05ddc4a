"""One bad env among good ones."""

import pytest
import torch

from helpers import WARP_DEVICES, assert_identical, edit_state, minibatches, random_actions, read_metrics, run_ppo
from manibench import cli
from manibench.baselines import AgentSpec, Collector, EpisodeSettings, TrainingEnv, configure, default_agent, gae
from manibench.baselines.policies.inputs import AgentInputs
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.tabletop.push_cube import PushCube
from manibench.wrappers import ManiSkillVectorEnv


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.


def explode(env, index):
    env.world.physics.qvel[index, 0] = 1e20


def poison(env, index):
    env.world.physics.qpos[index, 9] = torch.nan


@pytest.mark.parametrize("device", [None, *WARP_DEVICES])
@pytest.mark.parametrize("harm", [explode, poison])
def test_it_is_truncated_and_reset_and_the_others_never_know(make_env, device, harm):
    backend = {"sim_backend": "mujoco_warp", "device": device} if device else {}
    env, twin = (
        ManiSkillVectorEnv(make_env(num_envs=3, **backend), recover=True, record_metrics=True) for _ in range(2)
    )
    first, second = random_actions(env, 2)
    harm(env.base_env, 1)
    (observation, reward, terminated, truncated, info), expected = env.step(first), twin.step(first)
    assert truncated.tolist() == info["final_info"]["diverged"].tolist() == [False, True, False]
    assert (reward[1], terminated[1], env.base_env.elapsed_steps.tolist()) == (0, False, [1, 0, 1])
    assert observation.isfinite().all()
    assert_identical(observation[[0, 2]], expected[0][[0, 2]])
    assert "final_info" not in env.step(second)[4]


def test_a_reward_that_is_not_finite_counts_too(make_env, monkeypatch):
    monkeypatch.setattr(PushCube, "reward_terms", lambda *_: {"bad": torch.tensor([0.4, torch.inf])})
    _, reward, _, truncated, _ = ManiSkillVectorEnv(make_env(num_envs=2), recover=True).step(None)
    assert (reward.tolist(), truncated.tolist()) == (pytest.approx([0.1, 0]), [False, True])


def test_the_dump_replays(make_env, tmp_path, capsys):
    env = ManiSkillVectorEnv(make_env(num_envs=3), recover=True, dump_dir=tmp_path / "dumps")
    edit_state(env.base_env, "panda", 22, [0, 0, 1e20])
    env.step(random_actions(env, 1)[0])
    (dump,) = (tmp_path / "dumps").glob("*.h5")
    cli.main(["replay", str(dump)])
    assert "and 1 diverge" in capsys.readouterr().out


def test_the_step_stays_out_of_the_update(make_env, monkeypatch):
    config = configure(num_envs=3, num_steps=4, num_minibatches=2, update_epochs=1, gamma=0.9)
    env = AgentInputs(make_env(num_envs=3))
    step = TaskEnv.step
    monkeypatch.setattr(TaskEnv, "step", lambda e, a: (e.elapsed_steps[0] == 2 and poison(e, 1)) or step(e, a))
    vector = TrainingEnv(env, EpisodeSettings(num_envs=3), seed=0)
    rollout = Collector(vector, default_agent(AgentSpec("tuned", 8, 35)), None).collect(4)
    estimates = gae(rollout, config)
    used = torch.cat([batch.actions for batch in minibatches(rollout, estimates, config, None)])
    assert (len(used), len(used.unique(dim=0)), rollout.episodes.count) == (12, 11, 0)
    assert not (used == rollout.actions[2, 1]).all(dim=1).any()
    one_step = rollout.rewards[1, 1] + 0.9 * rollout.values[2, 1] - rollout.values[1, 1]
    assert estimates[1, 1] == pytest.approx(one_step)


def test_a_run_counts_it_and_goes_on(tmp_path, monkeypatch):
    step, calls = TaskEnv.step, []

    def harmful(env, action):
        calls.extend([1] * (env.num_envs == 4))
        if env.num_envs == 4 and len(calls) == 6:
            explode(env, 2)
        return step(env, action)

    monkeypatch.setattr(TaskEnv, "step", harmful)
    folder = run_ppo("state", tmp_path, "--no_capture_video", "--num_eval_steps=1", "--total_timesteps=48")
    assert [row["train/diverged"] for row in read_metrics(folder) if "losses/entropy" in row] == [0, 1, 0]
    assert len(list(folder.glob("diverged/*.h5"))) == 1
