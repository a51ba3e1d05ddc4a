"""Train with PPO, change it with a `Method`, run your own algorithm in `started`, and score with `evaluate`."""

from collections.abc import Sequence
from typing import Any

from manibench.baselines.evaluation.lerobot_policy import LeRobotPolicy
from manibench.baselines.evaluation.protocol import evaluate
from manibench.baselines.evaluation.robustness import Robustness, evaluate_robustness
from manibench.baselines.evaluation.scores import Evaluation, Outcome
from manibench.baselines.learning.imitation import Cloner, clone_actor, imitation_loss
from manibench.baselines.learning.minibatches import Minibatch, Minibatches
from manibench.baselines.learning.replay import ReplayBuffer, Transitions
from manibench.baselines.learning.rollout import Collector, Rollout, check_rollout_fits
from manibench.baselines.learning.step import GradientStep
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec, Prediction
from manibench.baselines.networks.distributions import Gaussian
from manibench.baselines.networks.squashed import SquashedAgent
from manibench.baselines.networks.tuned import GruAgent
from manibench.baselines.policies.loading import load_policy
from manibench.baselines.policies.method import ActionChunks, Method, SoftActor
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.pretrained import pretrained_policies
from manibench.baselines.presets import ppo_preset
from manibench.baselines.runs.config import EpisodeSettings, RunConfig
from manibench.baselines.runs.demonstrations import Demonstrations
from manibench.baselines.runs.flags import plain_errors
from manibench.baselines.runs.resolving import make_config, parse_config
from manibench.baselines.runs.run import Result, Run, started
from manibench.baselines.runs.training_env import TrainingEnv
from manibench.baselines.settings import Between, Count, Positive, Share, Weight

# isort: split
from manibench.baselines.ppo import Config, gae, ppo_loss, train  # Last, as it imports the names above from here.

__all__ = [
    "ActionChunks",
    "Agent",
    "AgentSpec",
    "Between",
    "Cloner",
    "Collector",
    "Config",
    "Count",
    "Demonstrations",
    "EpisodeSettings",
    "Evaluation",
    "Gaussian",
    "GradientStep",
    "GruAgent",
    "LeRobotPolicy",
    "Method",
    "Minibatch",
    "Minibatches",
    "Outcome",
    "Policy",
    "Positive",
    "Prediction",
    "ReplayBuffer",
    "Result",
    "Robustness",
    "Rollout",
    "Run",
    "RunConfig",
    "Share",
    "SoftActor",
    "SquashedAgent",
    "TrainingEnv",
    "Transitions",
    "Weight",
    "check_rollout_fits",
    "clone_actor",
    "configure",
    "default_agent",
    "evaluate",
    "evaluate_robustness",
    "gae",
    "imitation_loss",
    "load_policy",
    "make_config",
    "parse_args",
    "parse_config",
    "plain_errors",
    "ppo_loss",
    "ppo_preset",
    "pretrained_policies",
    "started",
    "train",
]


def configure(**flags: Any) -> Config:
    """`make_config` for PPO.

    Example:
        train(configure(env_id="PickCube-v1", obs_mode="rgb", num_envs=64))
    """
    return make_config(Config, **flags)


def parse_args(
    obs_mode: str, argv: Sequence[str] | None = None, prog: str | None = None, *, method: type[Method] | None = None
) -> Config:
    """`parse_config` for PPO, with `obs_mode` "state" or "rgb"."""
    return parse_config(Config, argv, prog, obs_mode=obs_mode, method=method)
