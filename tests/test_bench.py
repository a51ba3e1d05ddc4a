"""The benchmark's tables, at sizes too small to time anything."""

import json

import pytest

from manibench import cli
from manibench.cli.bench import memory
from manibench.envs.tasks import TASKS


def bench(tmp_path, *flags):
    cli.main(["bench", "--steps=0", "--num_envs=2", "--no_maniskill", f"--json={tmp_path / 'b.json'}", *flags])
    return json.loads((tmp_path / "b.json").read_text())


def test_every_task_and_both_kinds_of_camera_get_a_row(tmp_path):
    results = bench(tmp_path, "--tasks")
    assert [row["task"] for row in results["tasks"]] == sorted(TASKS)
    fixed, wrist = results["cameras"]
    assert wrist["cost"] == pytest.approx(fixed["frames_per_second"] / wrist["frames_per_second"])


@pytest.mark.parametrize("name", memory._REPEATS)
def test_long_use_leaves_no_thread_and_no_process(name):
    result = memory._in_own_process(name, 2)
    assert (result["threads_left"], result["children_left"]) == (0, 0)
