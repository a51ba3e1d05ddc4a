"""`manibench join`"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from manibench.data.trajectories.parts import part_files, unfinished_folder
from manibench.data.trajectories.writer import TrajectoryWriter, read_header
from manibench.envs import UsageError


@dataclass(frozen=True)
class Options:
    """Make NAME.h5 and NAME.json of the episodes that a stopped recording left in NAME.unfinished."""

    trajectory: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="NAME.h5")]
    """The file to make, or the folder."""


def main(argv: Sequence[str], prog: str) -> None:
    path = tyro.cli(Options, args=argv, prog=prog, use_underscores=True).trajectory
    if path.suffix not in (".h5", ".unfinished"):
        raise UsageError(f"Name a trajectory's .h5 file or its .unfinished folder, got {path}.")
    folder = unfinished_folder(path)
    if not part_files(folder):
        raise UsageError(f"There is nothing to join: {folder} {'is empty' if folder.exists() else 'does not exist'}.")
    writer = TrajectoryWriter(path.with_suffix(".h5"), read_header(folder))
    writer.finish(cut_short=True)
    print(f"Wrote {writer.count:,} episodes to {writer.path}.")
