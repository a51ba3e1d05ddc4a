"""Gymnasium's own vector tools, on our envs."""

import contextlib
import io

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from manibench.envs import UsageError
from manibench.wrappers import ActionRepeatWrapper, CPUGymWrapper, ManiSkillVectorEnv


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


def assert_same_infos(ours, theirs):
    """Each env's, but for ManiSkill's own name for `final_obs`."""
    np.testing.assert_equal([{k: v for k, v in info.items() if k != "final_observation"} for info in ours], theirs)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode_gives_the_results_and_infos_of_gymnasiums_own(mode):
    arguments = {"id": "manibench-numpy/PushCube-v1", "num_envs": 2, "max_episode_steps": 3, "num_threads": 1}
    ours = gymnasium.make_vec(**arguments, autoreset_mode=mode)
    theirs = gymnasium.make_vec(**arguments, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    with (
        contextlib.closing(vector.DictInfoToList(ours)) as ours,
        contextlib.closing(vector.DictInfoToList(theirs)) as theirs,
    ):
        assert ours.metadata["autoreset_mode"] == mode
        np.testing.assert_equal(*(env.reset(seed=[7, 8]) for env in (ours, theirs)))
        ends = 0
        for step, action in enumerate(np.random.default_rng(0).uniform(-1, 1, (9, 2, 8)).astype(np.float32)):
            (*result, infos), (*expected, their_infos) = (env.step(action) for env in (ours, theirs))
            np.testing.assert_equal(result, expected)
            assert_same_infos(infos, their_infos)
            ends += result[3].sum()
            mask = np.array([False, True]) if step == 0 else result[3] & (mode == AutoresetMode.DISABLED)
            if mask.any():  # The first puts the envs out of step.
                np.testing.assert_equal(*(env.reset(options={"reset_mask": mask}) for env in (ours, theirs)))
        assert ends >= 4


def test_gymnasiums_vector_wrappers_work_by_default_under_the_numpy_id():
    arguments = {"id": "manibench-numpy/PushCube-v1", "num_envs": 2, "max_episode_steps": 2, "obs_mode": "state_dict"}
    seen = []
    for mode in (None, "sync"):
        env = vector.NormalizeObservation(
            vector.FlattenObservation(gymnasium.make_vec(**arguments, vectorization_mode=mode))
        )
        env = vector.NormalizeReward(
            RecordEpisodeStatistics(vector.ClipAction(vector.RescaleAction(env, *np.float32([[0] * 8, [2] * 8]))))
        )
        with contextlib.closing(env):
            env.reset(seed=[0, 1])
            steps = [env.step(np.full((2, 8), 1.5, np.float32)) for _ in range(5)]
        assert ["episode" in step[4] for step in steps] == [False, True, False, False, True]
        seen.append([[step[0] for step in steps], [step[1] for step in steps], steps[-1][4]["episode"]["r"]])
    for ours, theirs in zip(*seen, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(("namespace", "wrappers"), [("manibench", [CPUGymWrapper]), ("manibench-numpy", [])])
def test_a_time_limit_above_the_tasks_own_holds_in_gymnasiums_vector_env(namespace, wrappers):
    made = gymnasium.make_vec(f"{namespace}/PushCube-v1", 1, "sync", wrappers=wrappers, max_episode_steps=52)
    with contextlib.closing(made) as env:
        env.reset(seed=0)
        assert [env.step(np.zeros((1, 8)))[3][0] for _ in range(52)].index(True) == 51
        with gymnasium.make(env.envs[0].spec) as again:
            assert (again.unwrapped.max_episode_steps, again.observation_space.shape) == (52, (35,))


def test_autoreset_modes_that_make_no_sense_are_named():
    with pytest.raises(UsageError, match="Did you mean 'NextStep'"):
        gymnasium.make_vec("manibench/PushCube-v1", autoreset_mode="next_step")
    with pytest.raises(UsageError, match="contradicts"):
        gymnasium.make_vec("manibench/PushCube-v1", autoreset_mode="NextStep", auto_reset=False)


def test_repeated_actions_lower_the_frame_rate(make_env):
    env = ActionRepeatWrapper(make_env(), 4)
    assert (CPUGymWrapper(env).metadata["render_fps"], env.unwrapped.metadata["render_fps"]) == (5, 20)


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
