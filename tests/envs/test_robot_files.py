"""URDFs against SAPIEN, and MJCFs against MuJoCo."""

import json
import math
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np
import pytest
import trimesh

from helpers import ROOT, run_python
from manibench.envs import UsageError
from manibench.envs.physics.model import build_spec
from manibench.envs.scene.description import Mesh, Scene
from manibench.envs.tasks import Drive, load_mjcf, load_urdf, with_drives

ARM = """<robot name="arm"><link name="base"/>
<link name="arm"><collision><geometry><capsule radius="0.01" length="0.1"/></geometry></collision></link>
<joint name="turn" type="revolute"><parent link="base"/><child link="arm"/><limit lower="-1" upper="2"/></joint>
</robot>"""

MJCF = """<mujoco><compiler angle="degree"/>
<default><geom size="0.02"/></default>
<worldbody><body name="base" pos="0.1 0 0.2" euler="0 0 30"><geom type="box" size="0.02 0.03 0.04"/>
  <body name="arm" pos="0 0 0.1" euler="10 20 0">
    <joint name="lift" axis="0 1 0" pos="0.02 0 0" range="-90 45" ref="15" damping="0.5" armature="0.01"/>
    <joint name="slide" type="slide" axis="1 0 0" range="0 0.1"/>
    <geom type="capsule" fromto="0 0 0 0.2 0 0"/>
    <body name="left" pos="0.2 0.05 0"><joint name="left" axis="0 0 1"/><geom/></body>
    <body name="right" pos="0.2 -0.05 0"><joint name="right" axis="0 0 1"/>
      <geom type="cylinder" size="0.01 0.02"/></body>
</body></body></worldbody>
<equality><joint joint1="right" joint2="left" polycoef="0.1 -2 0 0 0"/></equality>
<actuator><position joint="lift" kp="50" kv="2" forcerange="-7 7"/><motor name="push" joint="slide"/></actuator>
<keyframe><key qpos="0.3 0.05 0.1 -0.1"/></keyframe></mujoco>"""


def link_poses(articulation, qpos):
    model = build_spec(Scene((articulation,), ()), 0.01).compile()
    data = mujoco.MjData(model)
    for joint, position in zip(articulation.joints, qpos, strict=True):
        data.joint(f"{articulation.name}/{joint.name}").qpos = position
    mujoco.mj_kinematics(model, data)
    bodies = {link.name: data.body(f"{articulation.name}/{link.name}") for link in articulation.links}
    return {name: np.r_[body.xpos, body.xquat] for name, body in bodies.items()}


def assert_same_pose(ours, theirs, what):
    np.testing.assert_allclose(ours[:3], theirs[:3], atol=2e-5, err_msg=what)
    np.testing.assert_allclose(ours[3:] * np.sign(ours[3:] @ theirs[3:]), theirs[3:], atol=2e-5, err_msg=what)


def with_the_meshes_that_exist(robot):
    """ManiSkill's package leaves some to be downloaded."""

    def kept(link):
        return tuple(shape for shape in link.shapes if not isinstance(shape, Mesh) or Path(shape.path).is_file())

    return replace(robot, links=tuple(replace(link, shapes=kept(link)) for link in robot.links))


def test_every_urdf_in_maniskills_package_is_read_as_sapien_reads_it(vulkan, tmp_path):
    process = run_python(ROOT / "tests/data/sapien_urdfs.py", tmp_path / "sapien.json")
    assert process.returncode == 0, process.stderr
    found = json.loads((tmp_path / "sapien.json").read_text())
    assert sum(bool(each["joints"]) for each in found.values()) >= 43
    for path, theirs in found.items():
        robot = with_the_meshes_that_exist(load_urdf("robot", path, collision="hull", quiet=True))
        assert [joint.name for joint in robot.joints] == theirs["joints"], path
        limits = [joint.limits or (-math.inf, math.inf) for joint in robot.joints]
        np.testing.assert_allclose(np.clip(limits, -1e6, 1e6), np.clip(theirs["limits"], -1e6, 1e6), 1e-6, 1e-6, path)
        for sample in theirs["samples"]:
            ours = link_poses(with_drives(robot, Drive(100.0, 10.0, 10.0)), sample["qpos"])
            assert ours.keys() == sample["poses"].keys(), path
            for name, pose in sample["poses"].items():
                assert_same_pose(ours[name], np.array(pose), f"{path} {name}")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('<limit lower="-1" upper="2"/>', "", "turn has no limits.*continuous"),
        ('lower="-1"', 'lower="3"', "Swap them"),
        ('lower="-1"', 'lower="nan"', "must be numbers"),
        ('type="revolute"', 'type="floating"', "joint type 'floating'"),
        ('<link name="base"/>', '<link name="base"/><link name="loose"/>', "no parent.*loose"),
        ('<link name="base"/>', '<link name="base"/><link name="base"/>', "2 of <link name='base'>"),
        ('<robot name="arm">', '<robot xmlns:xacro="x/xacro"><xacro:macro/>', "Expand them first"),
    ],
)
def test_a_urdf_that_cannot_be_read_rightly_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "arm.urdf").write_text(ARM.replace(old, new))
    with pytest.raises(UsageError, match=message):
        load_urdf("arm", tmp_path / "arm.urdf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_urdf_saved_on_windows_is_the_same(tmp_path, encoding):
    (tmp_path / "clean.urdf").write_text(ARM)
    (tmp_path / "saved.urdf").write_text(ARM, encoding=encoding, newline="\r\n")
    assert load_urdf("arm", tmp_path / "saved.urdf") == load_urdf("arm", tmp_path / "clean.urdf")


def test_an_impossible_inertia_is_repaired_and_named_once(tmp_path, capsys):
    inertial = '<inertial><mass value="0.1"/><inertia ixx="1e-5" iyy="1e-5" izz="5e-5"/></inertial>'
    (tmp_path / "arm.urdf").write_text(ARM.replace("<collision>", inertial + "<collision>"))
    first, _ = (load_urdf("arm", tmp_path / "arm.urdf") for _ in range(2))
    assert np.diag(first.links[1].inertial.inertia) == pytest.approx([2.5e-5, 2.5e-5, 5e-5], rel=1e-4)
    assert capsys.readouterr().err.count("inertia of arm") == 1


def test_an_absent_visual_mesh_is_named_and_left_out(tmp_path, capsys):
    visual = '<visual><geometry><mesh filename="gone.dae"/></geometry></visual>'
    (tmp_path / "arm.urdf").write_text(ARM.replace("<collision>", visual + "<collision>"))
    assert len(load_urdf("arm", tmp_path / "arm.urdf").links[1].shapes) == 1
    assert "gone.dae" in capsys.readouterr().err


@pytest.mark.parametrize("package", ["my_robot", "renamed"])
def test_a_package_path_is_found_from_the_folders_above(tmp_path, package):
    mesh, urdf = tmp_path / "my_robot/meshes/arm.stl", tmp_path / "my_robot/urdf/arm.urdf"
    for path in (mesh, urdf):
        path.parent.mkdir(parents=True)
        path.write_text(
            ARM.replace('capsule radius="0.01" length="0.1"', f'mesh filename="package://{package}/meshes/arm.stl"')
        )
    assert load_urdf("arm", urdf).links[1].shapes[0].path == mesh


def test_an_mjcf_moves_as_in_mujoco(tmp_path, capsys):
    (tmp_path / "arm.xml").write_text(MJCF)
    robot, model = load_mjcf("arm", tmp_path / "arm.xml"), mujoco.MjModel.from_xml_string(MJCF)
    assert "the actuators push" in capsys.readouterr().err
    lift, slide, _, right = robot.joints
    assert (lift.drive, lift.rest, slide.drive) == (Drive(50.0, 2.5, 7.0), 0.3, None)
    assert lift.limits == pytest.approx((-math.pi / 2, math.pi / 4))
    assert (right.mimics, right.multiplier, right.offset) == ("left", -2, 0.1)
    data = mujoco.MjData(model)
    for qpos in np.random.default_rng(0).uniform(-1, 1, (5, 4)):
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        ours = link_poses(robot, qpos)
        for name in ("base", "arm", "left", "right"):
            assert_same_pose(ours[name], np.r_[data.body(name).xpos, data.body(name).xquat], name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('type="slide" axis="1 0 0" range="0 0.1"', 'type="ball"', "slide is a ball joint"),
        ("</worldbody>", '<body name="cup"><geom/></body></worldbody>', "one tree of bodies"),
        ("0.1 -2 0 0 0", "0 1 1 0 0", "neither a linear"),
        ("</mujoco>", "", "Cannot read the MJCF"),
    ],
)
def test_an_mjcf_that_cannot_be_read_rightly_is_refused(tmp_path, old, new, message):
    text = MJCF.replace(old, new).replace('<key qpos="0.3 0.05 0.1 -0.1"/>', "")
    (tmp_path / "arm.xml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_mjcf("arm", tmp_path / "arm.xml")


def test_an_mjcfs_mesh_is_where_mujoco_has_it(tmp_path):
    (tmp_path / "parts").mkdir()
    trimesh.creation.cone(0.03, 0.1, sections=5).apply_translation((0.1, 0.02, 0)).export(tmp_path / "parts/tip.stl")
    (tmp_path / "arm.xml").write_text(
        """<mujoco><compiler meshdir="parts"/><asset><mesh file="tip.stl" scale="1 2 1"/></asset><worldbody>
        <body name="a"><joint/><geom type="mesh" mesh="tip" pos="0 0.1 0" euler="30 0 10"/></body>
        </worldbody></mujoco>"""
    )
    ours = build_spec(Scene((load_mjcf("arm", tmp_path / "arm.xml"),), ()), 0.01).compile()
    bounds = []
    for model in (ours, mujoco.MjModel.from_xml_path(str(tmp_path / "arm.xml"))):
        mujoco.mj_kinematics(model, data := mujoco.MjData(model))
        vertices = model.mesh_vert @ data.geom_xmat[0].reshape(3, 3).T + data.geom_xpos[0]
        bounds.append([vertices.min(axis=0), vertices.max(axis=0)])
    np.testing.assert_allclose(*bounds, atol=1e-6)


def test_an_mjcfs_closed_loop_stays_closed(tmp_path):
    """A parallelogram, whose passive side must turn as the driven one does."""
    bar = '<joint name="{}" axis="0 1 0"/><geom type="capsule" size="0.005" fromto="0 0 0 {}" contype="0"/>'.format
    (tmp_path / "arm.xml").write_text(
        f"""<mujoco><worldbody><body name="base">
        <body name="a">{bar("a", "0 0 0.1")}<body name="top" pos="0 0 0.1">{bar("top", "0.1 0 0")}</body></body>
        <body name="b" pos="0.1 0 0">{bar("b", "0 0 0.1")}</body></body></worldbody>
        <equality><connect body1="b" body2="top" anchor="0 0 0.1"/></equality>
        <actuator><position joint="a" kp="10" kv="1"/></actuator></mujoco>"""
    )
    model = build_spec(Scene((load_mjcf("arm", tmp_path / "arm.xml"),), ()), 0.01).compile()
    data = mujoco.MjData(model)
    data.ctrl[0] = 0.5
    mujoco.mj_step(model, data, 150)
    assert data.qpos == pytest.approx([0.5, -0.5, 0.5], abs=5e-3)  # Half a millimetre at the bars' ends.
