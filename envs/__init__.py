"""Batched manipulation tasks with ManiSkill's interface. Importing this registers `manibench/*` with Gymnasium."""

from manibench.envs.core.base import BatchedEnv
from manibench.envs.factory import make
from manibench.envs.maniskill.registry import register_known_ids
from manibench.envs.native.expert import Expert
from manibench.envs.user_tasks import import_tasks
from manibench.envs.utils.errors import SimulationError, UsageError

__all__ = ["BatchedEnv", "Expert", "SimulationError", "UsageError", "import_tasks", "make"]

register_known_ids()
