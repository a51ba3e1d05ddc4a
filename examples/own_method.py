"""A method of your own, in one script: a network, a loss, wrappers, flags and a metric.

    python examples/own_method.py --env_id PushCube-v1 --frames 3 --method stacked
    manibench evaluate runs/NAME/final_ckpt.pt --import_module examples/own_method.py

docs/methods.md explains each part.
"""

from dataclasses import dataclass

import gymnasium
import torch
from torch import Tensor, nn

from manibench.baselines import (
    Agent,
    AgentSpec,
    Method,
    Minibatch,
    Prediction,
    Rollout,
    parse_args,
    plain_errors,
    train,
)
from manibench.wrappers import ActionRepeatWrapper, FrameStack


class LayerNormAgent(Agent):
    def __init__(self, spec: AgentSpec, width: int) -> None:
        super().__init__(spec)
        self.actor = layers(spec.state_size, width, spec.action_size)
        self.critic = layers(spec.state_size, width, 1)

    def hidden_layers(self) -> list[nn.Linear]:
        """Muon trains these, and Adam the rest."""
        return [self.actor[0], self.actor[3], self.critic[0], self.critic[3]]

    def action_mean(self, inputs: dict[str, Tensor]) -> Tensor:
        return 0.1 * self.actor(inputs["state"])  # An untrained policy should hardly move.

    def value(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.critic(inputs["state"])[:, 0]


def layers(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LayerNorm(width),
        nn.ELU(),
        nn.Linear(width, width),
        nn.ELU(),
        nn.Linear(width, outputs),
    )


@dataclass(frozen=True)
class Stacked(Method):
    frames: int = 2
    """How many observations the policy sees at once."""
    repeat: int = 1
    """How many steps each action lasts."""
    width: int = 128
    """Units in a hidden layer."""
    bound_coef: float = 0.1
    """Weight of a loss on mean actions beyond the bounds."""

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        return FrameStack(ActionRepeatWrapper(env, self.repeat), self.frames)

    def make_agent(self, spec: AgentSpec) -> Agent:
        return LayerNormAgent(spec, self.width)

    def extra_loss(self, agent: Agent, batch: Minibatch, prediction: Prediction) -> Tensor:
        return self.bound_coef * torch.relu(prediction.mean.abs() - 1).square().mean()

    def metrics(self, agent: Agent, rollout: Rollout) -> dict[str, Tensor]:
        return {"clipped_actions": (rollout.actions.abs() > 1).float().mean()}


if __name__ == "__main__":
    with plain_errors():
        train(parse_args("state", method=Stacked), method=Stacked)
