"""`manibench evaluate`"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from manibench.baselines import Evaluation, evaluate, load_policy
from manibench.baselines.evaluation.protocol import protocol_arguments
from manibench.baselines.policies.checkpoints import Checkpoint, read_checkpoint
from manibench.baselines.runs.description import describe_score
from manibench.baselines.runs.run_files import write_json
from manibench.cli.options import NewEpisodeOptions
from manibench.cli.table import print_table
from manibench.data.video import write_states
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.backends import choose_backend
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.files import check_writable


@dataclass(frozen=True)
class Options(NewEpisodeOptions):
    """Measure a policy by the benchmark's protocol: whole episodes from fixed seeds, with the mean action.

    A change to the task by --env_kwargs or --randomize is reported as a departure from the protocol.
    """

    checkpoint: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="CHECKPOINT")]
    """Such as runs/NAME/final_ckpt.pt, or pretrained:PickCube-v1."""
    episodes: int = 256
    """How many."""
    seed: int = 0
    """Another seed gives other episodes."""
    num_envs: int | None = None
    """Episodes at once: by default 256, or 8 on physx_cpu. On a CPU it does not change the result."""
    sim_backend: str = "auto"
    """mujoco_cpu, mujoco_warp, physx_cpu, physx_cuda or auto."""
    env_id: str | None = None
    """The task of one of ManiSkill's bare checkpoints. Ours name their own."""
    control_mode: str | None = None
    """Likewise. By default, pd_joint_delta_pos."""
    json: Path | None = None
    """Also write the results, with each episode's, to this file."""
    failure_videos: Path | None = None
    """A folder for videos of the episodes that never succeeded."""
    max_videos: int = 8
    """The most such videos."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    changes = _checked_changes(options)
    if options.import_module is not None:
        import_tasks(options.import_module)
    checkpoint = read_checkpoint(options.checkpoint)
    policy = load_policy(options.checkpoint, env_kwargs=_task_of_bare(options, checkpoint, changes))
    for path in (options.json, options.failure_videos and options.failure_videos / "episode.mp4"):
        if path is not None:
            check_writable(path)
    env_id, robots = policy.env_kwargs["env_id"], (policy.env_kwargs | changes).get("robot_uids")
    backend = choose_backend(env_id, policy.backend(options.sim_backend), options.device, robots)
    changes |= options.machine() | {"sim_backend": backend.name, "device": backend.device}
    result = evaluate(
        policy.to(backend.device),
        episodes=options.episodes,
        num_envs=options.num_envs,
        seed=options.seed,
        keep_failures=0 if options.failure_videos is None else options.max_videos,
        **changes,
    )

    described = describe_score(result, checkpoint, options.checkpoint)
    described["simulator_state_in_training"] = policy.agent.spec.reads_simulator_state  # A bare file does not say.
    _print(described, from_images=policy.agent.spec.image_shape is not None)
    if options.json is not None:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        write_json(options.json, described)
    if options.failure_videos is not None:
        _film_failures(result, protocol_arguments(policy, None, changes), options.failure_videos)


def _checked_changes(options: Options) -> dict[str, Any]:
    check_int("--episodes", options.episodes, 1, 10**6)
    check_int("--seed", options.seed, 0, 2**32 - 1)
    check_int("--max_videos", options.max_videos, 0)
    if options.num_envs is not None:
        check_int("--num_envs", options.num_envs)
    return options.task_changes()


def _task_of_bare(options: Options, checkpoint: Checkpoint, changes: dict[str, Any]) -> dict[str, Any] | None:
    """None for one of our checkpoints, with which the flags must agree."""
    env_id = options.env_id and options.env_id.removeprefix("manibench/")
    named = {name: value for name, value in (("env_id", env_id), ("control_mode", options.control_mode)) if value}
    if not checkpoint.describes_env:
        return named | changes
    for name, value in named.items():
        if (own := checkpoint.env_kwargs.get(name)) != value:
            raise UsageError(f"{options.checkpoint} has the {name} {own!r}, not {value!r}. Leave out --{name}.")
    return None


def _print(described: dict[str, Any], from_images: bool) -> None:
    rows = [{"metric": name, **described[name]} for name in ("success_once", "success_at_end", "return")]
    where = f"{described['env_kwargs']['env_id']} on {described['sim_backend']}"
    print_table(f"{where}: {len(described['episodes'])} episodes, with 95 % intervals", rows)
    if described["departures"]:
        print(f"Departures from the protocol: {'; '.join(described['departures'])}.")
    if described["simulator_state_in_training"] and from_images:
        print("This policy acts on images, but the simulator's state was used to train it.")
    if demos := described["trained_with"].get("demos"):
        print(f"This policy learned from demonstrations, those of {demos}.")
    if commands := described["trained_with"].get("commands"):
        print("It was made by:", *commands, sep="\n  ")
    if described["diverged"]:
        print(f"{described['diverged']} episodes diverged, and count as failures.")


def _film_failures(result: Evaluation, arguments: dict[str, Any], folder: Path) -> None:
    with make(**arguments, render_mode="all") as env:
        for number, outcome in enumerate(result.episodes):
            if outcome.states:
                env.reset(seed=outcome.seed)  # On PhysX, this is what brings back the episode's geometry.
                write_states(path := folder / f"episode_{number}.mp4", env, outcome.states)
                print(f"Wrote {path}")
