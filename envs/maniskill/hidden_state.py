"""What ManiSkill's tasks keep outside their states."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def follow_state(env_id: str, env: Any, starts_episode: bool) -> None:
    """Work out again, from the state that ManiSkill's `env` was just given, what it works out only at its resets."""
    if env_id == "PlugCharger-v1":
        env.goal_pose = env.receptacle.pose * importlib.import_module("sapien").Pose(q=(0.0, 0.0, 0.0, 1.0))
    elif env_id == "TwoRobotPickCube-v1" and starts_episode:
        env.left_init_qpos = env.left_agent.robot.get_qpos()


def read_variable(env: Any, name: str, size: int) -> Tensor:
    """One of our task's `variables`, [1, size], from ManiSkill's single `env`. Most are attributes of that name."""
    value = _READERS[name](env, size) if name in _READERS else getattr(env, name)
    return torch.as_tensor(getattr(value, "p", value)).reshape(-1, size).float()


def _heads(env: Any) -> list[Any]:
    return env.valve_link._objs[0].collision_shapes


def _head_angles(env: Any, size: int) -> list[float]:
    turns = (math.atan2(head.local_pose.p[1], head.local_pose.p[0]) for head in _heads(env))
    angles = [turn % (2 * math.pi) if abs(turn) > 1e-6 else 0.0 for turn in turns]
    return angles + [-1.0] * (size - len(angles))


def _cube_color(env: Any, size: int) -> list[float]:
    body = env.cube._objs[0].find_component_by_type(importlib.import_module("sapien.render").RenderBodyComponent)
    return body.render_shapes[0].material.base_color[:size]


_READERS: dict[str, Callable[[Any, int], Any]] = {
    "head_angles": _head_angles,
    "head_length": lambda env, _: env.capsule_lens,
    "head_radius": lambda env, _: _heads(env)[0].radius,
    "cube_friction": lambda env, _: env.cube._bodies[0].collision_shapes[0].physical_material.dynamic_friction,
    "cube_color": _cube_color,
    "ambient_light": lambda env, size: env.scene.sub_scenes[0].render_system.ambient_light[:size],
    "fov_change": lambda env, _: env.scene.sensors["base_camera"].config.fov - env.base_camera_settings["fov"],
    "link_colors": lambda _, size: [0.0] * size,  # They vary only with robot_color="random".
}
