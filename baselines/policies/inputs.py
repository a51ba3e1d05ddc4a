"""From an env's observations and spaces to a network's inputs and sizes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from manibench.baselines.networks.agent import AgentSpec, Inputs
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.tensors import flatten
from manibench.envs.world.robot import RobotView
from manibench.wrappers import ActionRepeatWrapper
from manibench.wrappers.base import BatchedObservationWrapper, wrappers_of
from manibench.wrappers.flatten import flatten_rgbd
from manibench.wrappers.task_meter import TaskMeter

_HALF_DEPTH = 400
"""Millimetres."""


def policy_inputs(observation: Any, with_depth: bool = False) -> Inputs:
    """From an env's own observation, or from one that `FlattenRGBDObservationWrapper` has flattened."""
    if not isinstance(observation, Mapping):
        return {"state": observation.flatten(1)}
    if "sensor_data" in observation:
        observation = flatten_rgbd(observation, rgb=True, depth=with_depth, state=True)
    if "rgb" not in observation:
        return {"state": flatten(observation)}
    inputs = {"state": observation["state"].flatten(1)} if "state" in observation else {}
    inputs["rgb"] = _frames_as_channels(observation["rgb"])
    if with_depth and "depth" in observation:
        inputs["rgb"] = torch.cat([inputs["rgb"], depth_as_bytes(_frames_as_channels(observation["depth"]))], dim=3)
    return inputs


def depth_as_bytes(depth: Tensor) -> Tensor:
    """Inverse depth, finest near the camera: a step is 2.5 mm at 10 cm and 12 mm at 70 cm. Nothing seen is 0."""
    return torch.where(depth > 0, 255 * _HALF_DEPTH / (depth.float() + _HALF_DEPTH), 0).to(torch.uint8)


class AgentInputs(BatchedObservationWrapper):
    """Observations become an agent's `Inputs`."""

    def __init__(
        self, env: gymnasium.Env, *, with_depth: bool = False, privileged: bool = False, spec: AgentSpec | None = None
    ) -> None:
        """`spec` is that of a network that exists already, and decides what `privileged` holds."""
        super().__init__(env)
        self._with_depth = with_depth
        self._privileged = False
        self.may_change_observations = not all(isinstance(w, TaskMeter | ActionRepeatWrapper) for w in wrappers_of(env))
        """Whether the wrappers inside it are of a kind that can."""
        # Only a reset is sure to pass through any kind of wrapper.
        inputs = self.reset()[0] if self.may_change_observations else self.get_obs()
        self._state_size = self._own_state_size = inputs["state"].shape[1] if "state" in inputs else 0
        self._copies = [0]
        """The columns of `state` at which the task's own state stands unchanged: several under `FrameStack`."""
        if self.may_change_observations:
            own = policy_inputs(self.base_env.get_obs()).get("state")
            self._own_state_size = 0 if own is None else own.shape[1]
            self._copies = _places_of(own, inputs["state"]) if own is not None and "state" in inputs else []
        self._privileged = privileged
        if privileged:
            truth = self.base_env.get_state_obs()  # It begins with the columns of an unwrapped env's `state`.
            self._repeats_state = not self._has_own_state if spec is None else spec.privileged_size > truth.shape[1]
            inputs = self._with_privileged(inputs)
        self.base_env.update_obs_space(inputs)

    @property
    def hides_ignored_columns(self) -> bool:
        """Whether the wrappers keep a tuned network from finding the columns that it should ignore."""
        return not self._copies and any(column < self._own_state_size for column in _ignored_columns(self.base_env))

    @property
    def _has_own_state(self) -> bool:
        return self._copies == [0] and self._state_size == self._own_state_size

    def observation(self, observation: Any) -> Inputs:
        inputs = policy_inputs(observation, self._with_depth)
        return self._with_privileged(inputs) if self._privileged else inputs

    def _with_privileged(self, inputs: Inputs) -> Inputs:
        truth = self.base_env.get_state_obs()
        return inputs | {"privileged": torch.cat([inputs["state"], truth], dim=1) if self._repeats_state else truth}

    def _ignored(self) -> tuple[int, ...]:
        columns = _ignored_columns(self.base_env)
        if self._has_own_state:
            return columns
        return tuple(start + column for start in self._copies for column in columns if column < self._own_state_size)

    def agent_spec(self, preset: str, include_state: bool = True) -> AgentSpec:
        """The sizes of a new network for this env."""
        spaces: Any = self.base_env.single_observation_space
        image_shape = spaces["rgb"].shape if "rgb" in spaces.spaces else None
        return AgentSpec(
            preset=preset,
            action_size=action_bounds(self).shape[1],
            state_size=spaces["state"].shape[0] if "state" in spaces.spaces else 0,
            image_shape=image_shape,
            include_state="state" in spaces.spaces and (include_state or image_shape is None),
            privileged_size=spaces["privileged"].shape[0] if self._privileged else 0,
            gripper_velocities=self._ignored(),
            depth_channels=image_shape[2] // 4 if image_shape and self._with_depth else 0,
        )

    def with_relative_poses(self, spec: AgentSpec) -> AgentSpec:
        """For a state policy. Poses and points are known by ManiSkill's way of naming them; there may be none."""
        if not self._has_own_state or not isinstance(self.base_env, TaskEnv):
            return spec
        poses, points = [], []
        for _, name, span in _state_layout(self.base_env):
            is_point = len(span) == 3 and name.endswith("_pos") and "_to_" not in name
            if is_point or name in self.base_env.task.ball_poses:
                points.append(span.start)
            elif len(span) == 7 and name.endswith(("_pose", "_tcp")):
                poses.append(span.start)
        return replace(spec, pose_columns=tuple(poses), point_columns=tuple(points)) if poses else spec

    def with_two_way_grippers(self, spec: AgentSpec) -> AgentSpec:
        """There may be none, as behind a wrapper that changes the action space."""
        task = self.base_env
        if not isinstance(task, TaskEnv) or not torch.equal(action_bounds(self), action_bounds(task)):
            return spec
        columns, start = [], 0
        for controller in task.simulation.controllers.values():
            columns += [start + column for column in controller.gripper_columns]
            start += controller.size
        return replace(spec, two_way_actions=tuple(columns))


def action_bounds(env: Any) -> Tensor:
    """[2, action size]: the lowest and the highest action that the outermost wrapper takes.

    Several robots' actions stand side by side.
    """
    space = _outermost_action_space(env)
    parts = list(space.values()) if isinstance(space, gymnasium.spaces.Dict) else [space]
    bounds = []
    for part in parts:
        if not isinstance(part, gymnasium.spaces.Box) or len(part.shape) not in (1, 2):
            raise UsageError(f"A wrapper's action_space must be a Box of shape [num_envs, size] or [size], got {part}.")
        rows = np.stack([np.atleast_2d(part.low), np.atleast_2d(part.high)])
        if (rows != rows[:, :1]).any():
            raise UsageError("A wrapper's action_space must have the same bounds for every env.")
        bounds.append(rows[:, 0])
    return torch.from_numpy(np.concatenate(bounds, axis=1)).float()


def _outermost_action_space(env: Any) -> Any:
    """A wrapper may change `action_space`, as Gymnasium's do, or only `single_action_space`."""
    for wrapper in wrappers_of(env):
        for name in ("action_space", "single_action_space"):
            if (space := wrapper.get_wrapper_attr(name)) != wrapper.env.get_wrapper_attr(name):
                return space
    return env.action_space


def _places_of(own: Tensor, state: Tensor) -> list[int]:
    """The first columns of the copies of `own` in `state`."""
    size = own.shape[1]
    starts = range(state.shape[1] - size + 1)
    return [start for start in starts if torch.equal(state[:, start : start + size].to(own), own)]


def _frames_as_channels(images: Tensor) -> Tensor:
    """`FrameStack`'s [n, frames, H, W, C] becomes [n, H, W, frames * C]."""
    return images.movedim(1, 3).flatten(3) if images.ndim == 5 else images


def _ignored_columns(env: BatchedEnv) -> tuple[int, ...]:
    """Grippers' velocities, and what else PhysX reports wrongly. A policy that read them would not work there."""
    if not isinstance(env, TaskEnv):
        return ()
    columns: list[int] = []
    for robot, name, span in _state_layout(env):
        if name in env.task.noisy_in_physx:
            columns += span
        elif name in env.task.ball_poses:
            columns += span[3:]
        elif name == "qvel" and robot and (gripper := robot.description.gripper):
            columns += [span[number] for number in robot.joint_numbers(gripper.joints)]
    return tuple(columns)


def _state_layout(env: TaskEnv) -> Iterator[tuple[RobotView | None, str, range]]:
    """For each term of the whole state: the robot that it describes, if any, its name and its columns."""
    info, start = env.get_info(), 0
    extra = env.task.observe(env.world, info) | env.task.observe_state(env.world, info)
    for robot, part in itertools.zip_longest(env.world.robots, [*env.simulation.observe_robots(), extra]):
        for name, value in part.items():
            end = start + flatten({name: value}).shape[1]
            yield robot, name, range(start, end)
            start = end
