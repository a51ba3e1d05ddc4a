"""What `manibench report` reads besides runs, and the files that it writes."""

import csv
import errno
import json
import os

import pytest
import torch

from helpers import ROOT, run_ppo
from manibench import cli
from manibench.baselines import configure, evaluate
from manibench.baselines.runs.ending import training_points
from manibench.cli.report import reference
from manibench.cli.report.formats import as_latex
from manibench.envs.tasks import TASKS

SCORES = [ROOT / "tests/data/run_v4/protocol.json", ROOT / "tests/data/score_v2.json"]


def report(output, *paths):
    cli.main(["report", *map(str, paths), f"--output={output}"])
    return read_csv(output / "table.csv")


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_scores_of_one_name_are_a_methods_seeds_and_its_name_stays_text(tmp_path):
    name = r"=_a$^{\b}$ & 5%, é"
    for seed in (1, 2):
        brief = {"episodes": 2, "max_episode_steps": 2, "name": name}
        result = evaluate(lambda _, seed=seed: torch.full((2, 8), seed / 2), "PushCube-v1", **brief)
        result.save(tmp_path / f"in/seed{seed}.json")
    result.save(tmp_path / "in/the copy.json")
    (row,) = report(tmp_path / "out", tmp_path / "in")
    assert (row["run"], row["seeds"]) == (f"'{name}, state, mujoco_cpu", "2")
    assert (row["each_seed"], row["notes"]) == (
        "0%, 0%", "Departures: a time limit of 2 steps, not 50; 2 episodes, not 256.",
    )  # fmt: skip
    assert float(row["success_once_high"]) == pytest.approx(1.959964**2 / (2 + 1.959964**2))
    assert r"=\_a\$\textasciicircum{}\{\textbackslash{}b\}\$ \& 5\%, é" in (tmp_path / "out/table.tex").read_text(
        "utf-8"
    )
    assert b"/Type3" not in (tmp_path / "out/scores.pdf").read_bytes()


def test_latex_takes_no_text_for_an_argument_or_a_dash():
    assert r"{[}a] -{}-b \tabularnewline" in as_latex([{"run": "[a] --b", "notes": ""}])


def test_each_version_of_a_score_is_read_with_all_its_departures(tmp_path):
    old, new = sorted(report(tmp_path, *SCORES), key=lambda row: row["task"])
    assert "5 steps, not 50; base_camera width=16 height=16; 2 episodes, not 256." in old["notes"]
    assert "PushT-v1 fails parity with ManiSkill: drift" in new["notes"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"success_once": {"mean": 97}}, "success_once must be a number from 0 to 1"),
        ({"env_kwargs": {}}, "it has no 'env_id'"),
        ({"name": 5}, "5 should be text"),
    ],
)
def test_a_bad_score_is_named(tmp_path, capsys, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(SCORES[1].read_text()) | change))
    with pytest.raises(SystemExit):
        report(tmp_path / "out", tmp_path)
    assert message in capsys.readouterr().err


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    report(tmp_path, SCORES[0])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit):
        report(tmp_path, SCORES[1])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_curve_starts_at_step_0_where_the_preset_has_no_evaluation_there(tmp_path):
    flags = ["--num_envs=4", "--num_steps=4", "--total_timesteps=32", "--num_eval_envs=2", "--no_capture_video"]
    folder = run_ppo("state", tmp_path, *flags, "--protocol_episodes=3", tiny=False)
    (row,) = report(tmp_path / "out", folder)
    assert (row["scored_by"], row["notes"][:32]) == (
        "the protocol, with departures",
        "Departures: 3 episodes, not 256.",
    )
    assert [row["step"] for row in read_csv(tmp_path / "out/by_steps.csv")] == ["0.0", "16.0", "32.0"]


def test_a_runs_curve_leaves_out_what_shows_only_how_episodes_ended():
    """From step 100 on, episodes go on past success. Until 100 + 4 * 50, only failures can end."""
    config = configure(num_envs=4, num_steps=5, partial_reset_until=100)
    steps = range(20, 401, 20)
    rows = [{"step": s, "train/success_once": float(not 100 < s <= 300), "train/return": 1 / s} for s in steps]
    assert {rate for _, rate in training_points(config, rows, "success_once", 50)} == {1.0}
    assert [step for step, _ in training_points(config, rows, "return", 50)] == [340, 360, 380, 400]


def test_reference_results_stand_beside_a_users_on_the_same_task_and_without_our_times(tmp_path, capsys):
    rows = report(tmp_path, SCORES[0], "--reference")
    ours = [row for row in rows if row["run"].startswith("reference")]
    stored = [json.loads(file.read_text()) for file in sorted(reference.FOLDER.glob("PushCube-v1.*.rgb.*"))]
    assert len(rows) - 1 == len(ours) == len(stored) > 0
    for row in ours:
        (seeds,) = (each["seeds"] for each in stored if row["run"] == f"reference {each['label']}")
        rates = [seeds[seed]["score"]["success_once"]["mean"] for seed in sorted(seeds, key=int)]
        assert row["each_seed"] == ", ".join(f"{rate:.0%}" for rate in rates)
        assert (row["seconds_in_all"], row["steps_to_90%"][0].isdigit()) == ("", True)
    assert {row["run"] for row in read_csv(tmp_path / "by_steps.csv")} == {row["run"] for row in ours}
    assert not (tmp_path / "by_time.csv").exists()


def test_every_reference_result_is_of_todays_task_and_one_that_is_not_says_so(monkeypatch):
    def outdated():
        groups = reference.reference_groups(beside=[])
        return {group.task for group in groups if any("of the task" in each for each in group.departures)}

    assert outdated() == set()
    monkeypatch.setattr(TASKS["PushCube-v1"], "version", 99)
    assert outdated() == {"PushCube-v1"}
