"""Scores a policy under a fixed set of changes to its task, after The Colosseum (Pumacay and others, 2024)."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tabulate import tabulate

from manibench.baselines.evaluation.departures import PROTOCOL_EPISODES
from manibench.baselines.evaluation.episodes import Act
from manibench.baselines.evaluation.intervals import Estimate
from manibench.baselines.evaluation.protocol import episode_seeds, planned, score
from manibench.baselines.evaluation.scores import RATES, Evaluation
from manibench.envs import UsageError, make
from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.files import atomic_path, check_writable, write_json
from manibench.envs.world.randomization import NAMED_AMOUNTS, keys_without_effect

SUITE = "robustness-v1"
CONDITIONS = {
    "none": (),
    "object_color": ("object_color",),
    "table_texture": ("table_texture",),
    "lighting": ("lighting",),
    "camera_pose": ("camera_position", "camera_angle"),
    "distractors": ("distractors",),
    "mass": ("mass",),
    "friction": ("friction",),
    "action_delay": ("action_delay",),
    "all": tuple(NAMED_AMOUNTS[SUITE]),
}
"""The keys of `randomization` that each turns on."""

_PICTURED_EPISODES, _PICTURE_HEIGHT = 4, 256


@dataclass(frozen=True)
class Robustness:
    """The scores from `evaluate_robustness`. Printing it gives a table."""

    scores: dict[str, Evaluation]
    """By condition, from `none` to `all`."""
    suite: str = SUITE
    """The name of the amounts, which `randomization` also takes."""

    def __str__(self) -> str:
        rows = [
            [condition, *(str(Estimate(result.means[rate], *result.intervals[rate])) for rate in RATES)]
            for condition, result in self.scores.items()
        ]
        plain = self.scores["none"]
        table = tabulate(rows, ["condition", "success once", "success at end"], tablefmt="github")
        return "\n".join([f"{self.suite}. {plain.title}", "", table, *plain.caveats])

    def as_json(self) -> dict[str, Any]:
        """That of the condition `none`, with the `suite`, and the other `conditions`' by name."""
        others = {condition: result.as_json() for condition, result in self.scores.items()}
        return others.pop("none") | {"suite": self.suite, "conditions": others}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `manibench report` reads."""
        write_json(Path(path), self.as_json())


def evaluate_robustness(
    policy: Act,
    env_id: str | None = None,
    *,
    episodes: int = PROTOCOL_EPISODES,
    num_envs: int | None = None,
    seed: int = 0,
    name: str | None = None,
    chunk_steps: int | None = None,
    pictures: str | os.PathLike[str] | None = None,
    **arguments_of_make: Any,
) -> Robustness:
    """Score a policy with no change, under each change of the suite alone, and under all, on the same episodes.

    Any randomisation that the policy was trained with is left out. The arguments are those of `evaluate`, and:

    Args:
        pictures: a folder for CONDITION.png: what the sensors see as the first four episodes start.

    Example:
        print(evaluate_robustness(load_policy("pretrained:PushCube-v1:rgb"), pictures="robustness"))
    """
    if arguments_of_make.get("randomization"):
        raise UsageError("The robustness suite chooses the randomization, so give none.")
    arguments, num_envs = planned(policy, arguments_of_make, episodes, env_id, num_envs, seed, name, chunk_steps)
    if not arguments["sim_backend"].startswith("mujoco"):
        raise UsageError(f"The robustness suite needs a MuJoCo backend, not {arguments['sim_backend']}.")
    if pictures is not None:
        check_writable(Path(pictures, "none.png"))
    scores: dict[str, Evaluation] = {}
    lacking: dict[str, str] = {}
    for condition, keys in CONDITIONS.items():
        amounts = {key: NAMED_AMOUNTS[SUITE][key] for key in keys if key not in lacking}
        if keys and not amounts:
            print(f"The condition {condition} is left out, as it needs {lacking[keys[0]]}.", file=sys.stderr)
            continue
        arguments["randomization"] = amounts or None
        with contextlib.closing(make(**arguments, num_envs=num_envs)) as env:
            assert isinstance(env, TaskEnv)
            lacking = keys_without_effect(env.world)
            scores[condition] = score(env, policy, episodes, seed, name=name, chunk_steps=chunk_steps)
            if pictures is not None:
                _save_picture(env, seed, Path(pictures, f"{condition}.png"))
    return Robustness(scores)


def _save_picture(env: TaskEnv, seed: int, path: Path) -> None:
    """A row for each camera, enlarged with its pixels left sharp."""
    env.reset(seed=episode_seeds(seed, 0, env.num_envs))
    shown = range(min(_PICTURED_EPISODES, env.num_envs))
    strips = []
    for camera in env.camera_names("sensors") or env.camera_names("all"):
        strip = Image.fromarray(torch.cat(list(env.render_envs(shown, [camera]).cpu()), dim=1).numpy())
        scale = max(1, _PICTURE_HEIGHT // strip.height)
        strips.append(strip.resize((scale * strip.width, scale * strip.height), Image.Resampling.NEAREST))
    picture = Image.new("RGB", (max(strip.width for strip in strips), sum(strip.height for strip in strips)))
    for row, strip in enumerate(strips):
        picture.paste(strip, (0, sum(above.height for above in strips[:row])))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        picture.save(scratch, format="png")
