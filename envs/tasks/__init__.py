"""The tasks, one in each file. ManiSkill defines their scenes, resets, rewards and success rules."""

from manibench.envs.tasks import push_cube as push_cube
from manibench.envs.tasks.task import TASKS as TASKS
