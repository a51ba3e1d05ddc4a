"""Robot descriptions and their controllers."""

from collections.abc import Callable

from manibench.envs.robots.panda import panda
from manibench.envs.robots.robot import Robot

ROBOTS: dict[str, Callable[[], Robot]] = {"panda": panda}
