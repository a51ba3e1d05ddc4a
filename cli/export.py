"""`manibench export`"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from manibench.baselines import load_policy
from manibench.baselines.policies.checkpoints import check_no_wrappers, export_for_maniskill, read_checkpoint
from manibench.baselines.policies.onnx_export import export_onnx
from manibench.envs import UsageError, import_tasks
from manibench.envs.utils.files import check_writable


@dataclass(frozen=True)
class Options:
    """Convert a checkpoint for another program."""

    checkpoint: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="CHECKPOINT")]
    """Such as runs/NAME/final_ckpt.pt."""
    format: Literal["maniskill", "onnx"]
    """maniskill: the bare state dict of ManiSkill's PPO scripts, from a run with --preset maniskill. onnx: the whole
    policy, from raw observations to actions in bounds."""
    output: Path | None = None
    """By default, NAME.maniskill.pt or NAME.onnx beside the checkpoint."""
    import_module: str | None = None
    """A module, or a .py file, that has your own task, agent or method."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    ending = ".onnx" if options.format == "onnx" else ".maniskill.pt"
    output = options.output or options.checkpoint.parent / f"{options.checkpoint.stem}{ending}"
    if options.format == "maniskill":
        export_for_maniskill(options.checkpoint, output)
    else:
        check_no_wrappers(read_checkpoint(options.checkpoint), options.checkpoint, "the ONNX graph")
        policy = load_policy(options.checkpoint)
        if output.exists():
            raise UsageError(f"{output} already exists. Choose another --output.")
        check_writable(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        print(f"onnxruntime agrees with the policy to {export_onnx(policy, output):.1g}.")
    print(f"Wrote {output}")
