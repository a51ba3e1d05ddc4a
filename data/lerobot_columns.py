"""Decides the columns of a LeRobot dataset, and their names, from a trajectory file's task."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium

from manibench.data.lerobot_record import ENVIRONMENT_STATE, STATE, DatasetRecord, conditions_of, shapes_of
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import BatchedEnv, UsageError, make
from manibench.envs.core.modes import ObsMode
from manibench.envs.native.env import TaskEnv
from manibench.envs.robots.control_modes import ActuatorControl, ControlMode, ToolControl
from manibench.envs.tasks.registry import instruction_of
from manibench.envs.utils.errors import check_choice, check_name

_IMAGE_SUFFIXES = {"rgb": "", "depth": "_depth"}
_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")


def plan_dataset(file: TrajectoryFile, **flags: Any) -> DatasetRecord:
    """`plan_record` for a file's task, with all that the file was recorded under."""
    seen = {"obs_mode": file.env_kwargs.get("obs_mode", "state")}
    if ObsMode.parse(seen["obs_mode"]).images:
        seen["sensor_configs"] = file.env_kwargs.get("sensor_configs")
    record = plan_record(file.physical_env_kwargs | seen | {"device": "cpu", "num_threads": 1}, **flags)
    episodes = [each for each in file.episodes if each["elapsed_steps"]]
    shadows = {"enable_shadow": bool(file.env_kwargs.get("enable_shadow"))} if record.images else {}
    return replace(
        record,
        conditions=record.conditions | shadows,
        env_kwargs=record.env_kwargs | file.env_kwargs,
        from_physx=file.by_maniskill,
        task_version=file.task_version,
        episodes=[{"episode_seed": each.get("episode_seed"), **each.get("manibench", {})} for each in episodes],
    )


def plan_record(
    arguments: Mapping[str, Any],
    instruction: str | None = None,
    real_arm: bool = False,
    keep: Sequence[str] = (),
    camera_names: Mapping[str, str] | None = None,
) -> DatasetRecord:
    """For the env with these arguments of `make`. The others are the flags of `manibench export`."""
    mode = _checked_mode(arguments["obs_mode"])
    if keep and not real_arm:
        raise UsageError("--keep needs --real_arm. Without that, every entry of the observation is kept.")
    nested_mode = "+".join([*mode.images, "state_dict"] if mode.state else mode.images)
    with make(**{**arguments, "obs_mode": nested_mode}) as env:
        if instruction is None:
            advice = "Give one with --instruction, or as `instruction` in the task's class."
            instruction = instruction_of(env.env_kwargs["env_id"], advice)
        shapes = shapes_of(env.get_obs())
        images = _image_keys([path for path in shapes if path.startswith("sensor_data/")], camera_names or {})
        columns = _columns(env, {path: shape for path, shape in shapes.items() if path not in images.values()})
        conditions = conditions_of(env, images) | {"obs_mode": arguments["obs_mode"]}
        if real_arm:
            _check_real_arm(conditions, bool(images))
            vectors = {STATE: _real_arm_state(columns, keep)}
            action_names = list(vectors[STATE])[: len(columns["agent/qpos"])]
        else:
            vectors, action_names = _vectors(env, mode, columns), _action_names(env)
    if mode.flat:
        shapes = {"state": [sum(map(len, columns.values()))]} | {path: shapes[path] for path in images.values()}
    return DatasetRecord(
        env_kwargs=env.env_kwargs | {"obs_mode": arguments["obs_mode"]},
        instruction=check_name("--instruction", instruction),
        conditions=conditions,
        shapes=shapes,
        vectors=vectors,
        images=images,
        action_names=action_names,
        real_arm=real_arm,
    )


def _checked_mode(obs_mode: str) -> ObsMode:
    mode = ObsMode.parse(obs_mode)
    advice = "A file is converted by `manibench replay --by states --obs_mode rgb --output`."
    if not mode.images and not mode.state:
        raise UsageError(f"The obs_mode {obs_mode} has no observations. {advice}")
    if others := [kind for kind in mode.images if kind not in _IMAGE_SUFFIXES]:
        raise UsageError(f"LeRobot takes colour and depth, and {obs_mode} has {', '.join(others)} images. {advice}")
    return mode


def _image_keys(paths: list[str], new_names: Mapping[str, str]) -> dict[str, str]:
    parts = {path: path.removeprefix("sensor_data/").rpartition("/") for path in paths}
    if new_names and not paths:
        raise UsageError("--camera_names needs a file that has images.")
    for camera, name in new_names.items():
        check_choice("camera", camera, dict.fromkeys(camera for camera, _, _ in parts.values()))
        if not name.replace("-", "_").isidentifier():
            raise UsageError(f"--camera_names takes pairs such as base_camera=front, got the name {name!r}.")
    keys = {
        f"observation.images.{new_names.get(camera, camera)}{_IMAGE_SUFFIXES[kind]}": path
        for path, (camera, _, kind) in parts.items()
    }
    if len(keys) < len(paths):
        raise UsageError("--camera_names gives two images the same name.")
    return keys


def _columns(env: BatchedEnv, shapes: dict[str, list[int]]) -> dict[str, dict[str, int]]:
    """For each path, its columns' names, and their places when all the paths lie side by side."""
    columns: dict[str, dict[str, int]] = {}
    start = 0
    for path, shape in shapes.items():
        stem, size = ".".join(path.split("/")[1:]), math.prod(shape)
        names = [f"{stem}.{part}" for part in _components(env, path, size)] if shape else [stem]
        if path.startswith("extra/") and any(name in each for each in columns.values() for name in names):
            names = [f"extra.{name}" for name in names]
        columns[path] = dict(zip(names, range(start, start + size), strict=True))
        start += size
    return columns


def _components(env: BatchedEnv, path: str, size: int) -> Sequence[object]:
    group, *_, last = path.split("/")
    if isinstance(env, TaskEnv) and group == "agent" and last in ("qpos", "qvel"):
        for robot in env.world.robots:
            if path in (f"agent/{last}", f"agent/{robot.description.uid}/{last}") and len(robot.joints) == size:
                return [joint.name for joint in robot.joints]
    if (size == 7 and last.endswith(("pose", "tcp"))) or (size == 3 and last.endswith("pos")):
        return _POSE[:size]
    return range(size)


def _vectors(env: BatchedEnv, mode: ObsMode, columns: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    """Beside images, only ground truth goes in the environment's state, which most pixel policies never read.

    Without images, all but the robot's own state does, since policies then need that key.
    """
    for_pixels = env.task.observe(env.world, env.get_info()) if isinstance(env, TaskEnv) and mode.images else {}
    vectors: dict[str, dict[str, int]] = {}
    for path, places in columns.items():
        group, entry, *_ = path.split("/")
        is_state = group == "agent" or not mode.state or entry in for_pixels
        vectors.setdefault(STATE if is_state else ENVIRONMENT_STATE, {}).update(places)
    return vectors


def _action_names(env: BatchedEnv) -> list[str]:
    """They start with the control mode, so that LeRobot refuses to merge datasets whose actions mean other things."""
    if not isinstance(env, TaskEnv):
        return [f"{env.control_mode}.{i}" for i in range(gymnasium.spaces.flatdim(env.single_action_space))]
    robots = [robot.description for robot in env.world.robots]
    return [
        ".".join([env.control_mode, robot.uid, name] if len(robots) > 1 else [env.control_mode, name])
        for robot in robots
        for name in _controlled(robot.control_modes[env.control_mode])
    ]


def _controlled(mode: ControlMode) -> Iterator[str]:
    for part in mode:
        if isinstance(part, ActuatorControl):
            yield from part.actuators
        elif isinstance(part, ToolControl):
            yield from ("x", "y", "z", "rx", "ry", "rz") if part.rotates else ("x", "y", "z")
        else:
            joints = part.joints[:1] if part.shared else part.joints
            yield from joints
            if part.sets == "both":
                yield from (f"{joint}.vel" for joint in joints)


def _check_real_arm(conditions: dict[str, Any], has_images: bool) -> None:
    if (robot := conditions.get("robot")) != "so100":
        raise UsageError(f"--real_arm needs the robot so100 on one of our tasks, and the file has {robot}.")
    if conditions["control_mode"] != "pd_joint_pos" or not has_images:
        raise UsageError(
            f"--real_arm needs pd_joint_pos and images, and the file has {conditions['control_mode']} and "
            f"{conditions['obs_mode']}. Convert it with `manibench replay --control_mode pd_joint_pos --obs_mode rgb "
            "--output`."
        )


def _real_arm_state(columns: dict[str, dict[str, int]], keep: Sequence[str]) -> dict[str, int]:
    state = {f"{name.removeprefix('qpos.')}.pos": place for name, place in columns["agent/qpos"].items()}
    others = {path.partition("/")[2]: places for path, places in columns.items() if path != "agent/qpos"}
    for entry in keep:
        state |= others[check_choice("entry for --keep", entry, others)]
    return state
