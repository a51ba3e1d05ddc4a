"""`evaluate`, on policies that are not ours."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from helpers import PICK_CUBE, decode, run_ppo
from manibench import cli
from manibench.baselines import evaluate, load_policy
from manibench.baselines.evaluation.departures import episode_departures, task_departures
from manibench.baselines.evaluation.scores import Evaluation, Outcome
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS, parity, register_task

TWO = {"env_id": "PushCube-v1", "episodes": 2}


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
    assert (type(result.success_at_end), result.departures) == (float, ["40 episodes, not 256"])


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
        ({"robot_uids": "panda_wristcam"}, "robot_uids=panda_wristcam"),
        ({"sensor_configs": {"fov": 0.5, "width": 128, "far": 0.3}}, "base_camera fov=0.5 far=0.3"),
        ({"sensor_configs": {"pose": [0, 0, 1, 1, 0, 0, 0]}}, "base_camera pose=[0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0]"),
        ({"sim_config": {"sim_freq": 200, "arena_mb": 8}}, "sim_freq=200"),
    ],
)
def test_a_changed_task_is_printed_and_kept(capsys, arguments, words):
    result = evaluate(lambda observation: torch.zeros(1, 8), env_id="PushCube-v1", episodes=1, **arguments)
    assert result.departures == [words, "1 episode, not 256"]
    assert words in capsys.readouterr().err


def test_only_what_differs_from_the_defaults_is_a_departure():
    (camera,) = TASKS["PushCube-v1"].sensors
    usual = {"sensor_configs": {"pose": [*camera.pose.p, *camera.pose.q], "fov": camera.fov}, "max_episode_steps": 50}
    usual |= {"sim_config": {"control_freq": 20}, "randomization": {"mass": 0}, "robot_uids": "panda"}
    assert task_departures({"env_id": "PushCube-v1", "human_render_camera_configs": {"fov": 2.0}, **usual}) == []
    assert (episode_departures(256, 0), episode_departures(256, 3)) == ([], ["the episodes of seed 3, not 0"])
    unported = {"env_id": "PickSingleYCB-v1", "reconfiguration_freq": 1, "max_episode_steps": 50, "anything": 2}
    assert task_departures(unported, time_limit=50) == ["anything=2"]


def test_a_task_that_fails_parity_says_so_and_so_does_its_variant(monkeypatch, capsys):
    assert parity.FAILED_CHECKS.keys() <= TASKS.keys()
    monkeypatch.setitem(parity.FAILED_CHECKS, "PushCube-v1", "drift")
    register_task("Mine-v0")(type("Mine", (TASKS["PushCube-v1"],), {"max_episode_steps": 1}))
    result = evaluate(lambda _: torch.zeros(1, 8), env_id="Mine-v0", episodes=1)
    assert result.as_json()["failed_parity"] == "drift"
    assert "fails checks of parity with ManiSkill: drift" in capsys.readouterr().err
    assert parity.failed_parity_checks("PushCube-v1", "physx_cpu") is None


class Holder:
    def __init__(self, network):
        self.network = network

    def act(self, observation):
        return self.network(observation).numpy()


@pytest.mark.parametrize("written", [lambda net: net, lambda net: Holder(net).act, lambda net: lambda seen: net(seen)])
def test_a_network_acts_in_eval_mode_and_is_left_as_it_was(written):
    network, seen = nn.Sequential(nn.Linear(35, 8).eval(), nn.BatchNorm1d(8), nn.Dropout(0.5)), []
    network[2].register_forward_hook(lambda layer, *_: seen.append(layer.training))
    evaluate(written(network), **TWO, max_episode_steps=3)
    assert (seen, int(network[1].num_batches_tracked)) == ([False] * 3, 0)
    assert [layer.training for layer in network.modules()] == [True, False, True, True]


@pytest.mark.parametrize(("chunk_steps", "played"), [(None, [0, 1, 2, 3, 0, 1]), (3, [0, 1, 2, 0, 1, 2])])
def test_a_chunk_is_played_in_order_and_dropped_as_the_next_episodes_start(make_env, chunk_steps, played):
    chunk = np.random.default_rng(0).uniform(-1, 1, (1, 4, 8))

    class Chunked:
        resets = 0

        def reset(self):
            self.resets += 1

        def __call__(self, observation):
            return chunk

    result = evaluate(policy := Chunked(), **TWO, num_envs=1, max_episode_steps=6, chunk_steps=chunk_steps)
    env = make_env()
    for episode in result.episodes:
        env.reset(seed=episode.seed)
        assert episode.episode_return == pytest.approx(sum(env.step(chunk[:, i])[1].item() for i in played), abs=1e-7)
    assert policy.resets == 2


def test_our_own_network_is_named_if_its_actions_are_nan():
    policy = load_policy(PICK_CUBE)
    for parameter in policy.parameters():
        parameter.detach().fill_(torch.nan)
    with pytest.raises(UsageError, match=r"pick_cube_policy\.pt returned actions that are not finite"):
        evaluate(policy, episodes=2)


def test_any_policy_is_filmed(tmp_path):
    small = {"human_render_camera_configs": {"width": 64, "height": 64}, "max_episode_steps": 4}
    evaluate(lambda _: np.ones((2, 8)), **TWO, **small, videos=tmp_path, max_videos=1)
    (video,) = tmp_path.iterdir()
    frames = decode(video)[0].astype(int)
    assert (video.name, len(frames)) == ("episode_0.mp4", 5)
    assert np.abs(frames[-1] - frames[0]).max() > 50


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        (str(PICK_CUBE), {}, "pass load_policy"),
        (print, {}, "give an env_id"),
        (print, {"env_id": "PushCube-v1", "episodes": 0}, "episodes must be"),
        (print, {"env_id": "PushCube-v1", "max_steps": 5}, "max_steps"),
        (lambda _: torch.zeros(2, 3), {"env_id": "PushCube-v1", "episodes": 2}, r"must have shape \[2, 8\]"),
        (lambda _: None, {"env_id": "PushCube-v1", "episodes": 2}, "returned None"),
        (lambda _: (torch.zeros(2, 8), None), TWO | {"name": "mine"}, "mine returned a tuple"),
        (lambda _: torch.zeros(2, 8), TWO | {"chunk_steps": 2}, "must return chunks"),
        (lambda _: np.full((2, 8), np.inf), TWO, "<lambda> returned actions that are not finite"),
        (print, TWO | {"max_videos": 2}, "max_videos needs a folder"),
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
    assert bare["departures"] == ["a time limit of 2 steps, not 50", "2 episodes, not 256"]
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


def test_an_evaluation_prints_its_success():
    episodes = [Outcome(seed, seed < 8, seed < 5, 1.5, False, None) for seed in range(10)]
    modes = {"obs_mode": "state", "control_mode": "pd_joint_pos", "reward_mode": "dense"}
    score = Evaluation(episodes, ["10 episodes, not 256"], {"env_id": "PushCube-v1", **modes}, "mujoco_cpu", 1, 0)
    assert str(score) == repr(score)
    assert str(score).splitlines()[1:] == [
        "success_once 80% (49% to 94%), success_at_end 50% (24% to 76%), return 1.50",
        "This departs from the protocol: 10 episodes, not 256.",
    ]
