"""Runs every comparison on one task."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from manibench.baselines import Policy
from manibench.cli.parity import definition, dynamics, planner
from manibench.cli.parity.check import Check
from manibench.cli.parity.episodes import Episodes, play, play_expert
from manibench.cli.parity.reference import Reference
from manibench.cli.parity.staging import states_to_compare
from manibench.cli.parity.video import write_side_by_side
from manibench.envs import make
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.native.env import TaskEnv
from manibench.envs.robots.control_modes import ToolControl
from manibench.envs.tasks import TASKS
from manibench.envs.utils.tensors import tree_map


@dataclass(frozen=True)
class Effort:
    envs: int
    """Each has a geometry of its own, and plays one episode in each round."""
    expert_rounds: int
    random_rounds: int
    resets: int
    """A tenth as many where each one rebuilds the scene."""
    frames: int
    planner_episodes: int


FULL, QUICK = Effort(5, 4, 4, 2000, 16, 30), Effort(2, 1, 3, 200, 4, 3)
_POLICY_EPISODES = 100
_IN_A_SINGLE_SCENE: dict[str, dict[str, Any]] = {"RotateValveLevel1-v1": {"head_counts": (3, 3)}}
"""ManiSkill picks this valve by the env's number, and on `physx_cpu` every env is the first."""
_STATE_MODES = {"SO100GraspCube-v1": "state"}
"""In ManiSkill, this task's `state_dict` leaves out the ground truth."""


class Suite:
    def __init__(self, env_id: str, effort: Effort, policy: Policy | None = None) -> None:
        self._env_id, self._effort, self._policy = env_id, effort, policy
        self._task, self._state_mode = TASKS[env_id](), _STATE_MODES.get(env_id, "state_dict")

    def run(self, video: Path | None = None) -> list[Check]:
        effort, varies = self._effort, self._task.reconfigures()
        with self._pair(effort.envs) as (ours, theirs):
            there = [play_expert(theirs, ours, seed=seed) for seed in range(effort.expert_rounds)]
            results = [
                *definition.same_state(states_to_compare(ours, theirs, there), ours),
                *dynamics.free_space(ours, theirs, effort.random_rounds),
                *self._in_contact(ours, there),
            ]
            same_draws = _IN_A_SINGLE_SCENE.get(self._env_id, {})
            with make(self._env_id, num_envs=1000, sim_backend="mujoco_cpu", **same_draws) as many:
                results += definition.reset_distribution(many, theirs, effort.resets // (10 if varies else 1), varies)
        return results + self._cameras(there, video) + (self._transfer(self._policy) if self._policy else [])

    def planner(self) -> list[Check]:
        planned = self._env_id in planner.PLANNED_TASKS
        return list(planner.planner_checks(self._env_id, self._effort.planner_episodes)) if planned else []

    def control_modes(self) -> list[Check]:
        results: list[Check] = []
        for mode, parts in self._task.robots()[0].control_modes.items():
            if any(isinstance(part, ToolControl) and part.nearest for part in parts):
                continue  # ManiSkill has no such mode.
            with self._pair(1, control_mode=mode, obs_mode="state_dict") as pair:
                results += dynamics.control_mode(*pair)
        return results

    def _in_contact(self, ours: TaskEnv, there: list[Episodes]) -> Iterator[Check]:
        if not self._task.has_expert():
            yield from dynamics.short_drift(ours, there)
            return
        here = [play_expert(ours, ours, start=episodes.states[0]) for episodes in there]
        if ours.world.scene.contact_sensors:
            yield from dynamics.contact_forces(ours, there)
        yield from dynamics.expert_drift(ours, there)
        yield from dynamics.transfer("expert", here, there, most_lost=15)

    def _cameras(self, recorded: list[Episodes], video: Path | None) -> list[Check]:
        """In the first env, which has the same geometry in every pair."""
        states = [tree_map(lambda rows: rows[:1], state) for episodes in recorded for state in episodes.states]
        with self._pair(1, obs_mode="rgb+depth+segmentation", render_mode="rgb_array") as (ours, theirs):
            results = list(definition.same_camera(ours, theirs, states[:: max(1, len(states) // self._effort.frames)]))
            if video is not None:
                write_side_by_side(video, ours, theirs, states[0], [action[:1] for action in recorded[0].actions])
        return results

    def _transfer(self, policy: Policy) -> list[Check]:
        arguments: dict[str, Any] = for_maniskill(policy.env_kwargs)
        from_images = arguments["obs_mode"] != "state"
        if not from_images:
            arguments["obs_mode"] = self._state_mode
        steps = arguments.pop("max_episode_steps", None)
        with self._pair(5, **arguments) as (ours, theirs):
            there = [play(theirs, policy, seed=seed, steps=steps) for seed in range(_POLICY_EPISODES // 5)]
            here = [play(ours, policy, start=episodes.states[0], steps=steps) for episodes in there]
            return [
                *dynamics.policy_drift(ours, theirs, there[:8]),
                *dynamics.transfer(
                    "transfer", here, there, most_lost=10 if from_images and self._task.graspable else 5
                ),
            ]

    @contextlib.contextmanager
    def _pair(self, num_envs: int, render_mode: str | None = None, **given: Any) -> Iterator[tuple[TaskEnv, Reference]]:
        arguments: dict[str, Any] = {
            "env_id": self._env_id,
            "obs_mode": self._state_mode,
            "reconfiguration_freq": 0,
        } | given
        with make(
            **arguments, num_envs=num_envs, num_threads=1, render_mode=render_mode, sim_backend="mujoco_cpu"
        ) as env:
            ours = cast(TaskEnv, env)
            with Reference(ours, **arguments) as theirs:
                if ours.task.reconfigures():
                    theirs.reset(seed=0, options={"reconfigure": True})
                yield ours, theirs
