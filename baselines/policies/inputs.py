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
from manibench.envs import BatchedEnv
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

    def __init__(self, env: gymnasium.Env, *, with_depth: bool = False, privileged: bool = False) -> None:
        super().__init__(env)
        self._with_depth = with_depth
        self._privileged = privileged
        self.changes_observations = not all(isinstance(w, TaskMeter | ActionRepeatWrapper) for w in wrappers_of(env))
        """Whether the wrappers inside it may have changed what the task observes."""
        # Only a reset is sure to pass through any kind of wrapper.
        self.base_env.update_obs_space(self.reset()[0] if self.changes_observations else self.get_obs())

    def observation(self, observation: Any) -> Inputs:
        inputs = policy_inputs(observation, self._with_depth)
        if self._privileged:
            truth = self.base_env.get_state_obs()  # It begins with the columns of an unwrapped env's `state`.
            inputs["privileged"] = torch.cat([inputs["state"], truth], dim=1) if self.changes_observations else truth
        return inputs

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
            gripper_velocities=() if self.changes_observations else _ignored_columns(self.base_env),
            # With less, a cube that is lifted for the first time looks like nothing that the critic has seen.
            variance_floor=1e-3,
            encoder="keypoints",
            faintest_contrast=260,  # Nearly all of the table's grain stays below this.
            depth_channels=image_shape[2] // 4 if image_shape and self._with_depth else 0,
        )

    def with_relative_poses(self, spec: AgentSpec) -> AgentSpec:
        """For a state policy. Poses and points are known by ManiSkill's way of naming them; there may be none."""
        if self.changes_observations or not isinstance(self.base_env, TaskEnv):
            return spec
        poses, points = [], []
        for _, name, span in _state_layout(self.base_env):
            is_point = len(span) == 3 and name.endswith("_pos") and "_to_" not in name
            if is_point or name in self.base_env.task.ball_poses:
                points.append(span.start)
            elif len(span) == 7 and name.endswith(("_pose", "_tcp")):
                poses.append(span.start)
        return replace(spec, pose_columns=tuple(poses), point_columns=tuple(points)) if poses else spec


def action_bounds(env: Any) -> Tensor:
    """[2, action size]: the lowest and the highest action. Several robots' actions stand side by side."""
    space: Any = gymnasium.spaces.flatten_space(env.single_action_space)
    return torch.from_numpy(np.stack([space.low, space.high])).float()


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
