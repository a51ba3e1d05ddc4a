"""The `manibench` command."""

import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence

__all__ = ["main"]

# Each module has a `main(argv, prog)`, and is imported only when its command runs.
_COMMANDS = {
    "ppo": ("manibench.baselines.ppo", "train PPO from state observations"),
    "ppo-rgb": ("manibench.baselines.ppo_rgb", "train PPO from camera images"),
    "sac": ("manibench.baselines.sac", "train SAC, from state or images"),
    "bc": ("manibench.baselines.bc", "clone demonstrations, from state or images"),
    "list": ("manibench.cli.listing", "list the tasks, or describe one"),
    "view": ("manibench.cli.view", "watch an expert, a policy, a run or a trajectory in a browser, or drive the robot"),
    "doctor": ("manibench.cli.doctor", "check this machine, and say how to fix what is missing"),
    "check-gpu": ("manibench.cli.check_gpu", "check and time everything on an NVIDIA GPU, into a folder to send us"),
    "check-mjcf": ("manibench.cli.check_mjcf", "compare robots' MJCF files, or Menagerie's, with MuJoCo itself"),
    "parity": ("manibench.cli.parity", "compare a task with ManiSkill's own"),
    "evaluate": ("manibench.cli.evaluate", "measure a checkpoint or a LeRobot policy by the benchmark's protocol"),
    "demos": ("manibench.cli.demos", "record successful episodes of a scripted expert or a checkpoint"),
    "replay": ("manibench.cli.replay", "replay trajectories, to other observations or actions, or to video"),
    "join": ("manibench.cli.join", "make a trajectory file of the episodes that a stopped recording left"),
    "export": ("manibench.cli.export", "convert a checkpoint or a trajectory file for another program"),
    "sweep": ("manibench.cli.sweep", "train tasks by seeds, and skip what is finished"),
    "report": ("manibench.cli.report", "draw learning curves and a table from runs"),
    "bench": ("manibench.cli.bench", "measure the speed of simulation and of learning"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `manibench COMMAND [flags]`, by default from `sys.argv`. An error exits with a message and a status."""
    try:
        try:
            _run(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # As `plain_errors` does, for the commands that must start without torch.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _run(argv: Sequence[str] | None) -> None:
    word, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    command = word.replace("_", "-")
    if command in ("-h", "--help"):
        print("usage: manibench COMMAND [flags]\n")
        print(*(f"  {name:10} {purpose}" for name, (_, purpose) in _COMMANDS.items()), sep="\n")
        print("\n`manibench COMMAND --help` lists a command's flags. To begin:")
        print("  manibench ppo-rgb --env_id PushCube-v1 --num_envs 1024")
    elif command == "--version":
        print("manibench", importlib.metadata.version("manibench"))
    elif command == "doctor":  # It must start even where importing torch or MuJoCo fails.
        importlib.import_module(_COMMANDS[command][0]).main(arguments, "manibench doctor")
    else:
        from manibench.baselines import plain_errors
        from manibench.envs.utils.errors import check_choice

        with plain_errors():
            module, _ = _COMMANDS[check_choice("command", command, _COMMANDS)]
            importlib.import_module(module).main(arguments, f"manibench {command}")
