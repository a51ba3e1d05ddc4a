"""`manibench sweep` and `manibench report`."""

import csv
import json
import shutil

import pytest
import torch
from PIL import Image, ImageColor

from helpers import ROOT, TINY
from manibench import cli
from manibench.cli.report.figures import COLORS

pytestmark = pytest.mark.slow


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
        (["--script=nowhere.py"], "nowhere.py does not exist"),
        ([f"--script={__file__}", "--obs_mode=rgb"], "leave out --obs_mode"),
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
    others = [{"sim_backend": "physx_cpu"}, {"task_version": 9}, {"preset_version": 99}, {"config": {"gamma": 0.5}}]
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


def write_scored_run(folder, seed, successes, **config):
    """Of 100 episodes."""
    write_run(folder, seed, [0, successes / 200, successes / 100], config, given_flags=list(config))
    rate = {"mean": successes / 100}
    score = json.loads((ROOT / "tests/data/run_v3/protocol.json").read_text())
    score |= {"step": 200, "success_once": rate, "success_at_end": rate, "episodes": [{}] * 100, "departures": []}
    (folder / "protocol.json").write_text(json.dumps(score))


def read_table(path):
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in path.read_text().splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_methods_are_compared_by_the_protocols_score_and_its_interquartile_mean(tmp_path):
    scores = {"PushCube-v1": (100, 90, 80, 70), "PickCube-v1": (0, 0, 20, 50)}
    for task, each in scores.items():
        for seed, successes in enumerate(each, 1):
            write_scored_run(tmp_path / f"{task}{seed}", seed, successes, env_id=task, num_threads=seed)
    write_scored_run(tmp_path / "alone", 1, 50, env_id="PullCube-v1", gamma=0.5)
    cli.main(["report", str(tmp_path), f"--output={tmp_path / 'out'}"])
    rows = {(row["task"], row["run"].split(", ")[-1]): row for row in read_table(tmp_path / "out/table.md")}
    assert rows["PushCube-v1", "tuned"]["success once"] == "85% (64% to 100%)"  # 85 ± 3.18 * 6.45
    assert rows["PushCube-v1", "tuned"]["each seed"] == "100%, 90%, 80%, 70%"
    assert "100 episodes, not 256" in rows["PushCube-v1", "tuned"]["notes"]
    assert rows["PullCube-v1", "gamma=0.5"]["success once"] == "50% (40% to 60%)"  # 50 ± 1.96 * 5
    default, changed = read_table(tmp_path / "out/overall.md")
    assert default["interquartile mean"] == "55%"  # The mean of 20, 50, 70 and 80.
    assert default["success once"] == "51% (34% to 69%)"  # Welch: 51.25 ± 2.66 * 6.73, with 4.6 degrees of freedom.
    assert (default["tasks"], default["runs"], changed["tasks"]) == ("2 of 3", "8", "1 of 3")


def test_ten_methods_get_ten_styles_and_room_for_their_legend(tmp_path):
    for number in range(10):
        write_scored_run(tmp_path / str(number), 1, 5 + 10 * number, method=f"$idea_{number}")
    cli.main(["report", str(tmp_path), f"--output={tmp_path / 'ten'}"])
    cli.main(["report", str(tmp_path / "0"), f"--output={tmp_path / 'one'}"])
    with Image.open(tmp_path / "ten/by_steps.png") as ten, Image.open(tmp_path / "one/by_steps.png") as one:
        assert ten.height - one.height > 9 * 40
        drawn = {colour for _, colour in ten.convert("RGB").getcolors(10**6)}
    assert set(map(ImageColor.getrgb, COLORS)) <= drawn
    assert ten.width == 990  # A column of 3.3 inches.
    with (tmp_path / "one/by_steps.csv").open() as file:
        assert [(row["step"], row["median"]) for row in csv.DictReader(file)][1:] == [
            ("100.0", "0.025"),
            ("200.0", "0.05"),
        ]


def test_a_released_run_is_scored_once_and_its_own_network_is_not_pooled_with_ours(tmp_path, capsys):
    for name, agent_class in (("ours", "TunedStateAgent"), ("theirs", "Theirs")):
        folder = shutil.copytree(ROOT / "tests/data/run_v2", tmp_path / name)
        content = torch.load(folder / "ckpt_3.pt", weights_only=True) | {"agent_class": agent_class}
        content["env_kwargs"]["max_episode_steps"] = 2
        for stem in ("ckpt_3", "final_ckpt"):
            torch.save(content, folder / f"{stem}.pt")
    for _ in range(2):
        cli.main(["report", str(tmp_path), f"--output={tmp_path / 'out'}"])
    assert capsys.readouterr().err.count("Scoring") == 1
    ours, theirs = read_table(tmp_path / "out/table.md")
    assert "Departures: a time limit of 2 steps" in ours["notes"]
    assert (ours["scored by"], theirs["run"][:6], theirs["scored by"][:19]) == (
        "the protocol, with departures", "Theirs", "the last evaluation",
    )  # fmt: skip
