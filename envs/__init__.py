"""Batched manipulation tasks with ManiSkill's interface. Importing this registers `manibench/*` with Gymnasium."""

from manibench.envs.base import BatchedEnv
from manibench.envs.errors import SimulationError, UsageError
from manibench.envs.factory import make

__all__ = ["BatchedEnv", "SimulationError", "UsageError", "make"]
