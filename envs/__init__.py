"""Batched manipulation tasks with ManiSkill's interface. Importing this registers `manibench/*` with Gymnasium."""

from manibench.envs.base import BatchedEnv
from manibench.envs.errors import SimulationError, UsageError
from manibench.envs.experts.expert import Expert
from manibench.envs.factory import make
from manibench.envs.maniskill.registry import import_tasks, register_known_ids

__all__ = ["BatchedEnv", "Expert", "SimulationError", "UsageError", "import_tasks", "make"]

register_known_ids()
