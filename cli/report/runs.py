"""Reads the finished runs, and scores those that have no score yet."""

import contextlib
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manibench.baselines import Config, evaluate, load_policy
from manibench.baselines.evaluation.settings import EvaluationSettings
from manibench.baselines.migrations import UNRECORDED
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.record import MethodRecord
from manibench.baselines.runs import run_files
from manibench.baselines.runs.config import FileSettings, MachineSettings, TrackingSettings
from manibench.baselines.runs.description import describe_score
from manibench.baselines.settings import field_types
from manibench.cli.report.scores import Score, checked_score
from manibench.envs import UsageError
from manibench.envs.utils.files import write_json

COLUMNS = ("step", "wall_time", "eval/success_once", "eval/success_at_end", "eval/return")

Curve = dict[str, list[float]]
"""The `COLUMNS` of a run's evaluations."""

_PROVENANCE = ("sim_backend", "task_version", "began_on_task_version", "preset", "preset_version", "ranks")
_INCIDENTAL_GROUPS = (EvaluationSettings, FileSettings, MachineSettings, TrackingSettings)
_INCIDENTAL = {
    *(name for kind in _INCIDENTAL_GROUPS for name in field_types(kind)),
    *Config.derived, "seed", "import_module", "compile", "cudagraphs", "own_flags", "given_flags",
} - {"stop_at_success"}  # fmt: skip
"""The settings that do not affect what is learned."""


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    seed: int
    settings: dict[str, Any]
    """All that affects what is learned, but for the seed."""
    given_flags: list[str]
    record: MethodRecord
    curve: Curve
    start: Curve
    """The brief measurement at step 0 of a run that has no evaluation there; or else no point."""
    env_kwargs: dict[str, Any]


def read_runs(root: Path) -> list[FinishedRun]:
    runs = []
    for folder in sorted(path.parent.resolve() for path in root.rglob("metrics.jsonl")):
        if folder.name.startswith(f"{run_files.ABANDONED}-"):
            continue
        if run_files.is_finished(folder):
            runs.append(_read_run(folder))
        else:
            print(f"{folder} has not finished, and is left out.", file=sys.stderr)
    return runs


def protocol_score(run: FinishedRun) -> Score | None:
    """The run's protocol.json. Without one, its final checkpoint is scored now, if that can be done."""
    if (score := run_files.read_score(run.folder, int(run.curve["step"][-1]))) is not None:
        return checked_score(score, run.folder / "protocol.json")
    path = run.folder / "final_ckpt.pt"
    try:
        policy = load_policy(path)
        print(f"Scoring {path} by the protocol.", file=sys.stderr)
        score = describe_score(evaluate(policy, sim_backend=run.settings["sim_backend"]), read_checkpoint(path), path)
    except UsageError as error:
        print(f"{run.folder} has no score by the protocol. {error}", file=sys.stderr)
        return None
    with contextlib.suppress(OSError):  # It only saves time in the next report.
        write_json(run.folder / "protocol.json", score)
    return score


def _code(code: dict[str, Any] | None) -> str:
    """The digests of the code that trained the run, in order."""
    return UNRECORDED if code is None else " then ".join(each["digest"] for each in (*code["earlier"], code))


def _read_run(folder: Path) -> FinishedRun:
    description, record = run_files.read_description(folder), run_files.read_method(folder)
    flags = description["config"]
    settings = {name: value for name, value in flags.items() if name not in _INCIDENTAL}
    settings |= {name: description.get(name) for name in _PROVENANCE}
    settings |= {name: getattr(record, name) for name in ("algorithm", "method_class", "network", "loss", "wrappers")}
    settings |= {"from_demos": bool(description["demos"] or flags["demos"]), "code": _code(description["code"])}
    settings |= {"make_agent": record.make_agent, "agent": record.network and record.agent}
    rows = run_files.read_metrics(folder)
    given = [*description["given_flags"], *record.flags]
    curve, start = _curve(rows, "eval/"), _curve(rows, "start/")
    return FinishedRun(folder, flags["seed"], settings, given, record, curve, start, description["env_kwargs"])


def _curve(rows: list[dict[str, Any]], prefix: str) -> Curve:
    own = [row for row in rows if f"{prefix}episodes" in row]
    tags = {name: name.replace("eval/", prefix) for name in COLUMNS}
    return {name: [math.nan if row.get(tag) is None else row[tag] for row in own] for name, tag in tags.items()}
