"""The report's two tables: each method on each task, and each method over its tasks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

from manibench.baselines.runs.schedule import SOLVED
from manibench.cli.report.groups import Group
from manibench.cli.report.runs import Curve

_RATES = ("success_once", "success_at_end")
_DRAWS = 40_000


def by_task(groups: Sequence[Group]) -> list[dict[str, Any]]:
    rows = []
    for group in groups:
        curves = group.curves.values()
        if group.scores:
            rates = {name: _estimate([group], name, trimmed=0) for name in _RATES}
        else:
            rates = {name: _spread([curve[f"eval/{name}"][-1] for curve in curves], ".0%") for name in _RATES}
        rows.append(
            {
                "task": group.task,
                "run": group.label,
                "seeds": len(curves),
                "seconds_to_90%": _spread([_first_solved(curve, "wall_time") for curve in curves], ",.0f"),
                "steps_to_90%": _spread([_first_solved(curve, "step") for curve in curves], ",.0f"),
                "seconds_in_all": _spread([curve["wall_time"][-1] for curve in curves], ",.0f"),
                **rates,
                "scored_by": "the protocol" if group.scores else "the last evaluation (median and range)",
            }
        )
    return rows


def over_tasks(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The interquartile mean of all a method's scored runs, as Agarwal and others (2021) advise."""
    methods = defaultdict(list)
    for group in groups:
        if group.scores:
            methods[group.label].append(group)
    num_tasks = len({group.task for group in groups})
    return [
        {
            "run": label,
            "tasks": f"{len(own)} of {num_tasks}",
            "runs": sum(len(group.scores) for group in own),
            **{name: _estimate(own, name, trimmed=0.25) for name in _RATES},
        }
        for label, own in sorted(methods.items())
    ]


def _estimate(groups: Sequence[Group], name: str, trimmed: float) -> str:
    """The runs' mean rate without the `trimmed` share at each end, and its 95 % interval from a stratified bootstrap.

    Each draw resamples the seeds within each task, and then gives each run a rate that its episodes allow (Jeffreys'
    posterior), so one seed, or seeds that agree, still have an interval.
    """
    generator, rates, draws = np.random.default_rng(0), [], []
    for group in groups:
        episodes = np.array([len(score["episodes"]) for score in group.scores.values()])
        means = np.array([score[name]["mean"] for score in group.scores.values()])
        seeds = generator.integers(len(means), size=(_DRAWS, len(means)))
        draws.append(generator.beta((episodes * means)[seeds] + 0.5, (episodes * (1 - means))[seeds] + 0.5))
        rates += means.tolist()
    value = scipy.stats.trim_mean(rates, trimmed)
    low, high = np.quantile(scipy.stats.trim_mean(np.hstack(draws), trimmed, axis=1), [0.025, 0.975])
    return f"{value:.0%} ({min(low, value):.0%} to {max(high, value):.0%})"


def _spread(values: list[float], form: str) -> str:
    """The median, with the lowest and the highest."""
    numbers = (statistics.median(values), min(values), max(values))
    median, low, high = ("never" if math.isinf(n) else "none" if math.isnan(n) else format(n, form) for n in numbers)
    return median if low == high else f"{median} ({low} to {high})"


def _first_solved(curve: Curve, axis: str) -> float:
    return next((x for x, y in zip(curve[axis], curve["eval/success_once"], strict=True) if y >= SOLVED), math.inf)
