"""The tasks, in a folder for each family, and what a task of your own is written with. See docs/custom_tasks.md.

ManiSkill defines the scenes, resets, rewards and success rules of the tasks here.
"""

import importlib
import pkgutil

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.robots import ROBOTS
from manibench.envs.robots.control_modes import ActuatorControl, JointControl, arm_control_modes
from manibench.envs.robots.robot import Gripper, Robot, with_detail, with_drives, with_grip
from manibench.envs.scene.camera import Camera, GreenScreen, look_at
from manibench.envs.scene.description import (
    Actor,
    Articulation,
    Box,
    Capsule,
    Cylinder,
    Drive,
    Joint,
    Link,
    Mesh,
    Pin,
    Pose,
    Sphere,
)
from manibench.envs.scene.mjcf import load_mjcf
from manibench.envs.scene.urdf import load_urdf
from manibench.envs.tasks.fields import check_like
from manibench.envs.tasks.registry import TASKS, register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success, replace_where
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, OPEN, Move, Progress
from manibench.envs.tasks.tabletop.base import TabletopTask, base_camera, floor, render_camera, table_and_floor
from manibench.envs.tasks.task import Appearance, Task, Terms
from manibench.envs.utils import poses
from manibench.envs.utils.assets import maniskill_asset
from manibench.envs.utils.errors import UsageError
from manibench.envs.world.robot import RobotView
from manibench.envs.world.world import World

__all__ = [
    "CLOSED", "OPEN", "ROBOTS", "TASKS", "Actor", "ActuatorControl", "Appearance", "Articulation", "Box", "Camera",
    "Capsule", "Cylinder", "Drive", "EpisodeRandom", "GreenScreen", "Gripper", "Joint", "JointControl", "Link", "Mesh",
    "Move", "Pin", "Pose", "Progress", "Robot", "RobotView", "Sphere", "TabletopTask", "Task", "Terms", "UsageError",
    "World",
    "arm_control_modes", "base_camera", "check_like", "distance", "floor", "load_mjcf", "load_urdf", "look_at",
    "maniskill_asset", "moves", "nearness", "poses", "reflexes", "register_task", "render_camera",
    "replace_on_success", "replace_where", "table_and_floor", "with_detail", "with_drives", "with_grip",
]  # fmt: skip

for _module in pkgutil.walk_packages(__path__, prefix=f"{__name__}."):
    importlib.import_module(_module.name)
