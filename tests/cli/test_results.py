"""`manibench sweep` and `manibench report`."""

import json

import pytest
from PIL import Image

from helpers import ROOT, TINY
from manibench import cli


def test_shards_split_a_sweep_and_finished_runs_are_skipped(tmp_path, capfd):
    def sweep(*flags):
        own = ["--tasks", "PushCube-v1", "PickCube-v1", "--seeds", "1", "2", f"--run_dir={tmp_path}", *flags]
        cli.main(["sweep", *own, "--", *TINY, "--no_capture_video", "--num_eval_steps=1"])
        return [line for line in capfd.readouterr().out.splitlines() if "manibench ppo" in line]

    everything = sweep("--dry_run")
    assert sorted(line for i in range(3) for line in sweep("--dry_run", f"--shard={i}/3")) == sorted(everything)
    assert (len(everything), list(tmp_path.iterdir())) == (4, [])
    sweep("--shard=3/4")
    (run,) = tmp_path.iterdir()
    config = json.loads((run / "config.json").read_text())["config"]
    assert (config["env_id"], config["seed"], config["total_timesteps"]) == ("PickCube-v1", 2, 32)
    assert [line.startswith("# finished") for line in sweep("--dry_run")] == [False, False, False, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard=4/4"], "--shard must be"),
        (["--tasks", "PushCube-v1", "PikCube-v1"], "Did you mean 'PickCube-v1'"),
        (["--", "--seed=3"], "sets --seed=3 itself"),
        (["--", "--gamma=2"], "--gamma must be"),
    ],
)
def test_a_mistake_stops_the_sweep_before_it_starts(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        cli.main(["sweep", f"--run_dir={tmp_path}", *flags])
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def write_run(folder, seed, successes, config=(), **changes):
    description = json.loads((ROOT / "tests/data/run_v1/config.json").read_text()) | changes
    description["config"] |= {"seed": seed, "num_iterations": 2, "batch_size": 100, **dict(config)}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(description))
    rows = (
        {"step": 100 * i, "wall_time": seed * (i + 1), "eval/episodes": 8, "eval/success_once": rate}
        for i, rate in enumerate(successes)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_report_pools_only_seeds(tmp_path, capsys):
    for seed, successes in ((10, [0, 0.95, 1]), (20, [0, 0.5, 0.9]), (30, [0, 0.1, 0.2]), (40, [0, 1])):
        write_run(tmp_path / str(seed), seed, successes)
    others = [{"sim_backend": "physx_cpu"}, {"task_version": 9}, {"preset_version": 9}, {"config": {"gamma": 0.5}}]
    for number, changes in enumerate(others):
        write_run(tmp_path / f"other {number}", 50, [0, 0, 0], **changes)
    cli.main(["report", str(tmp_path), f"--output={tmp_path / 'out'}"])
    assert "40 has not finished" in capsys.readouterr().err
    groups = json.loads((tmp_path / "out/results.json").read_text())["groups"]
    assert sorted(len(group["seeds"]) for group in groups) == [1, 1, 1, 1, 3]
    table = [
        [cell.strip() for cell in line.split("|")] for line in (tmp_path / "out/table.md").read_text().splitlines()
    ]
    assert len({row[2] for row in table[2:]}) == 5
    (pooled,) = (row for row in table if row[3] == "3")
    assert pooled[4:8] == ["60 (20 to never)", "200 (100 to never)", "60 (30 to 90)", "90% (20% to 100%)"]
    for name in ("by_steps", "by_time"):
        with Image.open(tmp_path / f"out/{name}.png") as image:
            assert len(image.getcolors(10**6)) > 50
