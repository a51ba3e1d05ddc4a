"""`manibench view`"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium
import tyro

from manibench.baselines import Policy
from manibench.baselines.evaluation.video_grid import VideoGrid
from manibench.baselines.policies.pretrained import PREFIX
from manibench.cli.actors import Actor, choose_actor
from manibench.cli.options import NewEpisodeOptions
from manibench.cli.view import driving
from manibench.cli.view.episodes import (
    Capture,
    Episodes,
    PolicyEpisodes,
    RecordedEpisodes,
    RunEpisodes,
    wait_for_checkpoint,
)
from manibench.cli.view.playback import Playback
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.writer import check_new_trajectory
from manibench.data.video import write_video
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.files import check_writable
from manibench.envs.utils.tensors import merged
from manibench.envs.viewer.server import LOOPBACK, check_address
from manibench.envs.viewer.viewer import Viewer
from manibench.wrappers import RenderGrid

Kind = Literal["task", "checkpoint", "run", "trajectory"]

_MOST_ENVS = 64
_EPISODES_IN_A_VIDEO = 3


@dataclass(frozen=True)
class Options(NewEpisodeOptions):
    """Watch a task's expert, a policy, a run in training or a trajectory file in the browser, or drive the robot."""

    what: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="TASK|CHECKPOINT|RUN|FILE.h5")] = None
    """A task shows its scripted expert, or else the robot at rest. A run's folder shows its newest checkpoint."""
    checkpoint: Path | None = None
    """Such as runs/NAME/final_ckpt.pt, or pretrained:PickCube-v1."""
    seed: int | None = None
    """Of the first episode, by default 0. Each episode after it has the next seed."""
    episodes: int | None = None
    """By default, until the page is closed, or 3 in a video."""
    num_envs: int = 1
    """Envs side by side."""
    obs_mode: str | None = None
    """For a task. By default, state."""
    control_mode: str | None = None
    """For a task. By default, the robot's first, such as pd_joint_delta_pos."""
    drive: bool = False
    """Drive a task's robot yourself, and save the episodes that succeed."""
    output: Path | None = None
    """For --drive. By default, demos/TASK/teleop.OBS_MODE.CONTROL_MODE.h5, with a number if that is taken."""
    port: int | None = None
    """By default, the first free one from 8080."""
    host: str = LOOPBACK
    """The address to listen on. With 0.0.0.0, anyone on your network can use the page."""
    browser: bool = True
    """Open the page, if this machine has a desktop."""
    video: Path | None = None
    """Write this MP4 file, and serve no page."""
    render_mode: Literal["rgb_array", "sensors", "all"] = "rgb_array"
    """What --video shows: the view for people, the sensors' images, or both."""

    @property
    def kind(self) -> Kind:
        """Of what is to be shown."""
        if self.checkpoint is not None:
            return "checkpoint"
        if self.what is None or self.what.removeprefix("manibench/") in TASKS:
            return "task"
        path = Path(self.what)
        if path.is_dir():
            return "run"
        if path.suffix == ".pt" or self.what.startswith(PREFIX):
            return "checkpoint"
        if path.suffix in (".h5", ".json"):
            return "trajectory"
        return "task" if path.parent.name in ("", "manibench") else "run"


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    _check_flags(options)
    if options.kind == "trajectory":
        _view_trajectory(options)
    elif options.drive:
        _drive(options)
    elif options.video is not None:
        _film(options, options.video)
    else:
        _view_policy(options)


def _check_flags(options: Options) -> None:
    check_int("--num_envs", options.num_envs, 1, _MOST_ENVS)
    if options.seed is not None:
        check_int("--seed", options.seed, 0, Episodes.count - 1)
    if options.episodes is not None:
        check_int("--episodes", options.episodes)
    kind, films = options.kind, options.video is not None
    for applies, names, reason in (
        (kind != "task", ("obs_mode", "control_mode", "drive"), f"is for a task, and this is a {kind}"),
        (kind == "trajectory", ("seed", "randomize"), "cannot change the episodes of a trajectory file"),
        (kind == "trajectory", ("video",), "takes no trajectory file. Use `manibench replay FILE.h5 --video FOLDER`"),
        (options.drive, ("num_envs", "video"), "does not go with --drive"),
        (not options.drive, ("output",), "needs --drive"),
        (films, ("port", "host", "browser"), "is for the page, which --video does not serve"),
        (not films, ("render_mode",), "needs --video. The page always shows the sensors"),
    ):
        for name in names:
            if applies and getattr(options, name) != getattr(Options, name):
                raise UsageError(f"--{'no_browser' if name == 'browser' else name} {reason}.")
    if options.output is not None:
        check_new_trajectory(options.output)
    for path in filter(None, (options.output, options.video)):
        check_writable(path)
    if not films:
        check_address(options.host, options.port)


def _view_policy(options: Options) -> None:
    actor = _actor(options)
    with _make_for_page(options, actor.env_kwargs, actor.backend("auto")) as env:
        viewer = env.open_viewer(options.port, options.host, env.num_envs)
        _show(options, viewer, _episodes_of(options, actor, env, viewer.capture))


def _view_trajectory(options: Options) -> None:
    """The page plots the task's own reward, whichever was recorded."""
    with (
        TrajectoryFile(str(options.what)) as file,
        _make_for_page(options, file.env_kwargs | {"reward_mode": None}) as env,
    ):
        viewer = env.open_viewer(options.port, options.host, env.num_envs)
        _show(options, viewer, RecordedEpisodes(env, viewer.capture, file))


def _drive(options: Options) -> None:
    with _make_for_page(options, _actor(options).env_kwargs | {"max_episode_steps": driving.TIME_LIMIT}) as env:
        usual = Path("demos", env.env_kwargs["env_id"], f"teleop.{env.obs_mode}.{env.control_mode}.h5")
        viewer = env.open_viewer(options.port, options.host)
        with contextlib.closing(driving.DrivenEpisodes(env, viewer, options.output or usual)) as episodes:
            _show(options, viewer, episodes)


def _show(options: Options, viewer: Viewer, episodes: Episodes) -> None:
    playback = Playback(viewer, episodes, options.seed or 0)
    with contextlib.suppress(KeyboardInterrupt):  # It is the usual way to end.
        viewer.wait_for_page(options.browser)
        playback.run(options.episodes)


def _film(options: Options, path: Path) -> None:
    actor = _actor(options)
    arguments = _arguments(options, actor.env_kwargs, actor.backend("auto"))
    with make(**arguments, render_mode=options.render_mode) as env:
        grid = (VideoGrid if options.render_mode == "all" else RenderGrid)(env, range(env.num_envs))
        episodes = _episodes_of(options, actor, grid, grid.render)

        def frames() -> Iterator[Any]:
            for seed in itertools.islice(itertools.count(options.seed or 0), options.episodes or _EPISODES_IN_A_VIDEO):
                yield from episodes.play(seed)

        write_video(path, frames(), env.control_freq)
    print(f"Wrote {path}")


def _actor(options: Options) -> Actor:
    if options.kind == "run":
        return choose_actor(None, wait_for_checkpoint(Path(str(options.what))))
    if options.kind == "checkpoint" and options.checkpoint is None:
        return choose_actor(None, Path(str(options.what)))
    return choose_actor(options.what, options.checkpoint)


def _episodes_of(options: Options, actor: Actor, env: gymnasium.Env, capture: Capture) -> Episodes:
    if options.kind == "task" and not TASKS[actor.env_kwargs["env_id"]].has_expert():
        return PolicyEpisodes(
            env, capture, lambda _: None, actor.wrap, "The task has no expert, so the robot is at rest"
        )
    base: Any = env.unwrapped
    act = actor.build(base)
    if not isinstance(act, Policy):
        return PolicyEpisodes(env, capture, act, actor.wrap, "The scripted expert")
    if options.kind == "run":
        return RunEpisodes(env, capture, act, Path(str(options.what)))
    return PolicyEpisodes(env, capture, act, actor.wrap, str(act.source))


def _arguments(options: Options, env_kwargs: dict[str, Any], sim_backend: str) -> dict[str, Any]:
    """Those of `make`."""
    modes = {"obs_mode": options.obs_mode, "control_mode": options.control_mode}
    arguments = merged(env_kwargs, options.task_changes()) | {
        name: mode for name, mode in modes.items() if mode is not None
    }
    device = options.device or "cpu"  # For a few envs, it is the faster.
    return arguments | options.machine() | {"num_envs": options.num_envs, "sim_backend": sim_backend, "device": device}


def _make_for_page(options: Options, env_kwargs: dict[str, Any], sim_backend: str = "auto") -> TaskEnv:
    env = make(**_arguments(options, env_kwargs, sim_backend), render_mode="human")
    assert isinstance(env, TaskEnv)  # `make` refuses that mode on any other backend.
    return env
