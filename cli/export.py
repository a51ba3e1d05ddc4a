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
from manibench.data.lerobot_export import export_lerobot
from manibench.envs import UsageError, import_tasks
from manibench.envs.utils.files import check_writable

_ENDINGS = {"maniskill": ".maniskill.pt", "onnx": ".onnx", "lerobot": ".lerobot"}


@dataclass(frozen=True)
class Options:
    """Convert a checkpoint or a trajectory file for another program."""

    source: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE")]
    """A checkpoint, such as runs/NAME/final_ckpt.pt or pretrained:PickCube-v1. For lerobot, a trajectory's .h5 file."""
    format: Literal["maniskill", "onnx", "lerobot"]
    """maniskill: the bare state dict of ManiSkill's PPO scripts, from a run with --preset maniskill. onnx: the whole
    policy, from raw observations to actions in bounds. lerobot: a LeRobot dataset, from state or rgb trajectories."""
    output: Path | None = None
    """By default, NAME.maniskill.pt, NAME.onnx or the folder NAME.lerobot, beside the file."""
    import_module: str | None = None
    """A module, or a .py file, that has your own task, agent or method."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    source, beside = options.source, output_beside(options.source)
    output = options.output or beside.parent / f"{beside.stem}{_ENDINGS[options.format]}"
    if options.format == "maniskill":
        export_for_maniskill(source, output)
    elif options.format == "lerobot":
        check_writable(output / "meta")
        print(f"Exported {export_lerobot(source, output):,} episodes.")
    else:
        check_no_wrappers(read_checkpoint(source), source, "the ONNX graph")
        policy = load_policy(source)
        if output.exists():
            raise UsageError(f"{output} already exists. Choose another --output.")
        check_writable(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        print(f"onnxruntime agrees with the policy to {export_onnx(policy, output):.1g}.")
    print(f"Wrote {output}")
