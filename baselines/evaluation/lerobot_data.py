"""Finds the dataset that a LeRobot policy was trained on. The policy's own folder does not say what its task is."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manibench.baselines.policies.loading import FilePath
from manibench.data.lerobot_record import RECORD_FILE, DatasetRecord
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import DamagedFileError, check_mapping

_TRAIN_CONFIG = "train_config.json"
_PLACES_OF_A_POLICY = (".", "pretrained_model", "checkpoints/last/pretrained_model")


@dataclass(frozen=True)
class TrainingData:
    record: DatasetRecord
    name: str | None = None
    depth_unit: str = "mm"
    """That in which LeRobot's loader gave depth to the policy: mm or m."""

    def inputs(self, observation: Any) -> dict[str, Tensor]:
        """A batch under LeRobot's keys, with colour as uint8 [n, H, W, 3] and depth as float32 [n, 1, H, W]."""
        table = self.record.columns(observation)
        for key, path in self.record.images.items():
            if path.endswith("/depth"):
                table[key] = table[key].movedim(3, 1).to(torch.float32) / (1000 if self.depth_unit == "m" else 1)
        return table

    def warn_if_task_changed(self) -> None:
        env_id, then = self.record.env_kwargs["env_id"], self.record.task_version
        if then is not None and env_id in TASKS and then != (now := TASKS[env_id].version):
            print(
                f"Since {self.name} was recorded, {env_id} has changed from version {then} to {now}.", file=sys.stderr
            )


def policy_folder(path: FilePath) -> Path:
    """From itself, its checkpoint's folder, or the output folder of `lerobot-train`."""
    for place in _PLACES_OF_A_POLICY:
        folder = Path(path, place)
        if (folder / "config.json").is_file() and "type" in read_json(folder / "config.json"):
            return folder.resolve()
    raise UsageError(
        f"{path} is not the folder of a LeRobot policy, such as OUTPUT_DIR/checkpoints/last/pretrained_model. For one "
        "of manibench's runs, name a checkpoint in it, such as final_ckpt.pt."
    )


def data_of_policy(folder: Path, named: FilePath | None, flag: str) -> TrainingData:
    """The dataset that was `named` by `flag`, or else the one that the policy's training config leads to."""
    training = read_json(folder / _TRAIN_CONFIG) if (folder / _TRAIN_CONFIG).is_file() else {}
    settings = training.get("dataset") or {}
    if named is None:
        places = list(_places(settings, folder, training.get("output_dir")))
        recorded = [place for place in places if (place / RECORD_FILE).is_file()]
        named = next((place for place in recorded if _has_same_actions(folder, place)), None)
        if named is None:
            cause = f"no {RECORD_FILE} in {' or '.join(map(str, places))}" if places else f"no {_TRAIN_CONFIG}"
            cause = f"other actions in {recorded[0]} than it was trained on" if recorded else cause
            raise UsageError(
                f"Cannot tell the task of {folder}: there is {cause}. Give {flag} the folder that `manibench export` "
                "wrote, or another export with the same settings."
            )
    data = load_data(named, settings.get("depth_output_unit"))
    _check_shapes(folder, data)
    return data


def load_data(dataset: FilePath, depth_unit: str | None = None) -> TrainingData:
    return TrainingData(DatasetRecord.load(Path(dataset)), Path(dataset).resolve().name, depth_unit or "mm")


def dataset_folder(settings: Mapping[str, Any]) -> Path:
    """Where LeRobot looks for the dataset with these `--dataset.` flags."""
    from lerobot.utils.constants import HF_LEROBOT_HOME

    return Path(settings.get("root") or HF_LEROBOT_HOME / settings["repo_id"], settings.get("subfolder") or "")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return check_mapping("its content", json.loads(path.read_bytes()))
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error


def _places(settings: Mapping[str, Any], policy: Path, output_dir: str | None) -> Iterator[Path]:
    """A relative path began where training was started, which the place of its output shows if that has not moved."""
    if not settings.get("repo_id"):
        return
    starts = [Path.cwd()]
    if output_dir is not None:
        starts[:0] = (parent for parent in policy.parents if policy.is_relative_to(parent / output_dir))
    yield from dict.fromkeys(start / dataset_folder(settings) for start in starts)


def _has_same_actions(policy: Path, dataset: Path) -> bool:
    """A path may since have been given to another dataset. The policy's normaliser has the statistics of its own."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    there = read_json(dataset / "meta" / "stats.json")["action"]
    for file in policy.glob("policy_postprocessor*.safetensors"):
        try:
            own = load_file(file)
        except SafetensorError as error:
            raise DamagedFileError(f"{file} is damaged: {error}") from error
        for name in ("mean", "std"):
            if (values := own.get(f"action.{name}")) is None or values.shape != (len(there[name]),):
                continue  # Some policies pad them, or keep them elsewhere.
            if not np.allclose(values.float().numpy(), there[name], rtol=1e-2, atol=1e-4):
                return False
    return True


def _check_shapes(policy: Path, data: TrainingData) -> None:
    """A fine-tuned policy lists the inputs of the one that it began as, so only its action is compared."""
    config, record = read_json(policy / "config.json"), data.record
    shapes = {key: [len(columns)] for key, columns in record.vectors.items()} | {"action": [len(record.action_names)]}
    for key, path in record.images.items():
        height, width, channels = record.shapes[path]
        shapes[key] = [channels, height, width]
    inputs = None if config.get("pretrained_path") else config.get("input_features")
    for key, feature in ((inputs or {}) | (config.get("output_features") or {})).items():
        if ".empty_camera_" not in key and feature["shape"] != shapes.get(key):
            raise UsageError(
                f"{key} has the shape {feature['shape']} in {policy}, and {shapes.get(key)} in {data.name}."
            )
