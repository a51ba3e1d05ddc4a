"""PPO baselines: one core, two presets."""

from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.presets import configure
from manibench.baselines.algorithms.ppo.trainer import Result, train
from manibench.baselines.algorithms.ppo.update import Minibatch
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec, Prediction
from manibench.baselines.policies.policy import Policy, load_policy
from manibench.baselines.runs.flags import parse_args, plain_errors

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
