"""Replays here the episodes of ManiSkill's motion planner, which made its official demonstrations."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from manibench.cli.parity.check import Check
from manibench.cli.replay.replayer import Replayer
from manibench.data.trajectories.batch import load_batch
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError, make
from manibench.envs.utils.cache import cache_dir, writable
from manibench.envs.utils.files import Scratch

PLANNED_TASKS = (
    "LiftPegUpright-v1", "PegInsertionSide-v1", "PickCube-v1", "PlaceSphere-v1", "PlugCharger-v1", "PullCube-v1",
    "PullCubeTool-v1", "PushCube-v1", "StackCube-v1", "StackPyramid-v1",
)  # fmt: skip
_FIRST_SEED = 5000
"""The contact model was fitted on seeds below 500."""
_OLD_NUMPY = ("numpy==1.26.4", "scipy==1.13.1")
"""The planner's compiled part crashes under NumPy 2."""
_SHARE = "planner: episodes that end in success here (%)"


def planner_checks(env_id: str, count: int) -> Iterator[Check]:
    return replay_checks(_recording(env_id, count), count)


def replay_checks(path: Path, count: int) -> Iterator[Check]:
    """`path` should hold `count` episodes that end in success."""
    with TrajectoryFile(path) as file:
        episodes = list(range(len(file.episodes)))
        with make(**file.env_kwargs, num_envs=len(episodes), sim_backend="mujoco_cpu") as env:
            replayer = Replayer(file, env, None, by_states=False)
            outcomes = replayer.play(load_batch(file, episodes, len(episodes)), videos=None)
    yield Check("planner: episodes that ManiSkill repeats", len(episodes), at_least=count)
    yield Check(_SHARE, 100 * outcomes["success"] / len(episodes), at_least=80)


def over_all_tasks(checks: Sequence[Check]) -> list[Check]:
    """Empty unless `checks` has the planner's episodes on each of its tasks."""
    shares = [check.measured for check in checks if check.name == _SHARE]
    return [Check(_SHARE, sum(shares) / len(shares), at_least=95)] if len(shares) == len(PLANNED_TASKS) else []


def _recording(env_id: str, count: int) -> Path:
    """From the cache, if it has been made before."""
    folder = writable(cache_dir()) / f"planner-{env_id}-{_FIRST_SEED}-{count}"
    if not folder.exists():
        script, variables = Path(__file__).with_name("record_planner.py"), {"PYTHONPATH": str(_old_numpy())}
        _fill(folder, ["-P", script, "{folder}", env_id, count, _FIRST_SEED], variables, "ManiSkill's planner failed")
    return folder / f"{env_id}.h5"


def _old_numpy() -> Path:
    folder = writable(cache_dir()) / f"numpy1-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"ManiSkill's planner needs NumPy 1. Installing {' and '.join(_OLD_NUMPY)} in {folder}.", file=sys.stderr)
        _fill(folder, ["-m", "pip", "install", "--no-deps", "--target", "{folder}", *_OLD_NUMPY], {}, "pip failed")
    return folder


def _fill(folder: Path, arguments: Sequence[object], variables: dict[str, str], failure: str) -> None:
    """Run Python with a new folder in place of "{folder}", which becomes `folder` if all goes well."""
    with Scratch(folder) as staged:
        command = [sys.executable, *(str(staged if each == "{folder}" else each) for each in arguments)]
        process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, errors="replace")
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2]
            raise UsageError(f"{failure} ({cause}). --no_planner leaves out the planner's episodes.")
        if not folder.exists():  # Another process may have been quicker.
            staged.rename(folder)
