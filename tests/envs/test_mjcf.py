"""MJCFs in a task's scene, against C MuJoCo on the same file."""

import itertools
import math
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from helpers import WARP_DEVICES, register_scene
from manibench import cli
from manibench.cli import check_mjcf
from manibench.envs import UsageError, tasks
from manibench.envs.physics import model as physics_model
from manibench.envs.tasks import Actor, ActuatorControl, Box, Drive, JointControl, Pose, load_mjcf

ARM = """<mujoco><compiler angle="degree"/><option timestep="0.0025" integrator="implicitfast"/>
<default><geom size="0.02"/><joint damping="0.3" armature="0.01"/></default>
<asset><material name="green" rgba="0 0.8 0 1"/></asset>
<worldbody><body name="base" pos="0.1 0 0.3" euler="0 0 30"><geom type="box" size="0.02 0.03 0.04"/>
  <body name="arm" pos="0 0 0.1" euler="10 20 0" gravcomp="0.5">
    <joint name="lift" axis="0 1 0" pos="0.02 0 0" range="-90 45" ref="15" actuatorgravcomp="true"/>
    <joint name="slide" type="slide" axis="1 0 0" range="-0.1 0.1" stiffness="30" damping="5"/>
    <joint name="roll" axis="1 0 0" pos="0 0.01 0" frictionloss="0.01"/>
    <geom type="capsule" fromto="0 0 0 0.2 0 0" material="green"/>
    <geom type="ellipsoid" size="0.03 0.04 0.05" pos="0.1 0 0" contype="0" conaffinity="0" rgba="1 0 0 1"/>
    <site name="pinch" pos="0.25 0 0.01" euler="0 40 0"/><camera name="wrist" pos="0.1 0 0.2" euler="5 10 0" fovy="60"/>
    <body name="left" pos="0.2 0.05 0"><joint name="left" axis="0 0 1"/><geom/></body>
    <body name="right" pos="0.2 -0.05 0"><joint name="right" axis="0 0 1"/><geom/></body>
</body></body></worldbody>
<tendon><fixed name="both"><joint joint="left" coef="0.5"/><joint joint="right" coef="-0.25"/></fixed></tendon>
<equality><joint joint1="right" joint2="left" polycoef="0 -2 0 0 0"/></equality>
<actuator>
  <position name="lift" joint="lift" kp="50" kv="2" forcerange="-2 2" timeconst="0.05" ctrlrange="-1 1"/>
  <motor name="push" joint="slide" gear="2" ctrlrange="-1 3"/>
  <position name="roll" joint="roll" kp="5" gear="2" ctrlrange="-3 3"/>
  <general name="grip" tendon="both" biastype="affine" gainprm="0.04" biasprm="0 -10 -1" ctrlrange="0 255"/>
</actuator>
<sensor><jointpos joint="lift"/></sensor><keyframe><key qpos="0.25 0 0.5 0 0"/></keyframe></mujoco>"""
MODES = {
    "joints": (
        JointControl(("lift", "roll")),
        JointControl(("left", "right"), shared=True),
        ActuatorControl(("push",)),
    ),
    "ctrl": (ActuatorControl(("lift", "push", "roll", "grip"), normalized=False),),
}
CTRL, ACTION = (-0.5, 2.0, -0.6, 100.0), (-0.5, -0.3, 0.4, 0.5)
"""The same command, in the file's units and in the mode "joints"."""
_numbers = itertools.count()


def load(text=ARM, **options):
    return load_mjcf("arm", mujoco.MjSpec.from_string(text), **options)


@pytest.fixture
def env_of(make_env):
    def build(articulation, modes=MODES, actors=(), tcp_link=None, members=None, **kwargs):
        robot = tasks.Robot(articulation, tcp_link, modes)
        name = register_scene(f"Mjcf{next(_numbers)}-v0", actors, robot=lambda self: robot, **members or {})
        return make_env(name, robot_init_qpos_noise=0.0, **kwargs)

    return build


def run(env, action, steps):
    for _ in range(steps):
        env.step(torch.tensor([action], device=env.device).expand(env.num_envs, -1))
    return env.world.robot.qpos[0].cpu().numpy()


def in_mujoco(ctrl, steps, text=ARM):
    model = mujoco.MjModel.from_xml_string(text)
    data = mujoco.MjData(model)
    data.qpos, data.act, data.ctrl = model.key_qpos[0], model.key_qpos[0, :1], ctrl
    mujoco.mj_step(model, data, round(steps / 20 / model.opt.timestep))
    mujoco.mj_forward(model, data)
    return data


@pytest.mark.parametrize(("mode", "action"), [("ctrl", CTRL), ("joints", ACTION)])
@pytest.mark.parametrize("option", ['integrator="implicitfast"', 'gravity="0 0 -3"', 'integrator="RK4" viscosity="2"'])
def test_it_moves_as_in_mujoco(env_of, mode, action, option):
    text = ARM.replace('integrator="implicitfast"', option)
    env = env_of(load(text), control_mode=mode)
    for steps in (3, 6, 9):
        np.testing.assert_allclose(run(env, action, 3), in_mujoco(CTRL, steps, text).qpos, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", WARP_DEVICES)
def test_it_moves_as_in_mujoco_on_warp(env_of, device):
    env = env_of(load(), sim_backend="mujoco_warp", device=device, num_envs=2)
    np.testing.assert_allclose(run(env, ACTION, 6), in_mujoco(CTRL, 6).qpos, atol=1e-3)


@pytest.mark.slow
def test_what_warp_cannot_run_is_refused_by_name(env_of):
    plugin = '<extension><plugin plugin="mujoco.pid"><instance name="pid"/></plugin></extension><actuator>'
    text = ARM.replace("<actuator>", plugin + '<plugin joint="roll" plugin="mujoco.pid" instance="pid"/>')
    with pytest.raises(UsageError, match=r"Actuator plugins.*mujoco_cpu"):
        env_of(load(text), sim_backend="mujoco_warp", device="cpu")


def test_without_gravity_it_is_weightless_and_objects_still_fall(env_of):
    box = Actor("box", (Box((0.02,) * 3),), pose=Pose((-0.3, 0.0, 2.0)))
    env = env_of(load(gravity=False), actors=(box,))
    weightless = in_mujoco(CTRL, 6, ARM.replace("<option ", '<option gravity="0 0 0" '))
    np.testing.assert_allclose(run(env, ACTION, 6), weightless.qpos, atol=1e-5)
    assert env.world.actor("box").linear_velocity[0, 2] == pytest.approx(-9.81 * 0.3, rel=1e-5)


def test_sites_and_cameras_are_where_mujoco_has_them(env_of):
    env, data = env_of(load(), tcp_link="pinch", obs_mode="segmentation"), in_mujoco(CTRL, 2)
    run(env, ACTION, 2)
    robot, site, q = env.world.robot, data.site("pinch"), np.empty(4)
    mujoco.mju_mat2Quat(q, site.xmat)
    for pose in (robot.tcp.pose[0], robot.chain.forward(robot.qpos[:, :3].contiguous())[0]):
        np.testing.assert_allclose(pose, np.r_[site.xpos, q], atol=1e-5)
    velocity = np.empty(6)
    mujoco.mj_objectVelocity(data.model, data, mujoco.mjtObj.mjOBJ_BODY, data.body("left").id, velocity, 0)
    np.testing.assert_allclose(robot.link("left").linear_velocity[0], velocity[3:], atol=1e-5)
    observation, camera = env.get_obs(), data.camera("wrist")
    to_world = observation["sensor_param"]["wrist"]["cam2world_gl"][0, :3]
    np.testing.assert_allclose(to_world, np.c_[camera.xmat.reshape(3, 3), camera.xpos], atol=1e-5)
    assert observation["sensor_param"]["wrist"]["intrinsic_cv"][0, 1, 1] == pytest.approx(64 / math.tan(math.pi / 6))
    assert env.segmentation_id_map[observation["sensor_data"]["wrist"]["segmentation"][0, 64, 64].item()].name == "arm"
    assert list(env_of(load(cameras=False), obs_mode="depth").get_obs()["sensor_data"]) == ["base_camera"]


def test_a_state_holds_the_activations(env_of):
    env, other = env_of(load()), env_of(load())
    run(env, ACTION, 1)
    other.set_state_dict(env.get_state_dict())
    snapshot, expected = env.snapshot(), run(env, ACTION, 2)
    np.testing.assert_allclose(run(other, ACTION, 2), expected, atol=1e-5)
    env.restore(snapshot)
    np.testing.assert_array_equal(run(env, ACTION, 2), expected)


def test_the_joints_describe_the_file():
    lift, slide, roll, _, right = load().joints
    assert (lift.drive, lift.rest, slide.drive, roll.drive) == (Drive(50.0, 2.3, 2.0), 0.25, None, Drive(20.0, 0.3))
    assert lift.limits == pytest.approx((-math.pi / 2, math.pi / 4))
    assert (right.mimics, right.multiplier) == ("left", -2)


def test_our_drives_replace_the_files_actuators(env_of):
    arm = tasks.with_drives(load(gravity=False), {"slide": Drive(3000.0, 100.0)})
    turning = JointControl(("roll",), sets="velocity")
    env = env_of(arm, {"mixed": (JointControl(("lift", "slide", "left", "right")), turning)})
    assert run(env, (0.25, 0.05, 0.0, 0.0, 1.0), 20)[1] == pytest.approx(0.05 * 3000 / 3030, abs=1e-4)  # Its spring.
    assert env.world.robot.qvel[0, 2] == pytest.approx(1.0, abs=1e-3)
    with pytest.raises(UsageError, match="actuator of arm 'push'"):
        env_of(arm, {"ctrl": (ActuatorControl(("push",)),)})


PADDLE = """<mujoco><worldbody><body name="base"><body name="paddle" pos="0 0 0.1">
<joint name="drop" type="slide" axis="0 0 1" damping="2"/><geom type="box" size="0.02 0.02 0.02" {}/>
</body></body></worldbody><actuator><motor name="drop" joint="drop" ctrlrange="-1 1"/></actuator></mujoco>"""


@pytest.mark.parametrize(
    ("bits", "grips", "stops"), [("", False, True), ("", True, True), ('contype="2" conaffinity="2"', False, False)]
)
def test_the_files_contact_filter_decides_what_the_table_stops(env_of, bits, grips, stops):
    paddle = load(PADDLE.format(bits))
    paddle = tasks.with_grip(paddle, ["paddle"], friction=2.0, patch_radius=0.02) if grips else paddle
    env = env_of(paddle, {"ctrl": (ActuatorControl(("drop",)),)})
    assert (abs(run(env, (0.0,), 10)[0] + 0.08) < 0.003) == stops
    assert env.world.physics.model.geom("arm/paddle/0").condim[0] == (4 if grips else 3)


def test_an_object_from_a_file_joins_our_robot(make_env):
    text = PADDLE.format("").split("<actuator>")[0] + "</mujoco>"
    paddle = replace(load(text), kind="kinematic")

    def reset(self, world, rng):
        self.reset_robot(world, rng)
        world.articulation("arm").root.set_pose((0.4, 0.0, 0.5))

    env = make_env(register_scene("Paddle-v0", articulations=lambda self: (paddle,), reset=reset))
    before, data = env.world.robot.qpos.clone(), mujoco.MjData(model := mujoco.MjModel.from_xml_string(text))
    for _ in range(4):
        env.step(None)
    mujoco.mj_step(model, data, 100)
    assert env.world.articulation("arm").link("paddle").p[0].tolist() == pytest.approx([0.4, 0, 0.6 + data.qpos[0]])
    torch.testing.assert_close(env.world.robot.qpos, before, atol=1e-5, rtol=0)


def test_two_robots_share_a_file(make_env):
    robots = tuple(tasks.Robot(load(), control_modes=MODES).placed(Pose((0.0, y, 0.0))) for y in (-0.4, 0.4))
    env = make_env(register_scene("Pair-v0", robots=lambda self: robots), robot_init_qpos_noise=0, control_mode="ctrl")
    commands = CTRL, (0.5, 0.0, 0.2, 30.0)
    env.step({f"arm-{index}": torch.tensor([ctrl]) for index, ctrl in enumerate(commands)})
    for robot, ctrl in zip(env.world.robots, commands, strict=True):
        np.testing.assert_allclose(robot.qpos[0], in_mujoco(ctrl, 1).qpos, atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name="drop" type="slide"', 'name="drop" type="ball"', "drop is a ball joint"),
        ("</worldbody>", '<body name="cup"><freejoint/><geom size="1"/></body></worldbody>', "cup is a free body"),
        ("<worldbody>", '<option gravity="1 0 0"/><worldbody>', "gravity that is not vertical"),
        ("<motor ", '<motor delay="0.01" nsample="5" ', "a delay"),
        ("</mujoco>", "", "Cannot read the MJCF"),
    ],
)
def test_what_a_scene_cannot_have_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "arm.xml").write_text(PADDLE.format("").replace(old, new))
    with pytest.raises(UsageError, match=message):
        load_mjcf("arm", tmp_path / "arm.xml")


def test_an_edit_that_mujoco_would_not_see_is_refused(env_of):
    arm = load()
    links = tuple(replace(link, pose=Pose()) if link.name == "left" else link for link in arm.links)
    with pytest.raises(UsageError, match="arm/left differs from its MJCF"):
        env_of(replace(arm, links=links))


def test_a_mesh_is_drawn_where_mujoco_has_it_with_its_texture(env_of, tmp_path):
    """A slab whose top is red towards +y, where v is 1, and blue towards -y."""
    slab = trimesh.creation.box((0.2, 0.1, 0.02)).apply_translation((0.05, 0.0, 0.0))
    lines = [f"v {x} {y} {z}\nvt 0.5 {0.5 + 9 * y}" for x, y, z in slab.vertices]
    lines += ["f " + " ".join(f"{index}/{index}" for index in face) for face in slab.faces + 1]
    (tmp_path / "slab.obj").write_text("\n".join(lines))
    Image.fromarray(np.uint8([[(255, 0, 0)] * 8] * 4 + [[(0, 0, 255)] * 8] * 4)).save(tmp_path / "paint.png")
    (tmp_path / "arm.xml").write_text(
        """<mujoco><asset><mesh file="slab.obj" scale="1 2 1"/><texture type="2d" file="paint.png"/>
        <material name="paint" texture="paint"/></asset><worldbody><camera name="top" pos="0 0 1.01" fovy="53.13"/>
        <body pos="0 0 0.51"><joint name="turn"/><geom type="mesh" mesh="slab" material="paint" pos="0 0 -0.01"/></body>
        </worldbody><actuator><position joint="turn"/></actuator></mujoco>"""
    )
    modes = {"joints": (JointControl(("turn",)),)}
    env = env_of(load_mjcf("arm", tmp_path / "arm.xml"), modes, obs_mode="rgb+segmentation")
    images = env.get_obs()["sensor_data"]["top"]
    rows, columns = np.nonzero(images["segmentation"][0, ..., 0].numpy() == 2)
    assert [columns.min(), columns.max(), rows.min(), rows.max()] == pytest.approx([51, 102, 38, 89], abs=1)
    assert images["rgb"][0, [50, 78], 70].argmax(dim=1).tolist() == [0, 2]


def test_the_command_passes_a_good_file_and_names_a_bad_one(tmp_path, capsys):
    (tmp_path / "arm.xml").write_text(ARM)
    cli.main(["check-mjcf", str(tmp_path), f"--pictures={tmp_path}"])
    assert "1 of 1 pass" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*-arm.png"))) == 1
    (tmp_path / "ball.xml").write_text(PADDLE.format("").replace('"slide"', '"ball"'))
    with pytest.raises(SystemExit, match="1"):
        cli.main(["check-mjcf", str(tmp_path)])
    assert "drop is a ball joint" in capsys.readouterr().out


def test_the_command_notices_other_physics_and_other_colours(tmp_path, monkeypatch):
    (tmp_path / "arm.xml").write_text(ARM)
    monkeypatch.setattr(physics_model, "weight_share", lambda mjcf, gravity: 0.0)
    monkeypatch.setattr("manibench.envs.scene.mjcf_shapes._GAMMA", 1.0)
    assert check_mjcf.check(tmp_path / "arm.xml")["result"] == "moves differently and is drawn wrongly"
