"""What every registered task promises, on every MuJoCo backend."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import WARP_DEVICES, assert_identical, assert_image, random_actions, rows
from manibench.envs import SimulationError, UsageError, make
from manibench.envs.tasks import TASKS
from manibench.envs.tensors import flatten, leaves, tree_map
from manibench.wrappers import ManiSkillVectorEnv

pytestmark = pytest.mark.parametrize("env_id", TASKS)

SMALL = {"width": 32, "height": 24}


@pytest.fixture(params=[None, *WARP_DEVICES], ids=lambda device: f"warp-{device}" if device else "mujoco_cpu")
def backend(request):
    return {"sim_backend": "mujoco_warp" if request.param else "mujoco_cpu", "device": request.param}


def play(env, actions):
    return [env.step(action) for action in actions]


@pytest.mark.parametrize("obs_mode", ["state", "state_dict", "rgb", "rgbd", "state+depth+segmentation", "none"])
def test_observations_lie_in_their_spaces(make_env, env_id, obs_mode):
    env = make_env(env_id, num_envs=3, obs_mode=obs_mode, sensor_configs=SMALL)
    observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    arrays = tree_map(lambda tensor: tensor.cpu().numpy(), observation)
    assert env.observation_space.contains(arrays)
    assert env.single_observation_space.contains(rows(arrays, 1))
    assert [(t.shape, t.dtype) for t in (reward, terminated, truncated, info["elapsed_steps"])] == [
        ((3,), dtype) for dtype in (torch.float32, torch.bool, torch.bool, torch.int32)
    ]


def test_state_is_the_state_dict_in_order(make_env, env_id):
    flat, nested, visual = (make_env(env_id, obs_mode=mode, num_envs=2) for mode in ("state", "state_dict", "rgb"))
    assert_identical(flat.get_obs(), flatten(nested.get_obs()))
    assert_identical(flat.get_obs(), visual.get_state_obs())


def test_an_episode_is_the_same_alone_and_in_a_batch_on_any_threads(make_env, env_id):
    arguments = {"obs_mode": "rgb+state", "sensor_configs": SMALL}
    batch = make_env(env_id, num_envs=64, num_threads=3, **arguments)
    alone = make_env(env_id, num_threads=1, **arguments)
    actions = random_actions(batch, 50).cumsum(0).clamp(-1, 1)  # Sustained motion, so that things collide.
    if batch.sim_backend == "mujoco_warp":
        actions = actions[:0]  # It promises only the same start.
    first_episode, _ = batch.reset(seed=list(range(100, 164)))
    expected = play(batch, actions)
    second_episode, _ = batch.reset()
    for index in (0, 37, 63):
        assert_identical(alone.reset(seed=100 + index)[0], rows(first_episode, [index]))
        for got, wanted in zip(play(alone, actions[:, [index]]), expected, strict=True):
            assert_identical(dict(enumerate(got)), rows(dict(enumerate(wanted)), [index]))
        assert_identical(alone.reset()[0], rows(second_episode, [index]))


def test_one_seed_expands_as_documented(make_env, env_id):
    env = make_env(env_id, num_envs=3)
    first, _ = env.reset(seed=7)
    assert len(first.unique(dim=0)) == 3
    assert not torch.equal(env.reset()[0], first)
    assert_identical(env.reset(seed=np.array([7, 7 + 2**32, 7 + 2**33]))[0], first)


def test_a_partial_reset_leaves_the_other_envs_bit_identical(env_id, backend):
    with make(env_id, num_envs=5, **backend) as env, make(env_id, num_envs=5, **backend) as undisturbed:
        actions = random_actions(env, 8)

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


@pytest.mark.parametrize("obs_mode", ["state", "state_dict", "rgb+segmentation"])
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


def test_each_env_has_its_own_clock_and_nothing_resets_by_itself(env_id, backend):
    with gymnasium.make(f"manibench/{env_id}", num_envs=2, max_episode_steps=3, **backend) as env:
        env.step(None)
        env.reset(options={"env_idx": [1]})
        assert [env.step(None)[3].tolist() for _ in range(3)] == [[False, False], [True, False], [True, True]]
        assert env.unwrapped.elapsed_steps.tolist() == [4, 3]


def test_reward_modes_agree(make_env, env_id):
    steps = {
        mode: make_env(env_id, num_envs=2, reward_mode=mode).step(None) for mode in ("dense", None, "sparse", "none")
    }
    torch.testing.assert_close(steps[None][1] * TASKS[env_id].max_reward, steps["dense"][1])
    torch.testing.assert_close(sum(steps[None][4]["reward_terms"].values()), steps[None][1])
    assert_identical(steps["sparse"][1], steps["sparse"][4]["success"].float())
    assert_identical(steps["none"][1], torch.zeros(2))


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(("width", "height"), [(33, 17), (1, 1), (20, 75)])
def test_every_image_is_a_dense_tensor(make_env, env_id, num_envs, width, height):
    env = make_env(
        env_id,
        num_envs=num_envs,
        obs_mode="rgb+depth+segmentation",
        sensor_configs={"width": width, "height": height},
        human_render_camera_configs={"width": 45, "height": 61},
    )
    for camera in env.get_obs()["sensor_data"].values():
        assert_image(camera["rgb"], (num_envs, height, width, 3))
        assert_image(camera["depth"], (num_envs, height, width, 1), torch.int16)
        assert_image(camera["segmentation"], (num_envs, height, width, 1), torch.int16)
    all_width = 45 + width * (3 if height > 61 else 1)
    shapes = {"rgb_array": (61, 45), "sensors": (height, 3 * width), "all": (max(61, height), all_width)}
    for env.render_mode, shape in shapes.items():
        assert_image(env.render(), (num_envs, *shape, 3))


def test_env_kwargs_rebuild_the_task(make_env, env_id):
    env = make_env(env_id, obs_mode="rgb", sensor_configs=SMALL, robot_init_qpos_noise=np.float32(0.1), num_threads=1)
    assert not env.env_kwargs.keys() & {"num_envs", "num_threads", "sim_backend", "device"}
    assert_identical(make_env(**env.env_kwargs).get_obs(), env.get_obs())


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_action_is_refused_and_changes_nothing(make_env, env_id, bad):
    env = make_env(env_id, num_envs=3)
    (action,), before = random_actions(env, 1), env.get_state()
    for wrong in (action[0], action[:2], action[:, :-1], action[None], "push", {"arm": action}):
        with pytest.raises(UsageError, match=rf"shape \[3, {action.shape[1]}\]"):
            env.step(wrong)
    action[2, 1] = bad
    if env.device.type == "cuda":
        with pytest.raises(SimulationError, match=r"env 2.*NaN or infinity"):
            ManiSkillVectorEnv(env).step(action)
        return
    with pytest.raises(UsageError, match=r"NaN or infinity.*env 2"):
        env.step(action)
    assert_identical(env.get_state(), before)
    assert env.elapsed_steps.tolist() == [0, 0, 0]


def test_a_diverged_simulation_is_an_error(make_env, env_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.
    env = make_env(env_id, num_envs=2)
    state = env.get_state_dict()
    next(iter(state["articulations"].values()))[1, -1] = 1e20
    env.set_state_dict(state)
    with pytest.raises(SimulationError, match="env 1: the simulation diverged"):
        ManiSkillVectorEnv(env).step(None)
    env.reset(options={"env_idx": [1]})
    assert env.step(None)[0].isfinite().all()


def test_closing_twice_is_silent_and_leaves_no_thread(env_id, backend, capfd):
    threads = set(threading.enumerate())
    env = make(env_id, num_envs=8, obs_mode="rgb", num_threads=3, **backend)
    env.close()
    env.close()
    assert set(threading.enumerate()) <= threads
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UsageError, match="closed"):
        env.step(None)
