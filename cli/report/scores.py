"""Reads the JSON files of `evaluate`, of any version."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from manibench.baselines.evaluation.departures import MODES, episode_departures, task_departures
from manibench.baselines.evaluation.scores import RATES, RESULTS_FORMAT_VERSION
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.parity import failed_parity_checks
from manibench.envs.utils.errors import DamagedFileError, UsageError, check_float, check_int, check_mapping
from manibench.envs.utils.tensors import leaves

Score = dict[str, Any]
"""As docs/formats.md describes it."""


def score_files(path: Path) -> Iterator[tuple[Path, Score]]:
    """A file must be a score. A folder's other JSON files are passed over, as are its runs' own protocol.json."""
    if not path.is_dir():
        yield path, checked_score(_read_json(path), path)
        return
    for file in sorted(filter(Path.is_file, path.rglob("*.json"))):
        if file.name == "protocol.json" and any((run / "config.json").exists() for run in file.parents[:2]):
            continue
        try:
            content = _read_json(file)
        except DamagedFileError as error:
            print(f"{error} It is left out.", file=sys.stderr)
            continue
        if isinstance(content, dict) and "departures" in content:
            yield file, checked_score(content, file)


def checked_score(content: Any, path: Path) -> Score:
    """In today's format, with the scores of its robustness `conditions`, if it has any."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > RESULTS_FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this manibench reads up to {RESULTS_FORMAT_VERSION}. Upgrade it."
        )
    try:
        _check(content)
        score = _upgraded_from_1(content) if version == 1 else content
        _check_texts(score["name"] or "", score["failed_parity"] or "", *(score["env_kwargs"][mode] for mode in MODES))
        for condition in check_mapping("conditions", score.get("conditions", {})).values():
            _check(condition)
    except (KeyError, TypeError, UsageError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DamagedFileError(f"{path} is not a score that `evaluate` wrote: {cause}.") from error
    return score


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{path} is not JSON: {error}.") from error


def _check(score: Any) -> None:
    check_int("format_version", check_mapping("its content", score)["format_version"])
    check_int("seed", score["seed"], 0, 2**32 - 1)
    check_int("the number of its episodes", len(score["episodes"]))
    for rate in RATES:
        check_float(rate, score[rate]["mean"], 0, 1)
    _check_texts(score["sim_backend"], score["env_kwargs"]["env_id"], *score["departures"])


def _check_texts(*values: Any) -> None:
    for value in values:
        if not isinstance(value, str):
            raise UsageError(f"{value!r} should be text")


def _upgraded_from_1(score: Score) -> Score:
    """Version 1 has all the arguments, but its departures leave out the cameras, the robot and the episodes."""
    # For several robots, the control mode was a dict of one mode for each.
    arguments = score["env_kwargs"] | {"control_mode": next(leaves(score["env_kwargs"]["control_mode"]), None)}
    score = score | {"env_kwargs": arguments}
    if arguments["env_id"] not in TASKS:  # Without its defaults, all its fields would seem to be changed.
        arguments = {name: arguments[name] for name in ("env_id", "sensor_configs") if name in arguments}
    found = [*score["departures"], *task_departures(arguments)]
    found += episode_departures(len(score["episodes"]), score["seed"])
    failed = failed_parity_checks(arguments["env_id"], score["sim_backend"])
    return score | {
        "departures": list(dict.fromkeys(found)),
        "failed_parity": failed,
        "name": None,
        "chunk_steps": None,
    }
