"""What a GPU replays as graphs. On a CPU a tape stands in for the graph; with `-m cuda` it is the real one."""

import copy
import dataclasses
import itertools
from unittest import mock

import pytest
import torch

from helpers import TINY, assert_identical
from manibench.baselines import (
    Agent,
    Collector,
    GruAgent,
    Method,
    TrainingEnv,
    configure,
    default_agent,
    parse_args,
    ppo_loss,
    train,
)
from manibench.baselines.learning import graphs
from manibench.baselines.learning.optimizer import Optimizer
from manibench.baselines.networks import keypoints
from manibench.baselines.policies.method import with_functions
from manibench.baselines.ppo import Learner
from manibench.baselines.runs.environments import make_env
from manibench.envs.core.backend import Backend
from tape import capture_on_tape

SIZES = {
    "num_envs": 5,
    "num_steps": 4,
    "num_minibatches": 3,
    "update_epochs": 2,
    "env_kwargs": {"max_episode_steps": 3},
}
PRESETS = {
    "state": {"final_action_coef": 1.0, "relative_poses": True, "two_way_gripper": True},
    "stopped by the KL limit": {"target_kl": 1e-3, "learning_rate": 0.02},
    "keypoints": {"obs_mode": "rgb", "image_size": 24, "include_depth": True},
    "cnn": {"obs_mode": "rgb", "image_size": 32, "encoder": "cnn"},
    "privileged": {"obs_mode": "rgb", "image_size": 16, "privileged": True},
    "maniskill": {"preset": "maniskill", "clip_vloss": True, "anneal_lr": True},
    "maniskill rgb": {"preset": "maniskill", "obs_mode": "rgb", "image_size": 36},
}


@pytest.fixture(autouse=True)
def keypoints_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(keypoints, "_weighted_sums_on_cpu", lambda *arguments: keypoints.weighted_sums(*arguments[:4]))


@pytest.fixture
def unchecked(monkeypatch):
    """No comparison with the plain function, which would hide a fault by falling back to it."""

    def only_capture(self, inputs, shapes, capture):
        if shapes not in self._graphs:
            state, held = [tensor.detach() for tensor in self._state()], graphs.owned(inputs)
            with graphs._undone(state, [tensor.clone() for tensor in state]):
                replay, result = capture(lambda: self._function(held))
            self._graphs[shapes] = graphs._Graph(replay, held, result)
        return self._replay(self._graphs[shapes], inputs)

    monkeypatch.setattr(graphs.Graphed, "_checked", only_capture)


def iterate(flags, capture, make_agent=default_agent, device="cpu", **parts):
    """Three iterations, each with new data and another point of the schedule."""
    config, results = configure(**SIZES | flags), {}
    with make_env(config, Backend("mujoco_cpu", torch.device("cpu")), 5, None) as env, torch.random.fork_rng():
        torch.manual_seed(0)
        spec = env.agent_spec(config.preset)
        spec = env.with_two_way_grippers(spec) if config.two_way_gripper else spec
        agent = make_agent(env.with_relative_poses(spec) if config.relative_poses else spec).to(device)
        generator, enabled = torch.Generator(device).manual_seed(0), capture is not None
        with mock.patch.object(graphs, "capture_on_cuda", capture):
            collector = Collector(TrainingEnv(env, config, config.seed), agent, generator, graphs=enabled)
            learner = Learner(config, agent, with_functions(Method(), **parts), generator, graphs=enabled)
        learner.step._can_look = False
        for done in range(3):
            rollout = collector.collect(config.num_steps)
            results[done] = learner.update(rollout, done / 3) | {
                "actions": rollout.actions,
                "next": rollout.next_values,
            }
    return results | {"weights": agent.state_dict(), "optimizer": learner.step.state_dict()}


def plainly(work):
    """Not a graph at all, but with the learning rate in a tensor, as a graph has it."""
    result = copy.deepcopy(work())
    return lambda: graphs.tree_map(torch.Tensor.copy_, result, work()), result


@pytest.mark.parametrize("flags", PRESETS.values(), ids=PRESETS)
def test_replaying_the_recorded_operations_on_new_data_is_running_them(unchecked, flags):
    assert_identical(iterate(flags, capture_on_tape), iterate(flags, plainly))


def test_an_agent_with_memory_acts_through_a_graph(unchecked):
    assert_identical(*(iterate({}, capture, GruAgent) for capture in (capture_on_tape, None)))


@pytest.mark.parametrize("name", ["state", "maniskill"])
def test_the_learning_rate_in_a_tensor_is_the_same_rate(capsys, name):
    graphed, plain = (iterate(PRESETS[name], capture)["weights"] for capture in (capture_on_tape, None))
    torch.testing.assert_close(graphed, plain, rtol=0, atol=1e-4)
    assert capsys.readouterr().err == ""


def test_a_baked_learning_rate_would_be_caught(unchecked, monkeypatch):
    start = Optimizer.__init__
    monkeypatch.setattr(
        Optimizer, "__init__", lambda self, module, rate, layers, **_: start(self, module, rate, layers)
    )
    with pytest.raises(AssertionError, match="not equal"):
        assert_identical(iterate({}, capture_on_tape), iterate({}, plainly))


class Linear(Agent):
    def __init__(self, spec):
        super().__init__(spec)
        self.actor, self.critic = torch.nn.Linear(35, 8), torch.nn.Linear(35, 1)

    def action_mean(self, inputs):
        return self.actor(inputs["state"])

    def value(self, inputs):
        return self.critic(inputs["state"])[:, 0]


class Branching(Linear):
    def action_mean(self, inputs):
        mean = super().action_mean(inputs)
        return mean / 2 if mean.abs().max() > 1 else mean


class Dropping(Linear):
    def action_mean(self, inputs):
        return self.actor(torch.nn.functional.dropout(inputs["state"], 0.5, self.training))


@pytest.mark.parametrize(("make_agent", "messages"), [(Branching, 2), (Dropping, 0)])
def test_what_cannot_be_captured_is_said_once_and_changes_nothing(capsys, make_agent, messages):
    graphed = iterate({}, capture_on_tape, make_agent)
    assert capsys.readouterr().err.count("without CUDA graphs, and slower, because it cannot be captured") == messages
    assert_identical(graphed, iterate({}, plainly, make_agent))


def test_a_changed_loss_is_what_the_graph_replays(unchecked):
    def doubled_value_loss(agent, batch, prediction, config):
        loss, metrics = ppo_loss(agent, batch, prediction, config)
        return loss + config.vf_coef * metrics["value_loss"], metrics

    changed = iterate({}, capture_on_tape, minibatch_loss=doubled_value_loss)["weights"]
    torch.testing.assert_close(changed, iterate({"vf_coef": 1.0}, capture_on_tape)["weights"])
    assert not torch.allclose(changed["critic.0.weight"], iterate({}, capture_on_tape)["weights"]["critic.0.weight"])


def test_a_number_that_python_changes_is_noticed(capsys):
    calls = itertools.count()
    iterate(
        {}, capture_on_tape, extra_loss=lambda agent, batch, prediction: next(calls) * prediction.mean.square().mean()
    )
    assert capsys.readouterr().err.count("The update goes on without CUDA graphs, and slower, because its graph") == 1


@pytest.mark.usefixtures("graphs_as_on_a_gpu")
@pytest.mark.parametrize(
    ("flags", "parts", "captured", "reason"),
    [
        ([], {}, 3, None),
        (["--cudagraphs"], {"make_agent": GruAgent}, 2, "the agent has memory"),
        ([], {"make_agent": Linear}, 0, "add --cudagraphs"),
        ([], {"extra_loss": lambda *_: torch.zeros(())}, 0, "add --cudagraphs"),
        (["--cudagraphs"], {"extra_loss": lambda *_: torch.zeros(())}, 3, None),
    ],
)
def test_a_run_says_when_its_update_is_no_graph(tmp_path, monkeypatch, capsys, flags, parts, captured, reason):
    captures = []
    monkeypatch.setattr(graphs, "capture_on_cuda", lambda work: captures.append(work) or capture_on_tape(work))
    config = parse_args("state", [*TINY, "--no_capture_video", "--num_eval_steps=1", f"--run_dir={tmp_path}", *flags])
    train(dataclasses.replace(config, cudagraphs=True), **parts)
    printed = "".join(capsys.readouterr())
    assert (len(captures), "without CUDA graphs" in printed) == (captured, reason is not None)
    assert (reason or "") in printed


def test_endings_valued_together_get_the_values_that_they_get_one_by_one():
    config, values = configure(**SIZES, preset="maniskill", stagger_episodes=True), []
    for together in (False, True):
        with make_env(config, Backend("mujoco_cpu", torch.device("cpu")), 5, None) as env:
            torch.manual_seed(0)
            collector = Collector(
                TrainingEnv(env, config, config.seed),
                Linear(env.agent_spec("maniskill")),
                torch.Generator().manual_seed(0),
            )
            collector.values_endings_together = together
            values.append((rollout := collector.collect(7)).next_values)
    assert rollout.dones.any(dim=1).all()
    torch.testing.assert_close(*values)


@pytest.mark.cuda
@pytest.mark.parametrize("flags", PRESETS.values(), ids=PRESETS)
def test_the_real_graphs_pass_their_checks(capsys, flags):
    iterate(flags, graphs.capture_on_cuda, device="cuda")
    assert "without CUDA graphs" not in capsys.readouterr().err


@pytest.mark.cuda
def test_a_real_capture_that_fails_leaves_the_gpu_usable(capsys):
    iterate({}, graphs.capture_on_cuda, Branching, device="cuda")
    assert capsys.readouterr().err.count("cannot be captured") == 2
