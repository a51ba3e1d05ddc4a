"""The benchmark's tables, at sizes too small to time anything."""

import json

import psutil
import pytest
from PIL import Image

from manibench import cli
from manibench.cli.bench.learning import measure_recipe
from manibench.envs.backends import choose_backend
from manibench.envs.tasks import TASKS


def bench(tmp_path, *flags):
    cli.main(["bench", "--steps=0", "--num_envs=2", "--no_maniskill", f"--json={tmp_path / 'b.json'}", *flags])
    return json.loads((tmp_path / "b.json").read_text())


@pytest.mark.slow
def test_every_task_and_both_kinds_of_camera_get_a_row(tmp_path):
    results = bench(tmp_path, "--tasks")
    assert [row["task"] for row in results["tasks"]] == sorted(TASKS)
    fixed, wrist = results["cameras"]
    assert wrist["cost"] == pytest.approx(fixed["frames_per_second"] / wrist["frames_per_second"])


def test_sizes_are_varied_and_drawn(tmp_path):
    rows = bench(tmp_path, "--scaling", f"--plot={tmp_path / 'plots/b.png'}")["scaling"]
    assert [row["value"] for row in rows if row["varied"] == "num_envs"] == [1, 2, 8]
    assert {row["varied"] for row in rows} == {"num_envs", "num_threads", "image_size"}
    assert Image.open(tmp_path / "plots/b.png").convert("L").getextrema() == (0, 255)


def test_maniskills_recipe_is_stopped_at_its_time_limit(tmp_path):
    row = measure_recipe("PushCube-v1", choose_backend("PushCube-v1", "mujoco_cpu", None), "state", 1, tmp_path, 1, 2.0)
    assert not row["reached_90%"]
    assert not any("manibench.cli" in child.cmdline() for child in psutil.Process().children())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--plot=a.gif"], "suffix"),
        (["--recipe_seconds=5"], "needs --learn"),
        (["--env_id=PlugCharger-v1", "--learn", "state"], "no dense reward"),
    ],
)
def test_a_mistake_stops_the_benchmark_before_it_starts(tmp_path, capsys, flags, cause):
    with pytest.raises(SystemExit) as stop:
        bench(tmp_path, *flags)
    assert cause in f"{stop.value} {capsys.readouterr().err}"
    assert list(tmp_path.iterdir()) == []
