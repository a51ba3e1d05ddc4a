"""`manibench export`"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from manibench.baselines.checkpoints import export_for_maniskill


@dataclass(frozen=True)
class Options:
    """Convert a checkpoint for another program."""

    checkpoint: tyro.conf.Positional[Path]
    """Such as runs/NAME/final_ckpt.pt."""
    format: Literal["maniskill"]
    """maniskill: the bare state dict of ManiSkill's PPO scripts, from a run with --preset maniskill."""
    output: Path | None = None
    """By default, NAME.maniskill.pt beside the checkpoint."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    output = options.output or options.checkpoint.parent / f"{options.checkpoint.stem}.maniskill.pt"
    export_for_maniskill(options.checkpoint, output)
    print(f"Wrote {output}")
