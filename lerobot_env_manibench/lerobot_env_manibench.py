"""Registers `--env.type=manibench`. Every LeRobot command imports this, so it imports manibench only when it is used."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lerobot.configs import parser
from lerobot.envs import EnvConfig


@EnvConfig.register_subclass("manibench")
@dataclass
class ManibenchEnv(EnvConfig):
    """One of manibench's tasks, as the policy's training data had it."""

    # By default, the data's. Another value is an error, as it is for the task.
    fps: int | None = None
    control_mode: str | None = None
    # The folder that `manibench export` wrote. By default, the one that the policy is trained on.
    dataset: str | None = None
    # Other arguments of make(), such as '{"max_episode_steps": 80, "sim_backend": "mujoco_cpu"}'.
    kwargs: dict[str, Any] = field(default_factory=dict)
    # A module, or a .py file, that has your own task.
    import_module: str | None = None

    def sim_settings(self) -> dict[str, Any]:
        from manibench.baselines.evaluation.lerobot_data import find_data
        from manibench.baselines.evaluation.lerobot_env import sim_settings

        # LeRobot tells an env's config of neither the policy nor the dataset.
        data = find_data(
            self.dataset,
            dataset_flags={name: parser.parse_arg(f"dataset.{name}") for name in ("root", "repo_id", "subfolder")},
            policy=parser.get_path_arg("policy") or parser.parse_arg("config_path"),
            flag="--env.dataset",
        )
        named = {"env_id": self.task, "control_mode": self.control_mode}
        changes = self.kwargs | {name: value for name, value in named.items() if value is not None}
        return sim_settings(data, changes, self.fps, self.import_module)

    def get_env_processors(self) -> Any:
        self.sim_settings()  # Training asks for these as it starts, and for the env only at its first evaluation.
        return super().get_env_processors()


def vector_env_fns(task: str, n_envs: int, **settings: Any) -> dict[str, dict[int, Callable[[], Any]]]:
    from manibench.baselines.evaluation.lerobot_env import LeRobotVectorEnv

    return {task: {0: partial(LeRobotVectorEnv, n_envs, **settings)}}


def canonical_observation(observation: dict[str, Any]) -> dict[str, Any]:
    """It has LeRobot's keys already."""
    return dict(observation)


# LeRobot looks for a simulator's two functions above under this name.
sys.modules["lerobot.sim.integrations.manibench"] = sys.modules[__name__]
