"""The benchmark's tables, at sizes too small to time anything."""

import json

import psutil
import pytest
from PIL import Image

from manibench import cli
from manibench.baselines import configure
from manibench.cli.bench import memory
from manibench.cli.bench.learning import measure_recipe
from manibench.cli.bench.processes import one_core_share
from manibench.cli.bench.sharing import measure_sharing
from manibench.cli.bench.split import measure_split, update_operations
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


@pytest.mark.parametrize("name", memory._REPEATS)
@pytest.mark.slow
def test_long_use_leaves_no_thread_and_no_process(name):
    result = memory._in_own_process(name, 2)
    assert (result["threads_left"], result["children_left"]) == (0, 0)


def test_sizes_are_varied_and_drawn(tmp_path):
    rows = bench(tmp_path, "--scaling", f"--plot={tmp_path / 'plots/b.png'}")["scaling"]
    assert [row["value"] for row in rows if row["varied"] == "num_envs"] == [1, 2, 8]
    assert {row["varied"] for row in rows} == {"num_envs", "num_threads", "image_size"}
    assert Image.open(tmp_path / "plots/b.png").convert("L").getextrema() == (0, 255)


@pytest.mark.slow
def test_the_ray_tracer_and_our_rasterizer_see_the_same_depths(tmp_path):
    assert bench(tmp_path, "--renderers")["renderers"][0]["depths_within_5_mm_of_the_other"] > 0.995


@pytest.mark.slow
@pytest.mark.long
def test_the_split_finds_every_stage():
    backend = choose_backend("PushCube-v1", "mujoco_cpu", None)
    flags = {"num_envs": 256, "eval_freq": 12, "num_eval_envs": 2, "capture_video": False}
    state, rgb = (measure_split("PushCube-v1", backend, mode, **flags) for mode in ("state", "rgb"))
    assert [name for name, value in state.items() if value == 0] == ["rendering_%"]
    assert all(rgb.values())
    assert sum(value for name, value in rgb.items() if name.endswith("%")) == pytest.approx(100)


@pytest.mark.slow
def test_on_one_thread_a_run_uses_one_core_and_on_more_it_does_not(tmp_path):
    def share(threads):
        flags = [f"--num_threads={threads}", "--total_timesteps=8192", "--no_capture_video", "--eval_freq=99"]
        return one_core_share(["ppo", *flags, f"--run_dir={tmp_path}"], tmp_path / "log")

    assert share(1) > share(2)


@pytest.mark.slow
@pytest.mark.long
def test_sharing_gives_a_ratio_for_each_kind_of_company_and_leaves_no_process():
    before = set(psutil.Process().children())
    row = measure_sharing("PushCube-v1", choose_backend("PushCube-v1", "mujoco_cpu", None), "state", steps=2048)
    assert min(row["kept_beside_a_busy_process"], row["kept_beside_a_second_run"]) > 0
    assert set(psutil.Process().children()) <= before


def test_the_updates_arithmetic_is_counted():
    counted = 2 * update_operations(
        configure(num_envs=4, num_steps=4, update_epochs=4), choose_backend("PushCube-v1", "mujoco_cpu")
    )
    # 2 iterations of 4 epochs of 16 samples. A weight takes 6 operations, or 4 in a first layer. Muon's come on top.
    networks = 2 * 4 * 16 * (2 * 35 * 128 * 4 + (2 * 128 * 128 + 9 * 128) * 6)
    muon = 2 * 4 * 2 * 4 * sum(4 * rows**2 * 128 + 2 * rows**3 for rows in (35, 128))
    assert counted == pytest.approx(networks + muon)


def test_maniskills_recipe_is_stopped_at_its_time_limit(tmp_path):
    row = measure_recipe("PushCube-v1", choose_backend("PushCube-v1", "mujoco_cpu", None), "state", 1, tmp_path, 1, 2.0)
    assert not row["reached_90%"]
    assert not any("manibench.cli" in child.cmdline() for child in psutil.Process().children())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--plot=a.gif"], "suffix"),
        (["--recipe_seconds=5"], "needs --learn"),
        (["--env_id=PlugCharger-v1", "--split"], "no dense reward"),
    ],
)
def test_a_mistake_stops_the_benchmark_before_it_starts(tmp_path, capsys, flags, cause):
    with pytest.raises(SystemExit) as stop:
        bench(tmp_path, *flags)
    assert cause in f"{stop.value} {capsys.readouterr().err}"
    assert list(tmp_path.iterdir()) == []
