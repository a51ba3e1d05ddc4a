import contextlib
import copy
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_identical, minibatches
from manibench.baselines import (
    Agent,
    AgentSpec,
    Collector,
    Gaussian,
    Method,
    Minibatch,
    Prediction,
    TrainingEnv,
    configure,
    default_agent,
    gae,
    ppo_loss,
)
from manibench.baselines.learning.minibatches import standardised
from manibench.baselines.learning.optimizer import Optimizer, orthogonalised
from manibench.baselines.networks.layers import Normalizer
from manibench.baselines.ppo import Learner
from manibench.baselines.runs import environments
from manibench.envs import UsageError
from manibench.envs.backends import choose_backend

AGENTS = pytest.mark.parametrize(
    "flags",
    [
        {"obs_mode": "state"},
        {"obs_mode": "state", "preset": "maniskill"},
        {"obs_mode": "rgb"},
        {"obs_mode": "rgb", "privileged": True},
        {"obs_mode": "rgb", "include_depth": True, "randomize": True, "env_kwargs": {"robot_uids": "panda_wristcam"}},
        {"obs_mode": "rgb", "include_state": False},
        {"obs_mode": "rgb", "preset": "maniskill"},
        {"obs_mode": "rgb", "preset": "maniskill", "include_state": False, "image_size": 36},
    ],
    ids=str,
)


def column(*values):
    return torch.tensor(values)[:, None]


def advantages(rewards, values, next_values, dones, gamma, gae_lambda, finite_horizon):
    rollout = SimpleNamespace(rewards=rewards, values=values, next_values=next_values, dones=dones)
    return gae(rollout, configure(gamma=gamma, gae_lambda=gae_lambda, finite_horizon_gae=finite_horizon))


@contextlib.contextmanager
def collecting(config, make_agent=default_agent):
    with environments.make_env(config, choose_backend(config.env_id, "auto"), config.num_envs, None) as env:
        agent = make_agent(env.agent_spec(config.preset, config.include_state))
        yield agent, Collector(TrainingEnv(env, config, config.seed), agent, torch.Generator().manual_seed(0))


def collect(config, make_agent=default_agent, rollouts=1):
    with collecting(config, make_agent) as (agent, collector):
        return agent, [collector.collect(config.num_steps) for _ in range(rollouts)][-1]


@pytest.mark.parametrize(
    ("finite_horizon", "expected"),
    [
        # The TD errors are 1, 5.5, 0 and 5, and the episode ends at step 1.
        (False, [1 + 0.25 * 5.5, 5.5, 0 + 0.25 * 5, 5]),
        # The one-step and two-step estimates, weighted 1 and 0.5.
        (True, [(1 + 0.5 * (1 + 0.5 * 5.5)) / 1.5, 5.5, (0 + 0.5 * (0 + 0.5 * 5)) / 1.5, 5]),
    ],
)
def test_advantages_by_hand(finite_horizon, expected):
    rewards, values, next_values = column(1.0, 2.0, 3.0, 4.0), column(0.5, 1.0, 4.0, 2.0), column(1.0, 9.0, 2.0, 6.0)
    dones = column(False, True, False, False)
    got = advantages(rewards, values, next_values, dones, 0.5, 0.5, finite_horizon)
    assert got.flatten().tolist() == pytest.approx(expected)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_advantages_average_the_n_step_estimates(dones, gamma, lam, finite_horizon):
    rewards, values, final = torch.randn(3, len(dones), generator=torch.Generator().manual_seed(len(dones))).tolist()
    following = [final[t] if done or t + 1 == len(dones) else values[t + 1] for t, done in enumerate(dones)]
    got = advantages(*(column(*x) for x in (rewards, values, following, dones)), gamma, lam, finite_horizon)
    for t in range(len(dones)):
        steps = range(1, [*dones[t:-1], True].index(True) + 2)
        estimates = [sum(gamma**k * rewards[t + k] for k in range(n)) + gamma**n * following[t + n - 1] for n in steps]
        weights = [lam ** (n - 1) * (1 if finite_horizon or n == steps[-1] else 1 - lam) for n in steps]
        average = sum(w * e for w, e in zip(weights, estimates, strict=True)) / sum(weights)
        assert got[t].item() == pytest.approx(average - values[t], abs=1e-4)


def test_the_losses_by_hand():
    agent, zeros = Agent(AgentSpec("tuned", 1, 1)), torch.zeros(4, 1)
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2.0, -1.0, -1.0])
    old = agent.distribution(zeros, {}).log_probability(zeros).detach() - ratio.log()
    batch = Minibatch({}, zeros, old, torch.zeros(4), advantage, returns=torch.tensor([2.0, 0.0, 2.0, 0.0]))
    prediction = Prediction(zeros, torch.tensor([1.0, 3.0, 1.0, 3.0]))
    _, metrics = ppo_loss(agent, batch, prediction, configure(clip_coef=0.2))
    assert metrics["policy_loss"].item() == pytest.approx(-(2.4 + 1.0 - 1.5 - 0.8) / 4)
    assert metrics["value_loss"].item() == pytest.approx(0.5 * (1 + 9) / 2)
    _, metrics = ppo_loss(agent, batch, prediction, configure(clip_coef=0.5, clip_vloss=True))
    assert metrics["value_loss"].item() == pytest.approx(0.5 * (2.25 + 9) / 2)


def test_the_total_loss_by_hand():
    class Constant(Agent):
        def action_mean(self, inputs):
            return torch.zeros(2, 1)

        def value(self, inputs):
            return torch.tensor([1.0, 1.0])

    at_mean = 0.5 - 0.5 * math.log(2 * math.pi)
    old = torch.tensor([at_mean - math.log(1.1), at_mean])
    batch = Minibatch(
        {}, torch.zeros(2, 1), old, torch.zeros(2), standardised(torch.tensor([5.0, 3.0])), torch.tensor([3.0, 1.0])
    )
    config = configure(ent_coef=0.1, vf_coef=0.25, clip_coef=0.2)

    class Seven(Method):
        def extra_loss(self, agent, batch, prediction):
            return torch.tensor(7.0)

    loss, metrics = Learner(config, Constant(AgentSpec("tuned", 1, 1)), Seven(), None).loss(batch)
    entropy = 0.5 * math.log(2 * math.pi * math.e) - 0.5
    assert loss.item() == pytest.approx(-(1.1 - 1) * math.sqrt(0.5) / 2 + 0.25 * 1.0 - 0.1 * entropy + 7)
    assert metrics["approx_kl"].item() == pytest.approx((0.1 - math.log(1.1)) / 2, rel=1e-3)


def test_values_that_would_broadcast_in_the_loss_are_refused():
    class Column(Agent):
        def forward(self, inputs):
            return Prediction(torch.zeros(4, 8), torch.zeros(4, 1))

    with pytest.raises(UsageError, match=r"values of shape \[4\], got \[4, 1\]"):
        collect(configure(num_envs=4, num_steps=1), Column)


@pytest.mark.parametrize("rows", [1, 5])
def test_the_gaussian_matches_torch(rows):
    actions, mean, logstd = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    normal, ours = torch.distributions.Normal(mean, logstd[:rows].exp()), Gaussian(mean, logstd[:rows])
    torch.testing.assert_close(ours.log_probability(actions), normal.log_prob(actions).sum(1))
    torch.testing.assert_close(ours.entropy(), normal.entropy().sum(1).mean())


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_the_normalizer_holds_the_statistics_of_all_that_it_saw(sizes):
    data, normalizer = 3 * torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(0)) + 5, Normalizer(2)
    for batch in data.split(sizes):
        normalizer(batch, update=True)
    normalizer(100 + data)
    torch.testing.assert_close(
        (normalizer.variance, normalizer.mean), torch.var_mean(data, 0, correction=0), rtol=1e-4, atol=1e-4
    )


def test_a_time_out_bootstraps_from_the_true_final_observation(make_env):
    class FirstJoint(Agent):
        def action_mean(self, inputs):
            return torch.ones(len(inputs["state"]), 8)

        def value(self, inputs):
            return inputs["state"][:, 0]

    sizes = {"num_envs": 2, "num_steps": 5, "num_minibatches": 1}
    config = configure(preset="maniskill", env_kwargs={"max_episode_steps": 3}, **sizes)
    _, rollout = collect(config, FirstJoint)
    twin = make_env(num_envs=2)
    twin.reset(seed=config.seed)
    reached = torch.stack([twin.step(action)[0][:, 0] for action in rollout.actions[:3]])
    assert rollout.dones[:, 0].tolist() == [False, False, True, False, False]
    assert_identical(rollout.next_values[:3], reached)
    assert_identical(rollout.values[3], twin.reset()[0][:, 0])
    assert (rollout.next_values[2] - rollout.values[3]).abs().min() > 0.01


@AGENTS
def test_the_first_ratio_is_one_and_an_update_has_no_anomaly(flags):
    flags = flags | {"env_kwargs": {"max_episode_steps": 5, **flags.get("env_kwargs", {})}}
    config = configure(num_envs=4, num_steps=4, num_minibatches=2, **flags)
    agent, rollout = collect(config, rollouts=2)
    generator = torch.Generator().manual_seed(0)
    first = next(minibatches(rollout, rollout.rewards, config, generator))
    log_p = agent.distribution(agent.train()(first.inputs).mean, first.inputs).log_probability(first.actions)
    torch.testing.assert_close((log_p - first.log_probabilities).exp(), torch.ones(8), rtol=0, atol=1e-5)
    assert config.obs_mode == "state" or rollout.inputs["rgb"].dtype == torch.uint8

    before = {name: weight.clone() for name, weight in agent.named_parameters()}
    with torch.autograd.set_detect_anomaly(True):
        losses = Learner(config, agent, Method(), generator).update(rollout, progress=0)
    assert all(map(math.isfinite, losses.values()))
    assert [name for name, weight in agent.named_parameters() if torch.equal(weight, before[name])] == []


def test_each_epoch_uses_every_sample_once_and_a_large_kl_stops_the_update():
    config = configure(num_envs=5, num_steps=2, num_minibatches=3, update_epochs=2, target_kl=1e-3, learning_rate=0.1)
    agent, rollout = collect(config)
    generator, labels = torch.Generator().manual_seed(0), torch.arange(10.0).view(2, 5)
    seen = torch.cat([batch.advantages for batch in minibatches(rollout, labels, config, generator)]).view(2, 10)
    assert seen.sort().values.tolist() == [list(range(10))] * 2
    outcomes = []
    for stops_early in (True, False):  # The CPU's way, and the GPU's.
        twin = copy.deepcopy(agent)
        learner = Learner(config, twin, Method(), torch.Generator().manual_seed(1))
        learner.step._can_look = stops_early
        outcomes.append({"losses": learner.update(rollout, progress=0), "weights": twin.state_dict()})
        assert learner.step.state_dict()["actor_logstd"]["step"] == 1
    torch.testing.assert_close(*outcomes)


def test_the_maniskill_preset_has_maniskills_checkpoint_keys():
    def keys(*prefixes):
        return {"actor_logstd"} | {f"{prefix}.{kind}" for prefix in prefixes for kind in ("weight", "bias")}

    state = default_agent(AgentSpec("maniskill", 8, 35)).state_dict()
    assert state.keys() == keys(*(f"{head}.{i}" for head in ("actor_mean", "critic") for i in (0, 2, 4, 6)))
    assert_identical(state["actor_logstd"], torch.full((1, 8), -0.5))
    assert state["actor_mean.6.weight"].norm(dim=1).tolist() == pytest.approx([0.01 * math.sqrt(2)] * 8, rel=1e-4)
    rgb = default_agent(AgentSpec("maniskill", 8, 25, (128, 128, 3))).state_dict()
    extractors = [f"feature_net.extractors.{name}" for name in ("rgb.0.0", "rgb.0.2", "rgb.0.4", "rgb.1.0", "state")]
    assert rgb.keys() == keys(*extractors, "critic.0", "critic.2", "actor_mean.0", "actor_mean.2")
    assert rgb["feature_net.extractors.rgb.1.0.weight"].shape == (256, 64 * 12 * 12)


def test_our_adam_is_torchs_and_a_skipped_step_changes_nothing():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(5, 64), torch.nn.Linear(64, 2))
    theirs, mixed = copy.deepcopy(ours), copy.deepcopy(ours)
    adam, muon, reference = (
        Optimizer(ours, 0.01),
        Optimizer(mixed, 0.01, [mixed[0]]),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5),
    )
    for step, batch in enumerate(torch.randn(6, 9, 5)):
        for module in (ours, theirs, mixed):
            module.zero_grad()
            module(batch).square().mean().backward()
        before = copy.deepcopy((mixed.state_dict(), muon.state))
        for optimizer in (adam, muon):
            optimizer.step(skip=torch.tensor(float(step == 2)))
        if step == 2:
            torch.testing.assert_close((mixed.state_dict(), muon.state), before, rtol=0, atol=0)
        else:
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert [name for name, state in muon.state.items() if "step" not in state] == ["0.weight"]


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_muons_step_is_near_the_nearest_orthogonal_matrix(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-4)
    assert ((core.diag() - 1).abs() < 0.35).all()


def test_correlated_noise_stays_standard_normal_and_goes_on_across_rollouts():
    with collecting(configure(num_envs=128)) as (agent, collector):
        agent.actor_logstd.data.zero_()  # An untrained actor's means are about zero, so the actions are the noise.
        noise = torch.cat([collector.collect(2, correlation).actions for correlation in (0.6, 0.6, 0.0)]).flatten(1)
    assert noise.std(dim=1).tolist() == pytest.approx([1] * 6, abs=0.08)
    assert noise.corrcoef().diagonal(1).tolist() == pytest.approx([0.6, 0.6, 0.6, 0, 0], abs=0.1)
