"""Shadows against MuJoCo's ray caster and against ManiSkill's, and which cameras have them."""

import itertools
import math

import mujoco
import numpy as np
import pytest
import torch

from helpers import assert_identical, assert_image, edit_state
from manibench.baselines.evaluation.departures import task_departures
from manibench.cli.parity.episodes import play_expert
from manibench.cli.parity.reference import Reference
from manibench.envs.backends import parse_device
from manibench.envs.physics.model import build_spec
from manibench.envs.rendering import shadows
from manibench.envs.rendering.rig import CameraRig
from manibench.envs.scene.camera import Camera, look_at
from manibench.envs.scene.description import Actor, Box, Pose, Scene

RASTERIZERS = [
    pytest.param("cpu", 3, id="cpu"),
    pytest.param("cpu", None, id="gpu's on a cpu"),
    pytest.param("cuda", None, id="gpu", marks=pytest.mark.cuda),
]
SMALL = {"width": 48, "height": 40}


def grey(light):
    return 255 * light ** (1 / 2.2)


@pytest.mark.parametrize(("device", "num_threads"), RASTERIZERS)
@pytest.mark.parametrize("tilt", [None, (0.3, -0.2, 0.25)], ids=["usual light", "own light and camera"])
@pytest.mark.parametrize("antialias", [False, True])
def test_a_floor_is_dark_where_mujocos_rays_do_not_reach_the_light(device, num_threads, tilt, antialias):
    rng, white = np.random.default_rng(0), (1.0, 1.0, 1.0)
    poses = [Pose.from_rpy((x, y, 0.45), *rng.uniform(-3, 3, 3)) for x, y in itertools.product((-0.7, 0), repeat=2)]
    boxes = [Actor(f"box{i}", (Box((0.2, 0.15, 0.1)),), ("fixed", "kinematic")[i % 2], p) for i, p in enumerate(poses)]
    scene = Scene((), (Actor("floor", (Box((1.5, 1.5, 0.1), color=white),), "fixed", Pose((0, 0, -0.1))), *boxes))
    camera, zoom = Camera("c", look_at((1.2, 0.9, 1.5), (0, 0, 0)), 64, 50, 1.0), 1.2 if tilt else 1.0
    looks = {"lights": [[*tilt, 0, 0]], "zooms": [[zoom]]} if tilt else {}
    rig = CameraRig(scene, [camera], parse_device(device), antialias=antialias, num_threads=num_threads, shadows=True)
    rows = [[(0, 0, 0, 1, 0, 0, 0), *((*actor.pose.p, *actor.pose.q) for actor in scene.actors)]]
    looks = {name: torch.tensor(values, device=device) for name, values in looks.items()}
    image = rig.draw(torch.tensor(rows, dtype=torch.float32, device=device), looks, ["rgb"])["c"]["rgb"][0].cpu()
    rig.close()

    model = build_spec(scene, 0.01).compile()
    data, geom = mujoco.MjData(model), np.zeros(1, np.int32)
    mujoco.mj_kinematics(model, data)
    to_light = np.array([-1, -1, 1]) / math.sqrt(3) + (tilt or 0)
    to_light /= np.linalg.norm(to_light)

    def is_hit(start, direction):
        return mujoco.mj_ray(model, data, start, direction, None, True, 1, geom) > 0  # Body 1 is the floor.

    eye, focal, found = np.array(camera.pose.p), zoom * camera.focal_length, {True: [], False: []}
    for row, column in np.ndindex(50, 64):
        ray = camera.pose.matrix()[:3, :3] @ [1, (31.5 - column) / focal, (24.5 - row) / focal]
        point = eye - ray * eye[2] / ray[2]
        around = [point + np.array([x, y, 0]) for x, y in itertools.product((-0.04, 0, 0.04), repeat=2)]
        if abs(point).max() < 1.4 and not any(is_hit(each, eye - each) for each in around):
            hidden = {is_hit(each, to_light) for each in around}
            if len(hidden) == 1:  # Or else it is on a shadow's edge.
                found[hidden.pop()].append(image[row, column, 0].item())
    assert min(map(len, found.values())) > 80
    np.testing.assert_allclose(found[True], grey(0.3 + 1 / math.pi), atol=2)
    np.testing.assert_allclose(found[False], grey(0.3 + (1 + to_light[2]) / math.pi), atol=2)


@pytest.mark.parametrize(("device", "num_threads"), RASTERIZERS)
def test_envs_get_their_own_shadows_in_any_batch_and_keep_them_if_unchanged(make_env, monkeypatch, device, num_threads):
    monkeypatch.setattr(shadows, "_MOST_BYTES", 800_000)  # Two envs' maps.
    env = make_env("StackCube-v1", num_envs=5, randomization="robustness-v1", sensor_configs=SMALL)
    scene, cameras = env._sensors._scene, env._sensors.cameras.values()
    rig = CameraRig(scene, cameras, parse_device(device), antialias=False, num_threads=num_threads, shadows=True)

    def draw(envs, **reuse):
        looks = {name: rows[envs].to(device) for name, rows in env.simulation.looks.items()}
        return rig.draw(env.world.physics.body_poses[envs].to(device), looks, ["rgb"], **reuse)

    before, changed = draw(slice(5)), torch.tensor([False, True, False, False, True], device=device)
    env.reset(seed=7)
    after = draw(slice(5), changed=changed, previous=before)
    for index, name in itertools.product(range(5), after):
        expected = draw([index])[name]["rgb"][0] if changed[index] else before[name]["rgb"][index]
        assert_identical(after[name]["rgb"][index], expected)
    assert not torch.equal(after["base_camera"]["rgb"][1], before["base_camera"]["rgb"][1])
    rig.close()


def test_views_have_shadows_and_a_sky_unless_refused_and_sensors_have_shadows_if_asked(make_env):
    arguments = {"obs_mode": "rgb+depth+segmentation+albedo", "human_render_camera_configs": SMALL}
    usual, asked, refused = (make_env(**arguments, enable_shadow=value) for value in (None, True, False))
    plain, shadowed = (env.get_obs()["sensor_data"]["base_camera"] for env in (usual, asked))
    assert_identical(refused.get_obs()["sensor_data"]["base_camera"], plain)
    assert_image(shadowed["rgb"], (1, 128, 128, 3))
    assert (shadowed.pop("rgb").int() < plain.pop("rgb").int() - 5).any(dim=3).sum() > 100
    assert_identical(shadowed, plain)

    view, same_view, bare = (env.render_envs([0], ["render_camera"])[0].int() for env in (usual, asked, refused))
    assert_identical(view, same_view)
    assert (view[:8] > 150).all(dim=2).float().mean() > 0.9 and not bare[0].any()
    assert (view < bare - 20).any(dim=2).sum() > 20
    departures = [task_departures(env.env_kwargs) for env in (usual, asked, refused)]
    assert departures == [[], ["enable_shadow=True"], []]


def test_a_lifted_cube_leaves_its_shadow_behind_even_seen_with_the_light_at_ones_back(make_env):
    pose = look_at((-0.1, -0.5, 0.5), (0.2, -0.2, 0.0))
    camera = {"width": 64, "height": 64, "pose": [*pose.p, *pose.q]}
    pictures = []
    for enable_shadow in (None, False):
        env = make_env(render_mode="rgb_array", human_render_camera_configs=camera, enable_shadow=enable_shadow)
        edit_state(env, "cube", slice(0, 3), [0.1, -0.3, 0.1])
        pictures.append(env.render()[0, ..., 0].float())
    assert (pictures[0] / pictures[1])[31:33, 31:33].max() < 0.9


def test_sensors_shadows_are_maniskills(vulkan, make_env):
    """With `-s` it prints the figures of docs/parity.md."""
    states = play_expert(expert := make_env("StackCube-v1"), expert, seed=0).states

    def images(env):
        """[cameras, states, height, width, 3]"""
        frames = []
        for state in states[:: len(states) // 6][:6]:
            env.set_state_dict({key: state[key] for key in ("actors", "articulations")})
            frames.append(torch.cat([each["rgb"] for each in env.get_obs()["sensor_data"].values()]))
        return torch.stack(frames, dim=1).float()

    drawn = []
    for enable_shadow in (False, True):
        arguments = {"env_id": "StackCube-v1", "obs_mode": "rgb", "enable_shadow": enable_shadow}
        with Reference(env := make_env(**arguments), **arguments) as reference:
            drawn += [images(env), images(reference)]
    for our_plain, their_plain, ours, theirs in zip(*drawn, strict=True):
        here, there = (our_plain - ours).mean(dim=3) > 5, (their_plain - theirs).mean(dim=3) > 5
        overlap = (here & there).sum() / (here | there).sum()
        error, without = ((each - theirs)[there].abs().mean() for each in (ours, our_plain))
        print(f"IoU {overlap:.2f}; error in ManiSkill's shadows {error:.1f}, and without ours {without:.1f}")
        assert overlap > 0.75 and error < 3 < without / 2
