"""ManiSkill's own envs behind our interface."""

import multiprocessing
import os
import signal
import sys

import gymnasium
import pytest
import torch

from helpers import (
    NEEDS_MANISKILL,
    ROOT,
    SCRIPTS,
    TINY,
    assert_identical,
    assert_image,
    decode,
    random_actions,
    read_metrics,
    rows,
    run_python,
)
from manibench.baselines import load_policy
from manibench.envs import SimulationError, UsageError, make
from manibench.envs.maniskill import driver
from manibench.envs.utils.tensors import flatten, tree_map
from manibench.wrappers import FlattenActionSpaceWrapper, ManiSkillVectorEnv

CAMERAS = {"sensor_configs": {"width": 33, "height": 21}, "human_render_camera_configs": {"width": 45, "height": 63}}


@pytest.fixture(scope="module")
def env(vulkan):
    """Three envs on two workers."""
    arguments = {"obs_mode": "rgb+depth+segmentation", "render_mode": "all", "max_episode_steps": 4, **CAMERAS}
    with gymnasium.make("manibench/PushCube-v1", num_envs=3, sim_backend="cpu", num_threads=2, **arguments) as env:
        yield env


def test_it_gives_what_maniskill_gives(env, tmp_path):
    actions = random_actions(env, 3)
    torch.save(actions[:, 2], tmp_path / "actions.pt")
    program = """
import gymnasium, mani_skill.envs, torch
env = gymnasium.make("PushCube-v1", sim_backend="physx_cpu", render_backend="cpu")
env.reset(seed=12)
observation, reward, *_ = [env.step(action) for action in torch.load("actions.pt")][-1]
torch.save({"observation": observation, "reward": reward, "state": env.unwrapped.get_state()}, "expected.pt")
"""
    process = run_python("-c", program, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    env.reset(seed=[10, 11, 12])
    _, reward, *_ = [env.step(action) for action in actions][-1]
    got = {"observation": env.get_state_obs(), "reward": reward, "state": env.get_state()}
    torch.testing.assert_close(
        rows(got, [2]), torch.load(tmp_path / "expected.pt", weights_only=True), rtol=0, atol=1e-6
    )
    assert (env.sim_backend, env.control_mode, env.max_episode_steps) == ("physx_cpu", "pd_joint_delta_pos", 4)


def test_the_image_contract_holds(env):
    observation, _ = env.reset(seed=0)
    assert env.observation_space.contains(tree_map(torch.Tensor.numpy, observation))
    images = observation["sensor_data"]["base_camera"]
    assert_image(images["rgb"], (3, 21, 33, 3))
    assert_image(images["depth"], (3, 21, 33, 1), torch.int16)
    assert_image(images["segmentation"], (3, 21, 33, 1), torch.int16)
    frames = env.render()
    assert_image(frames, (3, 63, 45 + 33, 3))
    assert_identical(frames[:, :21, 45:], images["rgb"])
    assert_identical(env.render_envs([2, 0]), frames[[2, 0]])
    assert_image(env.render_envs([1], ["render_camera"]), (1, 63, 45, 3))


def test_auto_reset_touches_only_the_envs_that_ended_and_repeats_with_the_seed(env):
    def run():
        vector = ManiSkillVectorEnv(env, record_metrics=True)
        vector.reset(seed=5)
        env.elapsed_steps[1] = 3
        return vector.step(random_actions(env, 1)[0])

    observation, _, _, truncated, info = run()
    assert (truncated.tolist(), info["elapsed_steps"].tolist()) == ([False, True, False], [1, 0, 1])
    assert_identical(rows(observation, [0, 2]), rows(info["final_observation"], [0, 2]))
    assert not observation["agent"]["qvel"][1].any()
    assert len(env.get_state().unique(dim=0)) == 3
    torch.testing.assert_close(run()[0]["agent"], observation["agent"], rtol=0, atol=1e-5)


def test_a_bad_call_is_named_and_the_workers_live_on(env):
    with pytest.raises(UsageError, match=r"shape \[3, 8\]"):
        env.step(torch.zeros(8))
    with pytest.raises(UsageError, match="Did you mean 'cube'"):
        env.set_state_dict({"actors": {"cub": torch.ones(3, 13)}})
    before = env.get_state_dict()
    env.set_state_dict(rows(before, [0]), env_idx=[2])
    torch.testing.assert_close(env.get_state(), flatten(rows(before, [0, 1, 0])), rtol=0, atol=1e-6)


def test_auto_hands_an_unported_task_to_physx_and_a_dead_worker_is_an_error(vulkan, capfd):
    others = set(multiprocessing.active_children())
    env = make("TwoRobotPickCube-v1", num_envs=2, num_threads=2, sim_backend="physx_cpu")
    flat, (action,) = FlattenActionSpaceWrapper(env), random_actions(FlattenActionSpaceWrapper(env), 1)
    assert flat.action_space.shape == (2, 16)
    env.reset(seed=0)
    expected = env.step(dict(zip(env.single_action_space, action.split(8, dim=1), strict=True)))[0]
    flat.reset(seed=0)
    torch.testing.assert_close(flat.step(action)[0], expected, rtol=0, atol=1e-5)

    os.kill((set(multiprocessing.active_children()) - others).pop().pid, signal.SIGSEGV)
    with pytest.raises(SimulationError, match=r"worker process died \(SIGSEGV\)"):
        env.step(action)
    env.close()
    env.close()
    assert set(multiprocessing.active_children()) == others


def test_the_in_process_host_that_physx_cuda_uses(vulkan):
    """With one scene on the CPU, which is as near as a machine without a GPU can get."""
    program = """
import torch
from manibench.envs.backends import Backend
from manibench.envs.maniskill.env import ManiSkillEnv
from manibench.envs.maniskill.hosts import LocalHost
host = LocalHost("PushCube-v1", {"sim_backend": "physx_cpu", "render_backend": "cpu", "obs_mode": "rgb"}, 1)
env = ManiSkillEnv(host, Backend("physx_cpu", torch.device("cpu")), 1, "sensors", 2)
first = env.step(torch.ones(8))
copy = first[0]["sensor_data"]["base_camera"]["rgb"].clone()
assert copy.is_contiguous() and env.step(torch.ones(8))[3].item() and not first[3].item()
assert torch.equal(first[0]["sensor_data"]["base_camera"]["rgb"], copy) and not torch.equal(env.render(), copy)
assert env.reset(options={"env_idx": [0]})[1]["elapsed_steps"].item() == 0
env.close()
"""
    process = run_python("-c", program)
    assert process.returncode == 0, process.stderr


@pytest.mark.long
def test_rgb_ppo_on_an_unported_task_with_two_cameras_video_and_wandb(vulkan, tmp_path):
    flags = [
        "--env_id=StackCube-v1",
        "--sim_backend=physx_cpu",
        "--no_cuda",
        "--track",
        "--exp_name=run",
        "--render_mode=sensors",
        "--num_threads=1",
    ]
    flags += ["--num_envs=2", "--num_steps=2", "--total_timesteps=4", "--num_eval_envs=1", "--privileged"]
    process = run_python(SCRIPTS["rgb"], *TINY, *flags, "--env_kwargs", "max_episode_steps=3", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "simulated by physx_cpu" in process.stdout
    folder = tmp_path / "runs/run"
    frames, _ = decode(folder / "videos/0.mp4")
    assert frames.shape == (4, 64, 2 * 64, 3)
    assert len(list(folder.glob("wandb/offline-run-*/files/media/videos/eval/*.mp4"))) == 2
    policy = load_policy(folder / "final_ckpt.pt")
    assert policy.agent.spec.image_shape == (64, 64, 6)
    assert policy.agent.spec.privileged_size == 48  # ManiSkill's state observation of StackCube.


def test_state_ppo_on_a_users_own_task(vulkan, tmp_path):
    flags = [
        "--env_id=AlwaysFails-v0",
        f"--import_module={ROOT / 'tests/data/user_task.py'}",
        "--sim_backend=physx_cpu",
    ]
    flags += ["--exp_name=run", "--no_capture_video", "--num_threads=1"]
    process = run_python(SCRIPTS["state"], *TINY, *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    *_, training, evaluation = read_metrics(tmp_path / "runs/run")
    assert (training["train/episode_len"], evaluation["eval/episode_len"], evaluation["eval/fail_once"]) == (1, 3, 1)
    assert "user_task" not in str(load_policy(tmp_path / "runs/run/final_ckpt.pt").env_kwargs)


@pytest.mark.skipif(sys.platform != "linux", reason="Only on Linux does VK_ICD_FILENAMES hide every Vulkan driver.")
@NEEDS_MANISKILL
def test_missing_vulkan_gives_the_cause_and_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    others = set(multiprocessing.active_children())
    with pytest.raises(UsageError, match=r"mesa-lavapipe|apt-get install"):
        make("PushCube-v1", sim_backend="physx_cpu")
    assert set(multiprocessing.active_children()) == others


@pytest.mark.parametrize(
    ("env_id", "arguments", "message"),
    [
        ("PickSingleYCB-v1", {}, "needs assets.*download_asset"),
        ("ReplicaCAD_SceneManipulation-v1", {}, "needs assets.*replica_cad"),
        ("PushCube-v1", {"obs_mod": "rgb"}, "Did you mean 'obs_mode'"),
        ("PushCube-v1", {"control_mode": "pd_nothing"}, "pd_nothing"),
    ],
)
def test_maniskills_refusals_are_explained(vulkan, monkeypatch, tmp_path, env_id, arguments, message):
    monkeypatch.setenv("MS_ASSET_DIR", str(tmp_path))
    monkeypatch.delenv("MS_SKIP_ASSET_DOWNLOAD_PROMPT", raising=False)
    with pytest.raises(UsageError, match=message):
        make(env_id, sim_backend="physx_cpu", **arguments)


@NEEDS_MANISKILL
def test_a_named_backend_is_never_replaced(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name in ("physx_cuda", "gpu"):
        with pytest.raises(UsageError, match="needs an NVIDIA GPU"):
            make("PushCube-v1", sim_backend=name)
    with pytest.raises(UsageError, match="not been ported"):
        make("PickSingleYCB-v1", sim_backend="mujoco_cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the folder.")
def test_workers_do_not_race_to_make_lavapipes_folder(vulkan, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setattr(driver, "_MESA_FOLDER", f"{tmp_path}/mesa-{{uid}}")
    for _ in ("winner", "loser"):
        with pytest.raises(UsageError, match="env_id"):  # Before any Vulkan device is opened.
            driver.Driver("Nothing-v1", [], {})
        assert (tmp_path / f"mesa-{os.getuid()}").stat().st_mode & 0o777 == 0o700


def test_a_state_brings_plug_chargers_goal_with_it(vulkan, make_env):
    """ManiSkill keeps the goal outside its state, and sets it only in a reset."""
    env = make_env("PlugCharger-v1", sim_backend="physx_cpu", num_threads=1)
    env.reset(seed=1)
    state, distance = env.get_state_dict(), env.evaluate()["obj_to_goal_dist"]
    for restore in (
        lambda: env.set_state_dict(state),
        lambda: env.reset(options={"reset_to_env_states": {"env_states": state}}),
    ):
        assert (env.reset(seed=2)[1]["obj_to_goal_dist"] - distance).abs() > 1e-3
        restore()
        torch.testing.assert_close(env.evaluate()["obj_to_goal_dist"], distance, rtol=0, atol=1e-5)
