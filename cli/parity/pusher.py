"""A scripted push, which needs to know nothing about the task."""

import mujoco.batch
import numpy as np
import torch
from torch import Tensor

from manibench.envs import BatchedEnv
from manibench.envs.physics.model import build_spec, link_body_name
from manibench.envs.scene import Scene
from manibench.envs.tasks.task import Task

_RUN_UP, _PUSH_LENGTH = 0.06, 0.15
_SLOWEST, _FASTEST = 0.1, 0.4
"""Metres a second. The envs' speeds are spread evenly between them."""


class Pusher:
    """Acts under `pd_joint_delta_pos`: it closes the gripper, goes behind the first loose object and pushes along x."""

    def __init__(self, task: Task, env: BatchedEnv) -> None:
        robot, self._env = task.robot(), env
        model = build_spec(Scene((robot.articulation,), ()), 1 / env.sim_freq).compile()
        self._arm, self._tcp = (
            mujoco.batch.Batch(model, env.num_envs, 1),
            model.body(link_body_name(robot.articulation, robot.tcp_link)).id,
        )
        self._object = next(actor.name for actor in task.actors() if actor.kind == "dynamic")
        self._pushing = np.zeros(env.num_envs, bool)
        self._start: np.ndarray | None = None

    def __call__(self, observation: dict) -> Tensor:
        if self._start is None:
            self._start = self._env.get_state_dict()["actors"][self._object][:, :3].numpy()
        tool = observation["extra"]["tcp_pose"][:, :3].numpy()
        approach = self._start - tool - (_RUN_UP, 0, 0)
        self._pushing |= np.linalg.norm(approach, axis=1) < 0.008
        approach[:, 2] += np.minimum(0.08, 1.5 * np.linalg.norm(approach[:, :2], axis=1))  # Arrive from above.
        push = self._start - tool + (_PUSH_LENGTH, 0, 0)
        push[:, 0] = np.minimum(push[:, 0], np.linspace(_SLOWEST, _FASTEST, len(tool)) / self._env.control_freq)
        motion = np.where(self._pushing[:, None], push, approach)

        self._arm.qpos = observation["agent"]["qpos"].numpy()
        size = (self._env.single_action_space.shape or (0,))[0] - 1
        jacobian = np.concatenate(self._arm.jac(self._tcp, tool), axis=1)[:, :, :size]
        turns = (np.linalg.pinv(jacobian) @ np.pad(motion, ((0, 0), (0, 3)))[..., None])[..., 0]
        action = turns / 0.04  # A full action turns a joint by about this much in one step.
        action /= np.maximum(1, abs(action).max(axis=1, keepdims=True))
        return torch.from_numpy(np.pad(action, ((0, 0), (0, 1)), constant_values=-1)).float()
