"""Sorts runs and scores into those that may be pooled, and names them."""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from manibench.baselines import Config
from manibench.baselines.evaluation.departures import MODES
from manibench.baselines.evaluation.intervals import Estimate, over_seeds
from manibench.baselines.runs.description import own_departures
from manibench.cli.report.runs import Curve, FinishedRun, protocol_score
from manibench.cli.report.scores import Score
from manibench.envs.tasks.parity import failed_parity_checks

_ALWAYS_NAMED = ("obs_mode", "sim_backend", "preset")

Seed = int | str
"""A run's seed, or the name of a score's file."""


@dataclass(frozen=True)
class Group:
    """One method on one task."""

    settings: dict[str, Any]
    label: str
    """The same for the same method on another task."""
    scores: dict[Seed, Score]
    """Each seed's; or none at all, if one is missing."""
    episodes: int
    """The fewest in any of those scores."""
    departures: list[str]
    """Those of any of its scores."""
    failed_parity: str | None
    curves: dict[Seed, Curve] = field(default_factory=dict)
    """There are none for a policy that was trained elsewhere."""
    starts: dict[Seed, Curve] = field(default_factory=dict)
    is_timed: bool = True
    """Whether the curves have times."""

    @property
    def task(self) -> str:
        return self.settings["env_id"]

    def rates(self, name: str) -> dict[Seed, float]:
        """Each seed's score, or without scores its last evaluation."""
        if self.scores:
            return {seed: score[name]["mean"] for seed, score in self.scores.items()}
        return {seed: curve[f"eval/{name}"][-1] for seed, curve in self.curves.items()}

    def curve_from_the_start(self, seed: Seed) -> Curve:
        return {name: self.starts[seed][name] + values for name, values in self.curves[seed].items()}

    def by_condition(self) -> dict[str, "Group"]:
        """With its scores under each condition of the robustness suite, if it has those."""
        if not (names := self.settings.get("conditions")):
            return {}
        changed = {name: {seed: each["conditions"][name] for seed, each in self.scores.items()} for name in names}
        return {"none": self} | {name: replace(self, scores=scores) for name, scores in changed.items()}

    def as_json(self) -> dict[str, Any]:
        curves = {
            seed: {name: [None if math.isnan(n) else n for n in values] for name, values in curve.items()}
            for seed, curve in self.curves.items()
        }
        kept = ("success_once", "success_at_end", "return", "departures", "failed_parity")
        scores = {seed: {name: score.get(name) for name in kept} for seed, score in self.scores.items()}
        return {"label": self.label, "settings": self.settings, "seeds": curves, "protocol": scores}


def estimate(groups: Sequence[Group], name: str) -> Estimate:
    """One method's mean rate over these tasks."""
    episodes = sum(group.episodes for group in groups)
    return over_seeds([list(group.rates(name).values()) for group in groups], episodes)


def departures_of(groups: Sequence[Group]) -> str:
    """One method's, in words. Those that it does not have on all these tasks name theirs."""
    tasks = defaultdict(list)
    for group in groups:
        for departure in group.departures:
            tasks[departure].append(group.task)
    return "; ".join(each if len(own) == len(groups) else f"{each} ({', '.join(own)})" for each, own in tasks.items())


def group_scores(scores: Mapping[Path, Score]) -> list[Group]:
    """Pool the scores that have one name and differ in nothing that they depend on. Each file counts as a seed."""
    pools: dict[str, dict[Path, Score]] = defaultdict(dict)
    for path, score in scores.items():
        pool = pools[json.dumps(_score_settings(path, score))]
        if score in pool.values():
            print(f"{path} repeats another score, and is left out.", file=sys.stderr)
        else:
            pool[path] = score
    every, groups = [json.loads(key) for key in pools], []
    for settings, pool in zip(every, pools.values(), strict=True):
        rivals = [each for each in every if (each["name"], each["env_id"]) == (settings["name"], settings["env_id"])]
        named = {name: value for name, value in settings.items() if name != "conditions"}
        label = ", ".join([settings["name"], *_differences(named, rivals)])
        has_own_stems = len({path.stem for path in pool}) == len(pool)
        own: dict[Seed, Score] = {path.stem if has_own_stems else str(path): score for path, score in pool.items()}
        first = next(iter(pool.values()))
        groups.append(Group(settings, label, own, _episodes(own), first["departures"], first["failed_parity"]))
    return groups


def _episodes(scores: Mapping[Seed, Score]) -> int:
    return min((len(score["episodes"]) for score in scores.values()), default=0)


def _score_settings(path: Path, score: Score) -> dict[str, Any]:
    """Its `name` says what it was trained with, as a run's does. Without one that the user gave, it stands alone."""
    given = score["name"] or score.get("method_record", {}).get("label") or str(path.with_suffix(""))
    seen = score["env_kwargs"]["obs_mode"]
    aids = _aids(
        seen != "state" and score.get("simulator_state_in_training"), score.get("trained_with", {}).get("demos")
    )
    return {
        "name": f"{given}, {seen}{aids}, {score['sim_backend']}",
        "obs_mode": seen,
        **{name: score["env_kwargs"][name] for name in ("env_id", *MODES)},
        **{name: score.get(name) for name in ("task_version", "chunk_steps", "suite")},
        "departures": "; ".join(score["departures"]) or None,
        "conditions": list(score.get("conditions", ())),
    }


def _aids(simulator_state: object, demonstrations: object) -> str:
    aids = " with simulator state in training" if simulator_state else ""
    return aids + (", from demonstrations" if demonstrations else "")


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
    return [_group(pool, label) for pool, label in zip(pools, _labels(pools), strict=True)]


def _group(pool: list[FinishedRun], label: str) -> Group:
    settings = pool[0].settings
    scores: dict[Seed, Score] = {run.seed: score for run in pool if (score := protocol_score(run)) is not None}
    if len(scores) == len(pool):
        departures = list(dict.fromkeys(each for score in scores.values() for each in score["departures"]))
        failed = scores[pool[0].seed]["failed_parity"]
    else:
        scores, departures = {}, own_departures(pool[0].env_kwargs)
        failed = failed_parity_checks(settings["env_id"], settings["sim_backend"])
    curves: dict[Seed, Curve] = {run.seed: run.curve for run in pool}
    starts: dict[Seed, Curve] = {run.seed: run.start for run in pool}
    return Group(settings, label, scores, _episodes(scores), departures, failed, curves, starts)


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
    words[0] += _aids(run.settings["privileged"], run.settings["from_demos"])
    if run.settings.get("encoder") and run.record.network is None:
        words.insert(1, run.settings["encoder"])
    if run.settings["control_mode"] != Config.control_mode and "control_mode" not in run.given_flags:
        words.append(str(run.settings["control_mode"]))
    if run.settings["checkpoint"]:
        words[0] += ", from a checkpoint"
    return ", ".join([run.settings["method"] or run.record.summary() or run.record.algorithm.upper(), *words])
