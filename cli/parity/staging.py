"""No policy solves every level of the hands' tasks, so their success rules are also compared in staged states."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from manibench.cli.parity.episodes import Episodes, play_expert
from manibench.envs import BatchedEnv
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.dexterity.rotate_cube import TriFingerRotateCubeLevel0
from manibench.envs.tasks.dexterity.rotate_valve import VALVE, RotateValveLevel0
from manibench.envs.utils.tensors import tree_map


def states_to_compare(ours: TaskEnv, theirs: BatchedEnv, played: list[Episodes]) -> list[Episodes]:
    """The episodes that were played in ManiSkill, and any that are staged there."""
    if isinstance(ours.task, RotateValveLevel0):
        return [*played, *_turned_valves(theirs, ours.task.success_threshold)]
    if isinstance(ours.task, TriFingerRotateCubeLevel0):
        start = tree_map(torch.clone, played[0].states[0])
        start["actors"]["cube_goal"] = start["actors"]["cube"].clone()
        return [_observed_again(theirs, each) for each in (*played, play_expert(theirs, ours, start=start))]
    return played


def _turned_valves(env: BatchedEnv, threshold: float) -> Iterator[Episodes]:
    """Single states, just short of success and just past it."""
    for seed in range(12):
        env.reset(seed=seed)
        state, turn = env.get_state_dict(), threshold + (0.01 if seed % 2 else -0.01)
        angle = state["task"]["rest_qpos"] + turn * state["task"]["rotate_direction"]
        state["articulations"][VALVE][:, 13:14] = angle.clamp(0.001 - 2 * math.pi, 2 * math.pi - 0.001)
        env.set_state_dict(state)
        observation, info = env.get_obs(), env.evaluate()
        yield Episodes([env.get_state_dict()], [observation], [env.get_reward(observation, None, info)], [info], [])


def _observed_again(env: BatchedEnv, episodes: Episodes) -> Episodes:
    """After a step, PhysX's fingertip velocities are up to 2 mm/s off those that it gives for the same state."""
    observations = []
    for state in episodes.states:
        env.set_state_dict(state)
        observations.append(env.get_obs())
    return replace(episodes, observations=observations)
