"""ManiSkill as the judge, with states that are as complete as ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from manibench.envs.core.backend import Backend
from manibench.envs.maniskill.env import ManiSkillEnv
from manibench.envs.maniskill.hosts import SerialHost, backend_arguments
from manibench.envs.native.env import TaskEnv

_HIDDEN = ("task", "contacts")


class Reference(ManiSkillEnv):
    """ManiSkill's twin of one of our envs. Its states also report the task's variables and the contact forces.

    Those cannot be set, so a state fits only the env that it came from, until that env is reconfigured.
    """

    def __init__(self, ours: TaskEnv, **arguments: Any) -> None:
        self._hidden = dict(ours.task.variables), ours.world.scene.contact_sensors
        cpu, env_id = torch.device("cpu"), arguments.pop("env_id")
        if isinstance(arguments.get("robot_uids"), list):
            arguments["robot_uids"] = tuple(arguments["robot_uids"])
        host = SerialHost(env_id, backend_arguments(cpu) | arguments, ours.num_envs)
        super().__init__(host, Backend("physx_cpu", cpu), ours.num_envs, ours.render_mode, None)

    def get_state_dict(self) -> dict[str, Any]:
        return super().get_state_dict() | self._call("get_hidden_state", None, *self._hidden)

    def _all_rows(self, state: Mapping[str, Any], index: Tensor) -> dict[str, Any]:
        return {key: rows for key, rows in super()._all_rows(state, index).items() if key not in _HIDDEN}
