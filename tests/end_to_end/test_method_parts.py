"""A method's encoder, advantages, loss, distribution and wrappers; and fine-tuning."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from helpers import assert_identical, read_metrics
from manibench.baselines import (
    Agent,
    Gaussian,
    Method,
    configure,
    evaluate,
    gae,
    load_policy,
    ppo_loss,
    train,
)
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS, register_task
from manibench.wrappers import FrameStack

SIZES = {"num_envs": 4, "num_steps": 4, "num_minibatches": 2, "total_timesteps": 32, "num_eval_envs": 3}
QUIET = {"num_eval_steps": 2, "capture_video": False, "protocol_episodes": 0, "num_threads": 2}


@pytest.fixture
def run(tmp_path):
    return lambda method=None, **flags: train(configure(**SIZES | QUIET | flags, run_dir=str(tmp_path)), method=method)


def wrapping(wrap):
    return type("Wrapping", (Method,), {"wrap": lambda self, env: wrap(env)})


@pytest.mark.parametrize(
    "flags",
    [{}, {"obs_mode": "rgb", "image_size": 16}, {"obs_mode": "rgb", "image_size": 16, "privileged": True}],
    ids=str,
)
def test_an_encoder_is_trained_and_needed_to_load(run, flags):
    class Encoding(Method):
        def make_encoder(self, spec):
            return nn.Sequential(nn.Flatten(), nn.LazyLinear(5))

    result = run(Encoding, **flags)
    first, final = (read_checkpoint(result.folder / name).weights for name in ("ckpt_1.pt", "final_ckpt.pt"))
    assert first["features.encoder.1.weight"].shape == (5, 768 if flags else 35)
    assert not torch.equal(first["features.encoder.1.weight"], final["features.encoder.1.weight"])
    policy = load_policy(result.folder / "final_ckpt.pt", method=Encoding)
    observation, _ = policy.make_env(num_envs=2).reset(seed=0)
    assert_identical(policy(observation), result.policy(observation))
    with pytest.raises(UsageError, match="of your own"):
        load_policy(result.folder / "final_ckpt.pt")


def test_own_advantages_and_an_own_loss_take_the_place_of_ours(run):
    class Myopic(Method):
        def estimate_advantages(self, rollout, config):
            return gae(rollout, configure(gamma=0.25, gae_lambda=config.gae_lambda))

        def minibatch_loss(self, agent, batch, prediction, config):
            return ppo_loss(agent, batch, prediction, configure(ent_coef=0.5))

    own, by_flags, plain = (each.policy.state_dict() for each in (run(Myopic), run(gamma=0.25, ent_coef=0.5), run()))
    assert_identical(own, by_flags)
    assert not torch.equal(own["agent.actor_logstd"], plain["agent.actor_logstd"])


def test_a_loss_reaches_outside_weights_and_spares_frozen_ones_on_any_number_of_threads(run):
    outside = nn.Parameter(torch.zeros(()))

    class Reaching(Method):
        def extra_loss(self, agent, batch, prediction):
            agent.actor_mean[0].requires_grad_(False)
            return outside + agent.critic[0].weight.square().sum()

    threaded, plain = (run(Reaching, num_threads=count, target_kl=None).policy.state_dict() for count in (2, 1))
    assert_identical(threaded, plain)
    assert outside.grad == 2 * 2 * 3 * 2  # Runs, iterations, epochs and minibatches.


def test_a_distribution_is_sampled_learned_from_and_evaluated(run):
    class Shifted(Method):
        def distribution(self, agent, mean, inputs):
            return Gaussian(mean + 0.5, agent.actor_logstd - 5)

        def metrics(self, agent, rollout):
            return {"action": rollout.actions.mean()}

    result = run(Shifted, learning_rate=1e-9)
    row = read_metrics(result.folder)[0]
    assert row["method/action"] == pytest.approx(0.5, abs=0.02)
    assert row["losses/entropy"] == pytest.approx(8 * (0.5 * np.log(2 * np.pi * np.e) - 5.5))
    action = load_policy(result.folder / "final_ckpt.pt", method=Shifted)(torch.zeros(1, 35))
    torch.testing.assert_close(action, torch.full((1, 8), 0.5), rtol=0, atol=0.1)
    with pytest.raises(UsageError, match=r"trained with Shifted\.distribution"):
        load_policy(result.folder / "final_ckpt.pt")


@pytest.mark.parametrize(
    "flags",
    [{"env_id": "PickCube-v1", "relative_poses": True}, {"obs_mode": "rgb", "image_size": 16, "privileged": True}],
    ids=str,
)
def test_a_wrapper_that_does_nothing_changes_no_bit(run, flags):
    wrapped, plain = run(wrapping(gymnasium.Wrapper), **flags), run(**flags)
    assert wrapped.policy.agent.spec == plain.policy.agent.spec
    assert_identical(wrapped.policy.state_dict(), plain.policy.state_dict())


def test_the_fingers_stay_masked_in_every_frame_and_a_run_says_if_they_cannot(run, capsys):
    assert run(wrapping(lambda env: FrameStack(env, 2))).policy.agent.spec.gripper_velocities == (16, 17, 51, 52)
    assert "cannot mask" not in capsys.readouterr().out
    run(wrapping(lambda env: gymnasium.wrappers.TransformObservation(env, lambda rows: rows.flip(1), None)))
    assert "cannot mask" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "batched"), [("action_space", True), ("action_space", False), ("single_action_space", False)]
)
def test_a_wrappers_action_bounds_hold(run, name, batched):
    seen = []

    class Narrow(gymnasium.ActionWrapper):
        def __init__(self, env):
            super().__init__(env)
            setattr(self, name, gymnasium.spaces.Box(0, 0.125, env.action_space.shape if batched else (8,)))

        def action(self, action):
            seen.append(action.flatten())
            return action

    folder = run(wrapping(Narrow)).folder
    assert [each.item() for each in torch.cat(seen).aminmax()] == [0, 0.125]
    assert read_checkpoint(folder / "final_ckpt.pt").action_bounds.tolist() == [[0] * 8, [0.125] * 8]


def test_what_a_wrapper_learned_reaches_every_other_env_and_its_episodes_do_not(run):
    made = []

    class Counting(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.state = {"steps": torch.zeros(4), "last": [torch.zeros(2, env.unwrapped.num_envs)]}
            self.learns = True
            made.append(self)

        def eval(self):
            self.learns = False

        def step(self, action):
            self.state["steps"] += self.learns  # Its size is that of the training envs only by chance.
            self.state["last"][0] += action[:, 0]
            return super().step(action)

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    method = wrapping(lambda env: FrameStack(Counting(env), 2))
    final = run(method).folder / "final_ckpt.pt"
    evaluate(load_policy(final, method=method), episodes=2, max_episode_steps=2)
    assert [each.state["steps"].tolist() for each in made] == [[8] * 4] * 3  # Evaluation, training and the protocol.
    run(method, checkpoint=str(final), num_envs=2, total_timesteps=8)
    assert made[-1].state["steps"].tolist() == [12] * 4


def test_a_run_names_a_wrapper_whose_tensors_it_cannot_save(run, capsys):
    class Forgetful(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.mean = torch.zeros(3)

    run(wrapping(lambda env: gymnasium.Wrapper(Forgetful(env))))
    assert "the tensors of Forgetful, add state_dict()" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "of_success", "of_failure"),
    [
        ({"preset": "tuned"}, 10, 0),
        ({"preset": "maniskill"}, 10, 10),
        ({"lasting_success": True, "gamma": 0.75, "reward_scale": 2}, 2 * (1 + 0.75 / 0.25), 0),  # Its reward is 1.
    ],
)
def test_the_value_of_the_state_in_which_an_episode_ends(run, flags, of_success, of_failure):
    @register_task("Fails-v0")
    class Fails(TASKS["PushCube-v1"]):
        def evaluate(self, world):
            first = torch.arange(world.num_envs) == 0
            return {"success": first, "fail": ~first}

    class ValuesAtTen(Agent):
        def action_mean(self, inputs):
            return 0 * self.actor_logstd.expand(len(inputs["state"]), -1)

        def value(self, inputs):
            return torch.full((len(inputs["state"]),), 10.0)

    targets = []

    class Watching(Method):
        def make_agent(self, spec):
            return ValuesAtTen(spec)

        def metrics(self, agent, rollout):
            targets.append(rollout.next_values)
            return {}

    run(Watching, env_id="Fails-v0", partial_reset=True, **flags)
    assert torch.cat(targets).unique(dim=0).tolist() == [[of_success, *3 * [of_failure]]]


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["PickCube-v1", "PickSmallCube-v0"])
def test_fine_tuning_keeps_the_success_from_the_first_iteration_on(tmp_path, env_id):
    register_task("PickSmallCube-v0")(type("PickSmallCube", (TASKS["PickCube-v1"],), {"half_size": 0.018}))
    flags = {"total_timesteps": 4096, "eval_freq": 1, "num_eval_envs": 32, "protocol_episodes": 0}
    result = train(
        configure(
            env_id=env_id, checkpoint="pretrained:PickCube-v1", capture_video=False, run_dir=str(tmp_path), **flags
        )
    )
    rates = [row["eval/success_once"] for row in read_metrics(result.folder) if "eval/episodes" in row]
    assert (result.policy.env_kwargs["env_id"], len(rates)) == (env_id, 5)
    assert min(rates) >= 0.9
