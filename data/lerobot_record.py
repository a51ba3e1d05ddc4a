"""What a LeRobot dataset of ours was recorded under, and how the env's numbers map to its columns.

The export and both evaluations convert through one record, so a policy is given what it was trained on.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from manibench.envs import BatchedEnv, UsageError
from manibench.envs.backends import backend_for_stored
from manibench.envs.robots.so100 import real_arm_units
from manibench.envs.scene.camera import configure_cameras
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.fields import build_task
from manibench.envs.tasks.task import all_sensors
from manibench.envs.utils.errors import DamagedFileError, check_int
from manibench.envs.utils.files import write_json
from manibench.envs.utils.plain import plain
from manibench.envs.utils.tensors import flatten

FORMAT_VERSION = 1
RECORD_FILE = Path("meta", "manibench.json")
STATE, ENVIRONMENT_STATE = "observation.state", "observation.environment_state"

_NAMED = ("env_id", "obs_mode", "control_mode")
_CAMERA_SETTINGS = ("width", "height", "fov", "intrinsic", "pose", "mount")
_DIGITS = 6


@dataclass(frozen=True, kw_only=True)
class DatasetRecord:
    """docs/formats.md describes its file."""

    env_kwargs: dict[str, Any]
    instruction: str
    conditions: dict[str, Any]
    """What an evaluation must share with the data, from `conditions_of`."""
    shapes: dict[str, list[int]]
    """Of one env's observation, by path, in the env's order."""
    vectors: dict[str, dict[str, int]]
    """For each of LeRobot's keys, its columns' names, and their places in the observation without its images."""
    images: dict[str, str]
    """For each of LeRobot's keys, its path in the observation."""
    action_names: list[str]
    real_arm: bool
    """Whether the action and the state's first six columns are in the real SO-100's units."""
    from_physx: bool = False
    task_version: int | None = None
    episodes: list[dict[str, Any]] = field(default_factory=list)
    """The seeds of each."""

    @property
    def robot_type(self) -> str | None:
        """LeRobot merges only datasets that have the same one."""
        robot = self.conditions.get("robot") or self.conditions["robot_uids"]
        return "so_follower" if self.real_arm else robot and str(robot)

    def save(self, dataset: Path) -> None:
        write_json(dataset / RECORD_FILE, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    @staticmethod
    def load(dataset: Path) -> "DatasetRecord":
        if not (path := dataset / RECORD_FILE).is_file():
            raise UsageError(f"{dataset} has no {RECORD_FILE}. `manibench export --format lerobot` writes one.")
        try:
            content = json.loads(path.read_bytes())
            if (version := check_int("format_version", content.pop("format_version"))) <= FORMAT_VERSION:
                return DatasetRecord(**content)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DamagedFileError(f"{path} is damaged: {error!r}. Export the trajectories again.") from error
        raise UsageError(f"{path} has format version {version}, and this manibench reads {FORMAT_VERSION}. Upgrade it.")

    def evaluation_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The data's arguments of `make`, whose task and modes any `given` ones must share.

        The time limit is the task's own, however long the demonstrations could take.
        """
        check_same({name: given[name] for name in _NAMED if given.get(name) is not None}, self.conditions)
        return {name: value for name, value in self.env_kwargs.items() if name != "max_episode_steps"}

    def backend(self, asked: str = "auto") -> str:
        return backend_for_stored(self.env_kwargs["env_id"], asked, self.from_physx)

    def check_env(self, env: BatchedEnv) -> None:
        conditions = conditions_of(env, self.images)
        check_same(dict.fromkeys(self.conditions) | conditions, self.conditions)
        check_same(shapes_of(env.get_obs()), self.shapes)

    def columns(self, observation: Any) -> dict[str, Tensor]:
        """A batch under LeRobot's keys. Images stay as the env gives them."""
        tensors = by_path(observation)
        numbers = flatten({path: tensors[path] for path in self.shapes if path not in self.images.values()})
        table = {key: numbers[:, list(places.values())] for key, places in self.vectors.items()}
        if self.real_arm:
            scale, offset = _units(numbers)
            table[STATE][:, : len(scale)] = scale * table[STATE][:, : len(scale)] + offset
        return table | {key: tensors[path] for key, path in self.images.items()}

    def action_for_lerobot(self, action: Tensor) -> Tensor:
        if not self.real_arm:
            return action
        scale, offset = _units(action)
        return scale * action + offset

    def action_for_env(self, action: Tensor) -> Tensor:
        if not self.real_arm:
            return action
        scale, offset = _units(action)
        return (action - offset) / scale


def conditions_of(env: BatchedEnv, images: Mapping[str, str]) -> dict[str, Any]:
    """The task, robot, modes and rate, and the settings of the cameras that draw `images`, as JSON holds them."""
    arguments = env.env_kwargs
    found = {name: arguments.get(name) for name in _NAMED}
    found["control_freq"] = env.control_freq
    if images:
        found["enable_shadow"] = bool(arguments.get("enable_shadow"))
    if arguments["env_id"] not in TASKS:  # Only ManiSkill knows its defaults.
        return found | {name: arguments.get(name) for name in ("robot_uids", "sensor_configs")}
    task = build_task(TASKS[arguments["env_id"]], arguments)
    found["robot"] = "+".join(robot.articulation.name for robot in task.robots())
    for camera in configure_cameras("sensor_configs", all_sensors(task), arguments.get("sensor_configs")):
        if any(path.startswith(f"sensor_data/{camera.name}/") for path in images.values()):
            found |= {f"{camera.name} {name}": plain(getattr(camera, name)) for name in _CAMERA_SETTINGS}
    return json.loads(json.dumps(found), parse_float=lambda text: round(float(text), _DIGITS))


def by_path(observation: Any) -> dict[str, Any]:
    """Its arrays under names such as `agent/qpos`, without the cameras' parameters. A flat one is `state`."""
    if not isinstance(observation, Mapping):
        return {"state": observation}
    found = {}
    for key, value in observation.items():
        if not isinstance(value, Mapping):
            found[key] = value
        elif key != "sensor_param":
            found |= {f"{key}/{path}": array for path, array in by_path(value).items()}
    return found


def shapes_of(observation: Any) -> dict[str, list[int]]:
    return {path: list(array.shape[1:]) for path, array in by_path(observation).items()}


def check_same(here: Mapping[str, Any], recorded: Mapping[str, Any]) -> None:
    """Raise, with both values, if an entry of `here` is not the recorded one."""
    differences = [
        f"{name} is {recorded.get(name)!r} in the data and {value!r} here"
        for name, value in here.items()
        if value != recorded.get(name)
    ]
    if differences:
        raise UsageError(f"The env does not match the policy's training data: {'; '.join(differences)}.")


def _units(like: Tensor) -> tuple[Tensor, Tensor]:
    scales, offsets = real_arm_units()
    return like.new_tensor(scales), like.new_tensor(offsets)
