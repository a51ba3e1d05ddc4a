"""`manibench sweep`"""

import hashlib
import itertools
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from manibench.baselines import parse_args
from manibench.baselines.runs.interrupts import interruptible
from manibench.baselines.runs.run_files import is_finished
from manibench.envs import SimulationError, UsageError
from manibench.envs.tasks import TASKS

_OWN_FLAGS = ("env_id", "seed", "run_dir", "exp_name", "resume")


@dataclass(frozen=True)
class Options:
    """Train tasks by seeds, in turn. Flags after `--` go to every run. Run it again to finish what is left."""

    tasks: tuple[str, ...] = ()
    """By default, every task that has a dense reward."""
    seeds: tuple[int, ...] = (9351, 4796, 1788)
    """By default, ManiSkill's benchmark seeds."""
    obs_mode: Literal["state", "rgb"] = "state"
    """What the policies see."""
    run_dir: Path = Path("runs/sweep")
    """Where the runs go."""
    shard: str = "0/1"
    """I/N, with I from 0 to N - 1: do every N-th run, starting with number I. For a job array."""
    dry_run: bool = False
    """Only print the commands."""


def main(argv: Sequence[str], prog: str) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    options, extra = tyro.cli(Options, args=argv[:split], prog=prog, use_underscores=True), list(argv[split + 1 :])
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", options.shard)) or int(shard[1]) >= int(shard[2]):
        raise UsageError(f"--shard must be I/N with I from 0 to N - 1, such as 0/4, got {options.shard!r}.")
    if taken := [flag for flag in extra if flag[2:].partition("=")[0].replace("-", "_") in _OWN_FLAGS]:
        raise UsageError(f"The sweep sets {taken[0]} itself.")
    tasks = options.tasks or [name for name in sorted(TASKS) if TASKS[name].has_dense_reward()]
    tag = f"__{hashlib.sha256(shlex.join(extra).encode()).hexdigest()[:8]}" if extra else ""
    jobs = {}
    for task, seed in itertools.product(tasks, options.seeds):
        name = f"{task.replace('/', '-')}__{options.obs_mode}__{seed}{tag}"
        jobs[name] = [f"--env_id={task}", f"--seed={seed}", *extra]
        parse_args(options.obs_mode, jobs[name], f"{prog} --")  # A mistake stops the sweep before its first run.

    failed, command = [], "ppo" if options.obs_mode == "state" else "ppo-rgb"
    for name in list(jobs)[int(shard[1]) :: int(shard[2])]:
        words = [command, f"--run_dir={options.run_dir}", f"--exp_name={name}", "--resume=auto", *jobs[name]]
        finished = is_finished(options.run_dir / name)
        print(f"{'# finished: ' if finished else ''}manibench {shlex.join(words)}", flush=True)
        if not finished and not options.dry_run and _run(words):
            failed.append(name)
    if failed:
        raise SimulationError(f"These runs failed, and the rest are done: {', '.join(failed)}.")


def _run(words: list[str]) -> int:
    """A signal that stops the sweep reaches the run too, which saves itself."""
    with interruptible(), subprocess.Popen([sys.executable, "-m", "manibench.cli", *words]) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)
            process.wait()
            raise
