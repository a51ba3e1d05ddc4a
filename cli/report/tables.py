"""The report's tables: each method on each task, over its tasks, and under each condition of the robustness suite."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import scipy.stats

from manibench.baselines.evaluation.scores import RATES
from manibench.baselines.runs.schedule import SOLVED
from manibench.cli.report.groups import Group, departures_of, estimate
from manibench.cli.report.runs import Curve

SPEED_COLUMNS = ("seconds_to_90%", "steps_to_90%", "seconds_in_all")


def by_task(groups: Sequence[Group]) -> list[dict[str, Any]]:
    rows = []
    for group in groups:
        rates: dict[str, Any]
        if group.scores:
            rates = {rate: estimate([group], rate) for rate in RATES}
            scored_by = "the protocol, with departures" if group.departures else "the protocol"
        else:
            rates = {rate: _spread(list(group.rates(rate).values()), ".0%") for rate in RATES}
            scored_by = "the last evaluation (median and range)"
        rows.append(
            {
                "task": group.task,
                "run": group.label,
                "seeds": len(group.scores or group.curves),
                **_speed(group),
                **rates,
                "each_seed": _each_seed(group),
                "control_mode": group.settings["control_mode"],
                "scored_by": scored_by,
                "notes": _notes([group]),
            }
        )
    return rows


def over_tasks(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """With the interquartile mean of all a method's scored runs, as Agarwal and others (2021) advise."""
    methods = defaultdict(list)
    for group in groups:
        if group.scores:
            methods[group.label].append(group)
    num_tasks, rows = len({group.task for group in groups}), []
    for label, own in sorted(methods.items()):
        successes = [rate for group in own for rate in group.rates("success_once").values()]
        rows.append(
            {
                "run": label,
                "tasks": f"{len(own)} of {num_tasks}",
                "runs": len(successes),
                **{rate: estimate(own, rate) for rate in RATES},
                "interquartile_mean": f"{scipy.stats.trim_mean(successes, 0.25):.0%}",
                "notes": _notes(own),
            }
        )
    return rows


def by_condition(groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [
        {
            "task": group.task,
            "run": group.label,
            "condition": condition,
            **{rate: estimate([changed], rate) for rate in RATES},
            "each_seed": _each_seed(changed),
            "notes": f"Suite {group.settings['suite']}. {_notes([group])}".strip(),
        }
        for group in groups
        for condition, changed in group.by_condition().items()
    ]


def _each_seed(group: Group) -> str:
    return ", ".join(f"{rate:.0%}" for _, rate in sorted(group.rates("success_once").items()))


def _notes(groups: Sequence[Group]) -> str:
    """What the scores of one method on these tasks depend on."""
    notes = [f"Departures: {departures}."] if (departures := departures_of(groups)) else []
    notes += [
        f"{each.task} fails parity with ManiSkill: {each.failed_parity}." for each in groups if each.failed_parity
    ]
    if any(len(group.scores) == 1 for group in groups):
        notes.append("With one seed, the interval leaves out the spread between seeds.")
    if not all(group.scores for group in groups):
        notes.append("Not the protocol's score, but the last evaluation in training.")
    return " ".join(notes)


def _speed(group: Group) -> dict[str, str]:
    """Empty for a policy that was trained elsewhere."""
    curves = list(group.curves.values())
    timed = curves if group.is_timed else []
    columns = (
        [_first_solved(curve, "wall_time") for curve in timed],
        [_first_solved(curve, "step") for curve in curves],
        [curve["wall_time"][-1] for curve in timed],
    )
    return {name: _spread(each, ",.0f") if each else "" for name, each in zip(SPEED_COLUMNS, columns, strict=True)}


def _spread(values: list[float], form: str) -> str:
    """The median, with the lowest and the highest."""
    numbers = (statistics.median(values), min(values), max(values))
    median, low, high = ("never" if math.isinf(n) else "none" if math.isnan(n) else format(n, form) for n in numbers)
    return median if low == high else f"{median} ({low} to {high})"


def _first_solved(curve: Curve, axis: str) -> float:
    return next((x for x, y in zip(curve[axis], curve["eval/success_once"], strict=True) if y >= SOLVED), math.inf)
