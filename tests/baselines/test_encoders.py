"""The encoders of `--encoder`, and a user's."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from helpers import run_ppo
from manibench import cli
from manibench.baselines import Method, configure, load_policy, train
from manibench.baselines.networks.features import encoder_name
from manibench.baselines.networks.sparse_cnn import POINTS, SparseCnn
from manibench.cli.bench.launches import collector_and_learner
from manibench.envs import UsageError
from manibench.envs.backends import choose_backend
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS
from manibench.wrappers import FrameStack

ENCODERS = ("keypoints", "cnn", "nature")
SMALL = {"num_envs": 4, "num_steps": 2, "total_timesteps": 16, "num_eval_envs": 1, "num_eval_steps": 1}
SMALL |= {"obs_mode": "rgb", "capture_video": False, "protocol_episodes": 0, "eval_untrained": True}


def test_no_task_reads_the_simulators_state_by_default():
    for env_id in TASKS:
        config = configure(env_id=env_id, obs_mode="rgb")
        assert not config.privileged
        assert config.encoder in ENCODERS


def test_the_flag_changes_the_encoder_and_no_other_setting_of_learning():
    first, *others = (vars(configure(env_id="PickCube-v1", obs_mode="rgb", encoder=name)) for name in ENCODERS)
    for other in others:
        assert {name for name in first if first[name] != other[name]} - {"torch_threads"} == {"encoder"}


@dataclass(frozen=True)
class Stacked(Method):
    def wrap(self, env):
        return FrameStack(env, 2)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_each_learns_from_two_cameras_with_depth_and_a_stack_of_frames(tmp_path, monkeypatch, capsys, encoder):
    monkeypatch.setattr(TaskEnv, "get_state_obs", lambda _: pytest.fail("The simulator's state was read."))
    flags = SMALL | {"env_id": "StackCube-v1", "include_depth": True, "image_size": 38, "run_dir": str(tmp_path)}
    folder = train(configure(**flags, encoder=encoder), method=Stacked).folder
    assert f"encoder={encoder}" in capsys.readouterr().out
    before, after = (load_policy(folder / name).agent for name in ("ckpt_1.pt", "final_ckpt.pt"))
    assert (after.spec.image_shape, encoder_name(after)) == ((38, 38, 16), encoder)
    for old, new in zip(before.features.parameters(), after.features.parameters(), strict=True):
        assert not torch.equal(old, new)


@pytest.mark.parametrize("encoder", ["cnn", "nature"])
def test_a_clone_has_the_encoder_and_hands_it_on_to_ppo(tmp_path, encoder):
    cli.main(["demos", "PushCube-v1", "--count=2", f"--output={tmp_path / 'demos.h5'}"])
    flags = [f"--demos={tmp_path / 'demos.h5'}", "--obs_mode=rgb", "--image_size=36", f"--encoder={encoder}"]
    flags += ["--minibatch_size=2", "--total_timesteps=200", "--num_eval_envs=1", "--protocol_episodes=0"]
    cli.main(["bc", *flags, "--no_capture_video", f"--run_dir={tmp_path}", "--exp_name=bc"])
    clone = f"--checkpoint={tmp_path / 'bc/final_ckpt.pt'}"
    folder = run_ppo("rgb", tmp_path, clone, "--no_capture_video")
    assert encoder_name(load_policy(folder / "final_ckpt.pt").agent) == encoder
    with pytest.raises(UsageError, match=f"trained with encoder '{encoder}', not 'keypoints'"):
        configure(checkpoint=tmp_path / "bc/final_ckpt.pt", encoder="keypoints")


def test_a_frozen_encoder_sees_each_image_once_and_keeps_its_statistics(tmp_path):
    layers = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.BatchNorm2d(2), nn.Flatten()).requires_grad_(False)
    seen = []
    layers.register_forward_hook(lambda *_: seen.append(torch.is_grad_enabled()))

    class Frozen(Method):
        def make_encoder(self, spec):
            return layers

    train(configure(**SMALL, image_size=16, run_dir=str(tmp_path)), method=Frozen)
    assert set(seen) == {False}
    assert layers[1].num_batches_tracked == 0
    with pytest.raises(UsageError, match="leave out --encoder"):
        train(configure(**SMALL, encoder="cnn", run_dir=str(tmp_path)), method=Frozen)


@pytest.mark.parametrize(
    ("flags", "cause"), [({}, "only to RGB"), ({"obs_mode": "rgb", "privileged": True}, "its own")]
)
def test_the_flag_is_refused_where_it_would_do_nothing(flags, cause):
    with pytest.raises(UsageError, match=cause):
        configure(encoder="cnn", **flags)


def test_the_cnn_finds_a_faint_square_to_a_part_of_a_pixel_beside_a_large_thing_that_often_moves():
    """The square differs by 45 from a background of noise. The other thing changes more patches than are read."""
    generator = torch.Generator().manual_seed(0)
    scene = torch.randint(200, (64, 64, 3), generator=generator, dtype=torch.uint8)

    def images(count):
        batch = scene.repeat(count, 1, 1, 1)
        batch[:, :16] = torch.randint(2, (count, 16, 64, 1), generator=generator, dtype=torch.uint8) * 255
        return batch

    cnn = SparseCnn(64, 64, 3)
    for _ in range(40):
        cnn.select(images(16), update_statistics=True)
    shown = images(1)
    shown[0, 41:44, 20:22] += 45
    patches, summaries = cnn.select(shown, update_statistics=False)
    assert (summaries[0, :, :2] - torch.tensor([21, 42.5]) / 32 + 1).abs().amax(dim=1).min() < 0.01 / 32
    assert cnn(patches, summaries).shape == (1, 3 * POINTS)


def test_a_slight_change_in_the_backgrounds_shading_moves_none_of_the_cnns_points():
    scene = torch.randint(20, 200, (1, 64, 64, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    cnn = SparseCnn(64, 64, 3)
    cnn.select(scene, update_statistics=True)
    scene[0, 40:44, 20:24] = 255
    shaded = scene.clone()
    shaded[0, :32] += 25
    here, there = (cnn(*cnn.select(each, update_statistics=False)) for each in (scene, shaded))
    torch.testing.assert_close(here, there, rtol=0, atol=1e-3)


def log_probabilities(agent, inputs, actions):
    return agent.distribution(agent.action_mean(inputs), inputs).log_probability(actions)


@pytest.mark.parametrize(("encoder", "most_error"), [("cnn", 1e-3), ("keypoints", 0.02)])
def test_the_ratio_is_that_of_the_policy_that_will_act(encoder, most_error):
    """After one of the README's updates, against looking at the images again with the new encoder."""
    config = configure(obs_mode="rgb", encoder=encoder, num_envs=128, num_steps=4, num_minibatches=8)
    with collector_and_learner(config, choose_backend("PushCube-v1", "mujoco_cpu", None)) as (collector, learner):
        for _ in range(6):
            learner.update(collector.collect(4), progress=0)
        collector._update_normalizers, collector._keep_images = False, True
        rollout, agent = collector.collect(4), learner.agent
    old = copy.deepcopy(agent.features)
    learner.update(rollout, progress=0)
    with torch.no_grad():
        stored, actions = (
            {key: value.flatten(0, 1) for key, value in rollout.inputs.items()},
            rollout.actions.flatten(0, 1),
        )
        afresh = agent.prepare(stored, False) | {"state": stored["state"]}
        used, true = (
            log_probabilities(agent, each, actions) - rollout.log_probabilities.flatten() for each in (stored, afresh)
        )
        agent.features = old
        without_the_encoder = log_probabilities(agent, stored, actions) - rollout.log_probabilities.flatten()
    error = (used - true).square().mean().sqrt()
    assert error < most_error * true.square().mean().sqrt()
    assert error < 0.5 * (without_the_encoder - true).square().mean().sqrt()
