"""SAC: its losses against torch's distributions, its replay buffer against a list, and whole runs."""

import copy
import dataclasses
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import huber_loss, mse_loss

from helpers import ROOT, assert_identical, decode, read_metrics, run_ppo
from manibench import cli
from manibench.baselines import (
    AgentSpec,
    EpisodeSettings,
    ReplayBuffer,
    SquashedAgent,
    TrainingEnv,
    Transitions,
    load_policy,
    make_config,
    sac,
)
from manibench.baselines.learning import graphs
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.inputs import AgentInputs
from manibench.envs import UsageError
from tape import capture_on_tape

TINY = {
    "env_id": "PushCube-v1", "num_envs": 4, "num_steps": 3, "total_timesteps": 48, "learning_starts": 12, "utd": 0.25,
    "minibatch_size": 8, "buffer_size": 20, "anneal_lr": False, "eval_freq": 2, "num_eval_envs": 2,
    "protocol_episodes": 0, "capture_video": False, "env_kwargs": {"max_episode_steps": 4},
}  # fmt: skip


def train(**flags):
    return sac.train(make_config(sac.Config, **flags)).folder


def weights(folder):
    return read_checkpoint(folder / "final_ckpt.pt").weights


@pytest.mark.parametrize(
    ("huber_delta", "distance"), [(None, mse_loss), (0.4, lambda q, goal: 2 * huber_loss(q, goal, delta=0.4))]
)
def test_each_weight_gets_the_gradient_of_its_own_loss(huber_delta, distance):
    torch.manual_seed(0)
    agent = SquashedAgent(AgentSpec("tuned", 3, 5), width=16)
    config = make_config(sac.Config, gamma=0.9, alpha=0.2, target_entropy=-1, huber_delta=huber_delta, action_coef=0.1)
    targets = copy.deepcopy(agent.critics)
    for parameter in (*agent.parameters(), *targets.parameters()):
        torch.nn.init.normal_(parameter, std=0.15)
    (now, then), noise = torch.randn(2, 32, 5), torch.randn(2, 32, 3)
    batch = Transitions({"state": now}, torch.rand(32, 3), torch.rand(32), {"state": then}, torch.rand(32) < 0.3)
    sac.sac_loss(agent, targets, batch, noise, config)[0].backward()

    def policy(state, noise):
        mean, spread = agent.actor(state).chunk(2, dim=1)
        normal, squash = Normal(mean, (7 * (spread + 0.5).sigmoid() - 5).exp()), TanhTransform(cache_size=1)
        action = squash(mean + noise * normal.scale)
        return action, TransformedDistribution(normal, [squash]).log_prob(action).sum(dim=1)

    now, then, alpha = (
        agent.features.normalizer(now),
        agent.features.normalizer(then),
        0.2 * agent.log_temperature.exp(),
    )
    next_action, next_log_p = policy(then, noise[0])
    soft_value = torch.minimum(*targets(then, next_action)) - alpha * next_log_p
    goal = torch.where(batch.failed, batch.rewards, batch.rewards + 0.9 * soft_value).detach()
    action, log_p = policy(now, noise[1])
    losses = [
        (agent.critics.parameters(), sum(distance(q, goal) for q in agent.critics(now, batch.actions))),
        (
            agent.actor.parameters(),
            (alpha * log_p - sum(agent.critics(now, action)) / 2 + 0.1 * action.norm(dim=1) ** 2).mean(),
        ),
        ([agent.log_temperature], (-agent.log_temperature * (log_p.detach() - 3)).mean()),
    ]
    for parameters, loss in losses:
        own = list(parameters)
        torch.testing.assert_close([each.grad for each in own], torch.autograd.grad(loss, own, retain_graph=True))


def test_a_rare_reward_is_not_treated_as_an_outlier():
    assert make_config(sac.Config).huber_delta == 0.02
    assert make_config(sac.Config, env_kwargs={"reward_mode": "sparse"}).huber_delta is None


@pytest.mark.parametrize("capacity", [24, 1000])
def test_the_buffer_gives_the_latest_steps_that_were_taken_and_no_others(make_env, monkeypatch, tmp_path, capacity):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.
    inner, generator = AgentInputs(make_env(num_envs=4, max_episode_steps=3)), torch.Generator().manual_seed(0)
    env = TrainingEnv(inner, EpisodeSettings(num_envs=4, stagger_episodes=True), seed=0)
    agent = SimpleNamespace(spec=inner.agent_spec("tuned"))
    run = SimpleNamespace(agent=agent, device=torch.device("cpu"), generator=generator, config=make_config(sac.Config))
    buffer, taken = ReplayBuffer(run, capacity, 4), []
    buffer.start(env.observation)
    for step in range(10):
        before, actions = env.observation["state"], torch.rand(4, 8, generator=generator)
        if step == 8:
            env.base_env.world.physics.qpos[2, 9] = torch.nan
        observation, reward, _, _, info = outcome = env.step(actions)
        buffer.add(actions, outcome, env.ended)
        rows = torch.cat([before, actions, reward[:, None], info.get("final_observation", observation)["state"]], 1)
        taken += [tuple(row) for index, row in enumerate(rows.tolist()) if (step, index) != (8, 2)]
    batch = buffer.transitions(buffer.draw(1, 2000)[0])
    columns = [batch.observations["state"], batch.actions, batch.rewards[:, None], batch.next_observations["state"]]
    drawn = set(map(tuple, torch.cat(columns, dim=1).tolist()))
    assert set(taken[-11 if capacity == 24 else 0 :]) <= drawn <= set(taken[-24 if capacity == 24 else 0 :])
    assert not batch.failed.any()
    assert buffer.state_dict()["columns"]["reward"].untyped_storage().nbytes() == 4 * len(buffer)


@pytest.mark.parametrize("flags", [{}, {"obs_mode": "rgb", "image_size": 24, "encoder": "cnn"}], ids=["state", "cnn"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, flags):
    whole = train(**TINY | flags, run_dir=str(tmp_path), exp_name="whole")
    broken = train(**TINY | flags | {"total_timesteps": 24}, run_dir=str(tmp_path), exp_name="broken")
    halfway = weights(broken)
    assert_identical(weights(train(resume=broken, total_timesteps=48)), weights(whole))
    trained = [name for name, _ in load_policy(whole / "final_ckpt.pt").agent.named_parameters()]
    assert [name for name in trained if torch.equal(halfway[name], weights(whole)[name])] == ["actor_logstd"]
    assert ["losses/alpha" in row for row in read_metrics(whole) if "train/diverged" in row] == [False, *[True] * 3]


def test_its_policy_keeps_to_absolute_bounds_is_filmed_and_reported_and_ppo_can_go_on_from_it(tmp_path):
    flags = {"control_mode": "pd_joint_pos", "capture_video": True, "render_mode": "sensors", "protocol_episodes": 2}
    folder = train(**TINY | flags, run_dir=str(tmp_path / "runs"))
    policy = load_policy(folder / "final_ckpt.pt")
    torch.testing.assert_close(policy.agent.to_bounds(torch.tensor([[-1.0], [1.0]])), policy.action_bounds)
    assert policy.action_bounds[1, 3] < 0  # The Panda's elbow.
    assert len(decode(folder / "videos/0.mp4")[0]) == 5
    cli.main(["report", str(folder), f"--output={tmp_path}"])
    assert json.loads((tmp_path / "results.json").read_text())["groups"][0]["label"].startswith("SAC, state")
    further = run_ppo("state", tmp_path, f"--checkpoint={folder / 'final_ckpt.pt'}", "--no_capture_video")
    assert not torch.equal(weights(further)["actor.0.weight"], weights(folder)["actor.0.weight"])


def test_a_replayed_graph_is_the_plain_update(tmp_path, capsys, graphs_as_on_a_gpu):
    plain = train(**TINY, run_dir=str(tmp_path), exp_name="plain")
    config = make_config(sac.Config, **TINY, run_dir=str(tmp_path), exp_name="graphed")
    with mock.patch.object(graphs, "capture_on_cuda", side_effect=capture_on_tape) as capture:
        graphed = sac.train(dataclasses.replace(config, cudagraphs=True)).folder
    assert capture.call_count == 1
    assert "without CUDA graphs" not in capsys.readouterr().err
    torch.testing.assert_close(weights(graphed), weights(plain), rtol=0, atol=1e-4)


def test_a_stored_run_with_the_cnn_acts_as_it_did_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/run_sac", tmp_path / "run")
    image = (torch.arange(768) * 37 % 256).to(torch.uint8).view(1, 16, 16, 3)
    action = load_policy(folder / "ckpt_3.pt")({"state": torch.linspace(-1, 1, 25)[None], "rgb": image})
    assert action[0].tolist() == pytest.approx(json.loads((folder / "actions.json").read_text()), abs=1e-5)
    sac.main([f"--resume={folder}", "--total_timesteps=36"])
    assert read_checkpoint(folder / "final_ckpt.pt").step == 36


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"utd": 0.01}, "gives no update"),
        ({"buffer_size": 8}, "at least 16"),
        ({"learning_starts": 48}, "would end before"),
        ({"autotune": False, "target_entropy": -2.0}, "needs --autotune"),
        ({"obs_mode": "rgb", "privileged": True}, "only to PPO"),
        ({"obs_mode": "rgb", "image_size": 256, "buffer_size": 2**24}, r"replay buffer.*--buffer_size"),
        ({"checkpoint": "pretrained:PushCube-v1", "env_kwargs": {}}, "holds a TunedStateAgent"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        train(**TINY | flags, run_dir=str(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_checks_and_names_its_runs(tmp_path, capsys):
    sweep = [
        "sweep",
        "--algorithm=sac",
        "--obs_mode=rgb",
        "--tasks",
        "PushCube-v1",
        "--dry_run",
        f"--run_dir={tmp_path}",
    ]
    cli.main([*sweep, "--", "--utd=1"])
    assert capsys.readouterr().out.count("manibench sac --obs_mode=rgb") == 3
    with pytest.raises(SystemExit, match="2"):
        cli.main([*sweep, "--", "--clip_coef=0.1"])


@pytest.mark.slow
def test_it_learns_to_push(tmp_path):
    flags = {
        "seed": 11,
        "eval_freq": 10,
        "num_eval_envs": 64,
        "capture_video": False,
        "protocol_episodes": 0,
        "stop_at_success": 0.8,
    }
    config = make_config(sac.Config, env_id="PushCube-v1", run_dir=str(tmp_path), **flags)
    assert sac.train(config).metrics["success_once"] >= 0.8
