"""The policies that come with the package. docs/results.md has their scores, and docs/ship_policy.py adds one."""

import os
from pathlib import Path

from manibench.envs.utils.errors import UsageError

PREFIX = "pretrained:"
FOLDER = Path(__file__).parent


def pretrained_policies() -> list[str]:
    """The names that stand for a checkpoint wherever one is taken, such as `pretrained:PickCube-v1:rgb`."""
    return sorted(_files())


def checkpoint_file(path: str | os.PathLike[str]) -> Path:
    """The file that a pretrained policy's name stands for. Any other path stands for itself."""
    name = os.fspath(path)
    if not name.startswith(PREFIX):
        return Path(path)
    if file := _files().get(name.removesuffix(":state")):
        return file
    raise UsageError(f"There is no {name}. The pretrained policies are:\n  " + "\n  ".join(pretrained_policies()))


def output_beside(path: str | os.PathLike[str]) -> Path:
    """The path next to which a checkpoint's exports and videos go. For a pretrained one it is not in the package."""
    return Path("runs", "pretrained", checkpoint_file(path).name) if os.fspath(path).startswith(PREFIX) else Path(path)


def _files() -> dict[str, Path]:
    """They are called TASK.state.pt and TASK.rgb.pt."""
    return {PREFIX + file.stem.removesuffix(".state").replace(".", ":"): file for file in FOLDER.glob("*.pt")}
