"""`--two_way_gripper`."""

import gymnasium
import numpy as np
import pytest
import torch

from helpers import run_ppo
from manibench.baselines import Gaussian, Method, configure, load_policy, train
from manibench.baselines.networks.distributions import TwoWayGrippers
from manibench.baselines.policies.inputs import AgentInputs
from manibench.envs import UsageError

IS_GRIPPER = torch.tensor([False, True, False])


def test_the_distribution_matches_torchs_normal_and_bernoulli():
    noise, mean, logstd = torch.randn(3, 50, 3, generator=torch.Generator().manual_seed(0))
    ours = TwoWayGrippers(mean, logstd[:1], IS_GRIPPER)
    arm = torch.distributions.Normal(mean[:, ::2], logstd[:1, ::2].exp())
    gripper = torch.distributions.Bernoulli(logits=4 * mean[:, 1])
    actions = ours.sample(noise)
    expected = arm.log_prob(actions[:, ::2]).sum(1) + gripper.log_prob((actions[:, 1] + 1) / 2)
    torch.testing.assert_close(ours.log_probability(actions), expected)
    torch.testing.assert_close(ours.entropy(), (arm.entropy().sum(1) + 5 * gripper.entropy()).mean())
    assert torch.equal(ours.mode(), torch.where(IS_GRIPPER, mean.sign(), mean))


@pytest.mark.parametrize("mean", [-0.6, 0.0, 0.2])
def test_the_gripper_opens_as_often_as_its_log_probability_says(mean):
    ours = TwoWayGrippers(torch.full((20_000, 1), mean), torch.zeros(1, 1), torch.tensor([True]))
    actions = ours.sample(torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0)))
    stated = ours.log_probability(torch.ones(20_000, 1))[0].exp().item()
    assert (actions == 1).float().mean().item() == pytest.approx(stated, abs=0.01)


def test_a_gripper_that_is_wrong_can_learn_by_imitation():
    mean = torch.full((1, 3), -0.3, requires_grad=True)
    (TwoWayGrippers(mean, torch.zeros(1, 3), IS_GRIPPER).mode() - 1).square().sum().backward()
    assert mean.grad[0, 1] == -4


@pytest.mark.parametrize(
    ("env_id", "control_mode", "columns"),
    [
        ("PickCube-v1", "pd_joint_pos_vel", (14,)),
        ("TwoRobotPickCube-v1", "pd_ee_delta_pos", (3, 7)),
        ("PushT-v1", "pd_ee_delta_pos", ()),
        ("PickCubeSO100-v1", "pd_joint_delta_pos", ()),  # Its action is a change of the opening.
    ],
)
def test_the_columns_are_those_that_set_an_opening(make_env, env_id, control_mode, columns):
    env = AgentInputs(make_env(env_id, control_mode=control_mode))
    assert env.with_two_way_grippers(env.agent_spec("tuned")).two_way_actions == columns


def test_a_checkpoint_keeps_its_choice(tmp_path, capsys):
    flags = ["--no_capture_video", "--num_eval_steps=1"]
    checkpoint = run_ppo("state", tmp_path, "--two_way_gripper", *flags) / "final_ckpt.pt"
    policy = load_policy(checkpoint)
    assert policy(torch.zeros(1, policy.agent.spec.state_size))[0, -1].abs() == 1
    with pytest.raises(SystemExit, match="2"):
        run_ppo("state", tmp_path, f"--checkpoint={checkpoint}", "--no_two_way_gripper", *flags, name="other")
    assert "trained with two_way_gripper True" in capsys.readouterr().err


class Rescaled(Method):
    def wrap(self, env):
        wrapper = gymnasium.Wrapper(env)
        wrapper.action_space = gymnasium.spaces.Box(0, 1, env.action_space.shape, np.float32)
        return wrapper


class OwnDistribution(Method):
    def distribution(self, agent, mean, inputs):
        return Gaussian(mean, agent.actor_logstd)


@pytest.mark.parametrize("method", [Rescaled, OwnDistribution])
def test_it_is_refused_where_it_would_not_apply(tmp_path, method):
    with pytest.raises(UsageError, match="--two_way_gripper"):
        train(configure(two_way_gripper=True, run_dir=str(tmp_path), num_eval_envs=1), method=method)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("method", "goes_without"), [(Method, False), (Rescaled, True), (OwnDistribution, True)])
def test_a_preset_that_goes_without_it_says_so(tmp_path, capsys, method, goes_without):
    sizes = {"num_envs": 2, "num_steps": 2, "total_timesteps": 4, "num_eval_envs": 1, "num_eval_steps": 1}
    config = configure(env_id="StackCube-v1", run_dir=str(tmp_path), capture_video=False, protocol_episodes=0, **sizes)
    train(config, method=method)
    assert ("goes without the preset's --two_way_gripper" in capsys.readouterr().out) == goes_without
