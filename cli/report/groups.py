"""Sorts runs into those that may be pooled."""

import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manibench.baselines.runs.run_files import is_finished, read_description, read_metrics
from manibench.baselines.runs.schedule import SOLVED
from manibench.envs import UsageError

COLUMNS = ("step", "wall_time", "eval/success_once", "eval/success_at_end", "eval/return")

_PROVENANCE = ("sim_backend", "task_version", "preset", "preset_version", "ranks")
_INCIDENTAL = (
    "seed", "exp_name", "run_dir", "resume", "save_model", "checkpoint_minutes", "keep_checkpoints", "track",
    "wandb_project_name", "wandb_entity", "wandb_group", "batch_size", "minibatch_size", "num_iterations",
)  # fmt: skip
_ALWAYS_NAMED = ("obs_mode", "sim_backend", "preset")


@dataclass(frozen=True)
class Group:
    settings: dict[str, Any]
    label: str
    """Its observations, backend and preset, and whatever else tells it from the task's other groups."""
    curves: dict[int, dict[str, list[float]]]
    """For each seed, the `COLUMNS` of its evaluations."""

    @property
    def task(self) -> str:
        return self.settings["env_id"]

    def summary(self) -> dict[str, Any]:
        def spread(values: list[float], form: str) -> str:
            numbers = (statistics.median(values), min(values), max(values))
            median, low, high = (
                "never" if math.isinf(n) else "none" if math.isnan(n) else format(n, form) for n in numbers
            )
            return median if low == high else f"{median} ({low} to {high})"

        def first_solved(curve: dict[str, list[float]], axis: str) -> float:
            return next(
                (x for x, y in zip(curve[axis], curve["eval/success_once"], strict=True) if y >= SOLVED), math.inf
            )

        curves = self.curves.values()
        return {
            "task": self.task,
            "run": self.label,
            "seeds": len(curves),
            "seconds_to_90%": spread([first_solved(curve, "wall_time") for curve in curves], ",.0f"),
            "steps_to_90%": spread([first_solved(curve, "step") for curve in curves], ",.0f"),
            "seconds_in_all": spread([curve["wall_time"][-1] for curve in curves], ",.0f"),
            "success_once": spread([curve["eval/success_once"][-1] for curve in curves], ".0%"),
            "success_at_end": spread([curve["eval/success_at_end"][-1] for curve in curves], ".0%"),
        }

    def as_json(self) -> dict[str, Any]:
        curves = {
            seed: {k: [None if math.isnan(n) else n for n in v] for k, v in c.items()}
            for seed, c in self.curves.items()
        }
        return {"settings": self.settings, "seeds": curves}


def read_groups(folders: Sequence[Path]) -> list[Group]:
    """Of the finished runs."""
    pooled: dict[str, dict[int, dict[str, list[float]]]] = defaultdict(dict)
    for run in sorted({path.parent.resolve() for folder in folders for path in folder.rglob("metrics.jsonl")}):
        if not is_finished(run):
            print(f"{run} has not finished, and is left out.", file=sys.stderr)
            continue
        description, rows = read_description(run), [row for row in read_metrics(run) if "eval/episodes" in row]
        settings = {name: value for name, value in description["config"].items() if name not in _INCIDENTAL}
        curves = pooled[json.dumps(settings | {name: description.get(name) for name in _PROVENANCE}, sort_keys=True)]
        if (seed := description["config"]["seed"]) in curves:
            print(f"{run} repeats another run with seed {seed}, and is left out.", file=sys.stderr)
            continue
        curves[seed] = {name: [math.nan if row.get(name) is None else row[name] for row in rows] for name in COLUMNS}
    if not pooled:
        raise UsageError(f"There is no finished run in {', '.join(map(str, folders))}.")
    every = [json.loads(key) for key in pooled]
    groups = [Group(each, _label(each, every), curves) for each, curves in zip(every, pooled.values(), strict=True)]
    return sorted(groups, key=lambda group: (group.task, group.label))


def _label(settings: dict[str, Any], every: list[dict[str, Any]]) -> str:
    alike = [other for other in every if all(other[name] == settings[name] for name in ("env_id", *_ALWAYS_NAMED))]
    differing = [name for name, value in settings.items() if any(other.get(name) != value for other in alike)]
    words = [settings[name] for name in _ALWAYS_NAMED]
    if settings.get("privileged"):
        words[0] += " with simulator state in training"
    return ", ".join([*words, *(f"{name}={settings[name]}" for name in differing if name != "privileged")])
