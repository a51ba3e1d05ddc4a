"""A LeRobot policy, as the protocol plays it."""

import importlib.metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.evaluation.lerobot_data import data_of_policy, policy_folder, read_json
from manibench.baselines.policies.loading import FilePath
from manibench.data.lerobot_export import require_lerobot
from manibench.data.lerobot_record import ENVIRONMENT_STATE
from manibench.envs import UsageError


class LeRobotPolicy:
    """A policy that LeRobot trained on one of our exports, with its normalisers and action chunks, for `evaluate`.

    It takes the env's own observations, of episodes that all start together.

    Args:
        folder: its `pretrained_model` folder, or the output folder of `lerobot-train`.
        dataset: the export. By default, the one that its training config names.
        device: where it runs. By default, a GPU if there is one.

    Example:
        evaluate(LeRobotPolicy("runs/act")).success_once
    """

    def __init__(self, folder: FilePath, dataset: FilePath | None = None, device: str | None = None) -> None:
        self.folder = policy_folder(folder)
        require_lerobot()
        self.data = data_of_policy(self.folder, dataset, "--dataset")
        self.data.warn_if_task_changed()
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._policy, self._before, self._after = _load(self.folder, self._device)

    def reset(self) -> None:
        """Forget the episodes, and any actions that are left of a chunk."""
        for part in (self._policy, self._before, self._after):
            part.reset()

    @torch.no_grad()
    def __call__(self, observation: Any) -> Tensor:
        from lerobot.processor import policy_output_to_transition, transition_to_policy_action

        batch: dict[str, Any] = {
            key: rows.movedim(3, 1).contiguous().float() / 255 if rows.dtype == torch.uint8 else rows
            for key, rows in self.data.inputs(observation).items()
        }
        batch["task"] = [self.data.record.instruction] * len(next(iter(batch.values())))
        with torch.autocast(self._device.type, enabled=self._policy.config.use_amp):
            output = self._policy.select_action(self._before(batch))
        action = self._after(transition_to_policy_action(policy_output_to_transition(output)))
        return self.data.record.action_for_env(action.float())

    def describe(self) -> dict[str, Any]:
        """Where it came from, under the keys of a score's file."""
        config, record = self._policy.config, self.data.record
        progress = self.folder.parent / "training_state" / "training_step.json"
        trained_with = {"demos": self.data.name, "task_version": record.task_version}
        return {
            "checkpoint": str(self.folder),
            "step": read_json(progress).get("step") if progress.is_file() else None,
            "trained_with": trained_with | {"policy": config.type, "lerobot": importlib.metadata.version("lerobot")},
            "simulator_state_in_training": ENVIRONMENT_STATE in config.input_features,
        }


def _load(folder: Path, device: torch.device) -> tuple[Any, Any, Any]:
    """The policy, and the pipelines before and after it. No code from the folder is run."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.envs import EnvConfig
    from lerobot.policies import make_policy, make_pre_post_processors
    from lerobot.processor import bind_relative_anchor
    from lerobot.utils.import_utils import register_third_party_plugins

    register_third_party_plugins()  # Its type may be a plug-in's.
    try:
        config = PreTrainedConfig.from_pretrained(folder, cli_overrides=[f"--device={device}"])
        policy = make_policy(config, env_cfg=EnvConfig()).eval()
        on_device = {"device_processor": {"device": str(device)}}
        before, after = make_pre_post_processors(config, folder, preprocessor_overrides=on_device)
    except Exception as error:  # A missing file, a damaged one or a missing extra: each has its own kind.
        raise UsageError(f"LeRobot cannot load {folder}: {error}") from error
    bind_relative_anchor(policy, before)
    return policy, before, after
