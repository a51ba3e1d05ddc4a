"""`manibench report`"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from manibench.cli.report.curves import draw_curves
from manibench.cli.report.groups import group_runs
from manibench.cli.report.runs import read_runs
from manibench.cli.report.tables import by_task, over_tasks
from manibench.cli.table import format_table, print_table
from manibench.envs import import_tasks
from manibench.envs.utils.files import check_writable


@dataclass(frozen=True)
class Options:
    """Compare methods by the protocol's score, and draw their learning curves."""

    runs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="FOLDER ...")] = (Path("runs/sweep"),)
    """Runs' folders, or folders that hold them."""
    output: Path = Path("report")
    """A folder for table.md, overall.md, results.json, by_steps.png and by_time.png."""
    import_module: str | None = None
    """A module, or a .py file, with your own task or method. Only a run that has no protocol.json needs it."""
    ignore_code: bool = False
    """Pool runs that have the same settings, even if the code was edited between them."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    runs = read_runs(options.runs)
    check_writable(options.output / "table.md")
    groups = group_runs(runs, options.ignore_code)
    options.output.mkdir(parents=True, exist_ok=True)
    for name, title, rows in (
        ("table", "Times and steps: median and range. Success: mean over seeds, and 95 % interval", by_task(groups)),
        ("overall", "Interquartile mean over tasks and seeds, and 95 % interval", over_tasks(groups)),
    ):
        if rows:
            print_table(title, rows)
        (options.output / f"{name}.md").write_text(format_table(rows) + "\n", encoding="utf-8")
    results = {"format_version": 1, "groups": [group.as_json() for group in groups]}
    (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    for name, axis in (("by_steps", "step"), ("by_time", "wall_time")):
        draw_curves(groups, axis, options.output / f"{name}.png")
    print(f"\nWrote {options.output}")
