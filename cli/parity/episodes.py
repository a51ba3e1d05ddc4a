"""Whole episodes, recorded in memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.evaluation.episodes import Act, Player
from manibench.cli.actors import solver
from manibench.envs import BatchedEnv
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.dexterity.rotate_valve import VALVE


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


def object_places(state: dict[str, Any]) -> Tensor:
    """[..., objects, 3]: where each actor is, but for a shaking camera, and then a point on a valve's rim."""
    places = [rows[..., :3] for name, rows in state["actors"].items() if name != "camera_mount"]
    if (valve := state["articulations"].get(VALVE)) is not None:
        angle = valve[..., 13]
        places.append(0.06 * torch.stack([angle.cos(), angle.sin(), torch.zeros_like(angle)], dim=-1))
    return torch.stack(places, dim=-2)


def play(
    env: BatchedEnv,
    act: Act,
    *,
    seed: int | None = None,
    start: dict[str, Any] | None = None,
    steps: int | None = None,
    until_solved: bool = False,
) -> Episodes:
    """Run for `steps` or to the time limit, from the env's own reset or from the state `start`."""
    player = Player(env, act)
    player.reset(seed=seed, options={"reset_to_env_states": {"env_states": start}} if start else None)
    info = env.evaluate()
    rewards = [env.get_reward(player.observation, None, info)]
    record = Episodes([env.get_state_dict()], [player.observation], rewards, [info], [])
    solved = torch.zeros_like(info["success"])
    for step in itertools.islice(player.steps(), steps or env.max_episode_steps):
        record.actions.append(step.action)
        record.states.append(env.get_state_dict())
        record.observations.append(step.observation)
        record.rewards.append(step.reward)
        record.infos.append({key: step.info[key] for key in info})
        if until_solved and solved.logical_or_(step.info["success"]).all():
            break
    return record


def replay(env: BatchedEnv, actions: Sequence[Tensor], start: dict[str, Any]) -> Episodes:
    remaining = iter(actions)
    return play(env, lambda _: next(remaining), start=start, steps=len(actions))


def play_expert(env: BatchedEnv, mirror: TaskEnv, **start: Any) -> Episodes:
    """The task's `solver`, on any backend: it reads the state from `mirror`, our own copy of `env`."""
    expert = solver(mirror)

    def act(observation: Any) -> Tensor:
        if env is not mirror:
            mirror.set_state_dict(env.get_state_dict())
            mirror.elapsed_steps.copy_(env.elapsed_steps)
        return expert(None)

    return play(env, act, steps=mirror.task.expert_steps, until_solved=True, **start)
