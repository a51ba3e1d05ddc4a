"""What differs between envs: a task's own geometry, and domain randomisation."""

import itertools
import json

import pytest
import torch

from helpers import WARP_DEVICES, assert_identical, edit_state, random_actions, rows, run_ppo
from manibench.envs.backends import parse_device
from manibench.envs.rendering.distractors import with_distractors
from manibench.envs.rendering.rig import CameraRig
from manibench.envs.world.randomization import ALL_DEFAULTS, DEFAULT_AMOUNTS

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


def images(env, seed=3):
    return env.reset(seed=seed)[0]["sensor_data"]["base_camera"]


@pytest.mark.parametrize("kind", ["color", "lighting", "camera_position", "object_color", "table_texture"])
def test_a_tiny_amount_gives_the_plain_picture(make_env, kind):
    plain, varied = (images(make_env(obs_mode="rgb", randomization=each))["rgb"] for each in (False, {kind: 1e-6}))
    assert (plain.int() - varied).abs().float().mean() < 0.05


@pytest.mark.parametrize("env_id", ["PushT-v1", PEG])
@pytest.mark.parametrize("kind", ["object_color", "table_texture", "distractors"])
def test_a_new_look_changes_only_the_pixels_of_its_own_bodies(make_env, env_id, kind):
    view = {"num_envs": 8, "obs_mode": "rgb+segmentation"}
    env = make_env(env_id, randomization={kind: True}, **view)
    expected, got = images(make_env(env_id, **view)), images(env)
    changed = (got["rgb"].int() - expected["rgb"]).abs().amax(dim=3) > 20
    ids, counts = got["segmentation"][changed].unique(return_counts=True)
    names = {env.segmentation_id_map[int(each)].name for each in ids[counts > 3]}
    objects = {"PushT-v1": {"Tee", "goal_Tee", "goal_ee"}, PEG: {"peg", "box_with_hole"}}[env_id]
    own = {"object_color": objects, "table_texture": {"table-workspace"}}
    assert {"Tee", "peg", "table-workspace", "distractor-0"} & names
    assert names <= own.get(kind, {"distractor-0", "distractor-1", "distractor-2"})


def test_the_tables_pattern_stays_in_place_as_the_camera_moves(make_env):
    """Seen from 0.5 m above with a focal length of 64 pixels, a move of 1/16 m is one of 8 pixels."""
    pictures = []
    for y in (0.5, 0.5625):
        down = {"pose": [0.1, y, 0.5, 0.5**0.5, 0, 0.5**0.5, 0], "width": 64, "height": 64, "fov": 0.9272952}
        env = make_env("PushT-v1", num_envs=4, obs_mode="rgb", sensor_configs=down, randomization={"table_texture": 1})
        pictures.append(images(env)["rgb"].int())
    assert (pictures[0][:, :, :-8] - pictures[1][:, :, 8:]).abs().float().mean() < 0.5
    assert (pictures[0] - pictures[1]).abs().float().mean() > 5


def test_distractors_stand_on_the_table_clear_of_the_objects(make_env):
    state = make_env(num_envs=256, randomization={"distractors": 3}).get_state_dict()
    drawn = state["randomization"]["distractors"].view(256, 3, 13)
    torch.testing.assert_close(drawn[..., 2], drawn[..., 9], rtol=0, atol=1e-3)
    for name, radius in (("cube", 0.03), ("goal_region", 0.1)):
        gaps = (drawn[..., :2] - state["actors"][name][:, None, :2]).norm(dim=2) - drawn[..., 7:9].norm(dim=2)
        assert (gaps > radius).float().mean() > 0.99


@pytest.mark.parametrize("control_mode", ["pd_joint_pos", "pd_ee_target_delta_pose"])
def test_a_delayed_env_is_a_plain_one_that_waits_and_then_gets_the_same_actions(make_env, control_mode):
    env = make_env(num_envs=12, control_mode=control_mode, randomization={"action_delay": 2})
    actions, plain = random_actions(env, 5), make_env(num_envs=12, control_mode=control_mode)
    env.step(actions[0])  # A reset must forget it.
    env.reset(seed=1)
    delays = env.get_state_dict()["randomization"]["action_delay"][:, 0]
    got = [env.step(action)[0] for action in actions][-1]
    assert delays.unique().tolist() == [0, 1, 2]
    for delay in range(3):
        plain.reset(seed=1)
        expected = [plain.step(action)[0] for action in [*[None] * delay, *actions][:5]][-1]
        assert_identical(got[delays == delay], expected[delays == delay])


def test_all_changes_together_follow_the_seed_and_a_snapshot(make_env):
    view = {"obs_mode": "state+rgb", "sensor_configs": {"width": 32, "height": 32}}
    view["randomization"] = dict.fromkeys(ALL_DEFAULTS, True)
    many, one, restored = (make_env("StackCube-v1", num_envs=count, **view) for count in (19, 1, 19))
    actions = random_actions(many, 3)
    many.reset(seed=3)
    one.reset(seed=3 + 17 * 2**32)
    for action in actions:
        restored.restore(many.snapshot())
        got = many.step(action)[0]
        assert_identical(one.step(action[[17]])[0], rows(got, [17]))
        assert_identical(restored.step(action)[0], got)


def test_true_draws_what_it_always_has(make_env):
    drawn = make_env(randomization=True).get_state_dict()["randomization"]
    assert {name: round(rows[0, -1].item(), 5) for name, rows in drawn.items()} == {
        "mass": 0.79763,
        "friction": 0.92855,
        "color": -0.14348,
        "lighting": 0.17016,
        "camera_position": 0.00345,
        "camera_angle": 0.01107,
    }


@pytest.mark.parametrize("device", WARP_DEVICES)
def test_the_gpus_rasterizer_draws_patterns_and_distractors_as_the_cpus(make_env, device):
    arguments = {"obs_mode": "rgb", "randomization": "robustness-v1", "sensor_configs": {"width": 64}}
    env = make_env(PEG, num_envs=3, device="cpu", **arguments)
    scene = with_distractors(env.world.scene, 3)
    rig = CameraRig(scene, env._sensors.cameras.values(), parse_device(device), antialias=False, num_threads=None)
    looks = {name: each.to(device) for name, each in env.simulation.looks.items()}
    got = rig.draw(env.world.physics.body_poses.to(device), looks, ["rgb"])
    for camera, expected in env.get_obs()["sensor_data"].items():
        assert ((got[camera]["rgb"].cpu().int() - expected["rgb"]).abs().amax(dim=3) <= 2).float().mean() >= 0.995


def test_the_scripts_randomise_and_record_it(tmp_path):
    flags = ["--randomize", "--no_capture_video", "--num_eval_steps=1", "--env_kwargs", "randomization.mass=0.6"]
    recorded = json.loads((run_ppo("state", tmp_path, *flags) / "config.json").read_text())["env_kwargs"]
    assert recorded["randomization"] == DEFAULT_AMOUNTS | {"mass": 0.6}
