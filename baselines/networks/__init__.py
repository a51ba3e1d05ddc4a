"""The presets' networks."""

from manibench.baselines.networks.agent import Agent, AgentSpec
from manibench.baselines.networks.maniskill import ManiSkillRgbAgent, ManiSkillStateAgent
from manibench.baselines.networks.tuned import (
    EncoderAgent,
    EstimatingRgbAgent,
    KeypointAgent,
    TunedRgbAgent,
    TunedStateAgent,
)


def default_agent(spec: AgentSpec) -> Agent:
    """The network of `spec.preset`."""
    if spec.preset == "maniskill":
        return ManiSkillStateAgent(spec) if spec.image_shape is None else ManiSkillRgbAgent(spec)
    if spec.image_shape is None:
        return TunedStateAgent(spec)
    if spec.privileged_size > spec.state_size:
        return EstimatingRgbAgent(spec)
    if spec.encoder in ("cnn", "nature"):
        return EncoderAgent(spec)
    return KeypointAgent(spec) if spec.encoder == "keypoints" else TunedRgbAgent(spec)
