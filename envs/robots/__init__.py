"""Descriptions of robots, and of their control modes."""

from collections.abc import Callable

from manibench.envs.robots.panda import panda, panda_stick, panda_wristcam
from manibench.envs.robots.robot import Robot
from manibench.envs.robots.so100 import so100

ROBOTS: dict[str, Callable[[], Robot]] = {
    "panda": panda,
    "panda_wristcam": panda_wristcam,
    "panda_stick": panda_stick,
    "so100": so100,
}
