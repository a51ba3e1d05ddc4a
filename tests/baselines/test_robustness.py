"""The robustness suite."""

import csv
import json

import pytest
import torch
from PIL import Image

from helpers import register_scene
from manibench import cli
from manibench.baselines import evaluate, evaluate_robustness, load_policy
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS, floor

PIXELS = "pretrained:PushCube-v1:rgb"
VERSION_1 = {
    "none": None,
    "object_color": {"object_color": 0.5},
    "table_texture": {"table_texture": 1.0},
    "lighting": {"lighting": 0.6},
    "camera_pose": {"camera_position": 0.01, "camera_angle": 0.08},
    "distractors": {"distractors": 3},
    "mass": {"mass": 0.7},
    "friction": {"friction": 0.5},
    "action_delay": {"action_delay": 2},
}
VERSION_1["all"] = {key: amount for each in VERSION_1.values() for key, amount in (each or {}).items()}


@pytest.mark.slow
def test_the_command_scores_each_condition_on_the_same_seeds_with_a_picture_and_a_row_in_the_report(tmp_path, capsys):
    flags = ["--episodes=3", f"--pictures={tmp_path}", f"--json={tmp_path / 'r.json'}", "--name=mine"]
    cli.main(["evaluate", PIXELS, "--robustness", *flags, "--env_kwargs", "max_episode_steps=4"])
    saved, printed = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    scores = {"none": saved, **saved["conditions"]}
    assert {name: each["env_kwargs"].get("randomization") for name, each in scores.items()} == VERSION_1
    assert all(f"| {name} " in printed for name in VERSION_1)
    assert len({tuple(episode["seed"] for episode in each["episodes"]) for each in scores.values()}) == 1
    alone = evaluate(load_policy(PIXELS), episodes=3, max_episode_steps=4, randomization=saved["suite"])
    assert scores["all"]["episodes"] == alone.as_json()["episodes"] != saved["episodes"]

    pictures = {}
    for name in VERSION_1:
        with Image.open(tmp_path / f"{name}.png") as picture:
            pictures[name] = picture.tobytes()
    assert [name for name in pictures if pictures[name] == pictures["none"]] == [
        "none",
        "mass",
        "friction",
        "action_delay",
    ]

    cli.main(["report", str(tmp_path / "r.json"), f"--output={tmp_path / 'out'}"])
    with (tmp_path / "out/robustness.csv").open() as file:
        assert [(row["run"][:4], row["condition"]) for row in csv.DictReader(file)] == [
            ("mine", each) for each in scores
        ]
    assert (tmp_path / "out/by_condition.pdf").read_bytes().startswith(b"%PDF")


def test_a_policys_own_randomisation_is_left_out():
    policy = load_policy("pretrained:PushCube-v1")
    policy.env_kwargs |= {"randomization": True, "max_episode_steps": 1}
    scores = evaluate_robustness(policy, episodes=1).scores
    assert {name: each.env_kwargs.get("randomization") for name, each in scores.items()} == VERSION_1


def test_a_condition_that_the_task_has_nothing_for_is_left_out(capsys):
    bare = register_scene(max_episode_steps=1)
    TASKS[bare].actors = lambda self: (floor(-1.0),)
    result = evaluate_robustness(lambda _: torch.zeros(1, 8), bare, episodes=1)
    assert VERSION_1.keys() - result.scores.keys() == {"table_texture", "distractors", "mass"}
    assert "table_texture is left out" in capsys.readouterr().err


def test_it_takes_no_other_randomisation():
    with pytest.raises(UsageError, match="chooses the randomization"):
        evaluate_robustness(print, "PushCube-v1", randomization=True)
