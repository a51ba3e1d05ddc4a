"""Domain randomisation: what varies from episode to episode beyond the task's own reset."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import check_choice, check_float, check_mapping
from manibench.envs.utils.poses import from_euler, join

DEFAULT_AMOUNTS = {
    "mass": 0.3, "friction": 0.2, "color": 0.15, "lighting": 0.3, "camera_position": 0.01, "camera_angle": 0.03,
}  # fmt: skip
"""What `randomization=True` means. docs/environments.md has the units."""

_LARGEST = {
    "mass": 0.95,
    "friction": 0.95,
    "color": 1.0,
    "lighting": 1.0,
    "camera_position": 10,
    "camera_angle": math.pi,
}
_FIRST_STREAM = 2
"""Each kind has a stream of draws, so turning one on changes neither the others nor the task's."""


def check_randomization(value: Any) -> dict[str, float]:
    """From True, False, or a dict of amounts in which True means the default, to the amounts above zero."""
    given = dict.fromkeys(DEFAULT_AMOUNTS, value) if isinstance(value, bool) else check_mapping("randomization", value)
    amounts = {}
    for name, amount in given.items():
        default = DEFAULT_AMOUNTS[check_choice("randomization key", name, DEFAULT_AMOUNTS)]
        amount = default * amount if isinstance(amount, bool) else amount
        amounts[name] = check_float(f"randomization {name}", amount, 0, _LARGEST[name])
    return {name: amounts[name] for name in DEFAULT_AMOUNTS if amounts.get(name)}


def draw(
    amounts: Mapping[str, float], scene: Scene, cameras: int, streams: Callable[[int], EpisodeRandom]
) -> dict[str, Tensor]:
    """One episode's values, each [num_envs, n]: factors around 1 for mass and friction, and offsets for the rest."""
    loose = sum(actor.kind == "dynamic" for actor in scene.actors)
    sizes = {"mass": loose, "friction": 1, "color": 3 * len(scene.bodies), "lighting": 5}
    values = {}
    for stream, name in enumerate(DEFAULT_AMOUNTS, _FIRST_STREAM):
        if amount := amounts.get(name):
            middle = float(name in ("mass", "friction"))
            values[name] = streams(stream).uniform(sizes.get(name, 3 * cameras), middle - amount, middle + amount)
    return values


def looks(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What the cameras need of the values: the `tints`, `lights` and `shifts` of `CameraRig.draw`."""
    result = {}
    if "color" in values:
        result["tints"] = 255 * values["color"].unflatten(1, (-1, 3))
    if "lighting" in values:
        result["lights"] = values["lighting"]
    if (either := values.get("camera_position", values.get("camera_angle"))) is not None:
        still = torch.zeros_like(either)
        position, angles = (values.get(k, still).unflatten(1, (-1, 3)) for k in ("camera_position", "camera_angle"))
        result["shifts"] = join(position, from_euler(angles))
    return result
