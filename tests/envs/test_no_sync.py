"""The GPU's code paths on tensors that hold no data, where a stray device or a read by the host is an error."""

import contextlib
import types
from dataclasses import dataclass

import pytest
import torch
from gymnasium.spaces import flatdim
from torch._subclasses.fake_tensor import FakeTensorMode

from helpers import EVERY_TASK
from manibench.baselines import (
    AgentSpec,
    Collector,
    EpisodeSettings,
    Method,
    Rollout,
    TrainingEnv,
    configure,
    default_agent,
)
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.ppo import Learner
from manibench.envs import SimulationError
from manibench.envs.core.backend import Backend
from manibench.envs.core.base import BatchedEnv
from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.native import env, simulation
from manibench.envs.native.settings import resolve
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.tabletop.push_cube import PushCube
from manibench.envs.utils.tensors import leaves
from manibench.envs.world import kinematics

META = torch.device("meta")


def fake_mode():
    """Fake tensors catch mixed devices, `.item()` and mask reads. Plain meta tensors catch `.cpu()`."""
    return FakeTensorMode(allow_non_fake_inputs=True)


in_both_modes = pytest.mark.parametrize("mode", [contextlib.nullcontext, fake_mode], ids=["meta", "fake"])


class EmptyPhysics:
    def __init__(self, spec, settings, per_env):
        model, n = spec.compile(), settings.num_envs
        shapes = {"qpos": [model.nq], "qvel": [model.nv], "ctrl": [model.nu], "body_poses": [model.nbody, 7]}
        for name, shape in (shapes | {"mocap_pos": [model.nmocap, 3], "mocap_quat": [model.nmocap, 4]}).items():
            setattr(self, name, torch.empty(n, *shape, device=META))
        self.warmstart, self.contact_forces = self.qvel.clone(), torch.empty(n, model.nsensor, 3, device=META)
        self.model = model
        self.fields = {name: torch.empty(n, *getattr(model, name).shape, device=META) for name in per_env}
        self.faults = torch.empty(n, dtype=torch.int32, device=META)

    def step(self, mask=None):
        pass

    limit_drives = clear = remember = undo_failures = update_constants = update_poses = close = step


@pytest.fixture
def meta_env(monkeypatch):
    monkeypatch.setattr(simulation, "_physics", EmptyPhysics)
    monkeypatch.setattr(simulation, "_random_type", lambda _: EpisodeRandom)
    monkeypatch.setattr(kinematics, "to_struct", lambda *_: types.SimpleNamespace())
    monkeypatch.setattr(kinematics.Chain, "_launch", lambda *_: None)
    return lambda task, **arguments: env.TaskEnv(*resolve(task, arguments, Backend("mujoco_warp", META), 4, 1, None))


def step_and_reset(env, mode):
    env.recovers = True
    with mode():
        results = dict(
            enumerate([*env.step(torch.empty(4, flatdim(env.single_action_space), device=META)), *env.reset()])
        )
    assert {leaf.device for leaf in leaves(results) if isinstance(leaf, torch.Tensor)} == {META}


@in_both_modes
@pytest.mark.parametrize("env_id", EVERY_TASK)
def test_tasks_stay_on_the_device(meta_env, mode, env_id):
    step_and_reset(meta_env(TASKS[env_id], randomization=True), mode)


@in_both_modes
def test_the_robustness_suites_changes_stay_on_the_device(meta_env, mode):
    step_and_reset(meta_env(PushCube, randomization="robustness-v1", control_mode="pd_ee_target_delta_pose"), mode)


@in_both_modes
@pytest.mark.parametrize("control_mode", PushCube().robot().control_modes)
def test_controllers_stay_on_the_device(meta_env, mode, control_mode):
    step_and_reset(meta_env(PushCube, control_mode=control_mode), mode)


@pytest.mark.parametrize(
    ("mode", "mistake"),
    [
        (fake_mode, lambda term: term + torch.ones(4)),
        (fake_mode, lambda term: term * term.max().item()),
        (fake_mode, lambda term: term + term[term > 0].sum()),
        (contextlib.nullcontext, lambda term: term.cpu().to(term.device)),
    ],
    ids=["a CPU tensor", "item", "a mask read", "cpu"],
)
def test_a_mistake_in_a_task_is_caught(meta_env, mode, mistake):
    @dataclass(frozen=True, kw_only=True)
    class Careless(PushCube):
        def reward_terms(self, world, action, info):
            return {name: mistake(term) for name, term in super().reward_terms(world, action, info).items()}

    env = meta_env(Careless)
    with pytest.raises((RuntimeError, NotImplementedError)):
        step_and_reset(env, mode)


@pytest.mark.parametrize("ending", ["reset", "close"])
def test_faults_that_nothing_has_read_are_raised_when_the_episodes_end(meta_env, monkeypatch, ending):
    def diverged(self):
        self.has_unread_faults = False
        raise SimulationError

    monkeypatch.setattr(BatchedEnv, "check_faults", diverged)
    env = meta_env(PushCube)
    env.reset(seed=0)
    env.step(torch.zeros(4, 8, device=META))
    with pytest.raises(SimulationError):
        getattr(env, ending)()
    getattr(env, ending)()


def test_a_rollout_reads_from_the_device_once_a_step(meta_env, monkeypatch):
    reads = []
    monkeypatch.setattr(BatchedEnv, "check_faults", lambda self, mask: reads.append(mask) or torch.tensor([1, 3]))
    env = AgentInputs(meta_env(PushCube))
    vector, agent = (
        TrainingEnv(env, EpisodeSettings(num_envs=4), seed=0),
        default_agent(AgentSpec("tuned", 8, 35)).to(META),
    )
    rollout = Collector(vector, agent, None).collect(3)
    assert (len(reads), rollout.episodes.count, rollout.rewards.device) == (3, 6, META)


@in_both_modes
@pytest.mark.parametrize(
    "spec",
    [
        AgentSpec("tuned", 8, 35, pose_columns=(18, 28), point_columns=(25,)),
        AgentSpec("tuned", 8, 25, (16, 16, 3), privileged_size=35),
        AgentSpec("tuned", 8, 25, (16, 16, 3), encoder="patches"),
        AgentSpec("tuned", 8, 25, (16, 16, 8), encoder="keypoints", depth_channels=2),
        AgentSpec("tuned", 8, 25, (16, 16, 8), encoder="cnn", depth_channels=2),
        AgentSpec("maniskill", 8, 25, (36, 36, 3)),
    ],
    ids=["state", "estimating", "patches", "keypoints", "cnn", "maniskill"],
)
def test_an_update_stays_on_the_device(mode, spec):
    agent, config = default_agent(spec).to(META), configure(num_envs=4, num_steps=2, num_minibatches=2, update_epochs=1)
    with mode():
        inputs = {"state": torch.empty(8, spec.state_size, device=META), "privileged": torch.empty(8, 35, device=META)}
        if not spec.privileged_size:
            del inputs["privileged"]
        inputs["rgb"] = torch.empty(8, *(spec.image_shape or ()), dtype=torch.uint8, device=META)
        inputs = {key: value.unflatten(0, (2, 4)) for key, value in agent.prepare(inputs).items()}
        numbers, dones = torch.empty(2, 4, device=META), torch.empty(2, 4, dtype=torch.bool, device=META)
        rollout = Rollout(inputs, torch.empty(2, 4, 8, device=META), *[numbers] * 4, dones, EpisodeTotals(), {})
        losses = Learner(config, agent, Method(), None).update(rollout, progress=0)
    assert {loss.device for loss in losses.values()} == {META}
