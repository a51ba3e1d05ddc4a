"""What the batched env promises whatever its task, on every MuJoCo backend."""

import threading

import gymnasium
import numpy as np
import pytest
import torch

from helpers import WARP_DEVICES, assert_identical, assert_image, random_actions
from manibench.envs import SimulationError, UsageError, make
from manibench.wrappers import ManiSkillVectorEnv

pytestmark = pytest.mark.parametrize("env_id", ["PushCube-v1"])


@pytest.fixture(params=[None, *WARP_DEVICES], ids=lambda device: f"warp-{device}" if device else "mujoco_cpu")
def backend(request):
    return {"sim_backend": "mujoco_warp" if request.param else "mujoco_cpu", "device": request.param}


def test_one_seed_expands_as_documented(make_env, env_id):
    env = make_env(env_id, num_envs=3)
    first, _ = env.reset(seed=7)
    assert len(first.unique(dim=0)) == 3
    assert not torch.equal(env.reset()[0], first)
    assert_identical(env.reset(seed=np.array([7, 7 + 2**32, 7 + 2**33]))[0], first)


def test_each_env_has_its_own_clock_and_nothing_resets_by_itself(env_id, backend):
    with gymnasium.make(f"manibench/{env_id}", num_envs=2, max_episode_steps=3, **backend) as env:
        env.step(None)
        env.reset(options={"env_idx": [1]})
        assert [env.step(None)[3].tolist() for _ in range(3)] == [[False, False], [True, False], [True, True]]
        assert env.unwrapped.elapsed_steps.tolist() == [4, 3]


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
