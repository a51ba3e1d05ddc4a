"""How a score's task and episodes differ from the protocol's, found by comparing them with the task's defaults."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from manibench.envs import UsageError
from manibench.envs.core.backend import Backend
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.native.settings import resolve
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.fields import field_defaults
from manibench.envs.utils.plain import plain

PROTOCOL_EPISODES = 256
MODES = ("obs_mode", "control_mode", "reward_mode")
"""A free choice, which is shown with a score but is no departure."""

_WITHOUT_EFFECT_ON_A_SCORE = (
    "render_cameras", "plain_views", "nconmax", "njmax", "arena_mb", "deterministic", "physics_freq",
)  # fmt: skip
"""Of an env's settings: the view for people, room in buffers, and what only follows from others."""
_DIGITS = 7
"""So that a pose which is typed out equals the one that it was copied from."""


def episode_departures(episodes: int, seed: int) -> list[str]:
    found = []
    if episodes != PROTOCOL_EPISODES:
        found.append(f"{episodes} episode{'' if episodes == 1 else 's'}, not {PROTOCOL_EPISODES}")
    if seed != 0:
        found.append(f"the episodes of seed {seed}, not 0")
    return found


def task_departures(env_kwargs: Mapping[str, Any], time_limit: int | None = None) -> list[str]:
    """What makes the env with these arguments of `make` another task than its id says.

    The defaults of a task or a robot that only ManiSkill has are unknown but for its `time_limit`, so there every
    argument counts.
    """
    env_id = env_kwargs["env_id"]
    given = {name: value for name, value in env_kwargs.items() if name not in ("env_id", *MODES)}
    if env_id in TASKS:
        with contextlib.suppress(UsageError):
            return list(_changes_to_our_task(env_id, given))
    usual = {"env_id": env_id, "max_episode_steps": time_limit, "reconfiguration_freq": reconfiguration_freq(env_id)}
    arguments = for_maniskill(given | {"env_id": env_id})
    return [
        _in_words(name, value, usual.get(name))
        for name, value in arguments.items()
        if value not in (usual.get(name), {}) and name != "human_render_camera_configs"
    ]


def reconfiguration_freq(env_id: str) -> int:
    """The protocol's on ManiSkill's backends, where a seed must decide the geometry too."""
    return int(env_id not in TASKS or TASKS[env_id].reconfigures())


def _changes_to_our_task(env_id: str, given: dict[str, Any]) -> Iterator[str]:
    """Its fields are compared with their defaults, and the env's settings with those that these fields lead to."""
    kind, anywhere = TASKS[env_id], (Backend("mujoco_cpu", torch.device("cpu")), 1, 1, None)
    defaults = field_defaults(kind)
    task, settings = resolve(kind, given, *anywhere)
    _, usual = resolve(kind, {name: value for name, value in given.items() if name in defaults}, *anywhere)
    for name, value in _changed({name: getattr(task, name) for name in defaults if name in given}, defaults).items():
        yield f"{name}={value}"
    for name, value in _changed(vars(settings), vars(usual)).items():
        if name == "sensors":
            for camera, own in zip(settings.sensors, usual.sensors, strict=True):
                if changed := _changed(vars(camera), vars(own)):
                    yield " ".join([camera.name, *(f"{key}={each}" for key, each in changed.items())])
        elif name not in _WITHOUT_EFFECT_ON_A_SCORE:
            yield _in_words(name, value, getattr(usual, name))


def _changed(values: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    rounded = {name: _rounded(plain(value)) for name, value in values.items()}
    return {name: value for name, value in rounded.items() if value != _rounded(plain(usual[name]))}


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(each) for each in value]
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def _in_words(name: str, value: Any, usual: Any) -> str:
    if name == "max_episode_steps":
        return f"a time limit of {value} steps, not {usual}"
    if name == "randomization":
        return f"randomisation of {', '.join(f'{key} {amount}' for key, amount in value.items())}"
    return f"{name}={value}"
