"""Domain randomisation: what varies from episode to episode beyond the task's own reset."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import TABLE
from manibench.envs.utils.errors import UsageError, check_choice, check_float, check_int, check_mapping
from manibench.envs.utils.poses import from_euler, join
from manibench.envs.world.distractors import Distractors, is_scenery
from manibench.envs.world.world import World

DEFAULT_AMOUNTS = {
    "mass": 0.3, "friction": 0.2, "color": 0.15, "lighting": 0.3, "camera_position": 0.01, "camera_angle": 0.03,
}  # fmt: skip
"""What `randomization=True` means. Stored files say True, so it never gains a key. docs/environments.md has units."""
ALL_DEFAULTS = DEFAULT_AMOUNTS | {"object_color": 0.5, "table_texture": 1.0, "distractors": 3, "action_delay": 2}
"""In the order of their streams of draws, so a new key goes last."""

NAMED_AMOUNTS = {
    "robustness-v1": {
        "object_color": 0.5, "table_texture": 1.0, "lighting": 0.6, "camera_position": 0.01, "camera_angle": 0.08,
        "distractors": 3, "mass": 0.7, "friction": 0.5, "action_delay": 2,
    },
}  # fmt: skip
"""Published scores rest on these, so other amounts need another name."""

_LARGEST = {"mass": 0.95, "friction": 0.95, "camera_position": 10, "camera_angle": math.pi}
"""The other shares go up to 1."""
_LARGEST_COUNTS = {"distractors": 8, "action_delay": 20}
_FIRST_STREAM = 2
"""Each kind has a stream of draws, so turning one on changes neither the others nor the task's."""
_WAVES_IN_A_METRE = 3.0, 20.0


def check_randomization(value: Any) -> dict[str, float]:
    """From True, False, a name, or a dict of amounts in which True means the default, to the amounts above zero."""
    if isinstance(value, bool):
        value = dict.fromkeys(DEFAULT_AMOUNTS, value)
    elif isinstance(value, str):
        value = NAMED_AMOUNTS[check_choice("randomization", value, NAMED_AMOUNTS, "Or give True, or a dict.")]
    amounts: dict[str, float] = {}
    for name, amount in check_mapping("randomization", value).items():
        default = ALL_DEFAULTS[check_choice("randomization key", name, ALL_DEFAULTS)]
        amount = default * amount if isinstance(amount, bool) else amount
        if name in _LARGEST_COUNTS:
            amounts[name] = check_int(f"randomization {name}", amount, 0, _LARGEST_COUNTS[name])
        else:
            amounts[name] = check_float(f"randomization {name}", amount, 0, _LARGEST.get(name, 1.0))
    return {name: amounts[name] for name in ALL_DEFAULTS if amounts.get(name)}


def with_randomize_flag(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `make`, with what `--randomize` adds to them."""
    amounts = arguments.get("randomization", True)
    if amounts is not True and not isinstance(amounts, dict):
        raise UsageError(f"--randomize would have no effect beside randomization={amounts}. Leave one of them out.")
    return {**arguments, "randomization": DEFAULT_AMOUNTS | ({} if amounts is True else amounts)}


def keys_without_effect(world: World) -> dict[str, str]:
    """The keys that have nothing to change in this scene, each with what it lacks."""
    lacking = {}
    if not any(actor.kind == "dynamic" for actor in world.scene.actors):
        lacking["mass"] = "a loose object"
    if TABLE not in world.actors:
        lacking |= dict.fromkeys(("table_texture", "distractors"), "ManiSkill's table")
    return lacking


class Randomizer:
    """Draws each episode's values, which are part of the state, and turns them into what the cameras take."""

    def __init__(self, amounts: Mapping[str, float], world: World, num_cameras: int) -> None:
        scene, self._world = world.scene, world
        self._amounts = dict(amounts)
        self._sizes = {
            "mass": sum(actor.kind == "dynamic" for actor in scene.actors),
            "friction": 1,
            "lighting": 5,
            **dict.fromkeys(("color", "object_color"), 3 * len(scene.bodies)),
            **dict.fromkeys(("camera_position", "camera_angle"), 3 * num_cameras),
        }
        robots = tuple(f"{robot.name}/" for robot in world.robots)
        bodies = zip(scene.body_names, scene.bodies, strict=True)
        self._is_object = [not name.startswith(robots) and not is_scenery(body) for name, body in bodies]
        self.num_distractors = int(amounts.get("distractors", 0)) if TABLE in world.actors else 0
        if self.num_distractors:
            self._distractors = Distractors(world, self.num_distractors, self._is_object)
        else:
            self._amounts.pop("distractors", None)

    def draw(self, streams: Callable[[int], EpisodeRandom]) -> dict[str, Tensor]:
        """Each [num_envs, n]. Call it after the task's reset, as distractors keep clear of what that has placed."""
        numbered = enumerate(ALL_DEFAULTS, _FIRST_STREAM)
        return {name: self._draw(name, streams(stream)) for stream, name in numbered if name in self._amounts}

    def _draw(self, name: str, rng: EpisodeRandom) -> Tensor:
        amount = self._amounts[name]
        if name == "distractors":
            return self._distractors.draw(rng)
        if name == "action_delay":
            return rng.integers(int(amount) + 1)[:, None].float()
        if name == "table_texture":
            return _pattern(rng, amount)
        middle = float(name in ("mass", "friction"))  # These are factors, and the rest are offsets.
        return rng.uniform(self._sizes[name], middle - amount, middle + amount)

    def looks(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the cameras need of the values. `CameraRig.draw` describes it."""
        result = {}
        if "color" in values:
            result["tints"] = 255 * values["color"].unflatten(1, (-1, 3))
        if "object_color" in values:
            offsets = values["object_color"].unflatten(1, (-1, 3)) * self._world.constant(*self._is_object)[:, None]
            result["tints"] = result.get("tints", 0) + 255 * offsets
        if "lighting" in values:
            result["lights"] = values["lighting"]
        if "table_texture" in values:
            result["patterns"] = values["table_texture"]
        if "distractors" in values:
            result["distractors"] = values["distractors"].unflatten(1, (self.num_distractors, -1))
        if (either := values.get("camera_position", values.get("camera_angle"))) is not None:
            still = torch.zeros_like(either)
            position, angles = (
                values.get(name, still).unflatten(1, (-1, 3)) for name in ("camera_position", "camera_angle")
            )
            result["shifts"] = join(position, from_euler(angles))
        return result


def _pattern(rng: EpisodeRandom, share: float) -> Tensor:
    """[num_envs, 15]: stripes, checks or something between them, as `kernels/patterns.py` reads it."""
    waves = [
        torch.cat([rng.yaw(0, 4 * math.pi)[:, ::3] * rng.uniform(1, *_WAVES_IN_A_METRE), rng.uniform(1)], dim=1)
        for _ in range(2)
    ]  # A quaternion's w and z are a direction in the plane.
    colors, crossing, sharpness = rng.uniform(6, 0, 255), rng.uniform(1), rng.uniform(1, 0.5, 4)
    return torch.cat([*waves, colors, crossing, sharpness, torch.full_like(crossing, share)], dim=1)
