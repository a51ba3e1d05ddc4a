"""`manibench evaluate`, and the ONNX export."""

import json
import math

import onnxruntime
import pytest
import torch

from helpers import PICK_CUBE, decode, random_actions, run_ppo
from manibench import cli
from manibench.baselines import load_policy
from manibench.wrappers import FlattenRGBDObservationWrapper


def evaluate(tmp_path, checkpoint, *flags):
    cli.main(["evaluate", str(checkpoint), f"--json={tmp_path / 'résultats/r.json'}", *flags])
    return json.loads((tmp_path / "résultats/r.json").read_text())


def test_the_result_does_not_depend_on_the_number_of_envs(tmp_path):
    results = [evaluate(tmp_path, PICK_CUBE, "--episodes=37", f"--num_envs={count}") for count in (256, 11, 33)]
    assert results[0] == results[1] == results[2]
    assert evaluate(tmp_path, PICK_CUBE, "--episodes=1")["episodes"] == results[0]["episodes"][:1]
    assert evaluate(tmp_path, PICK_CUBE, "--episodes=1", "--seed=1")["episodes"] != results[0]["episodes"][:1]


def test_rates_are_of_whole_episodes_with_wilsons_intervals(tmp_path, make_env):
    results, policy = evaluate(tmp_path, PICK_CUBE, "--episodes=32"), load_policy(PICK_CUBE)
    env = make_env(**policy.env_kwargs, num_envs=32)
    observation, successes = env.reset(seed=[episode["seed"] for episode in results["episodes"]])[0], []
    for _ in range(50):
        observation, *_, info = env.step(policy(observation))
        successes.append(info["success"])
    for name, flags in (("success_once", torch.stack(successes).any(dim=0)), ("success_at_end", successes[-1])):
        rate, n, z = flags.float().mean().item(), 32, 1.959964
        centre, spread = rate + z * z / (2 * n), z * math.sqrt(rate * (1 - rate) / n + z * z / (4 * n * n))
        low, high = ((centre + sign * spread) / (1 + z * z / n) for sign in (-1, 1))
        assert results[name] == pytest.approx({"mean": rate, "low": low, "high": high}, abs=1e-6)
    assert results["success_once"]["mean"] > 0.8


def test_failures_get_videos(tmp_path):
    folder = run_ppo("state", tmp_path, "--no_capture_video", "--env_kwargs", "max_episode_steps=3")
    flags = ["--episodes=5", "--max_videos=2", f"--failure_videos={tmp_path / 'failures'}"]
    assert evaluate(tmp_path, folder / "final_ckpt.pt", *flags)["success_once"]["mean"] == 0
    assert {path.name: len(decode(path)[0]) for path in (tmp_path / "failures").iterdir()} == {
        "episode_0.mp4": 4,
        "episode_1.mp4": 4,
    }


def test_it_evaluates_in_maniskill_too(vulkan, tmp_path):
    results = evaluate(tmp_path, PICK_CUBE, "--episodes=4", "--num_envs=1", "--sim_backend=physx_cpu")
    assert (results["sim_backend"], results["trained_with"]["sim_backend"]) == ("physx_cpu", "mujoco_cpu")
    assert results["success_once"]["mean"] >= 0.5


@pytest.mark.parametrize(
    ("obs_mode", "flags"),
    [
        ("state", ["--control_mode=pd_joint_pos", "--relative_poses"]),
        ("state", ["--two_way_gripper"]),
        ("rgb", ["--env_id=StackCube-v1", "--include_depth", "--image_size=16", "--privileged"]),
        ("rgb", ["--encoder=cnn", "--include_depth", "--image_size=32"]),
        ("rgb", ["--env_kwargs=robot_uids=panda_wristcam", "--include_depth", "--image_size=32"]),
        ("rgb", ["--preset=maniskill", "--no_include_state", "--image_size=36"]),
    ],
    ids=["state", "two-way gripper", "privileged", "cnn", "keypoints", "maniskill"],
)
@pytest.mark.slow
def test_onnx_acts_as_the_policy_on_real_observations(tmp_path, make_env, obs_mode, flags):
    folder = run_ppo(obs_mode, tmp_path, "--no_capture_video", "--num_eval_steps=1", "--learning_rate=0.01", *flags)
    cli.main(["export", str(folder / "final_ckpt.pt"), "--format=onnx"])
    policy, session = load_policy(folder / "final_ckpt.pt"), onnxruntime.InferenceSession(folder / "final_ckpt.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["manibench_env_kwargs"]) == policy.env_kwargs
    for count in (1, 5):
        env = make_env(**policy.env_kwargs, num_envs=count)
        observation = env.step(random_actions(env, 1)[0])[0]
        flat = {"state": observation} if obs_mode == "state" else FlattenRGBDObservationWrapper(env).get_obs()
        (action,) = session.run(None, {each.name: flat[each.name].numpy() for each in session.get_inputs()})
        torch.testing.assert_close(torch.from_numpy(action), policy(observation), rtol=0, atol=1e-5)
    with pytest.raises(SystemExit):
        cli.main(["export", str(folder / "final_ckpt.pt"), "--format=onnx"])
