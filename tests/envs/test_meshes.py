"""How users' mesh files collide and are drawn."""

import numpy as np
import pytest
import torch
import trimesh

from helpers import register_scene
from manibench.envs.scene.hulls import convex_hulls
from manibench.envs.scene.meshes import visual_parts
from manibench.envs.tasks import Actor, Capsule, Mesh, Pose, Sphere

PYRAMID = "v 1 0 0\nv 0 1 0\nv -1 0 0\nv 0 -1 0\nv 0 0 1\nf 1 2 5\nf 2 3 5\nf 3 4 5\nf 4 1 5\nf 1 3 2\nf 1 4 3\n"


@pytest.fixture
def drop_a_ball(make_env):
    def drop(mesh):
        ball = Actor("ball", (Sphere(0.01),), pose=Pose((0.3, 0.3, 0.1)))
        env = make_env(register_scene(actors=(Actor("bowl", (mesh,), "fixed", Pose((0.3, 0.3, 0.0))), ball)))
        for _ in range(20):
            env.step(None)
        return env.world.actor("ball").p[0, 2].item()

    return drop


@pytest.fixture
def seen(make_env):
    def seen(shape):
        """Its linear colour, and its depths."""
        thing = Actor("thing", (shape,), "kinematic", Pose((0.15, 0.0, 0.3)))
        env = make_env(register_scene(actors=(thing,)), obs_mode="albedo+depth+segmentation")
        images = env.get_obs()["sensor_data"]["base_camera"]
        mask = images["segmentation"][0, ..., 0] == max(env.segmentation_id_map)
        assert mask.sum() > 30
        return (images["albedo"][0][mask].float().mean(dim=0) / 255).tolist(), images["depth"][0, ..., 0] * mask

    return seen


def cup():
    """One closed surface, whose floor is at 1 cm and whose rim is at 6 cm."""
    return trimesh.creation.revolve(
        [(0, 0), (0.05, 0), (0.05, 0.06), (0.04, 0.06), (0.04, 0.01), (0, 0.01)], sections=8
    )


@pytest.mark.parametrize("suffix", ["obj", "glb", "stl"])
def test_a_file_of_convex_parts_keeps_them_apart(tmp_path, drop_a_ball, suffix):
    walls = [((0.01, 0.09, 0.06), (x, 0, 0.03)) for x in (-0.05, 0.05)]
    parts = [
        trimesh.creation.box(size).apply_translation(at) for size, at in [((0.1, 0.1, 0.01), (0, 0, 0.005)), *walls]
    ]
    trimesh.Scene(parts).export(path := tmp_path / f"tray.{suffix}")
    assert drop_a_ball(Mesh(path)) == pytest.approx(0.02, abs=1e-3)
    assert drop_a_ball(Mesh(path, collision="hull")) == pytest.approx(0.07, abs=1e-3)


def test_a_convex_mesh_is_not_decomposed_and_a_round_one_stays_round(tmp_path, monkeypatch):
    monkeypatch.delattr("coacd.run_coacd")
    for name, solid in (
        ("ball", trimesh.creation.icosphere(radius=0.03)),
        ("can", trimesh.creation.cylinder(0.03, 0.1, 200)),
    ):
        solid.export(tmp_path / f"{name}.stl")
        (hull,) = convex_hulls(Mesh(tmp_path / f"{name}.stl"))
        assert trimesh.convex.convex_hull(hull).volume == pytest.approx(solid.volume, rel=1e-5)


@pytest.mark.parametrize("noise", [1e-4, 3e-4])
def test_a_noisy_scan_lies_still(tmp_path, make_env, noise):
    box = trimesh.creation.box((0.06, 0.04, 0.03)).subdivide().subdivide().subdivide()
    box.vertices += np.random.default_rng(7).normal(0, noise, box.vertices.shape)
    box.export(tmp_path / "scan.obj")
    env = make_env(
        register_scene(actors=(Actor("scan", (Mesh(tmp_path / "scan.obj"),), pose=Pose((0.2, 0.3, 0.018))),))
    )
    for step in range(60):
        env.step(None)
        assert step < 20 or env.world.actor("scan").is_static(linear=1e-4, angular=1e-2)
    assert env.world.actor("scan").p[0, 2].item() == pytest.approx(0.015, abs=1e-3)


@pytest.mark.parametrize("suffix", ["stl", "obj", "ply"])
def test_flat_faces_keep_their_own_normals_and_a_curve_is_smooth(tmp_path, suffix):
    trimesh.creation.cylinder(0.03, 0.1, sections=24).export(path := tmp_path / f"can.{suffix}")
    (part,) = visual_parts(path, edge_length=0.0)
    on_a_lid = np.abs(part["normals"][:, 2]) > 0.5
    np.testing.assert_allclose(np.abs(part["normals"][on_a_lid, 2]), 1, atol=1e-6)
    np.testing.assert_allclose(part["normals"][~on_a_lid, :2], part["vertices"][~on_a_lid, :2] / 0.03, atol=0.05)


@pytest.mark.slow
def test_a_hollow_is_open_by_default_and_the_decomposition_is_cached(tmp_path, drop_a_ball, monkeypatch):
    cup().export(tmp_path / "cup.stl")
    assert drop_a_ball(Mesh(tmp_path / "cup.stl", collision="parts")) == pytest.approx(0.07, abs=1e-3)
    assert drop_a_ball(Mesh(tmp_path / "cup.stl")) == pytest.approx(0.02, abs=4e-3)
    monkeypatch.delattr("coacd.run_coacd")
    assert drop_a_ball(Mesh(tmp_path / "cup.stl", collision="decompose")) < 0.03


@pytest.mark.parametrize(
    ("carrier", "suffix"),
    [*(("vertices", suffix) for suffix in ("glb", "ply", "obj")), *(("material", s) for s in ("glb", "obj", "dae"))],
)
def test_a_mesh_has_its_files_colour_unless_it_is_given_one(tmp_path, seen, carrier, suffix):
    box = trimesh.creation.box((0.1, 0.1, 0.1))
    if carrier == "vertices":
        box.visual.vertex_colors = (0, 0, 255, 255)
    else:
        material = trimesh.visual.material.PBRMaterial(baseColorFactor=(0, 0, 255, 255))
        box.visual = trimesh.visual.TextureVisuals(uv=np.zeros((8, 2)), material=material)
    box.export(path := tmp_path / f"box.{suffix}")
    assert seen(Mesh(path))[0] == pytest.approx([0, 0, 1], abs=0.02)
    assert seen(Mesh(path, color=(0.5, 0.2, 0.0)))[0] == pytest.approx([0.5, 0.2, 0], abs=0.02)


def test_the_cache_notices_an_edited_material(tmp_path, seen):
    (tmp_path / "m.obj").write_text("mtllib m.mtl\nusemtl m\n" + PYRAMID)
    for color in ([1, 0, 0], [0, 0, 1]):
        (tmp_path / "m.mtl").write_text("newmtl m\nKd {} {} {}\n".format(*color))
        assert seen(Mesh(tmp_path / "m.obj", (0.1, 0.1, 0.1)))[0] == pytest.approx(color, abs=0.02)


def test_a_mirrored_mesh_shows_its_outside(tmp_path, seen):
    (tmp_path / "m.obj").write_text(PYRAMID)
    plain, mirrored = (seen(Mesh(tmp_path / "m.obj", (0.1, sign * 0.1, 0.1)))[1] for sign in (1, -1))
    torch.testing.assert_close(mirrored, plain, rtol=0, atol=1)


def test_a_capsule_is_drawn_as_trimeshs(tmp_path, seen):
    trimesh.creation.capsule(height=0.1, radius=0.05).export(tmp_path / "capsule.stl")
    ours, theirs = seen(Capsule(0.05, 0.05))[1], seen(Mesh(tmp_path / "capsule.stl", detail=10.0))[1]
    assert ((ours - theirs).abs() > 4).sum() < 0.1 * (theirs > 0).sum()
