"""The rasterizer against geometry worked out by hand, and against MuJoCo's ray caster."""

import math

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from helpers import assert_identical, assert_image, edit_state, run_python
from manibench.envs import make
from manibench.envs.physics.model import build_spec
from manibench.envs.rendering.rig import CameraRig
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Actor, Box, Ground, Pose, Scene
from manibench.envs.utils import cache

KINDS = ("rgb", "depth", "segmentation")
TABLE, CUBE, GOAL = 16, 18, 19


def draw(scene, camera, antialias=False, num_threads=1, looks=None):
    poses = torch.tensor(
        [[(0, 0, 0, 1, 0, 0, 0), *((*a.pose.p, *a.pose.q) for a in scene.actors)]], dtype=torch.float32
    )
    rig = CameraRig(scene, [camera], poses.device, antialias=antialias, num_threads=num_threads)
    images = rig.draw(poses, looks or {}, KINDS)[camera.name]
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


@pytest.fixture(scope="module")
def patchwork(tmp_path_factory):
    path = tmp_path_factory.mktemp("texture") / "patchwork.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)).resize((80, 48)).save(path)
    return path


@given(st.integers(0, 10**6), st.integers(1, 70), st.booleans())
def test_eight_samples_at_once_give_what_one_at_a_time_does(patchwork, seed, width, tinted):
    """The GPU's kernels do the same work without SIMD. Tints also switch to the nearest mipmap level."""
    rng = np.random.default_rng(seed)
    floor = Actor("floor", (Ground(patchwork, half_size=9.0, tile=2.0),), "kinematic", Pose((0, 0, -1)))
    scene = Scene((), (*random_boxes(rng).actors, floor))
    camera = Camera("c", Pose.from_rpy((-3, 0, 0.5), *rng.uniform(-0.3, 0.3, 3)), width, 40, 1.2)
    looks = {"tints": torch.tensor(rng.uniform(-60, 60, (1, 9, 3)), dtype=torch.float32)} if tinted else {}
    lanes, single = (draw(scene, camera, num_threads=threads, looks=looks) for threads in (1, None))
    assume((single["segmentation"] == 9).any())
    errors = np.concatenate([abs(lanes[kind].astype(int) - single[kind]) for kind in KINDS], axis=2)
    assert (errors.max(axis=2) > 2).sum() <= 2  # A sample may lie on an outline, or between two mipmap levels.


@pytest.mark.slow
def test_a_cpu_without_wide_vectors_draws_the_same(tmp_path):
    arguments = {"env_id": "StackCube-v1", "obs_mode": "rgb", "sim_backend": "mujoco_cpu"}
    code = "import sys, torch, warp; warp.config.cpu_compiler_flags = ''; from manibench.envs import make; "
    code += f"torch.save(make(**{arguments}).get_obs()['sensor_data'], sys.argv[1])"
    process = run_python("-c", code, tmp_path / "images.pt")
    assert (process.returncode, process.stderr) == (0, "")
    here = make(**arguments).get_obs()["sensor_data"]
    for camera, images in torch.load(tmp_path / "images.pt", weights_only=True).items():
        assert ((images["rgb"].int() - here[camera]["rgb"]).abs() <= 1).float().mean() > 0.999


def test_near_and_far_cut_the_scene():
    wall = Scene((), (Actor("wall", (Box((0.5, 9, 9)),), "kinematic", Pose((2.5, 0, 0))),))
    depths = [
        draw(wall, Camera("c", Pose(), 4, 4, 1.0, near, far))["depth"] for near, far in ((1, 3), (2.1, 3), (1, 1.9))
    ]
    assert [round(depth.mean(), -1) for depth in depths] == [2000, 0, 0]


@pytest.mark.parametrize("num_threads", [1, None], ids=["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(4))
def test_antialiasing_averages_an_image_of_twice_the_size(seed, num_threads):
    scene, pose = random_boxes(np.random.default_rng(seed)), Pose((-3, 0, 0))
    smooth = draw(scene, Camera("c", pose, 31, 20, 1.0), antialias=True, num_threads=num_threads)
    fine = draw(scene, Camera("c", pose, 62, 40, 1.0), num_threads=num_threads)
    assert fine["rgb"].std() > 20
    np.testing.assert_allclose(smooth["rgb"], fine["rgb"].reshape(20, 2, 31, 2, 3).mean(axis=(1, 3)), atol=1)
    for kind in ("depth", "segmentation"):
        np.testing.assert_array_equal(smooth[kind], fine[kind][::2, ::2])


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
        return cache.cached_arrays(source, "recipe", lambda: calls.append(1) or {"x": np.array(len(calls))})["x"]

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
