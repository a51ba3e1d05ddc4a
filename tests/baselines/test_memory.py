"""Agents with memory."""

from dataclasses import dataclass

import gymnasium
import onnxruntime
import pytest
import torch

from helpers import TINY, assert_identical, minibatches
from manibench import cli
from manibench.baselines import (
    Collector,
    EpisodeSettings,
    GruAgent,
    Method,
    TrainingEnv,
    configure,
    default_agent,
    evaluate,
    load_policy,
    parse_args,
    train,
)
from manibench.baselines.policies.inputs import AgentInputs
from manibench.envs import UsageError
from manibench.envs.native.env import TaskEnv


class Cue(gymnasium.Wrapper):
    """Only the first observation shows on which side the cube lies. The last action earns 1 for pointing there."""

    def side(self):
        return self.unwrapped.world.actor("cube").p[:, 1].sign()

    def observe(self):
        return (self.side() * (self.unwrapped.elapsed_steps == 0))[:, None]

    def reset(self, seed=None, options=None):
        _, info = self.env.reset(seed=seed, options=options)
        return self.observe(), info

    def step(self, action):
        _, _, terminated, truncated, info = self.env.step(torch.zeros_like(action))
        return self.observe(), truncated * self.side() * action[:, 0].sign(), terminated, truncated, info


@dataclass(frozen=True)
class Recall(Method):
    def wrap(self, env):
        return Cue(env)


def tiny_run(tmp_path, obs_mode="state", *flags):
    flags = [*TINY, "--no_capture_video", f"--run_dir={tmp_path}", "--learning_rate=0.02", *flags]
    return train(parse_args(obs_mode, [*flags, "--env_kwargs", "max_episode_steps=5"]), make_agent=GruAgent)


@pytest.mark.parametrize(("make_agent", "low", "high"), [(GruAgent, 0.95, 1), (default_agent, -0.25, 0.25)])
def test_only_an_agent_with_memory_recalls_a_cue(tmp_path, make_agent, low, high):
    sizes = {"num_envs": 64, "num_steps": 8, "num_minibatches": 2, "total_timesteps": 8192, "eval_freq": 99}
    quiet = {"capture_video": False, "protocol_episodes": 0, "run_dir": str(tmp_path)}
    config = configure(env_kwargs={"max_episode_steps": 4}, **sizes, **quiet)
    assert low <= train(config, make_agent=make_agent, method=Recall).metrics["return"] <= high


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
@pytest.mark.parametrize("diverges", [False, True])
def test_the_update_sees_the_memories_that_the_rollout_had(make_env, monkeypatch, tmp_path, obs_mode, diverges):
    """Across resets and rollouts, so the first ratio is 1. A step that diverged is left out."""
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.
    env = AgentInputs(make_env(num_envs=4, obs_mode=obs_mode, max_episode_steps=4))
    agent, generator = GruAgent(env.agent_spec("tuned")), torch.Generator().manual_seed(0)
    torch.nn.init.normal_(agent.actor_mean[-1].weight, std=0.1, generator=generator)
    collector = Collector(TrainingEnv(env, EpisodeSettings(num_envs=4), seed=0), agent, generator)
    collector.collect(3)
    step = TaskEnv.step

    def harmful(self, action):
        if diverges and self.elapsed_steps[0] == 1:
            self.world.physics.qpos[2, 9] = torch.nan
        return step(self, action)

    monkeypatch.setattr(TaskEnv, "step", harmful)
    rollout = collector.collect(5)
    config = configure(num_envs=4, num_steps=5, num_minibatches=2, update_epochs=1)
    batches = list(minibatches(rollout, rollout.rewards, config, generator, agent))
    for batch in batches:
        log_p = agent.distribution(agent(batch.inputs).mean, batch.inputs).log_probability(batch.actions)
        torch.testing.assert_close(log_p, batch.log_probabilities, rtol=0, atol=1e-4)
    assert len(torch.cat([batch.actions for batch in batches]).unique(dim=0)) == 20 - diverges


def test_a_loaded_policy_forgets_only_the_envs_that_are_reset(tmp_path):
    policy = load_policy(tiny_run(tmp_path).folder / "final_ckpt.pt")
    env = policy.make_env(num_envs=2)
    observation, _ = env.reset(seed=0)
    first = policy(observation)
    for reset_one in (lambda: policy.reset([1]), lambda: env.reset(options={"env_idx": [1]})):
        reset_one()
        second = policy(observation)
        assert_identical(second[1], first[1])
        assert not torch.equal(second[0], first[0])
    assert_identical(policy(env.reset(seed=0)[0]), first)
    assert evaluate(policy, episodes=70, num_envs=32) == evaluate(policy, episodes=70, num_envs=64)


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_it_resumes_exactly(tmp_path, obs_mode):
    whole = tiny_run(tmp_path / "whole", obs_mode, "--total_timesteps=64", "--no_anneal_lr", "--action_coef=0")
    short = tiny_run(tmp_path / "short", obs_mode, "--no_anneal_lr", "--action_coef=0")
    resumed = train(configure(resume=short.folder, total_timesteps=64))
    assert_identical(resumed.policy.state_dict(), whole.policy.state_dict())


def test_more_minibatches_than_envs_are_refused(tmp_path):
    with pytest.raises(UsageError, match="at most the 4 envs"):
        tiny_run(tmp_path, "state", "--num_minibatches=8")


@pytest.mark.slow
def test_onnx_carries_the_memory(tmp_path):
    result = tiny_run(tmp_path)
    cli.main(["export", str(result.folder / "final_ckpt.pt"), "--format=onnx"])
    session = onnxruntime.InferenceSession(result.folder / "final_ckpt.onnx")
    memory = torch.zeros(3, 64).numpy()
    for state in torch.randn(4, 3, 35, generator=torch.Generator().manual_seed(0)):
        action, memory = session.run(["action", "next_memory"], {"state": state.numpy(), "memory": memory})
        torch.testing.assert_close(torch.from_numpy(action), result.policy(state), rtol=0, atol=1e-5)
