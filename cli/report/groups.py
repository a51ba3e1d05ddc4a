"""Sorts runs into those that may be pooled, and names them."""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from manibench.cli.report.runs import Curve, FinishedRun, protocol_score

_ALWAYS_NAMED = ("obs_mode", "sim_backend", "preset")


@dataclass(frozen=True)
class Group:
    """One method on one task."""

    settings: dict[str, Any]
    label: str
    """The same for the same method on another task."""
    curves: dict[int, Curve]
    """By seed."""
    scores: dict[int, dict[str, Any]]
    """Each seed's protocol.json; or none at all, if one is missing."""

    @property
    def task(self) -> str:
        return self.settings["env_id"]

    def as_json(self) -> dict[str, Any]:
        curves = {
            seed: {name: [None if math.isnan(n) else n for n in values] for name, values in curve.items()}
            for seed, curve in self.curves.items()
        }
        kept = ("success_once", "success_at_end", "return", "departures")
        scores = {seed: {name: score[name] for name in kept} for seed, score in self.scores.items()}
        return {"label": self.label, "settings": self.settings, "seeds": curves, "protocol": scores}


def group_runs(runs: Sequence[FinishedRun], ignore_code: bool = False) -> list[Group]:
    """Pool the runs that differ in nothing that affects learning but their seed."""
    codes: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        codes[json.dumps(run.settings | {"code": None}, sort_keys=True)].add(run.settings["code"])
    if any(len(each) > 1 for each in codes.values()):
        advice = "They are pooled." if ignore_code else "They are listed apart. --ignore_code pools them."
        print(f"Some runs have the same settings, but were made by different code. {advice}", file=sys.stderr)
    if ignore_code:
        runs = [replace(run, settings=run.settings | {"code": None}) for run in runs]
    by_settings: dict[str, dict[int, FinishedRun]] = defaultdict(dict)
    for run in runs:
        if by_settings[json.dumps(run.settings, sort_keys=True)].setdefault(run.seed, run) is not run:
            print(f"{run.folder} repeats another run with seed {run.seed}, and is left out.", file=sys.stderr)
    pools = [list(by_seed.values()) for by_seed in by_settings.values()]
    groups = []
    for pool, label in zip(pools, _labels(pools), strict=True):
        scores = {run.seed: score for run in pool if (score := protocol_score(run)) is not None}
        if departures := next(iter(scores.values()), {}).get("departures"):
            label += f", NOT the protocol's task: {'; '.join(departures)}"
        curves = {run.seed: run.curve for run in pool}
        groups.append(Group(pool[0].settings, label, curves, scores if len(scores) == len(pool) else {}))
    return sorted(groups, key=lambda group: (group.task, group.label))


def _labels(pools: list[list[FinishedRun]]) -> list[str]:
    """The method's name, and only as many of its settings as tell it from others of that name.

    The flags that the user gave are tried first, since the presets' values differ from task to task. Runs that the
    user has named with --method are one method over all tasks, whatever flags each task was given.
    """
    runs = [pool[0] for pool in pools]
    brief, full = [], []
    for run in runs:
        namesakes = [other for other in runs if _name(other) == _name(run)]
        on_task = [other for other in namesakes if other.settings["env_id"] == run.settings["env_id"]]
        rivals = on_task if run.settings["method"] else namesakes
        given = _differences(_given(run), [_given(other) for other in rivals])
        resolved = _differences(run.settings, [other.settings for other in on_task])
        brief.append((run.settings["env_id"], ", ".join([_name(run), *given])))
        full.append(", ".join([_name(run), *resolved]))
    counts = Counter(brief)
    return [short[1] if counts[short] == 1 else long for short, long in zip(brief, full, strict=True)]


def _given(run: FinishedRun) -> dict[str, Any]:
    named = (
        name for name in run.given_flags if name in run.settings and name not in ("env_id", "demos", *_ALWAYS_NAMED)
    )
    return {name: run.settings[name] for name in named}


def _differences(own: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    return [f"{name}={value}" for name, value in own.items() if any(other.get(name) != value for other in others)]


def _name(run: FinishedRun) -> str:
    words = [run.settings[name] for name in _ALWAYS_NAMED]
    if run.settings["privileged"]:
        words[0] += " with simulator state in training"
    if run.settings["from_demos"]:
        words[0] += ", from demonstrations"
    if run.settings["checkpoint"]:
        words[0] += ", from a checkpoint"
    return ", ".join([run.settings["method"] or run.record.summary() or run.record.algorithm.upper(), *words])
