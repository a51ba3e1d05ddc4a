"""Gymnasium's own vector tools, on our envs."""

import contextlib
import io

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from manibench.wrappers import CPUGymWrapper, ManiSkillVectorEnv


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("obs_mode", ["state", "state_dict"])
def test_make_vec_gives_what_gymnasiums_own_vector_env_does(num_envs, obs_mode):
    arguments = {"id": "manibench/PushCube-v1", "num_envs": num_envs, "obs_mode": obs_mode, "max_episode_steps": 2}
    one_by_one = {
        "vectorization_mode": "sync",
        "wrappers": [CPUGymWrapper],
        "vector_kwargs": {"autoreset_mode": "SameStep"},
    }
    with (
        contextlib.closing(gymnasium.make_vec(**arguments)) as ours,
        contextlib.closing(gymnasium.make_vec(**arguments, **one_by_one)) as theirs,
    ):
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        observation, expected = (env.reset(seed=[7, 8][:num_envs])[0] for env in (ours, theirs))
        assert observation in ours.observation_space
        np.testing.assert_equal(observation, expected)
        for _ in range(2):
            *result, info = ours.step(np.ones((num_envs, 8), np.float32))
            *expected, their_info = theirs.step(np.ones((num_envs, 8), np.float32))
            np.testing.assert_equal(result, expected)
        for key in ("final_obs", "_final_obs"):
            np.testing.assert_equal(list(info[key]), list(their_info[key]))


@pytest.mark.parametrize("with_tensors", [False, True])
def test_gymnasiums_statistics_agree_with_maniskills_metrics(make_env, with_tensors):
    inner = (
        ManiSkillVectorEnv(make_env(num_envs=2, max_episode_steps=3), record_metrics=True)
        if with_tensors
        else gymnasium.make_vec("manibench/PushCube-v1", 2, max_episode_steps=3, record_metrics=True)
    )
    with contextlib.closing(RecordEpisodeStatistics(inner)) as env:
        env.reset(seed=0)
        env.step(env.action_space.sample())
        env.reset(options={"reset_mask": np.array([False, True])})
        for ended in ([], [0], [1], [], [0]):
            info = env.step(env.action_space.sample())[4]
            assert np.flatnonzero(info.get("_episode", [])).tolist() == ended
            for i in ended:
                assert info["episode"]["l"][i] == 3
                assert info["episode"]["r"][i] == pytest.approx(float(info["final_info"]["episode"]["return"][i]))
                np.testing.assert_array_equal(info["final_obs"][i], info["final_observation"][i])


def test_rewards_are_still_plain_tensors(make_env):
    reward = ManiSkillVectorEnv(make_env()).step(None)[1]
    assert type(reward) is type(np.float64(2) * reward) is torch.Tensor
    torch.save(reward, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), reward)
