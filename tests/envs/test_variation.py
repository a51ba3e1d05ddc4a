"""What differs between envs: a task's own geometry, and domain randomisation."""

import itertools
import json

import pytest
import torch

from helpers import WARP_DEVICES, assert_identical, edit_state, rows, run_ppo
from manibench.envs.world.randomization import DEFAULT_AMOUNTS

PEG = "PegInsertionSide-v1"
on_each_backend = pytest.mark.parametrize(
    "backend",
    [
        {},
        pytest.param({"sim_backend": "mujoco_warp", "device": "cpu"}, marks=pytest.mark.slow),
        pytest.param({"device": "cuda"}, marks=WARP_DEVICES[1].marks),
    ],
    ids=["mujoco_cpu", "warp-cpu", "warp-cuda"],
)


def sizes(env):
    return env.get_state_dict()["task"]["peg_half_sizes"].cpu()


@pytest.mark.parametrize(("freq", "changes"), [(None, [1, 1, 1]), (0, [0, 0, 0]), (2, [0, 1, 0])])
def test_geometry_is_drawn_again_as_often_as_asked(make_env, freq, changes):
    env = make_env(PEG, num_envs=3, reconfiguration_freq=freq)
    seen = [sizes(env)]
    for _ in changes:
        env.reset()
        seen.append(sizes(env))
    assert [int((a != b).all()) for a, b in itertools.pairwise(seen)] == changes
    env.reset(options={"env_idx": [1], "reconfigure": True})
    assert (sizes(env) != seen[-1]).all(dim=1).tolist() == [False, True, False]


@on_each_backend
def test_each_peg_rests_and_weighs_as_its_size_says(make_env, monkeypatch):
    monkeypatch.setattr(type(make_env(PEG).task), "contact_pairs", (("table-workspace", "peg"),))
    env = make_env(PEG, num_envs=6)
    edit_state(env, "peg", slice(0, 2), [0.2, -0.4])
    for _ in range(10):
        env.step(None)
    peg, half = env.world.actor("peg"), sizes(env)
    torch.testing.assert_close(peg.p[:, 2].cpu(), half[:, 2], rtol=0, atol=3e-4)
    weight = env.world.contact_force(peg, env.world.actor("table-workspace"))[:, 2].cpu()
    torch.testing.assert_close(weight, 8000 * half.prod(dim=1) * 9.81, rtol=0.01, atol=0)


def test_the_camera_sees_each_pegs_length_and_a_state_brings_it_back(make_env):
    down = {"base_camera": {"pose": [0.2, -0.4, 0.5, 0.5**0.5, 0, 0.5**0.5, 0], "width": 256, "height": 256}}
    env, other = (make_env(PEG, num_envs=4, obs_mode="segmentation", sensor_configs=down) for _ in range(2))
    env.reset(seed=5)
    edit_state(env, "peg", [0, 1, 3, 4, 5, 6], [0.2, -0.4, 1, 0, 0, 0])
    ids = env.get_obs()["sensor_data"]["base_camera"]["segmentation"][..., 0]
    length, width, _ = sizes(env).T
    torch.testing.assert_close(
        (ids == 18).any(dim=2).sum(dim=1).float(), 256 * length / (0.5 - 2 * width), rtol=0, atol=1.5
    )
    other.set_state_dict(env.get_state_dict())
    assert_identical(other.get_obs(), env.get_obs())


@on_each_backend
def test_a_cube_has_the_mass_and_friction_that_the_state_reports(make_env, monkeypatch):
    monkeypatch.setattr(type(make_env().task), "contact_pairs", (("table-workspace", "cube"),))
    env = make_env(num_envs=8, randomization={"mass": 0.5, "friction": 0.5})
    edit_state(env, "cube", [0, 1, 7], [0.0, 0.4, 0.5])
    for _ in range(20):
        env.step(None)
    cube, drawn = env.world.actor("cube"), env.get_state_dict()["randomization"]
    assert drawn["mass"].std() > 0.1
    torch.testing.assert_close(cube.p[:, 0], 0.5**2 / (2 * 0.3 * drawn["friction"][:, 0] * 9.81), rtol=0, atol=0.005)
    weight = env.world.contact_force(cube, env.world.actor("table-workspace"))[:, 2]
    torch.testing.assert_close(weight, 0.064 * 9.81 * drawn["mass"][:, 0], rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", DEFAULT_AMOUNTS)
def test_each_kind_changes_only_its_own_part_and_follows_the_seed(make_env, kind):
    view = {"num_envs": 3, "obs_mode": "state+rgb+depth", "sensor_configs": {"width": 48, "height": 48}}
    plain, varied = make_env("StackCube-v1", **view), make_env("StackCube-v1", randomization={kind: True}, **view)
    expected, got = (env.reset(seed=3)[0] for env in (plain, varied))
    assert_identical(got["state"], expected["state"])
    for camera, images in got["sensor_data"].items():
        differs = {
            key: (image.int() - expected["sensor_data"][camera][key]).abs().float().mean() > 0.5
            for key, image in images.items()
        }
        moved = not torch.equal(*(obs["sensor_param"][camera]["extrinsic_cv"] for obs in (got, expected)))
        assert (differs["depth"], moved) == ("camera" in kind,) * 2
        assert differs["rgb"] == (kind not in ("mass", "friction"))

    first = varied.get_state_dict()["randomization"][kind]
    assert len(first.unique(dim=0)) == 3
    varied.reset(options={"env_idx": [1]})
    assert (varied.get_state_dict()["randomization"][kind] != first).all(dim=1).tolist() == [False, True, False]
    alone = make_env("StackCube-v1", randomization={kind: True}, **view | {"num_envs": 1})
    assert_identical(alone.reset(seed=3 + 2 * 2**32)[0], rows(got, [2]))


def test_the_scripts_randomise_and_record_it(tmp_path):
    flags = ["--randomize", "--no_capture_video", "--num_eval_steps=1", "--env_kwargs", "randomization.mass=0.6"]
    recorded = json.loads((run_ppo("state", tmp_path, *flags) / "config.json").read_text())["env_kwargs"]
    assert recorded["randomization"] == DEFAULT_AMOUNTS | {"mass": 0.6}
