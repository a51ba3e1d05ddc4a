"""The rasterizer against geometry worked out by hand, and against MuJoCo's ray caster."""

import math

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_identical, assert_image, edit_state
from manibench.envs import files
from manibench.envs.physics.model import build_spec
from manibench.envs.rendering.camera import Camera
from manibench.envs.rendering.rig import CameraRig
from manibench.envs.scene import Actor, Box, Pose, Scene

KINDS = ("rgb", "depth", "segmentation")
TABLE, CUBE, GOAL = 16, 18, 19


def draw(scene, camera, antialias=False):
    poses = torch.tensor(
        [[(0, 0, 0, 1, 0, 0, 0), *((*a.pose.p, *a.pose.q) for a in scene.actors)]], dtype=torch.float32
    )
    rig = CameraRig(scene, [camera], poses.device, antialias=antialias, num_threads=1)
    images = rig.draw(poses, {}, KINDS[:1] if antialias else KINDS)[camera.name]
    rig.close()
    return {kind: image[0].numpy() for kind, image in images.items()}


def random_boxes(rng):
    def box(index):
        pose = Pose.from_rpy(tuple(rng.uniform(-1, 1, 3)), *rng.uniform(-3, 3, 3))
        return Actor(f"box{index}", (Box(tuple(rng.uniform(0.05, 0.6, 3))),), ("fixed", "kinematic")[index % 2], pose)

    return Scene((), tuple(map(box, range(8))))


@given(st.integers(0, 10**6), st.integers(20, 50), st.integers(20, 50), st.floats(0.5, 2.5))
def test_depth_and_ids_match_mujocos_rays(seed, width, height, fov):
    """The camera stands among the boxes, so their faces cross its near plane, each other and the image's edges."""
    rng = np.random.default_rng(seed)
    scene = random_boxes(rng)
    outside = [
        a
        for a in scene.actors
        if (abs(np.linalg.inv(a.pose.matrix())[:3, 3]) > np.add(a.shapes[0].half_size, 0.03)).any()
    ]
    scene, camera = (
        Scene((), tuple(outside)),
        Camera("c", Pose.from_rpy((0, 0, 0), *rng.uniform(-3, 3, 3)), width, height, fov),
    )
    images = draw(scene, camera)

    model = build_spec(scene, 0.01).compile()
    data, geom = mujoco.MjData(model), np.zeros(1, np.int32)
    mujoco.mj_kinematics(model, data)
    focal, wrong = height / 2 / math.tan(fov / 2), 0
    for row, column in np.ndindex(height, width):
        ray = camera.pose.matrix()[:3, :3] @ [1, (width / 2 - column - 0.5) / focal, (height / 2 - row - 0.5) / focal]
        distance = mujoco.mj_ray(model, data, np.zeros(3), ray, None, True, -1, geom)
        body, depth = (model.geom_bodyid[geom[0]], distance * 1000) if distance > 0 else (0, 0)
        wrong += images["segmentation"][row, column, 0] != body or abs(images["depth"][row, column, 0] - depth) > 1.1
    assert wrong <= 2  # A sample may lie on an outline, to within rounding.


def test_near_and_far_cut_the_scene():
    wall = Scene((), (Actor("wall", (Box((0.5, 9, 9)),), "kinematic", Pose((2.5, 0, 0))),))
    depths = [
        draw(wall, Camera("c", Pose(), 4, 4, 1.0, near, far))["depth"] for near, far in ((1, 3), (2.1, 3), (1, 1.9))
    ]
    assert [round(depth.mean(), -1) for depth in depths] == [2000, 0, 0]


def test_antialiasing_averages_an_image_of_twice_the_size():
    scene, pose = random_boxes(np.random.default_rng(0)), Pose((-3, 0, 0))
    smooth = draw(scene, Camera("c", pose, 31, 20, 1.0), antialias=True)["rgb"]
    fine = draw(scene, Camera("c", pose, 62, 40, 1.0))["rgb"]
    assert fine.std() > 20
    np.testing.assert_allclose(smooth, fine.reshape(20, 2, 31, 2, 3).mean(axis=(1, 3)), atol=1)


def test_things_appear_where_the_camera_matrices_put_them(make_env):
    env = make_env(num_envs=2, obs_mode="rgb+depth+segmentation", sensor_configs={"width": 201, "height": 150})
    edit_state(env, "cube", slice(0, 2), [[0.1, -0.3], [0.0, 0.25]])
    edit_state(env, "goal_region", slice(0, 2), [0.25, 0.1])
    observation = env.get_obs()
    images, parameters = observation["sensor_data"]["base_camera"], observation["sensor_param"]["base_camera"]
    assert [env.segmentation_id_map[i].name for i in (TABLE, CUBE, GOAL)] == ["table-workspace", "cube", "goal_region"]
    for index, point, body, brightest_channel in [
        (0, (0.1, -0.3, 0.04), CUBE, 2),
        (1, (0.0, 0.25, 0.04), CUBE, 2),
        (1, (0.25, 0.1, 0.001), GOAL, 0),
        (0, (0.0, 0.25, 0.0), TABLE, 0),
    ]:
        x, y, z = parameters["intrinsic_cv"][index] @ parameters["extrinsic_cv"][index] @ torch.tensor([*point, 1.0])
        pixel = (index, int(y / z), int(x / z))
        assert images["segmentation"][pixel].item() == body
        assert images["depth"][pixel].item() == pytest.approx(1000 * z.item(), abs=5)
        assert images["rgb"][pixel].argmax() == brightest_channel


def test_render_all_puts_the_sensors_beside_the_view(make_env):
    env = make_env(num_envs=3, obs_mode="rgb", render_mode="all")
    frames = env.render()
    assert_image(frames, (3, 512, 640, 3))
    assert_identical(frames[:, :128, 512:], env.get_obs()["sensor_data"]["base_camera"]["rgb"])
    assert_identical(frames[[2, 0], :, :512], env.render_envs([2, 0], ["render_camera"]))
    assert not frames[:, 128:, 512:].any()


def test_the_disk_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    source, calls = tmp_path / "mesh.obj", []

    def load():
        return files.cached_arrays(source, "recipe", lambda: calls.append(1) or {"x": np.array(len(calls))})["x"]

    source.write_text("one")
    monkeypatch.setenv("MANIBENCH_CACHE_DIR", str(tmp_path / "cache"))
    assert (load(), load()) == (1, 1)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert (load(), load()) == (2, 2)
    source.write_text("two")
    assert load() == 3
    monkeypatch.setenv("MANIBENCH_CACHE_DIR", str(source / "under a file"))
    assert (load(), load()) == (4, 5)
