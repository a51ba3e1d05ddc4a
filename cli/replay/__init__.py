"""`manibench replay`"""

import contextlib
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tqdm import tqdm

from manibench.cli.options import EnvOptions
from manibench.cli.recording import envs_that_fit, observation_arguments
from manibench.cli.replay.replayer import Replayer
from manibench.data.trajectories.batch import load_batch
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.writer import check_new_trajectory
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.backends import backend_for_stored, choose_backend
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.files import check_writable
from manibench.envs.utils.tensors import merged


@dataclass(frozen=True)
class Options(EnvOptions):
    """Replay a trajectory file of ours or of ManiSkill's, and say how many episodes still succeed."""

    trajectory: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE.h5")]
    """The .h5 file. Its .json must be beside it."""
    by: Literal["actions", "states"] = "actions"
    """actions: simulate from each episode's first state. states: set every recorded state."""
    output: Path | None = None
    """Write the replay to this .h5 file, with observations and rewards."""
    video: Path | None = None
    """A folder for a video of each episode."""
    obs_mode: str | None = None
    """By default, the recording's."""
    control_mode: str | None = None
    """Convert the actions to this mode. It needs --by actions."""
    reward_mode: str | None = None
    """By default, the recording's."""
    image_size: int | None = None
    """Width and height of the cameras."""
    successes_only: bool = False
    """Leave out of --output the episodes that no longer end in success."""
    count: int | None = None
    """Replay only the first episodes."""
    num_envs: int | None = None
    """Episodes at once. By default 256, or as many as memory allows."""
    sim_backend: str = "auto"
    """mujoco_cpu, mujoco_warp, physx_cpu, physx_cuda or auto."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    if options.output is not None:
        check_new_trajectory(options.output)
    elif options.successes_only or options.reward_mode:
        raise UsageError("--successes_only and --reward_mode change what is written, so they need --output.")
    elif options.video is None and (options.obs_mode or options.image_size):
        raise UsageError("--obs_mode and --image_size change what is written, so they need --output or --video.")
    for path in (options.output, options.video and options.video / "episode.mp4"):
        if path is not None:
            check_writable(path)
    with TrajectoryFile(options.trajectory) as file, contextlib.ExitStack() as stack:
        episodes = [i for i, episode in enumerate(file.episodes) if episode["elapsed_steps"]]
        episodes = episodes[: None if options.count is None else check_int("--count", options.count)]
        if not episodes:
            raise UsageError(f"{file.path} holds no episodes.")
        try:
            replayer = _player(file, episodes, options, stack)
            batches = [episodes[i : i + replayer.num_envs] for i in range(0, len(episodes), replayer.num_envs)]
            for batch in batches:  # All of it, so that a fault late in the file leaves no output behind.
                replayer.check(load_batch(file, batch, replayer.num_envs))
        except UsageError as error:
            raise UsageError(f"Cannot replay {file.path}: {error}") from error
        if options.output is not None:
            description = f"A replay by {options.by} of {file.path.name}"
            noisy = file.read(episodes[0], "executed_actions") is not None
            replayer.record(stack, options.output, options.successes_only, description, noisy)
        counts = Counter[str]()
        with tqdm(total=len(episodes), unit=" episodes", disable=None) as progress:
            for batch in batches:
                counts += replayer.play(load_batch(file, batch, replayer.num_envs), options.video)
                progress.update(len(batch))
        recorded = sum(bool(file.episodes[i].get("success")) for i in episodes)
    print(
        f"Replayed {len(episodes):,} episodes by {options.by}: {counts['success']:,} end in success "
        f"({recorded:,} in the recording), and {counts['success_once']:,} reach it."
    )
    if options.by == "actions":
        print(f"{counts['exact']:,} repeat every recorded state exactly, and {counts['diverged']:,} diverge.")
    for path in filter(None, (options.output, options.video)):
        print(f"Wrote {path}")


def _player(file: TrajectoryFile, episodes: list[int], options: Options, stack: contextlib.ExitStack) -> Replayer:
    obs_mode = options.obs_mode or str(file.env_kwargs.get("obs_mode", "state"))
    draws = options.video is not None or (
        options.output is not None and obs_mode not in ("state", "state_dict", "none")
    )
    recorded = merged(file.env_kwargs if draws else file.physical_env_kwargs, options.task_changes())
    if options.output is not None:
        recorded |= {name: file.env_kwargs[name] for name in ("obs_mode", "reward_mode") if name in file.env_kwargs}
    asked = backend_for_stored(recorded["env_id"], options.sim_backend, file.by_maniskill)
    backend = choose_backend(recorded["env_id"], asked, options.device, recorded.get("robot_uids"))
    on_physx, steps = backend.name.startswith("physx"), max(file.episodes[i]["elapsed_steps"] for i in episodes)
    recorded = (for_maniskill(recorded) if on_physx else recorded) | {"sim_backend": backend.name}
    recorded |= options.machine()
    converts = options.control_mode not in (None, recorded.get("control_mode"))
    if converts and (options.by == "states" or on_physx):
        raise UsageError("--control_mode needs --by actions, and a MuJoCo backend.")
    arguments = observation_arguments(recorded, options.obs_mode, options.control_mode, options.image_size)
    arguments |= {"reward_mode": options.reward_mode} if options.reward_mode else {}
    if options.output is None and options.video is None:
        arguments["obs_mode"] = "none"
    num_envs = envs_that_fit(arguments, options.num_envs, len(episodes), steps)
    env = stack.enter_context(make(**arguments, num_envs=num_envs, render_mode="all"))
    if not on_physx and file.task_version not in (None, env.task_version):
        change = f"version {file.task_version} of the task, which is now at {env.task_version}"
        print(f"{file.path} was recorded on {change}. The same actions may lead to other states.", file=sys.stderr)
    recorded["obs_mode"] = "none"
    source = stack.enter_context(make(**recorded, num_envs=num_envs)) if converts else None
    return Replayer(env, source, by_states=options.by == "states", from_maniskill=file.by_maniskill)
