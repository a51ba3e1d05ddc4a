"""Make one baseline's finished runs on one task the package's reference: `python docs/ship_reference.py runs/A ...`."""

import json
from pathlib import Path

import tyro
from ship_policy import training_command

from manibench.baselines.evaluation.scores import RATES
from manibench.cli.report import reference
from manibench.cli.report.groups import group_runs
from manibench.cli.report.runs import Curve, read_runs


def ship(runs: tyro.conf.Positional[tuple[Path, ...]]) -> None:
    """The runs may differ only in their seed."""
    groups = group_runs([run for folder in runs for run in read_runs(folder)], ignore_code=True)
    if len(groups) != 1 or len(groups[0].scores) != len(runs):
        raise SystemExit("Give finished runs that have the same settings, different seeds, and a score each.")
    (group,) = groups
    seeds = {
        seed: {
            "score": {rate: {"mean": score[rate]["mean"]} for rate in RATES},
            "curve": _untimed(group.curves[seed]),
            "start": _untimed(group.starts[seed]),
        }
        for seed, score in group.scores.items()
    }
    described = json.loads((runs[0] / "config.json").read_bytes())
    described["given_flags"].remove("seed")
    stored = {name: getattr(group, name) for name in ("label", "episodes", "departures", "failed_parity", "settings")}
    words = [group.task, *filter(None, (group.settings[name] for name in ("algorithm", "obs_mode", "encoder")))]
    words += ["maniskill"] if group.settings["preset"] == "maniskill" else []
    path = reference.FOLDER / f"{'.'.join(words)}.json"
    path.write_text(json.dumps({"command": training_command(described), **stored, "seeds": seeds}) + "\n")
    print(f"Wrote {path}")


def _untimed(curve: Curve) -> Curve:
    return {name: [round(value, 4) for value in values] for name, values in curve.items() if name != "wall_time"}


if __name__ == "__main__":
    tyro.cli(ship, use_underscores=True)
