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

from manibench.baselines import SoftActor, parse_args, parse_config, sac
from manibench.baselines.runs.interrupts import interruptible
from manibench.baselines.runs.run_files import damage, is_finished
from manibench.envs import SimulationError, UsageError, import_tasks
from manibench.envs.tasks import TASKS

_OWN_FLAGS = ("env_id", "seed", "run_dir", "exp_name", "resume")


@dataclass(frozen=True)
class Options:
    """Train tasks by seeds, in turn. Flags after `--` go to every run. Run it again to finish what is left."""

    tasks: tuple[str, ...] = ()
    """By default, every task that has a dense reward."""
    seeds: tuple[int, ...] = (9351, 4796, 1788)
    """By default, ManiSkill's benchmark seeds."""
    obs_mode: Literal["state", "rgb"] | None = None
    """What the policies see. By default, state."""
    algorithm: Literal["ppo", "sac"] | None = None
    """By default, PPO."""
    script: Path | None = None
    """Your own training script, to run in place of `manibench ppo`. It must take its flags from `parse_args`."""
    run_dir: Path = Path("runs/sweep")
    """Where the runs go."""
    shard: str = "0/1"
    """I/N, with I from 0 to N - 1: do every N-th run, starting with number I. For a job array."""
    import_module: str | None = None
    """A module, or a .py file, that has your own task, agent or method. Every run gets it."""
    dry_run: bool = False
    """Only print the commands."""


def main(argv: Sequence[str], prog: str) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    options, extra = tyro.cli(Options, args=argv[:split], prog=prog, use_underscores=True), list(argv[split + 1 :])
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", options.shard)) or int(shard[1]) >= int(shard[2]):
        raise UsageError(f"--shard must be I/N with I from 0 to N - 1, such as 0/4, got {options.shard!r}.")
    if taken := [flag for flag in extra if flag[2:].partition("=")[0].replace("-", "_") in _OWN_FLAGS]:
        raise UsageError(f"The sweep sets {taken[0]} itself.")
    if options.import_module is not None:
        import_tasks(options.import_module)
        extra.append(f"--import_module={options.import_module}")
    program, kind = _program(options)
    tasks = options.tasks or [name for name in sorted(TASKS) if TASKS[name].has_dense_reward()]
    defining = extra if options.script is None else [str(options.script.resolve()), *extra]
    tag = f"__{hashlib.sha256(shlex.join(defining).encode()).hexdigest()[:8]}" if defining else ""
    jobs = {}
    for task, seed in itertools.product(tasks, options.seeds):
        name = f"{task.replace('/', '-')}__{kind}__{seed}{tag}"
        jobs[name] = [f"--env_id={task}", f"--seed={seed}", *extra]
        if options.script is None:  # A mistake stops the sweep before its first run. Only a script knows its flags.
            _check_flags(options, [*program[2:], *jobs[name]], f"{prog} --")

    failed = []
    for name in list(jobs)[int(shard[1]) :: int(shard[2])]:
        words = [*program, f"--run_dir={options.run_dir}", f"--exp_name={name}", "--resume=auto", *jobs[name]]
        finished = damage(options.run_dir / name) is None and is_finished(options.run_dir / name)
        print(f"{'# finished: ' if finished else ''}{shlex.join(words)}", flush=True)
        if not finished and not options.dry_run and _run(words):
            failed.append(name)
    if failed:
        raise SimulationError(f"These runs failed, and the rest are done: {', '.join(failed)}.")


def _program(options: Options) -> tuple[list[str], str]:
    """The start of each command, and a word for the runs' names."""
    obs_mode = options.obs_mode or "state"
    if options.script is None and options.algorithm == "sac":
        return ["manibench", "sac", f"--obs_mode={obs_mode}"], f"sac_{obs_mode}"
    if options.script is None:
        return ["manibench", "ppo-rgb" if obs_mode == "rgb" else "ppo"], obs_mode
    if options.obs_mode is not None:
        raise UsageError("A --script chooses its own observations, so leave out --obs_mode.")
    if options.algorithm is not None:
        raise UsageError("A --script has its own algorithm, so leave out --algorithm.")
    if not options.script.is_file():
        raise UsageError(f"The script {options.script} does not exist.")
    return ["python", str(options.script.resolve())], options.script.stem


def _check_flags(options: Options, flags: list[str], prog: str) -> None:
    if options.algorithm == "sac":
        parse_config(sac.Config, flags, prog, method=SoftActor)
    else:
        parse_args(options.obs_mode or "state", flags, prog)


def _run(words: list[str]) -> int:
    """A signal that stops the sweep reaches the run too, which saves itself."""
    interpreter = [sys.executable, "-m", "manibench.cli"] if words[0] == "manibench" else [sys.executable]
    with interruptible(), subprocess.Popen([*interpreter, *words[1:]]) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)
            process.wait()
            raise
