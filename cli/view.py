"""`manibench view`"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from manibench.cli.actors import Act, choose_actor
from manibench.data.video import write_video
from manibench.envs import BatchedEnv, import_tasks, make
from manibench.envs.rendering.viewer import check_display
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_int

_STEPS_AFTER_SUCCESS = 15


@dataclass(frozen=True)
class Options:
    """Watch a task in a window: a checkpoint's policy, or else the scripted expert, or else the robot at rest."""

    task: tyro.conf.Positional[str | None] = None
    """By default, the checkpoint's."""
    checkpoint: Path | None = None
    """Such as runs/NAME/final_ckpt.pt."""
    import_module: str | None = None
    """A module, or a .py file, that registers your own task."""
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
    arguments, build = choose_actor(options.task, options.checkpoint)
    if options.video is None:
        check_display()
    with make(**arguments, render_mode="rgb_array" if options.video else "human", device="cpu") as env:
        idle = options.checkpoint is None and not TASKS[arguments["env_id"]].has_expert()
        moments = _play(env, None if idle else build(env), options.seed, episodes)
        if options.video is None:
            _show(env, moments)
        else:
            write_video(options.video, (env.render()[0] for _ in moments), env.control_freq)
            print(f"Wrote {options.video}")


def _play(env: BatchedEnv, act: Act | None, seed: int, episodes: int) -> Iterator[None]:
    """Pauses at each state."""
    for episode in range(episodes):
        observation, _ = env.reset(seed=None if episode else seed)
        solved = 0
        yield
        for _ in range(env.max_episode_steps):
            observation, _, _, _, info = env.step(act and act(observation))
            yield
            if (solved := solved + bool(solved or info["success"])) > _STEPS_AFTER_SUCCESS:
                break
        print(f"Episode {episode + 1}: {'success' if solved else 'no success'}", flush=True)


def _show(env: BatchedEnv, moments: Iterator[None]) -> None:
    due = time.monotonic()
    for _ in moments:
        if env.render().closed:
            return
        due = max(due + 1 / env.control_freq, time.monotonic())
        time.sleep(max(0, due - time.monotonic()))
