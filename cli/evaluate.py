"""`manibench evaluate`"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import tyro

from manibench.baselines import Evaluation, LeRobotPolicy, Robustness, evaluate, evaluate_robustness, load_policy
from manibench.baselines.evaluation.episodes import Act
from manibench.baselines.policies.checkpoints import Checkpoint, read_checkpoint
from manibench.baselines.policies.pretrained import output_beside
from manibench.baselines.runs.description import describe_score, package_versions
from manibench.cli.options import NewEpisodeOptions
from manibench.cli.table import print_table
from manibench.envs import UsageError, import_tasks
from manibench.envs.backends import choose_backend
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.files import check_writable, write_json

_FILMING = ("videos", "failure_videos", "max_videos")


@dataclass(frozen=True)
class Options(NewEpisodeOptions):
    """Measure a policy by the benchmark's protocol: whole episodes from fixed seeds, with the mean action.

    Any change to the task, its robot, its cameras or the episodes is reported as a departure from the protocol.
    """

    checkpoint: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="CHECKPOINT")]
    """Such as runs/NAME/final_ckpt.pt, pretrained:PickCube-v1, or the folder of a LeRobot policy."""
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
    dataset: Path | None = None
    """The export that a LeRobot policy was trained on, if it is no longer where its training config says."""
    json: Path | None = None
    """Also write the results, with each episode's, to this file."""
    name: str | None = None
    """The method's, in that file. `manibench report` takes the scores of one name for its seeds."""
    videos: Path | None = None
    """A folder for videos of the first episodes."""
    failure_videos: Path | None = None
    """A folder for videos of the first episodes that never succeeded."""
    max_videos: int | None = None
    """The most videos of each kind. By default, 8."""
    robustness: bool = False
    """Also score it under each of a fixed set of changes, such as to colours, the camera or masses, and under all."""
    pictures: Path | None = None
    """With --robustness, a folder for each condition's picture. By default, NAME.robustness beside the checkpoint."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    changes = _checked_changes(options)
    if options.import_module is not None:
        import_tasks(options.import_module)
    if options.json is not None:
        check_writable(options.json)
    described = (_score_lerobot if options.checkpoint.is_dir() else _score_checkpoint)(options, changes)
    if options.json is not None:
        write_json(options.json, described)


def _score_checkpoint(options: Options, changes: dict[str, Any]) -> dict[str, Any]:
    if options.dataset is not None:
        raise UsageError(f"--dataset is for the folder of a LeRobot policy, which {options.checkpoint} is not.")
    checkpoint = read_checkpoint(options.checkpoint)
    policy = load_policy(options.checkpoint, env_kwargs=_task_of_bare(options, checkpoint, changes))
    env_id, robots = policy.env_kwargs["env_id"], (policy.env_kwargs | changes).get("robot_uids")
    backend = choose_backend(env_id, policy.backend(options.sim_backend), options.device, robots)
    policy.to(backend.device)
    changes = changes | {"sim_backend": backend.name, "device": backend.device}
    result = _score(policy, options, changes, output_beside(options.checkpoint))
    described = describe_score(result, checkpoint, options.checkpoint)
    described["simulator_state_in_training"] = policy.agent.spec.reads_simulator_state  # A bare file does not say.
    _print_origin(described, from_images=policy.agent.spec.image_shape is not None)
    return described


def _score_lerobot(options: Options, changes: dict[str, Any]) -> dict[str, Any]:
    policy = LeRobotPolicy(options.checkpoint, options.dataset, options.device)
    torch.manual_seed(options.seed)  # Diffusion and flow policies draw their noise from the global generator.
    result = _score(
        policy, options, changes | _named_task(options) | {"sim_backend": options.sim_backend}, policy.folder
    )
    described = policy.describe() | {"versions": package_versions()} | result.as_json()
    _print_origin(described, from_images=bool(policy.data.record.images))
    return described


def _score(policy: Act, options: Options, changes: dict[str, Any], beside: Path) -> Evaluation | Robustness:
    """It prints the score too."""
    arguments = options.machine() | changes
    arguments |= {name: getattr(options, name) for name in ("episodes", "num_envs", "seed", "name")}
    if options.robustness:
        pictures = options.pictures or beside.with_suffix(".robustness")
        scores = evaluate_robustness(policy, pictures=pictures, **arguments)
        print(f"\n{scores}\nA picture of each condition is in {pictures}.")
        return scores
    result = evaluate(policy, **{name: getattr(options, name) for name in _FILMING}, **arguments)
    _print_score(result)
    return result


def _checked_changes(options: Options) -> dict[str, Any]:
    check_int("--episodes", options.episodes, 1, 10**6)
    check_int("--seed", options.seed, 0, 2**32 - 1)
    if options.max_videos is not None:
        check_int("--max_videos", options.max_videos, 0)
    if options.num_envs is not None:
        check_int("--num_envs", options.num_envs)
    if options.pictures is not None and not options.robustness:
        raise UsageError("--pictures needs --robustness.")
    if options.robustness and any(getattr(options, name) is not None for name in _FILMING):
        raise UsageError("--robustness makes no videos. Film a condition with --env_kwargs randomization.KEY=AMOUNT.")
    changes = options.task_changes()
    for name in changes.keys() & {*vars(options), "chunk_steps"}:
        raise UsageError(f"--env_kwargs cannot set {name}, which is not an argument of make().")
    return changes


def _named_task(options: Options) -> dict[str, str]:
    env_id = options.env_id and options.env_id.removeprefix("manibench/")
    return {name: value for name, value in (("env_id", env_id), ("control_mode", options.control_mode)) if value}


def _task_of_bare(options: Options, checkpoint: Checkpoint, changes: dict[str, Any]) -> dict[str, Any] | None:
    """None for one of our checkpoints, with which the flags must agree."""
    named = _named_task(options)
    if not checkpoint.describes_env:
        return named | changes
    for name, value in named.items():
        if (own := checkpoint.env_kwargs.get(name)) != value:
            raise UsageError(f"{options.checkpoint} has the {name} {own!r}, not {value!r}. Leave out --{name}.")
    return None


def _print_score(result: Evaluation) -> None:
    means = result.means
    rows = [
        {"metric": name, "mean": means[name], "low": low, "high": high}
        for name, (low, high) in result.intervals.items()
    ]
    print_table(result.title, rows)
    if not sys.stdout.isatty():  # `evaluate` has just shown them on a terminal, but they belong in a saved table too.
        print(*result.caveats, sep="\n")


def _print_origin(described: dict[str, Any], from_images: bool) -> None:
    if described["simulator_state_in_training"] and from_images:
        print("This policy acts on images, but the simulator's state was used to train it.")
    if demos := described["trained_with"].get("demos"):
        print(f"This policy learned from demonstrations, those of {demos}.")
    if commands := described["trained_with"].get("commands"):
        print("It was made by:", *commands, sep="\n  ")
    if described["diverged"]:
        print(f"{described['diverged']} episodes diverged, and count as failures.")
