"""`manibench report`"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from manibench.cli.report.figures import figure_files
from manibench.cli.report.formats import Rows, as_csv, as_latex
from manibench.cli.report.groups import Group, group_runs, group_scores
from manibench.cli.report.reference import reference_groups
from manibench.cli.report.runs import FinishedRun, read_runs
from manibench.cli.report.scores import Score, score_files
from manibench.cli.report.tables import SPEED_COLUMNS, by_condition, by_task, over_tasks
from manibench.cli.table import format_table, print_table
from manibench.envs import UsageError, import_tasks
from manibench.envs.utils.files import atomic_path, check_writable

_TABLES = {
    "table": (by_task, "Times and steps: median and range. Success: mean over seeds, and 95 % interval"),
    "overall": (over_tasks, "Mean over tasks and seeds, and 95 % interval"),
    "robustness": (by_condition, "Robustness: mean over seeds, and 95 % interval"),
}


@dataclass(frozen=True)
class Options:
    """Compare methods by the protocol's score, in tables and figures for a paper."""

    runs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="PATH ...")] = ()
    """Runs' folders, JSON files of `evaluate`, or folders that hold either. By default, runs/sweep."""
    reference: bool = False
    """Add our baselines' results on the same tasks, which come with the package. With no PATH, show all of those."""
    output: Path = Path("report")
    """A folder for the tables (Markdown, CSV and LaTeX), the figures (PDF and PNG) and results.json."""
    import_module: str | None = None
    """A module, or a .py file, with your own task or method. Only a run that has no protocol.json needs it."""
    ignore_code: bool = False
    """Pool runs that have the same settings, even if the code was edited between them."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    check_writable(options.output / "table.md")
    groups = _read_groups(options) if options.runs or not options.reference else []
    groups += reference_groups(beside=groups) if options.reference else []
    groups.sort(key=lambda group: (group.task, group.label))
    results = {"format_version": 1, "groups": [group.as_json() for group in groups]}
    texts = _table_files(groups) | {"results.json": json.dumps(results, indent=1) + "\n"}
    files = {name: text.encode(errors="replace") for name, text in texts.items()} | figure_files(groups)
    options.output.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with atomic_path(options.output / name) as scratch:
            scratch.write_bytes(content)
    print(f"\nWrote to {options.output}: {', '.join(files)}")


def _read_groups(options: Options) -> list[Group]:
    runs: dict[Path, FinishedRun] = {}
    scores: dict[Path, Score] = {}
    paths = options.runs or (Path("runs/sweep"),)
    for path in paths:
        if not path.exists():
            raise UsageError(f"There is no finished run in {path}, which does not exist.")
        own_runs, own_scores = read_runs(path), dict(score_files(path))
        if not own_runs and not own_scores and not any(path.rglob("metrics.jsonl")):
            raise UsageError(f"There is no finished run in {path}, and no JSON file of `evaluate`.")
        runs |= {run.folder: run for run in own_runs}
        scores |= own_scores
    groups = [*group_runs([runs[folder] for folder in sorted(runs)], options.ignore_code), *group_scores(scores)]
    if not groups:
        raise UsageError(f"There is no finished run in {', '.join(map(str, paths))}.")
    return groups


def _table_files(groups: Sequence[Group]) -> dict[str, str]:
    """The tables that have rows, by file name. It prints them too."""
    files = {}
    for name, (build, title) in _TABLES.items():
        if rows := build(groups):
            print_table(title, rows)
            files[f"{name}.md"], files[f"{name}.csv"] = format_table(rows) + "\n", as_csv(rows)
            files[f"{name}.tex"] = as_latex(_without(rows, "seeds", *SPEED_COLUMNS, "control_mode", "scored_by"))
    if trained := by_task([group for group in groups if group.curves]):  # A page has no room for these beside scores.
        files["speed.tex"] = as_latex(
            [{key: row[key] for key in ("task", "run", *SPEED_COLUMNS, "notes")} for row in trained]
        )
    return files


def _without(rows: Rows, *columns: str) -> list[dict[str, Any]]:
    return [{name: value for name, value in row.items() if name not in columns} for row in rows]
