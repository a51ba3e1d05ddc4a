"""Stable-Baselines3's own tools, on our envs."""

import contextlib

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from manibench.envs import Expert, UsageError
from manibench.wrappers import CPUGymWrapper, FlattenRGBDObservationWrapper, ManiSkillVectorEnv
from manibench.wrappers.sb3 import ManiSkillSB3VectorEnv


def train(policy, env, steps):
    with torch.random.fork_rng(devices=[]):
        return PPO(policy, env, n_steps=steps, batch_size=steps, n_epochs=1, device="cpu").learn(1)


def test_the_batched_env_gives_what_sb3s_own_vector_env_does(make_env):
    """The first env follows the expert to its success, and the second stands still until the time limit."""
    base = make_env(num_envs=2, max_episode_steps=45)
    ours, expert, outcomes = ManiSkillSB3VectorEnv(base), Expert(base), set()
    with contextlib.closing(
        make_vec_env("manibench-numpy/PushCube-v1", 2, env_kwargs={"max_episode_steps": 45})
    ) as theirs:
        theirs._seeds = list(ours.seed(3))
        np.testing.assert_equal(ours.reset(), theirs.reset())
        for _ in range(47):
            action = (expert() * torch.tensor([[1.0], [0.0]])).numpy()
            (*result, infos), (*expected, their_infos) = ours.step(action), theirs.step(action)
            np.testing.assert_equal(result, expected)
            for done, info, their_info in zip(result[2], infos, their_infos, strict=True):
                assert ("episode" in info) == done
                if done:
                    for key in ("terminal_observation", "TimeLimit.truncated", "is_success"):
                        np.testing.assert_equal(info[key], their_info[key])
                    assert [info["episode"][k] for k in "rl"] == pytest.approx([their_info["episode"][k] for k in "rl"])
                    outcomes.add((bool(info["is_success"]), info["TimeLimit.truncated"]))
    assert outcomes == {(True, False), (False, True)}


def test_sb3_trains_and_evaluates_two_robots_in_its_own_wrappers(make_env):
    env = ManiSkillSB3VectorEnv(make_env("TwoRobotPickCube-v1", num_envs=3, max_episode_steps=4))
    model = train("MlpPolicy", VecNormalize(VecFrameStack(env, 2)), 8)
    assert ([each["l"] for each in model.ep_info_buffer], list(model.ep_success_buffer)) == ([4] * 6, [False] * 6)
    assert evaluate_policy(model, model.get_env(), 3, return_episode_rewards=True)[1] == [4] * 3


def test_sb3_trains_from_a_batchs_images_and_draws_it(make_env):
    cameras = {"sensor_configs": {"width": 36, "height": 36}, "human_render_camera_configs": {"width": 8, "height": 6}}
    base = make_env(num_envs=4, obs_mode="rgb", max_episode_steps=2, render_mode="rgb_array", **cameras)
    env = ManiSkillSB3VectorEnv(FlattenRGBDObservationWrapper(base))
    assert len(train("MultiInputPolicy", env, 4).ep_info_buffer) == 8
    np.testing.assert_equal(env.render()[6:, :8], base.render()[2].numpy())
    assert (env.metadata["render_fps"], env.get_attr("control_freq", [0, 1])) == (20, [20, 20])


def test_one_env_passes_sb3s_checker_and_each_episode_is_counted_once(make_env):
    env = CPUGymWrapper(make_env(max_episode_steps=3), record_metrics=True)
    check_env(env)
    model = train("MlpPolicy", env, 9)
    assert ([each["l"] for each in model.ep_info_buffer], list(model.ep_success_buffer)) == ([3] * 3, [False] * 3)


def test_what_a_batch_cannot_do_is_named(make_env):
    base = make_env(num_envs=2)
    with pytest.raises(UsageError, match="without ManiSkillVectorEnv"):
        ManiSkillSB3VectorEnv(ManiSkillVectorEnv(base))
    with pytest.raises(UsageError, match="all of them"):
        ManiSkillSB3VectorEnv(base).env_method("get_obs", indices=[0])
