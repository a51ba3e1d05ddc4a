"""Make a finished run's policy the package's `pretrained:` one for its task: `python docs/ship_policy.py runs/NAME`."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

import tyro

from manibench.baselines.policies import pretrained
from manibench.baselines.policies.checkpoints import read_checkpoint, write_checkpoint

_NOT_OF_THE_RECIPE = {"capture_video", "exp_name", "num_threads", "run_dir"}


def ship(run: tyro.conf.Positional[Path], demos_command: str | None = None) -> None:
    """`demos_command` is the one that recorded the run's demonstrations, if it had any."""
    described, score = (json.loads((run / name).read_bytes()) for name in ("config.json", "protocol.json"))
    if bool(described["config"].get("demos")) != bool(demos_command):
        raise SystemExit("Give --demos_command for a run with --demos, and only then.")
    checkpoint = read_checkpoint(run / "final_ckpt.pt")
    provenance = checkpoint.provenance | {
        "commands": [*filter(None, [demos_command]), training_command(described)],
        "success_once": score["success_once"]["mean"],
    }
    path = pretrained.FOLDER / f"{described['config']['env_id']}.{described['config']['obs_mode']}.pt"
    write_checkpoint(path, dataclasses.replace(checkpoint, provenance=provenance))
    print(f"Wrote {path}", *provenance["commands"], sep="\n  ")


def training_command(described: dict[str, Any]) -> str:
    """From the flags that the run was given."""
    config, record = described["config"], described["method_record"]
    names = [name for name in described["given_flags"] if name not in _NOT_OF_THE_RECIPE]
    words = ["manibench", record["algorithm"]]
    if record["algorithm"] == "ppo":
        words[1] = "ppo-rgb" if config["obs_mode"] == "rgb" else "ppo"
        names.remove("obs_mode")
    for name, value in ({name: config[name] for name in names} | record["flags"]).items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
        elif name == "demos":
            words += ["--demos", f"demos/{config['env_id']}/{Path(value).name}"]
        else:
            words += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


if __name__ == "__main__":
    tyro.cli(ship, use_underscores=True)
