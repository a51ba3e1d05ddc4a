"""`manibench view`"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from manibench.baselines.evaluation.episodes import Act, Player
from manibench.baselines.policies.method import Wrap
from manibench.cli.actors import choose_actor
from manibench.cli.options import NewEpisodeOptions, TaskId
from manibench.data.video import write_video
from manibench.envs import BatchedEnv, import_tasks, make
from manibench.envs.rendering.viewer import check_display
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.tensors import merged
from manibench.wrappers.task_meter import TaskMeter

_STEPS_AFTER_SUCCESS = 15


@dataclass(frozen=True)
class Options(NewEpisodeOptions):
    """Watch a task in a window: a checkpoint's policy, or else the scripted expert, or else the robot at rest."""

    task: TaskId = None
    """By default, the checkpoint's."""
    checkpoint: Path | None = None
    """Such as runs/NAME/final_ckpt.pt, or pretrained:PickCube-v1."""
    seed: int = 0
    """Of the first episode."""
    episodes: int | None = None
    """By default, until the window is closed, or 3 in a video."""
    video: Path | None = None
    """Write this MP4 file and open no window."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    episodes = (
        (3 if options.video else 10**9) if options.episodes is None else check_int("--episodes", options.episodes)
    )
    actor = choose_actor(options.task, options.checkpoint)
    if options.video is None:
        check_display()
    arguments = merged(actor.env_kwargs, options.task_changes()) | options.machine()
    arguments["device"] = options.device or "cpu"  # For one env, it is the faster.
    arguments["sim_backend"] = actor.backend("auto")
    with make(**arguments, render_mode="rgb_array" if options.video else "human") as env:
        idle = options.checkpoint is None and not TASKS[actor.env_kwargs["env_id"]].has_expert()
        moments = _play(env, _keep_still if idle else actor.build(env), actor.wrap, options.seed, episodes)
        if options.video is None:
            _show(env, moments)
        else:
            write_video(options.video, (env.render()[0].cpu() for _ in moments), env.control_freq)
            print(f"Wrote {options.video}")


def _keep_still(observation: object) -> None:
    return None


def _play(env: BatchedEnv, act: Act, wrap: Wrap, seed: int, episodes: int) -> Iterator[None]:
    """Pauses once for each of the task's steps."""
    meter = TaskMeter(env, ignore_terminations=True)
    player = Player(wrap(meter), act)
    for episode in range(episodes):
        player.reset(seed=None if episode else seed)
        shown, solved_at = meter.steps, None
        yield
        for step in player.steps():
            yield from [None] * (meter.steps - shown)
            shown = meter.steps
            if solved_at is None and step.info["success"]:
                solved_at = shown
            if step.truncated or (solved_at is not None and shown - solved_at >= _STEPS_AFTER_SUCCESS):
                break
        print(f"Episode {episode + 1}: {'no success' if solved_at is None else 'success'}", flush=True)


def _show(env: BatchedEnv, moments: Iterator[None]) -> None:
    due = time.monotonic()
    for _ in moments:
        if env.render().closed:
            return
        due = max(due + 1 / env.control_freq, time.monotonic())
        time.sleep(max(0, due - time.monotonic()))
