"""`manibench export`"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from manibench.baselines import load_policy
from manibench.baselines.policies.checkpoints import check_no_wrappers, export_for_maniskill, read_checkpoint
from manibench.baselines.policies.onnx_export import export_onnx
from manibench.baselines.policies.pretrained import output_beside
from manibench.data.lerobot_columns import plan_dataset
from manibench.data.lerobot_export import export_lerobot
from manibench.data.lerobot_record import DatasetRecord
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError, import_tasks
from manibench.envs.tasks import TASKS
from manibench.envs.utils.files import check_writable

_ENDINGS = {"maniskill": ".maniskill.pt", "onnx": ".onnx", "lerobot": ".lerobot"}
_ONLY_FOR_LEROBOT = ("instruction", "storage", "real_arm", "keep", "camera_names")


@dataclass(frozen=True)
class Options:
    """Convert a checkpoint or a trajectory file for another program."""

    source: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE")]
    """A checkpoint, such as runs/NAME/final_ckpt.pt or pretrained:PickCube-v1. For lerobot, a trajectory's .h5 file."""
    format: Literal["maniskill", "onnx", "lerobot"]
    """maniskill: the bare state dict of ManiSkill's PPO scripts, from a run with --preset maniskill. onnx: the whole
    policy, from raw observations to actions in bounds. lerobot: a LeRobot dataset, from state, colour or depth."""
    output: Path | None = None
    """By default, NAME.maniskill.pt, NAME.onnx or the folder NAME.lerobot, beside the file."""
    import_module: str | None = None
    """A module, or a .py file, that has your own task, agent or method."""
    instruction: str | None = None
    """For lerobot: what to do, in plain words. By default, the task's own."""
    storage: Literal["video", "images"] | None = None
    """For lerobot: whether frames are stored as video, or as images without loss. By default, as video from 128
    pixels on a side, and with --real_arm."""
    real_arm: bool = False
    """For lerobot: give an SO-100's episodes just the columns, names and units that the real arm's have."""
    keep: Annotated[tuple[str, ...], tyro.conf.arg(metavar="ENTRY ...")] = ()
    """With --real_arm, entries of the observation to put after the joints all the same, such as goal_pos."""
    camera_names: Annotated[tuple[str, ...], tyro.conf.arg(metavar="OLD=NEW ...")] = ()
    """For lerobot: other names for cameras, such as base_camera=front."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    for name in _ONLY_FOR_LEROBOT:
        if options.format != "lerobot" and getattr(options, name) != getattr(Options, name):
            raise UsageError(f"--{name} needs --format lerobot.")
    if options.import_module is not None:
        import_tasks(options.import_module)
    source, beside = options.source, output_beside(options.source)
    output = options.output or beside.parent / f"{beside.stem}{_ENDINGS[options.format]}"
    if options.format == "maniskill":
        export_for_maniskill(source, output)
    elif options.format == "lerobot":
        _export_dataset(options, output)
    else:
        check_no_wrappers(read_checkpoint(source), source, "the ONNX graph")
        policy = load_policy(source)
        if output.exists():
            raise UsageError(f"{output} already exists. Choose another --output.")
        check_writable(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        print(f"onnxruntime agrees with the policy to {export_onnx(policy, output):.1g}.")
    print(f"Wrote {output}")


def _export_dataset(options: Options, output: Path) -> None:
    check_writable(output / "meta")
    cameras = {old: new for old, _, new in (pair.partition("=") for pair in options.camera_names)}
    with TrajectoryFile(options.source) as file:
        record = plan_dataset(
            file, instruction=options.instruction, real_arm=options.real_arm, keep=options.keep, camera_names=cameras
        )
        export_lerobot(file, record, output, video=options.storage and options.storage == "video")
        lengths = [episode["elapsed_steps"] for episode in file.episodes]
    print(f"Exported {len(record.episodes):,} episodes: {record.instruction}")
    _print_columns(record)
    task = TASKS.get(record.env_kwargs["env_id"])
    if task and (too_long := sum(length > task.max_episode_steps for length in lengths)):
        print(f"{too_long:,} episodes take longer than the {task.max_episode_steps} steps that an evaluation allows.")


def _print_columns(record: DatasetRecord) -> None:
    for key, columns in record.vectors.items():
        print(f"{key} has {', '.join(dict.fromkeys(name.rsplit('.', 1)[0] for name in columns))}.")
    if record.real_arm:
        print("The rest is left out, as a real arm does not measure it. Add a goal that no camera sees with --keep.")
