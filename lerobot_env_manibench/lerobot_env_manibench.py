"""Registers `--env.type=manibench`. Every LeRobot command imports this, so manibench is imported only on use."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lerobot.configs import parser
from lerobot.envs import EnvConfig

_DATASET_FLAGS = ("repo_id", "root", "subfolder", "depth_output_unit")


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
        from manibench.baselines.evaluation.lerobot_env import sim_settings

        named = {"env_id": self.task, "control_mode": self.control_mode}
        changes = self.kwargs | {name: value for name, value in named.items() if value is not None}
        return sim_settings(self._training_data(), changes, self.fps, self.import_module)

    def _training_data(self) -> Any:
        """LeRobot tells an env's config of neither the dataset nor the policy, so they come from the command line."""
        from manibench.baselines.evaluation.lerobot_data import data_of_policy, dataset_folder, load_data, policy_folder

        flags = {name: parser.parse_arg(f"dataset.{name}") for name in _DATASET_FLAGS}
        if flags["repo_id"] is not None:  # A new training run.
            return load_data(self.dataset or dataset_folder(flags), flags["depth_output_unit"])
        source = parser.get_path_arg("policy") or parser.parse_arg("config_path")
        folder = source and source.removesuffix("train_config.json")  # That of a run that is resumed.
        if folder is not None and Path(folder).is_dir():
            return data_of_policy(policy_folder(folder), self.dataset, "--env.dataset")
        if source is not None and self.dataset is None:
            raise ValueError(f"Cannot tell the task of {source}. Give --env.dataset the folder of its training data.")
        return None if self.dataset is None else load_data(self.dataset)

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
