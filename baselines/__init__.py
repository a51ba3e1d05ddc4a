"""Train with PPO, change it with a `Method`, and score any policy with `evaluate`."""

from manibench.baselines.algorithms.bc import agent as _  # noqa: F401  # So that its checkpoints load.
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.minibatches import Minibatch
from manibench.baselines.algorithms.ppo.presets import configure, parse_args
from manibench.baselines.algorithms.ppo.rollout import Rollout
from manibench.baselines.algorithms.ppo.trainer import train
from manibench.baselines.evaluation.protocol import evaluate
from manibench.baselines.evaluation.scores import Evaluation, Outcome
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec, Prediction
from manibench.baselines.networks.tuned import GruAgent
from manibench.baselines.policies.loading import load_policy
from manibench.baselines.policies.method import Method
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.pretrained import pretrained_policies
from manibench.baselines.runs.flags import plain_errors
from manibench.baselines.runs.run import Result

__all__ = [
    "Agent",
    "AgentSpec",
    "Config",
    "Evaluation",
    "GruAgent",
    "Method",
    "Minibatch",
    "Outcome",
    "Policy",
    "Prediction",
    "Result",
    "Rollout",
    "configure",
    "default_agent",
    "evaluate",
    "load_policy",
    "parse_args",
    "plain_errors",
    "pretrained_policies",
    "train",
]
