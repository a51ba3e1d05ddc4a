"""Wrappers with ManiSkill's names and arguments."""

from manibench.data.dataset import TrajectoryDataset
from manibench.wrappers import gym_utils
from manibench.wrappers.flatten import FlattenActionSpaceWrapper, FlattenRGBDObservationWrapper
from manibench.wrappers.record import RecordEpisode
from manibench.wrappers.render import RenderGrid
from manibench.wrappers.single import CPUGymWrapper
from manibench.wrappers.temporal import ActionRepeatWrapper, FrameStack
from manibench.wrappers.vector import ManiSkillVectorEnv

__all__ = [
    "ActionRepeatWrapper",
    "CPUGymWrapper",
    "FlattenActionSpaceWrapper",
    "FlattenRGBDObservationWrapper",
    "FrameStack",
    "ManiSkillVectorEnv",
    "RecordEpisode",
    "RenderGrid",
    "TrajectoryDataset",
    "gym_utils",
]
