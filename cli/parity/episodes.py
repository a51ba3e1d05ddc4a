"""Whole episodes, recorded in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.envs import BatchedEnv, Expert
from manibench.envs.native.env import TaskEnv


@dataclass(frozen=True)
class Episodes:
    """One episode in each env. Lists have an entry for the start and for each step; `actions` has one fewer."""

    states: list[dict[str, Any]]
    observations: list[Any]
    rewards: list[Tensor]
    infos: list[dict[str, Tensor]]
    actions: list[Tensor]

    @property
    def success_once(self) -> Tensor:
        return torch.stack([info["success"] for info in self.infos]).any(dim=0)


def play(
    env: BatchedEnv,
    act: Callable[[Any], Tensor],
    *,
    seed: int | None = None,
    start: dict[str, Any] | None = None,
    steps: int | None = None,
    until_solved: bool = False,
) -> Episodes:
    """Run for `steps` or to the time limit, from the env's own reset or from the state `start`."""
    observation, _ = env.reset(seed=seed, options={"reset_to_env_states": {"env_states": start}} if start else None)
    info = env.evaluate()
    rewards = [env.get_reward(observation, None, info)]
    record = Episodes([env.get_state_dict()], [observation], rewards, [info], [])
    solved = torch.zeros_like(info["success"])
    for _ in range(steps or env.max_episode_steps):
        record.actions.append(act(observation))
        observation, reward, _, _, info = env.step(record.actions[-1])
        record.states.append(env.get_state_dict())
        record.observations.append(observation)
        record.rewards.append(torch.as_tensor(reward))
        record.infos.append({key: info[key] for key in record.infos[0]})
        if until_solved and solved.logical_or_(info["success"]).all():
            break
    return record


def replay(env: BatchedEnv, actions: Sequence[Tensor], start: dict[str, Any]) -> Episodes:
    remaining = iter(actions)
    return play(env, lambda _: next(remaining), start=start, steps=len(actions))


def play_expert(env: BatchedEnv, mirror: TaskEnv, **start: Any) -> Episodes:
    """The task's expert, on any backend: it reads the state from `mirror`, our own copy of `env`."""
    expert = Expert(mirror)

    def act(observation: Any) -> Tensor:
        if env is not mirror:
            mirror.set_state_dict(env.get_state_dict())
            mirror.elapsed_steps.copy_(env.elapsed_steps)
        return expert()

    return play(env, act, steps=mirror.task.expert_steps, until_solved=True, **start)
