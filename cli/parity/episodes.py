"""Whole episodes, recorded in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.envs import BatchedEnv


@dataclass(frozen=True)
class Episodes:
    """One episode in each env. Lists have an entry for the start and for each step; `actions` has one fewer."""

    states: list[dict[str, Any]]
    observations: list[Any]
    rewards: list[Tensor]
    successes: list[Tensor]
    actions: list[Tensor]

    @property
    def success_once(self) -> Tensor:
        return torch.stack(self.successes).any(dim=0)


def play(
    env: BatchedEnv, act: Callable[[Any], Tensor], *, seed: int | None = None, start: dict[str, Any] | None = None
) -> Episodes:
    """Run to the time limit, from the env's own reset or from the state `start`."""
    observation, info = env.reset(seed=seed, options={"reset_to_env_states": {"env_states": start}} if start else None)
    record = Episodes(
        [env.get_state_dict()], [observation], [env.get_reward(observation, None, info)], [info["success"]], []
    )
    for _ in range(env.max_episode_steps):
        record.actions.append(act(observation))
        observation, reward, _, _, info = env.step(record.actions[-1])
        record.states.append(env.get_state_dict())
        record.observations.append(observation)
        record.rewards.append(torch.as_tensor(reward))
        record.successes.append(info["success"])
    return record


def replay(env: BatchedEnv, episodes: Episodes, start: dict[str, Any] | None = None) -> Episodes:
    """The same actions, by default from the same start."""
    actions = iter(episodes.actions)
    return play(env, lambda _: next(actions), start=start or episodes.states[0])
