"""URDFs against SAPIEN."""

import json
import math
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np
import pytest

from helpers import ROOT, run_python
from manibench.envs import UsageError
from manibench.envs.physics.model import build_spec
from manibench.envs.scene.description import Mesh, Scene
from manibench.envs.tasks import Drive, load_urdf, with_drives

ARM = """<robot name="arm"><link name="base"/>
<link name="arm"><collision><geometry><capsule radius="0.01" length="0.1"/></geometry></collision></link>
<joint name="turn" type="revolute"><parent link="base"/><child link="arm"/><limit lower="-1" upper="2"/></joint>
</robot>"""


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
