"""`manibench report`"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from manibench.cli.report.curves import draw_curves
from manibench.cli.report.groups import read_groups
from manibench.cli.table import format_table, print_table
from manibench.envs.utils.files import check_writable


@dataclass(frozen=True)
class Options:
    """Draw learning curves and a table from runs. Only runs that differ in nothing but their seed are pooled."""

    runs: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs/sweep"),)
    """Runs' folders, or folders that hold them."""
    output: Path = Path("report")
    """A folder for table.md, results.json, by_steps.png and by_time.png."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    groups = read_groups(options.runs)
    check_writable(options.output / "table.md")
    options.output.mkdir(parents=True, exist_ok=True)
    rows = [group.summary() for group in groups]
    print_table("Medians over the seeds, with the lowest and the highest", rows)
    (options.output / "table.md").write_text(format_table(rows) + "\n", encoding="utf-8")
    results = {"format_version": 1, "groups": [group.as_json() for group in groups]}
    (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    for name, axis in (("by_steps", "step"), ("by_time", "wall_time")):
        draw_curves(groups, axis, options.output / f"{name}.png")
    print(f"\nWrote {options.output}")
