"""Turns a policy from behaviour cloning into one that reinforcement learning can go on training."""

from dataclasses import replace

import torch

from manibench.baselines.networks import default_agent
from manibench.baselines.policies.checkpoints import Checkpoint
from manibench.baselines.policies.method import ActionChunks
from manibench.baselines.policies.record import MethodRecord
from manibench.envs import UsageError

_LOGSTD = -2.3
"""A clone has learned no spread of its own. PPO from demonstrations explores this widely."""


def with_critic(checkpoint: Checkpoint) -> Checkpoint:
    """The preset's network, which takes the first action of each chunk, with a new critic. Others stay as they are."""
    if checkpoint.method.method_class != ActionChunks.__name__:
        return checkpoint
    spec = checkpoint.spec
    if not spec.gated_actor or spec.pose_columns:
        raise UsageError("This policy from `manibench bc` has layers that PPO's actor has not. Give PPO --demos.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        agent = default_agent(spec)
    weights = agent.state_dict()
    for name, tensor in checkpoint.weights.items():
        if name.startswith("head."):
            rows = spec.action_size if name.startswith("head.last.") else None
            weights[name.replace("head", "actor_mean", 1)] = tensor[:rows]
        elif name.startswith("features."):
            weights[name if spec.image_shape else name.removeprefix("features.")] = tensor
    weights["actor_logstd"].fill_(_LOGSTD)
    name = type(agent).__name__
    return replace(checkpoint, weights=weights, agent_class=name, method=MethodRecord(agent=name))
