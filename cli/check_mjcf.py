"""`manibench check-mjcf`"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch
import tyro
from PIL import Image

from manibench.cli.table import print_table
from manibench.envs import tasks
from manibench.envs.core.backend import Backend
from manibench.envs.native.env import TaskEnv
from manibench.envs.native.settings import resolve
from manibench.envs.rendering.parts import GAMMA
from manibench.envs.rendering.rig import CameraRig
from manibench.envs.utils.errors import SimulationError, UsageError
from manibench.envs.utils.files import atomic_path

_MENAGERIE = """agilex_piper aloha arx_l5 dynamixel_2r flexiv_rizon4 franka_emika_panda franka_fr3 franka_fr3_v2
i2rt_yam kinova_gen3 kuka_iiwa_14 leap_hand low_cost_robot_arm rethink_robotics_sawyer robotiq_2f85 robotiq_2f85_v4
robotstudio_so101 shadow_dexee shadow_hand tetheria_aero_hand_open trossen_vx300s trossen_wx250s trossen_wxai
trs_so_arm100 ufactory_lite6 ufactory_xarm7 umi_gripper unitree_z1 universal_robots_ur10e universal_robots_ur5e
wonik_allegro"""
"""Menagerie's folders of arms, hands and grippers."""
_NOT_A_ROBOT = ("*scene*", "*keyframe*", "*actuators*", "*single_cube*")

_TOLERANCE, _METRES_PER_RADIAN = 0.01, 0.1
_TARGETS, _STEPS_PER_TARGET, _REACH = 4, 10, 0.25
"""The controls jump this often, to points this share of the way from the rest pose's to random ones in their range."""
_IMAGE_SIZE, _COLOUR_TOLERANCE, _LEAST_COLOURED = 320, 3, 0.99
_BACKGROUND = np.array((190, 210, 235), np.uint8)


@dataclass(frozen=True)
class Options:
    """Check that robots load, are drawn in their colours, and follow C MuJoCo to 0.01 rad (1 mm for a sliding joint).

    The exit status is 1 if any does not.
    """

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """MJCF files, or folders of them. Of a copy of MuJoCo Menagerie, the arms, hands and grippers are checked."""
    pictures: Path | None = None
    """A folder for a picture of each robot."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog)
    if not (files := [file for path in options.paths for file in _robot_files(path)]):
        raise UsageError("Give an MJCF file, a folder that holds some, or a copy of MuJoCo Menagerie.")
    rows = []
    for file in files:
        name = f"{file.absolute().parent.name}/{file.name}"
        print(name, file=sys.stderr, flush=True)
        picture = options.pictures and options.pictures / Path(name.replace("/", "-")).with_suffix(".png")
        rows.append({"file": name, "error_in_rad": None, "colours_right": None, "result": None} | check(file, picture))
    print_table("Against C MuJoCo", rows)
    passed = sum(row["result"] == "ok" for row in rows)
    print(f"\n{passed} of {len(rows)} pass.")
    if passed < len(rows):
        sys.exit(1)


def check(file: Path, picture: Path | None = None) -> dict[str, Any]:
    """A row of the table. Its `result` is "ok", or what went wrong."""
    try:
        model = mujoco.MjModel.from_xml_path(str(file))
    except ValueError as error:
        return {"result": f"MuJoCo cannot load it: {' '.join(str(error).split())}"}
    try:
        env = _env(file, model)
        try:
            coloured = _share_in_the_files_colours(env, model, picture)
            largest = _largest_error(env, model)
        finally:
            env.close()
    except (UsageError, SimulationError) as error:
        return {"result": str(error)}
    faults = {"moves differently": not largest <= _TOLERANCE, "is drawn wrongly": not coloured >= _LEAST_COLOURED}
    result = " and ".join(fault for fault, is_there in faults.items() if is_there) or "ok"
    return {"error_in_rad": largest, "colours_right": f"{coloured:.1%}", "result": result}


def _robot_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    folders = [path, *(path / name for name in _MENAGERIE.split())]
    files = (file for folder in folders for file in sorted(folder.glob("*.xml")))
    return [file for file in files if not any(map(file.match, _NOT_A_ROBOT))]


def _env(file: Path, model: mujoco.MjModel) -> TaskEnv:
    """The robot alone, whose action is MuJoCo's `ctrl`."""
    robot = tasks.load_mjcf("robot", file)
    if not robot.actuators or (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE).any():
        raise UsageError("Only a robot with actuators and a fixed base can be compared.")
    control = tasks.ActuatorControl(robot.actuators, normalized=False)

    class Alone(tasks.Task):
        max_episode_steps = _TARGETS * _STEPS_PER_TARGET
        sensors = render_cameras = (_camera(model),)

        def robots(self) -> tuple[tasks.Robot, ...]:
            return (tasks.Robot(robot, control_modes={"ctrl": (control,)}),)

        def actors(self) -> tuple[tasks.Actor, ...]:
            return ()

        def reset(self, world: tasks.World, rng: tasks.EpisodeRandom) -> None:
            world.robot.set_qpos([joint.rest for joint in robot.joints])

        def evaluate(self, world: tasks.World) -> tasks.Terms:
            return {"success": torch.zeros(world.num_envs, dtype=torch.bool, device=world.device)}

        def observe(self, world: tasks.World, info: tasks.Terms) -> tasks.Terms:
            return {}

        observe_state = observe

    return TaskEnv(*resolve(Alone, {}, Backend("mujoco_cpu", torch.device("cpu")), 1, 1, None))


def _at_rest(model: mujoco.MjModel) -> mujoco.MjData:
    data = mujoco.MjData(model)
    if model.nkey:
        data.qpos, data.ctrl = model.key_qpos[0], model.key_ctrl[0]
    data.qpos = data.qpos.astype(np.float32)  # As tasks set it.
    mujoco.mj_kinematics(model, data)
    return data


def _camera(model: mujoco.MjModel) -> tasks.Camera:
    places, radii = _at_rest(model).geom_xpos, model.geom_rbound[:, None]
    low, high = (places - radii).min(axis=0, initial=0), (places + radii).max(axis=0, initial=0)
    eye = (low + high) / 2 + math.dist(low, high) * np.array([0.7, 0.7, 0.5])
    return tasks.Camera("check", tasks.look_at(tuple(eye), tuple((low + high) / 2)), _IMAGE_SIZE, _IMAGE_SIZE, fov=0.7)


def _largest_error(env: TaskEnv, model: mujoco.MjModel) -> float:
    """Over all joints and control steps."""
    data, random = _at_rest(model), np.random.default_rng(0)
    data.act = env.world.physics.act[0].numpy()
    low, high = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, data.ctrl[:, None] + (-2, 2)).T
    start = data.ctrl.clip(low, high)
    units = np.where(model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE, _METRES_PER_RADIAN, 1.0)
    errors, steps = [], 0
    for _ in range(_TARGETS):
        data.ctrl = (start + _REACH * (random.uniform(low, high) - start)).astype(np.float32)
        for _ in range(_STEPS_PER_TARGET):
            env.step(torch.tensor(data.ctrl[None], dtype=torch.float32, device="cpu"))
            steps += 1
            while data.time + model.opt.timestep / 2 < steps / env.control_freq:
                mujoco.mj_step(model, data)
                if data.warning.number.any():
                    raise SimulationError("It diverges in MuJoCo itself.")
            errors.append(abs(env.world.robot.qpos[0].numpy() - data.qpos) / units)
    return float(np.max(errors))


def _share_in_the_files_colours(env: TaskEnv, model: mujoco.MjModel, picture: Path | None) -> float:
    """The share of the robot's pixels whose unlit colour is one that MuJoCo's own scene has on the same body.

    A body with a texture may have any colour.
    """
    scene = mujoco.MjvScene(model, 10 * model.ngeom + 1000)
    mujoco.mj_forward(model, data := _at_rest(model))
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL, scene)
    rig = CameraRig(env.world.scene, [_camera(model)], env.device, antialias=False, num_threads=1)
    images = rig.draw(env.world.physics.body_poses, {}, ("rgb", "albedo", "segmentation"))["check"]
    rig.close()
    rgb, albedo, bodies = (images[kind][0].numpy() for kind in ("rgb", "albedo", "segmentation"))
    if picture:
        picture.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(picture) as scratch:
            Image.fromarray(np.where(bodies > 0, rgb, _BACKGROUND)).save(scratch, "png")
    names, right = [link.name for link in env.world.scene.bodies], np.zeros(bodies.shape[:2], bool)
    for geom in (geom for geom in scene.geoms[: scene.ngeom] if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM):
        body = model.body(model.geom_bodyid[geom.objid])
        on_body = bodies[..., 0] == 1 + names.index(body.name or f"body{body.id}")
        is_textured = geom.matid >= 0 and model.mat_texid[geom.matid].max() >= 0
        matches = abs(albedo - 255 * geom.rgba[:3].clip(0, 1) ** GAMMA).max(axis=2) <= _COLOUR_TOLERANCE
        right |= on_body & (matches | is_textured)
    return float(right.sum() / max((bodies > 0).sum(), 1))
