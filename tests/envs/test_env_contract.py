"""What every registered task promises, on every MuJoCo backend."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_identical, random_actions, rows, tier
from manibench.envs import UsageError, make
from manibench.envs.backends import choose_backend
from manibench.envs.native.checks import check_task
from manibench.envs.native.settings import resolve
from manibench.envs.tasks import TASKS
from manibench.envs.utils.tensors import flatten, leaves, tree_map

SMALL = {"width": 32, "height": 24}


def cases():
    """MuJoCo Warp compiles for each shape of model, so on its CPU device only two tasks run all of this.

    test_warp.py runs the others there. It also runs a GPU's usual solver, whose sums come in any order.
    """
    for env_id in TASKS:
        yield pytest.param(env_id, {"sim_backend": "mujoco_cpu"}, id=env_id, marks=tier(env_id))
        cuda = {"sim_backend": "mujoco_warp", "device": "cuda", "sim_config": {"deterministic": True}}
        yield pytest.param(env_id, cuda, id=f"{env_id}-warp-cuda", marks=pytest.mark.cuda)
    for env_id in ("PushCube-v1", "PegInsertionSide-v1"):
        warp = {"sim_backend": "mujoco_warp", "device": "cpu"}
        yield pytest.param(env_id, warp, id=f"{env_id}-warp-cpu", marks=pytest.mark.slow)


pytestmark = pytest.mark.parametrize(("env_id", "backend"), list(cases()))


def play(env, actions):
    return [env.step(action) for action in actions]


@pytest.mark.parametrize("obs_mode", ["state_dict", "state+rgb+depth+segmentation"])
def test_observations_lie_in_their_spaces(make_env, env_id, obs_mode):
    env = make_env(env_id, num_envs=3, obs_mode=obs_mode, sensor_configs=SMALL)
    observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    arrays = tree_map(lambda tensor: tensor.cpu().numpy(), observation)
    assert env.observation_space.contains(arrays)
    assert env.single_observation_space.contains(tree_map(lambda array: array[1, ...], arrays))
    assert [(t.shape, t.dtype) for t in (reward, terminated, truncated, info["elapsed_steps"])] == [
        ((3,), dtype) for dtype in (torch.float32, torch.bool, torch.bool, torch.int32)
    ]


def test_state_is_the_state_dict_in_order(make_env, env_id):
    flat, nested, visual = (make_env(env_id, obs_mode=mode, num_envs=2) for mode in ("state", "state_dict", "rgb"))
    assert_identical(flat.get_obs(), flatten(nested.get_obs()))
    assert_identical(flat.get_obs(), visual.get_state_obs())


def test_an_episode_is_the_same_alone_and_in_a_batch_on_any_threads(make_env, env_id):
    arguments = {"obs_mode": "rgb+state", "sensor_configs": SMALL}
    batch = make_env(env_id, num_envs=38, num_threads=3, **arguments)
    alone = make_env(env_id, num_threads=1, **arguments)
    actions = random_actions(batch, 30).cumsum(0).clamp(-1, 1)  # Sustained motion, so that things collide.
    if batch.sim_backend == "mujoco_warp":
        actions = actions[:0]  # It promises only the same start.
    first_episode, _ = batch.reset(seed=list(range(100, 138)))
    expected = play(batch, actions)
    second_episode, _ = batch.reset()
    for index in (0, 37):
        assert_identical(alone.reset(seed=100 + index)[0], rows(first_episode, [index]))
        for got, wanted in zip(play(alone, actions[:, [index]]), expected, strict=True):
            assert_identical(dict(enumerate(got)), rows(dict(enumerate(wanted)), [index]))
        assert_identical(alone.reset()[0], rows(second_episode, [index]))


def test_a_partial_reset_leaves_the_other_envs_bit_identical(env_id, backend):
    with make(env_id, num_envs=5, **backend) as env, make(env_id, num_envs=5, **backend) as undisturbed:
        actions = random_actions(env, 8)

        @settings(max_examples=6)
        @given(st.sets(st.integers(0, 4)), st.none() | st.integers(0, 2**63 - 1))
        def check(chosen, seed):
            chosen, others = sorted(chosen), sorted(set(range(5)) - chosen)
            for each in (env, undisturbed):
                each.reset(seed=1)
                play(each, actions[:4])
            before = env.get_obs()
            after, info = env.reset(seed=seed, options={"env_idx": chosen})
            assert_identical(after[others], before[others])
            assert (after[chosen] != before[chosen]).any(dim=1).all()
            assert info["elapsed_steps"].tolist() == [0 if i in chosen else 4 for i in range(5)]
            assert_identical(play(env, actions[4:])[-1][0][others], play(undisturbed, actions[4:])[-1][0][others])

        check()


def test_a_reset_forgets_the_previous_episode(make_env, env_id):
    used, fresh = make_env(env_id, num_envs=4), make_env(env_id, num_envs=4)
    play(used, random_actions(used, 30, seed=1).cumsum(0))
    for env in (used, fresh):
        env.reset(seed=3)
    assert_identical(*(play(env, random_actions(env, 10))[-1][0] for env in (used, fresh)))


@pytest.mark.parametrize("obs_mode", ["state", "state_dict+rgb"])
def test_results_belong_to_the_caller(make_env, env_id, obs_mode):
    env, twin = (make_env(env_id, obs_mode=obs_mode, sensor_configs=SMALL) for _ in range(2))
    first, second = random_actions(env, 2)
    kept = dict(enumerate([*twin.step(first), twin.get_state_dict()]))
    copy = tree_map(torch.clone, kept)
    for tensor in leaves(dict(enumerate([*env.step(first), env.get_state_dict()]))):
        tensor.data.fill_(1)  # Unseen by torch's count of in-place changes.
    assert_identical(env.reset(options={"env_idx": []})[0], copy[0])
    assert_identical(env.step(second)[0], twin.step(second)[0])
    twin.reset()
    assert_identical(kept, copy)


def test_a_state_moves_between_envs(make_env, env_id):
    source, target = make_env(env_id, num_envs=4), make_env(env_id, num_envs=4)
    source.reset(seed=1)
    actions = random_actions(source, 12)
    play(source, actions[:8])
    untouched = target.get_obs()[[0, 2]]
    target.set_state_dict(rows(source.get_state_dict(), [2, 0]), env_idx=[1, 3])
    torch.testing.assert_close(target.get_obs()[[1, 3]], source.get_obs()[[2, 0]], rtol=0, atol=1e-6)
    assert_identical(target.get_obs()[[0, 2]], untouched)
    target.reset(options={"reset_to_env_states": {"env_states": source.get_state()}})
    torch.testing.assert_close(play(target, actions[8:])[-1][0], play(source, actions[8:])[-1][0], rtol=0, atol=1e-3)


def test_reward_modes_agree(make_env, env_id):
    def step(mode):
        return make_env(env_id, num_envs=2, reward_mode=mode).step(None)

    steps = {mode: step(mode) for mode in (None, "sparse", "none")}
    if TASKS[env_id].has_dense_reward():
        lowest, highest = TASKS[env_id].min_reward, TASKS[env_id].max_reward
        torch.testing.assert_close(lowest + steps[None][1] * (highest - lowest), step("dense")[1])
        torch.testing.assert_close(sum(steps[None][4]["reward_terms"].values()), steps[None][1])
    else:
        assert_identical(steps[None][1], torch.zeros(2))
        with pytest.raises(UsageError, match="has no dense reward"):
            step("dense")
    assert_identical(steps["sparse"][1], steps["sparse"][4]["success"].float())
    assert_identical(steps["none"][1], torch.zeros(2))


def test_env_kwargs_rebuild_the_task(make_env, env_id):
    env = make_env(env_id, obs_mode="rgb", sensor_configs=SMALL, robot_init_qpos_noise=np.float32(0.1), num_threads=1)
    assert not env.env_kwargs.keys() & {"num_envs", "num_threads", "sim_backend", "device"}
    assert_identical(make_env(**env.env_kwargs).get_obs(), env.get_obs())


def test_a_snapshot_carries_on_exactly(make_env, env_id):
    arguments = {"num_envs": 3, "control_mode": "pd_joint_target_delta_pos", "randomization": True}
    first, second = make_env(env_id, **arguments), make_env(env_id, **arguments)
    first.reset(seed=4)
    actions = random_actions(first, 16).cumsum(0)
    play(first, actions[:10])
    second.restore(first.snapshot())
    assert_identical(*(env.get_obs() for env in (first, second)))
    if first.device.type == "cpu":
        assert_identical(*(dict(enumerate(play(env, actions[10:])[-1])) for env in (first, second)))
    assert_identical(*(env.reset()[0] for env in (first, second)))


def test_a_task_passes_the_checks_on_users_tasks_and_describes_itself(env_id, backend):
    check_task(*resolve(TASKS[env_id], {}, choose_backend(env_id, "mujoco_cpu"), 1, 1, None))
    assert all(f"{heading}" in TASKS[env_id].__doc__ for heading in ("Reset:", "Success:", "Reward"))
