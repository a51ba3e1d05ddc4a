"""The tasks, one in each file. ManiSkill (Tao et al., 2025) defines their scenes, resets, rewards and success rules."""

from manibench.envs.tasks import push_cube as push_cube
from manibench.envs.tasks.task import TASKS as TASKS
