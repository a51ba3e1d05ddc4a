"""Wrappers with ManiSkill's names and arguments."""

from manibench.wrappers.flatten import FlattenRGBDObservationWrapper
from manibench.wrappers.record import RecordEpisode
from manibench.wrappers.render import RenderGrid
from manibench.wrappers.vector import ManiSkillVectorEnv

__all__ = ["FlattenRGBDObservationWrapper", "ManiSkillVectorEnv", "RecordEpisode", "RenderGrid"]
