"""`manibench replay`"""

import contextlib
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tqdm import tqdm

from manibench.cli.options import EnvOptions
from manibench.cli.recording import envs_that_fit, observation_arguments, say_how_maniskill_replays
from manibench.cli.replay.replayer import Replayer
from manibench.data.trajectories.batch import Batch, load_batch
from manibench.data.trajectories.conditions import amounts_of_randomization, check_conditions
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.writer import TrajectoryWriter, check_new_trajectory, describe_recording
from manibench.envs import BatchedEnv, UsageError, import_tasks, make
from manibench.envs.backends import backend_for_stored, choose_backend
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.files import check_writable
from manibench.envs.utils.tensors import merged

_CAMERAS = ("sensor_configs", "human_render_camera_configs")


@dataclass(frozen=True)
class Options(EnvOptions):
    """Replay a trajectory file of ours or of ManiSkill's, and say how many episodes still succeed."""

    trajectory: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE.h5")]
    """The .h5 file. Its .json must be beside it."""
    by: Literal["actions", "states"] = "actions"
    """actions: simulate from each episode's first state. states: set every recorded state."""
    output: Path | None = None
    """Write the replay to this .h5 file, with observations and rewards. If it is stopped, the same command carries
    on."""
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
    trust_states: bool = False
    """On PhysX, write even where an episode's seed does not give its first state, and so may give other objects."""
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
            writes = options.output is not None or options.video is not None
            for batch in _batches(file, episodes, replayer):  # All, so that a fault late in the file leaves no output.
                replayer.check(batch, strict=writes and not options.trust_states)
        except UsageError as error:
            raise UsageError(f"Cannot replay {file.path}: {error}") from error
        if options.output is not None:
            writer = stack.enter_context(TrajectoryWriter(options.output, _header(file, replayer.base_env, options)))
            noisy = file.read(episodes[0], "executed_actions") is not None
            replayer.record(writer, options.successes_only, noisy)
            episodes = _not_yet_written(file, episodes, writer)
        counts = Counter[str]()
        with tqdm(total=len(episodes), unit=" episodes", disable=None) as progress:
            for batch in _batches(file, episodes, replayer):
                counts += replayer.play(batch, options.video)
                progress.update(len(batch.ids))
        recorded = sum(bool(file.episodes[i].get("success")) for i in episodes)
    print(
        f"Replayed {len(episodes):,} episodes by {options.by}: {counts['success']:,} end in success "
        f"({recorded:,} in the recording), and {counts['success_once']:,} reach it."
    )
    if options.by == "actions":
        print(f"{counts['exact']:,} repeat every recorded state exactly, and {counts['diverged']:,} diverge.")
    for path in filter(None, (options.output, options.video)):
        print(f"Wrote {path}")
    if options.output is not None:
        say_how_maniskill_replays(replayer.base_env)


def _batches(file: TrajectoryFile, episodes: list[int], replayer: Replayer) -> Iterator[Batch]:
    size = replayer.num_envs
    return (load_batch(file, episodes[first : first + size], size) for first in range(0, len(episodes), size))


def _header(file: TrajectoryFile, env: BatchedEnv, options: Options) -> dict[str, Any]:
    """A replay that draws nothing builds its env without the file's cameras, and still hands them on."""
    cameras = {name: file.env_kwargs[name] for name in _CAMERAS if name in file.env_kwargs}
    env.env_kwargs = env.env_kwargs | merged(cameras, {k: v for k, v in env.env_kwargs.items() if k in _CAMERAS})
    source = hashlib.sha256(json.dumps([file.env_kwargs, file.episodes]).encode()).hexdigest()[:16]
    flags = {"--by": options.by, "--successes_only": options.successes_only, "--count": options.count}
    command = {"name": "replay", "source": source, "--video": options.video is not None, **flags}
    return describe_recording(env, command, source_desc=f"A replay by {options.by} of {file.path.name}")


def _not_yet_written(file: TrajectoryFile, episodes: list[int], writer: TrajectoryWriter) -> list[int]:
    if (last := writer.last_entry()) is None:
        return episodes
    done = [file.episodes[i]["episode_id"] for i in episodes].index(last["manibench"]["replay_of"]) + 1
    print(f"An earlier attempt replayed the first {done:,} episodes. The counts below are of the rest.")
    return episodes[done:]


def _player(file: TrajectoryFile, episodes: list[int], options: Options, stack: contextlib.ExitStack) -> Replayer:
    obs_mode = options.obs_mode or str(file.env_kwargs.get("obs_mode", "state"))
    draws = options.video is not None or (
        options.output is not None and obs_mode not in ("state", "state_dict", "none")
    )
    recorded, changes = file.env_kwargs if draws else file.physical_env_kwargs, options.task_changes()
    if "randomization" in changes:  # As a dict, so that other kinds can be added.
        recorded = recorded | {"randomization": amounts_of_randomization(recorded)}
    recorded = merged(recorded, changes)
    check_conditions(file.env_kwargs, recorded)
    if options.output is not None:
        recorded |= {name: file.env_kwargs[name] for name in ("obs_mode", "reward_mode") if name in file.env_kwargs}
    asked = backend_for_stored(recorded["env_id"], options.sim_backend, file.by_maniskill)
    backend = choose_backend(recorded["env_id"], asked, options.device, recorded.get("robot_uids"))
    on_physx, steps = backend.name.startswith("physx"), max(file.episodes[i]["elapsed_steps"] for i in episodes)
    recorded = (for_maniskill(recorded) if on_physx else recorded) | {"sim_backend": backend.name}
    recorded |= options.machine()
    if options.trust_states and not on_physx:
        raise UsageError(f"--trust_states applies only to PhysX, and this replay is on {backend.name}.")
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
    return Replayer(file, env, source, by_states=options.by == "states")
