"""Our baselines' curves and scores, which come with the package. docs/ship_reference.py adds a file to this folder."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from manibench.cli.report.groups import Group, Seed
from manibench.cli.report.runs import Curve
from manibench.envs.tasks import TASKS

FOLDER = Path(__file__).parent


def reference_groups(beside: Sequence[Group]) -> list[Group]:
    """Those on the same tasks and the same kind of observation; or beside nothing, all of them."""
    groups = [_group(json.loads(file.read_bytes())) for file in sorted(FOLDER.glob("*.json"))]
    if not beside:
        return groups
    wanted = {_setting(group) for group in beside}
    for task, seen in sorted(wanted - {_setting(group) for group in groups}):
        print(f"There is no reference result for {task} from {seen}.", file=sys.stderr)
    return [group for group in groups if _setting(group) in wanted]


def _setting(group: Group) -> tuple[str, str]:
    return group.task, "state" if group.settings["obs_mode"].startswith("state") else "pixels"


def _group(stored: dict[str, Any]) -> Group:
    settings, seeds = stored["settings"], {int(seed): each for seed, each in stored["seeds"].items()}
    departures = stored["departures"]
    if (then := settings["task_version"]) != (now := TASKS[settings["env_id"]].version):
        departures = [*departures, f"version {then} of the task, which is now at {now}"]
    return Group(
        settings=settings,
        label=f"reference {stored['label']}",
        scores={seed: each["score"] for seed, each in seeds.items()},
        episodes=stored["episodes"],
        departures=departures,
        failed_parity=stored["failed_parity"],
        curves=_curves(seeds, "curve"),
        starts=_curves(seeds, "start"),
        is_timed=False,
    )


def _curves(seeds: dict[int, Any], name: str) -> dict[Seed, Curve]:
    """They have no times, which would be those of another machine than the user's."""
    return {seed: each[name] | {"wall_time": [math.nan] * len(each[name]["step"])} for seed, each in seeds.items()}
