"""The benchmark's tables, at sizes too small to time anything."""

import json
import sys
import types

import numpy as np
import psutil
import pytest
from PIL import Image

from manibench import cli
from manibench.cli.bench import learning, timing
from manibench.cli.bench.tasks import measure_cameras
from manibench.envs.backends import choose_backend
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS


def bench(tmp_path, *flags):
    cli.main(["bench", "--steps=0", "--num_envs=2", "--no_maniskill", f"--json={tmp_path / 'b.json'}", *flags])
    return json.loads((tmp_path / "b.json").read_text())


@pytest.mark.slow
def test_every_task_and_both_kinds_of_camera_get_a_row(tmp_path):
    results = bench(tmp_path, "--tasks")
    assert [row["task"] for row in results["tasks"]] == sorted(TASKS)
    assert [row["camera"] for row in results["cameras"]] == ["base_camera", "hand_camera"]


def test_rates_and_ratios_follow_from_a_pretended_clock(monkeypatch):
    """Drawing 2 envs takes a quarter of a second with the fixed camera, and one second with the wrist's."""
    now = [0.0]

    def draw(env, cameras):
        now[0] += {"base_camera": 0.25e9, "hand_camera": 1e9}[cameras[0]]

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter_ns=lambda: now[0]))
    monkeypatch.setattr(TaskEnv, "render_envs", draw)
    rows = measure_cameras(choose_backend("StackCube-v1", "mujoco_cpu", None), num_envs=2, steps=3)
    assert [(row["frames_per_second"], row["cost"]) for row in rows] == [(8, 1), (2, 4)]


def test_each_encoder_is_timed_beside_maniskills_network(tmp_path):
    rows = bench(tmp_path, "--encoders")["encoders"]
    assert [row["network"] for row in rows] == ["ManiSkill's network", "nature", "cnn", "keypoints"]


def test_sizes_are_varied_and_drawn(tmp_path):
    rows = bench(tmp_path, "--scaling", f"--plot={tmp_path / 'plots/b.png'}")["scaling"]
    assert [row["value"] for row in rows if row["varied"] == "num_envs"] == [1, 2, 8]
    assert {row["varied"] for row in rows} == {"num_envs", "num_threads", "image_size"}
    picture = np.asarray(Image.open(tmp_path / "plots/b.png").convert("RGB")).astype(int)
    is_coloured = np.ptp(picture, axis=2) > 60  # Axes and text are grey, and curves are not.
    assert all(third.any() for third in np.array_split(is_coloured, 3, axis=1))


@pytest.mark.parametrize(("success", "seconds"), [(0.89, 0.0), (0.9, 1e6)])
def test_maniskills_recipe_is_stopped_at_its_time_limit_or_when_it_succeeds(tmp_path, monkeypatch, success, seconds):
    """In place of training, a process that has logged one evaluation, and would say so if it were left to finish."""
    script = "import pathlib, sys, time; time.sleep(60); pathlib.Path(sys.argv[1]).touch()"
    monkeypatch.setattr(learning, "training_command", lambda *_: [sys.executable, "-c", script, tmp_path / "finished"])
    monkeypatch.setattr(learning, "read_metrics", lambda _: [{"step": 7, "wall_time": 3, "eval/success_once": success}])
    backend = choose_backend("PushCube-v1", "mujoco_cpu", None)
    row = learning.measure_recipe("PushCube-v1", backend, "state", 1, tmp_path, seconds, ours=2.0)
    assert (row["reached_90%"], row["steps"], row["times_tuned"]) == (success == 0.9, 7, 1.5)
    assert not (tmp_path / "finished").exists()
    assert not any(script in child.cmdline() for child in psutil.Process().children())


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
