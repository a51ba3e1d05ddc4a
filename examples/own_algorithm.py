"""An algorithm of your own on manibench's run API: DDPG (Lillicrap and others, 2016), with a replay buffer.

    python examples/own_algorithm.py --env_id PushCube-v1

It shows the API, and is no tuned baseline. docs/methods.md explains each call.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from manibench.baselines import (
    Agent,
    AgentSpec,
    Count,
    EpisodeSettings,
    Positive,
    Result,
    RunConfig,
    Share,
    parse_config,
    plain_errors,
    started,
)


@dataclass(frozen=True, kw_only=True)
class Config(EpisodeSettings, RunConfig):
    """DDPG."""

    num_envs: Count = 32
    total_timesteps: Count = 200_000
    eval_freq: Count = 100
    num_steps: Count = 10
    """Steps of each env in an iteration. Each is followed by `updates` updates."""
    updates: Count = 2
    buffer_size: Count = 100_000
    gamma: Share = 0.8
    noise: Positive = 0.3
    """The standard deviation of the exploration."""

    algorithm = "ddpg"

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


def layers(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.LayerNorm(128), nn.ELU(), nn.Linear(128, 128), nn.ELU(), nn.Linear(128, outputs)
    )


class Actor(Agent):
    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.layers = layers(spec.state_size, spec.action_size)

    def action_mean(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.layers(inputs["state"]).tanh()


class ReplayBuffer(nn.Module):
    """As a module, it has the `state_dict` and `load_state_dict` that a run needs of whatever it keeps."""

    def __init__(self, capacity: int, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths
        self.rows = nn.Buffer(torch.zeros(capacity, sum(widths)))
        self.added = nn.Buffer(torch.tensor(0))

    def add(self, *columns: Tensor) -> None:
        rows = torch.cat([column.to(self.rows) for column in columns], dim=1)
        self.rows[(self.added + torch.arange(len(rows), device=rows.device)) % len(self.rows)] = rows
        self.added += len(rows)

    def sample(self, count: int) -> tuple[Tensor, ...]:
        return self.rows[torch.randint(min(int(self.added), len(self.rows)), (count,))].split(self.widths, dim=1)


def train(config: Config) -> Result:
    with started(config, make_agent=Actor) as run:
        if config.evaluate:
            return run.evaluate()
        env, actor, spec = run.make_env(config), run.agent, run.agent.spec
        critic = layers(spec.state_size + spec.action_size, 1).to(run.device)
        target = copy.deepcopy(critic).requires_grad_(False)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
        buffer = ReplayBuffer(config.buffer_size, [spec.state_size, spec.action_size, 1, spec.state_size])
        run.keep(critic=critic, target=target, optimizer=optimizer)
        run.keep_large(buffer=buffer.to(run.device))

        def act(state: Tensor) -> Tensor:
            return actor.action_mean({"state": state.to(run.device)})

        def update() -> dict[str, Tensor]:
            state, action, reward, next_state = buffer.sample(256)
            with torch.no_grad():
                goal = reward + config.gamma * target(torch.cat([next_state, act(next_state)], dim=1))
            critic_loss = nn.functional.mse_loss(critic(torch.cat([state, action], dim=1)), goal)
            actor_loss = -target(torch.cat([state, act(state)], dim=1)).mean()
            optimizer.zero_grad()
            (critic_loss + actor_loss).backward()
            optimizer.step()
            for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.05)
            return {"critic": critic_loss, "actor": actor_loss}

        for _ in run.iterations():
            for _ in range(config.num_steps):
                state = env.observation["state"]
                mean = act(state).detach()
                action = (mean + config.noise * torch.randn_like(mean)).clamp(-1, 1)
                observation, reward, _, _, info = env.step(action)
                reached = info.get("final_observation", observation)["state"]
                sound = ~info.get("final_info", info)["diverged"]
                buffer.add(state[sound], action[sound], reward[sound, None], reached[sound])
                for _ in range(config.updates):
                    losses = update()
            run.log(losses, group="losses")
    return run.result


if __name__ == "__main__":
    with plain_errors():
        train(parse_config(Config, obs_mode="state"))
