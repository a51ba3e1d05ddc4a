"""A trained policy, ready to act."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, MakeAgent, policy_inputs
from manibench.baselines.policies.checkpoints import load_weights, read_checkpoint
from manibench.envs.backends import parse_device
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.tensors import tree_map


class Policy(nn.Module):
    """`policy(observation)` is the mean action [num_envs, action size], in bounds, on the policy's device."""

    action_bounds: Tensor

    def __init__(self, agent: Agent, action_bounds: Tensor, env_kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.agent = agent
        self.env_kwargs = env_kwargs
        """`make(**policy.env_kwargs)` builds the task that the policy was trained on."""
        self.register_buffer("action_bounds", action_bounds.to(agent.actor_logstd.device))

    @property
    def sees_depth(self) -> bool:
        return "depth" in self.env_kwargs.get("obs_mode", "")

    @torch.no_grad()
    def forward(self, observation: Any) -> Tensor:
        spec, device = self.agent.spec, self.action_bounds.device
        inputs = policy_inputs(tree_map(torch.as_tensor, observation), self.sees_depth)
        wanted: dict[str, tuple[int, ...]] = {"state": (spec.state_size,)} if spec.include_state else {}
        if spec.image_shape is not None:
            wanted["rgb"] = spec.image_shape
        if any(key not in inputs or inputs[key].shape[1:] != shape for key, shape in wanted.items()):
            expected = {key: ["num_envs", *shape] for key, shape in wanted.items()}
            got = {key: list(value.shape) for key, value in inputs.items()}
            raise UsageError(f"This policy takes {expected}, got {got}. Build the env with make(**policy.env_kwargs).")
        moved = {key: inputs[key].to(device, torch.float32 if key == "state" else None) for key in wanted}
        return self.agent.action_mean(self.agent.prepare(moved)).clamp(*self.action_bounds)


def load_policy(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", *, make_agent: MakeAgent = default_agent
) -> Policy:
    """Load a checkpoint from any device. One that was trained with `make_agent` needs the same function here."""
    device = parse_device(device)
    checkpoint = read_checkpoint(path)
    if not checkpoint.describes_env:
        raise UsageError(
            f"{path} is a bare ManiSkill state dict, which does not name its task. Use it with a PPO script's "
            "--checkpoint and --env_id, or with `train(configure(evaluate=True, ...)).policy`."
        )
    with torch.random.fork_rng(devices=[]):  # Layers draw their first weights from the global generator.
        agent = make_agent(checkpoint.spec)
    load_weights(agent, checkpoint, path)
    return Policy(agent.to(device), checkpoint.action_bounds, checkpoint.env_kwargs).eval()
