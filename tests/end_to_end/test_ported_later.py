"""What PhysX made of a task, when `auto` still meant PhysX for it, stays there."""

import json

from helpers import run_ppo
from manibench import cli
from manibench.baselines import load_policy
from manibench.envs import make
from manibench.wrappers import RecordEpisode

TASK = "RotateValveLevel2-v1"


def test_a_checkpoint_from_physx_evaluates_there(vulkan, tmp_path):
    flags = [f"--env_id={TASK}", "--sim_backend=physx_cpu", "--num_threads=1", "--env_kwargs=max_episode_steps=3"]
    path = run_ppo("state", tmp_path, *flags, "--no_capture_video") / "final_ckpt.pt"
    assert load_policy(path).backend() == "physx"
    for flags, expected in (([], "physx_cpu"), (["--sim_backend=mujoco_cpu"], "mujoco_cpu")):
        cli.main(["evaluate", str(path), "--episodes=1", f"--json={tmp_path / 'score.json'}", *flags])
        assert json.loads((tmp_path / "score.json").read_text())["sim_backend"] == expected
    assert load_policy("pretrained:RotateValveLevel0-v1").backend() == "auto"


def test_a_trajectory_from_physx_replays_there(vulkan, tmp_path):
    env = make(TASK, sim_backend="physx_cpu")
    with RecordEpisode(env, tmp_path, save_trajectory=True, trajectory_name="old", save_video=False) as recorder:
        recorder.reset(seed=0)
        recorder.step(recorder.action_space.sample())
    cli.main(["replay", str(tmp_path / "old.h5"), f"--output={tmp_path / 'new.h5'}"])
    assert json.loads((tmp_path / "new.json").read_text())["manibench"]["sim_backend"] == "physx_cpu"
