"""Code and files that were made for ManiSkill, or for plain Gymnasium."""

import re
import shutil
import warnings

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.utils.env_checker import check_env
from torch import nn

from helpers import PICK_CUBE, ROOT, assert_identical, decode, edit_state, random_actions, run_ppo, run_python
from manibench import cli
from manibench.baselines import configure, load_policy, train
from manibench.envs import UsageError
from manibench.wrappers import (
    ActionRepeatWrapper,
    CPUGymWrapper,
    FlattenRGBDObservationWrapper,
    FrameStack,
    RecordEpisode,
)


def test_a_maniskill_script_runs_after_changing_its_imports_and_prefix(vulkan, tmp_path):
    original = (ROOT / "tests/data/maniskill_script.py").read_text()
    ported = original.replace('"PushCube-v1"', '"manibench/PushCube-v1"').replace("mani_skill.envs", "manibench.envs")
    for module in ("utils.wrappers.flatten", "utils.wrappers.record", "vector.wrappers.gymnasium", "utils"):
        ported = ported.replace(f"from mani_skill.{module} import", "from manibench.wrappers import")
    assert "mani_skill" not in ported
    reports = []
    for name, source in (("original", original), ("ported", ported)):
        (tmp_path / f"{name}.py").write_text(source)
        process = run_python(f"{name}.py", name, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        reports.append([line for line in process.stdout.splitlines() if line.startswith("saw ")])
        assert len(decode(tmp_path / name / "0.mp4")[0]) == 5
    assert len(reports[0]) > 10
    assert [line for line in reports[1] if not re.search(r"final_obs\b", line)] == reports[0]  # Gymnasium's name.


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_gymnasiums_checker_accepts_the_single_env(obs_mode):
    env = CPUGymWrapper(gymnasium.make("manibench/PushCube-v1", obs_mode=obs_mode, render_mode="rgb_array"))
    with env, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env(env)
    # It remarks on any wrapper, and on ManiSkill's unbounded observations.
    assert [w.message for w in caught if not any(s in str(w.message) for s in ("unwrapped", "infinity"))] == []


@pytest.mark.parametrize(("obs_mode", "policy"), [("state", "MlpPolicy"), ("rgb", "MultiInputPolicy")])
def test_stable_baselines3_trains_on_it(make_env, tmp_path, obs_mode, policy):
    env = make_env(
        obs_mode=obs_mode, max_episode_steps=10, sensor_configs={"width": 40, "height": 40}, render_mode="sensors"
    )
    env = CPUGymWrapper(FlattenRGBDObservationWrapper(env) if obs_mode == "rgb" else env)
    env = RecordEpisode(env, tmp_path, info_on_video=True)
    with torch.random.fork_rng(devices=[]):
        model = stable_baselines3.PPO(policy, env, n_steps=16, batch_size=16, n_epochs=1, device="cpu")
        before = model.policy.action_net.weight.clone()
        model.learn(32)
    env.close()
    assert [episode["l"] for episode in model.ep_info_buffer] == [10, 10, 10]
    assert not torch.equal(model.policy.action_net.weight, before)
    assert len(decode(tmp_path / "0.mp4")[0]) == 11


def test_the_single_env_reports_metrics_as_numbers(make_env):
    env = CPUGymWrapper(make_env(max_episode_steps=2), ignore_terminations=True, record_metrics=True)
    edit_state(env.unwrapped, "cube", slice(0, 2), env.unwrapped.get_state_dict()["actors"]["goal_region"][:, :2])
    *_, (observation, reward, terminated, truncated, info) = (env.step(np.zeros(8)) for _ in range(2))
    assert (observation.shape, reward, terminated, truncated) == ((35,), 1.0, False, True)
    outcome = {"success_once": True, "success_at_end": True}
    assert info["episode"] == outcome | {"return": 2, "episode_len": 2, "reward": 1, "r": 2, "l": 2}
    with pytest.raises(UsageError, match="one env"):
        CPUGymWrapper(make_env(num_envs=2))


def test_frame_stack_keeps_each_envs_own_history(make_env):
    env, twin = FrameStack(make_env(num_envs=2), 3), make_env(num_envs=2)
    seen = [twin.reset(seed=0)[0]]
    assert_identical(env.reset(seed=0)[0], torch.stack(seen * 3, dim=1))
    for action in random_actions(env, 3):
        stacked, *_ = env.step(action)
        seen.append(twin.step(action)[0])
    assert_identical(stacked, torch.stack(seen[-3:], dim=1))
    after, _ = env.reset(options={"env_idx": [1]})
    assert_identical(after, torch.stack([stacked[0], twin.reset(options={"env_idx": [1]})[0][1].expand(3, 35)]))
    assert env.single_observation_space.shape == (3, 35)


def test_action_repeat_stops_counting_when_an_episode_ends(make_env):
    env, twin = ActionRepeatWrapper(make_env(num_envs=2), 3), make_env(num_envs=2)
    env.unwrapped.elapsed_steps[1] = 48
    (action,) = random_actions(env, 1)
    observation, reward, _, truncated, info = env.step(action)
    steps = [twin.step(action) for _ in range(3)]
    assert_identical(observation, torch.stack([steps[2][0][0], steps[1][0][1]]))
    torch.testing.assert_close(reward, steps[0][1] + steps[1][1] + steps[2][1] * torch.tensor([1, 0]))
    torch.testing.assert_close(sum(info["reward_terms"].values()), reward)
    assert (truncated.tolist(), info["elapsed_steps"].tolist()) == ([False, True], [3, 50])


class TheirStateAgent(nn.Module):
    """Built from the layer sizes and keys that ManiSkill's ppo.py is documented to have."""

    def __init__(self):
        super().__init__()
        for name, outputs in (("critic", 1), ("actor_mean", 8)):
            hidden = [layer for inputs in (35, 256, 256) for layer in (nn.Linear(inputs, 256), nn.Tanh())]
            self.add_module(name, nn.Sequential(*hidden, nn.Linear(256, outputs)))
        self.actor_logstd = nn.Parameter(torch.zeros(1, 8))

    def act(self, observation):
        return self.actor_mean(observation)


class TheirRgbAgent(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = [
            nn.Conv2d(3, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
        ]
        rgb = nn.Sequential(nn.Sequential(*convolutions, nn.Flatten()), nn.Sequential(nn.Linear(9216, 256), nn.ReLU()))
        self.feature_net = nn.Module()
        self.feature_net.extractors = nn.ModuleDict({"rgb": rgb, "state": nn.Linear(25, 256)})
        for name, outputs in (("critic", 1), ("actor_mean", 8)):
            self.add_module(name, nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, outputs)))
        self.actor_logstd = nn.Parameter(torch.zeros(1, 8))

    def act(self, observation):
        extract = self.feature_net.extractors
        image = extract["rgb"](observation["rgb"].permute(0, 3, 1, 2) / 255)
        return self.actor_mean(torch.cat([image, extract["state"](observation["state"])], dim=1))


@pytest.mark.parametrize(("obs_mode", "their_class"), [("state", TheirStateAgent), ("rgb", TheirRgbAgent)])
def test_checkpoints_move_to_and_from_maniskills_ppo(make_env, tmp_path, obs_mode, their_class):
    env, theirs, bare = make_env(num_envs=2, obs_mode=obs_mode), their_class(), tmp_path / "bare.pt"
    observation = (FlattenRGBDObservationWrapper(env) if obs_mode == "rgb" else env).get_obs()
    torch.save(theirs.state_dict(), bare)
    flags = {"obs_mode": obs_mode, "checkpoint": bare, "evaluate": True, "capture_video": False, "num_eval_steps": 1}
    torch.testing.assert_close(train(configure(**flags)).policy(observation), theirs.act(observation).clamp(-1, 1))
    with pytest.raises(UsageError, match="does not name its task"):
        load_policy(bare)

    folder = run_ppo(obs_mode, tmp_path, f"--checkpoint={bare}", "--no_capture_video", "--num_eval_steps=1")
    cli.main(["export", str(folder / "final_ckpt.pt"), "--format", "maniskill"])
    theirs.load_state_dict(torch.load(folder / "final_ckpt.maniskill.pt", weights_only=True))
    torch.testing.assert_close(load_policy(folder / "final_ckpt.pt")(observation), theirs.act(observation).clamp(-1, 1))


def test_export_refuses_a_network_that_maniskill_cannot_load(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["export", shutil.copy(PICK_CUBE, tmp_path), "--format=maniskill"])
    assert "--preset maniskill" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.maniskill.pt"))
