"""PPO baselines: one core, two presets."""

from manibench.baselines.agent import Agent, AgentSpec, Prediction
from manibench.baselines.config import Config
from manibench.baselines.flags import parse_args, plain_errors
from manibench.baselines.networks import default_agent
from manibench.baselines.policy import Policy, load_policy
from manibench.baselines.presets import configure
from manibench.baselines.trainer import Result, train
from manibench.baselines.update import Minibatch

__all__ = [
    "Agent",
    "AgentSpec",
    "Config",
    "Minibatch",
    "Policy",
    "Prediction",
    "Result",
    "configure",
    "default_agent",
    "load_policy",
    "parse_args",
    "plain_errors",
    "train",
]
