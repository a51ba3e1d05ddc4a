"""Arguments that could be misread. Each gives the result that its user means, or an error that names it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import EVERY_TASK, assert_identical, edit_state, rows
from manibench.cli.actors import solver
from manibench.envs import UsageError, make
from manibench.wrappers import ActionRepeatWrapper, FrameStack, ManiSkillVectorEnv


def test_a_list_of_seeds_or_states_follows_the_order_of_env_idx_however_many_envs_it_names(make_env):
    env, alone = make_env(num_envs=4), make_env()

    @given(st.lists(st.integers(0, 3), min_size=1, unique=True))
    def check(env_idx):
        seeds = [10 + position for position in range(len(env_idx))]
        expected = torch.cat([alone.reset(seed=seed)[0] for seed in seeds])
        assert_identical(env.reset(seed=seeds, options={"env_idx": env_idx})[0][env_idx], expected)
        env.set_state_dict(rows(env.get_state_dict(), env_idx), env_idx[::-1])
        torch.testing.assert_close(env.get_obs()[env_idx[::-1]], expected)

    check()


def test_an_env_that_is_named_twice_is_reset_once_and_gets_no_two_seeds_or_states(make_env):
    env = make_env(num_envs=2)
    env.reset(seed=5, options={"env_idx": [0, 0]})
    assert env.episode_seeds()[:, 0].tolist() == [5, 2022 + 2**32]
    with pytest.raises(UsageError, match="twice"):
        env.reset(seed=[1, 2], options={"env_idx": [0, 0]})
    with pytest.raises(UsageError, match="twice"):
        env.set_state_dict(env.get_state_dict(), [1, 1])


@pytest.mark.parametrize("number", [2**31, 2**32 + 5, 2**70, 10**400])
def test_an_integer_that_is_too_large_for_its_tensor_is_refused(make_env, number):
    env = make_env()
    for call in (
        lambda: make_env(max_episode_steps=number),
        lambda: make_env(reconfiguration_freq=number),
        lambda: make_env(robot_init_qpos_noise=-number),
        lambda: ActionRepeatWrapper(env, number),
        lambda: env.reset(options={"env_idx": [number]}),
    ):
        with pytest.raises(UsageError, match="must be"):
            call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_id": "PullCube-v1", "num_envs": 2}, "is of PullCube-v1 .* and this is PushCube-v1"),
        ({"num_envs": 1}, "num_envs=1, and this is .* num_envs=2"),
        ({"num_envs": 2, "control_mode": "pd_joint_vel"}, "under pd_joint_vel"),
        ({"num_envs": 2, "randomization": True}, "other arguments"),
    ],
)
def test_another_envs_snapshot_is_refused_and_changes_nothing(make_env, arguments, message):
    env, other = make_env(num_envs=2), make_env(**arguments)
    other.reset(seed=1)
    before = env.snapshot()
    with pytest.raises(UsageError, match=message):
        env.restore(other.snapshot())
    assert_identical(env.snapshot(), before)


def test_a_frame_stack_starts_again_in_the_envs_whose_state_is_set(make_env):
    base = make_env(num_envs=2)
    env = FrameStack(base, 3)
    before = env.step(torch.ones(2, 8))[0]
    state = rows(base.get_state_dict(), [1])
    state["actors"]["cube"][:, 1] = 0.3
    base.set_state_dict(state, [1])
    assert_identical(env.get_obs(), torch.stack([before[0], base.get_obs()[1].expand(3, -1)]))
    edit_state(base, "cube", 1, -0.3)
    edited = base.get_obs()
    assert_identical(env.step(None)[0][:, :2], edited[:, None].expand(-1, 2, -1))


def test_info_says_whether_this_reset_drew_new_geometry(make_env):
    env, reports = make_env("PegInsertionSide-v1", num_envs=2, reconfiguration_freq=2), []
    for arguments in ({}, {"seed": 1}, *({"options": {"env_idx": [i]}} for i in (0, 1, 0, 0, 1)), {}):
        before = env.world.variable("peg_half_sizes").clone()
        reports.append(env.reset(**arguments)[1]["reconfigure"])
        assert reports[-1] != torch.equal(before, env.world.variable("peg_half_sizes"))
    assert reports == [False, True, False, False, True, False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reset_to_env_states": {"actors": {}}}, "env_states"), ({"env_idx": {0}}, "env_idx"), ([0], "must be a dict")],
)
def test_a_reset_option_of_the_wrong_form_is_named(make_env, options, message):
    with pytest.raises(UsageError, match=message):
        make_env().reset(options=options)


def test_inference_mode_leaves_no_trace():
    with torch.inference_mode():
        env = make("PushCube-v1", num_threads=1)
        env.reset(seed=0)
    with env:
        snapshot = env.snapshot()
        first = env.step(torch.ones(8))[0]
        env.restore(snapshot)
        assert_identical(env.step(torch.ones(8))[0], first)


@pytest.mark.parametrize("env_id", EVERY_TASK)
def test_a_default_dtype_of_float64_changes_nothing(make_env, env_id):
    def step():
        env = make_env(env_id)
        return env.step(solver(env)(None))[:2]

    expected = step()
    torch.set_default_dtype(torch.float64)
    try:
        got = step()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(got, expected)


def test_the_vector_wrapper_takes_makes_arguments_and_no_misspelt_one(make_env, capsys):
    env = make_env(num_envs=2)
    ManiSkillVectorEnv(env, 2, obs_mode="state", max_episode_steps=50, render_mode=None, shader_dir="default")
    assert not capsys.readouterr().err
    ManiSkillVectorEnv(env, max_episode_steps=80)
    assert "max_episode_steps=80 changes nothing" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Did you mean 'ignore_terminations'"):
        ManiSkillVectorEnv(env, ignore_termination=True)


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("agent", "world.robot"),
        ("render_rgb_array", "render_envs"),
        ("get_sensor_images", "sensor_data"),
        ("cube", r"world\.actor\("),
        ("goal_region", r"world\.actor\("),
    ],
)
def test_what_only_maniskill_has_says_what_to_use(make_env, name, instead):
    env = make_env()
    for each in (env, FrameStack(env, 2), ManiSkillVectorEnv(env)):
        assert not hasattr(each, name)
        with pytest.raises(AttributeError, match=instead):
            getattr(each, name)
