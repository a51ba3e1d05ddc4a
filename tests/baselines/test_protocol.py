"""`evaluate`, on policies that are not ours."""

import json

import pytest
import torch

from helpers import PICK_CUBE, run_ppo
from manibench import cli
from manibench.baselines import evaluate, load_policy
from manibench.envs import UsageError


class Smoothed:
    """A policy with memory: it blends each action with the env's last one."""

    def __init__(self):
        self.policy, self.last, self.batches, self.resets = load_policy(PICK_CUBE), None, set(), []

    def reset(self, env_idx):
        self.resets.append(env_idx.tolist())
        self.last = torch.zeros(len(env_idx), 8)

    def __call__(self, observation):
        self.batches.add(len(observation))
        # One row at a time, as a matrix product's last bits depend on its size.
        self.last = 0.2 * self.last + 0.8 * torch.cat([self.policy(row[None]) for row in observation])
        return self.last


def test_a_policy_with_memory_gets_whole_batches_and_scores_the_same_at_any_size():
    results = {}
    for num_envs, rounds in ((40, 1), (16, 3)):
        policy = Smoothed()
        results[num_envs] = evaluate(policy, env_id="PickCube-v1", episodes=40, num_envs=num_envs)
        assert (policy.batches, policy.resets) == ({num_envs}, [list(range(num_envs))] * rounds)
    assert results[40] == results[16]
    result = results[40]
    assert result.success_once == sum(episode.success_once for episode in result.episodes) / 40 > 0.5
    assert result.intervals["success_once"][0] < result.success_once <= result.intervals["success_once"][1]
    assert (type(result.success_at_end), result.departures) == (float, [])


def test_it_matches_a_loop_written_by_hand(make_env):
    def push(observation):
        return [[0.4, 0.0, -0.3, 0.0]] * len(observation)

    result = evaluate(push, env_id="PushCube-v1", episodes=3, control_mode="pd_ee_delta_pos")
    env = make_env(num_envs=3, control_mode="pd_ee_delta_pos")
    observation, _ = env.reset(seed=[episode.seed for episode in result.episodes])
    returns = sum(env.step(push(observation))[1] for _ in range(50))
    assert [episode.episode_return for episode in result.episodes] == pytest.approx(returns.tolist())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_episode_steps": 3}, "a time limit of 3 steps, not 50"),
        ({"randomization": {"mass": 0.5}}, "randomisation of mass 0.5"),
        ({"robot_init_qpos_noise": 0.0}, "robot_init_qpos_noise=0.0"),
    ],
)
def test_a_changed_task_is_printed_and_kept(capsys, arguments, words):
    result = evaluate(lambda observation: torch.zeros(1, 8), env_id="PushCube-v1", episodes=1, **arguments)
    assert result.departures == [words]
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        (str(PICK_CUBE), {}, "pass load_policy"),
        (print, {}, "give an env_id"),
        (print, {"env_id": "PushCube-v1", "episodes": 0}, "episodes must be"),
        (print, {"env_id": "PushCube-v1", "max_steps": 5}, "max_steps"),
        (lambda _: torch.zeros(2, 3), {"env_id": "PushCube-v1", "episodes": 2}, r"must have shape \[2, 8\]"),
        (lambda _: None, {"env_id": "PushCube-v1", "episodes": 2}, "returned None"),
    ],
)
def test_a_mistake_is_named(policy, arguments, message):
    with pytest.raises(UsageError, match=message):
        evaluate(policy, **arguments)


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_the_command_scores_a_bare_checkpoint_as_it_does_ours(tmp_path, capsys, obs_mode):
    flags = ["--preset=maniskill", "--no_capture_video", "--num_eval_steps=1", "--control_mode=pd_ee_delta_pos"]
    ours = run_ppo(obs_mode, tmp_path, *flags) / "final_ckpt.pt"
    cli.main(["export", str(ours), "--format=maniskill", f"--output={tmp_path / 'bare.pt'}"])

    def score(path, *flags):
        common = ["--episodes=2", f"--json={tmp_path / 'r.json'}", "--env_kwargs", "max_episode_steps=2"]
        cli.main(["evaluate", str(path), *flags, *common])
        return json.loads((tmp_path / "r.json").read_text())

    bare = score(tmp_path / "bare.pt", "--env_id=PushCube-v1", "--control_mode=pd_ee_delta_pos")
    assert bare["episodes"] == score(ours)["episodes"]
    assert bare["departures"] == ["a time limit of 2 steps, not 50"]
    assert bare["simulator_state_in_training"] == (obs_mode == "state")
    for path, flags, message in (
        (tmp_path / "bare.pt", [], "Give --env_id"),
        (tmp_path / "bare.pt", ["--env_id=PushCube-v1"], "--control_mode"),
        (ours, ["--env_id=PickCube-v1"], "Leave out --env_id"),
    ):
        with pytest.raises(SystemExit):
            score(path, *flags)
        assert message in capsys.readouterr().err


def test_a_run_ends_with_the_score_that_the_command_gives(tmp_path):
    folder = run_ppo("state", tmp_path, "--no_capture_video", "--num_eval_steps=1", "--protocol_episodes=3")
    cli.main(["evaluate", str(folder / "final_ckpt.pt"), "--episodes=3", f"--json={tmp_path / 'r.json'}"])
    assert (folder / "protocol.json").read_text() == (tmp_path / "r.json").read_text()
