"""`manibench check-gpu`, rehearsed on Warp's CPU device."""

import json
import types

import pytest
from PIL import Image

from helpers import decode
from manibench import cli
from manibench.cli import check_gpu
from manibench.cli.check_gpu.compiling import compile_groups

REHEARSAL = ["check-gpu", "--device=cpu", "--tasks", "PushCube-v1"]


def parts_of(folder):
    return {part["name"]: part for part in json.loads((folder / "results.json").read_text())["parts"]}


def test_a_rehearsal_writes_every_part(vulkan, tmp_path):
    folder = tmp_path / "check"
    cli.main([*REHEARSAL, "--minutes=40", f"--output={folder}"])
    parts = parts_of(folder)
    names = {"versions", "self_test", "pictures", "agreement_1", "training", "rates", "kernels", "threads"}
    names.add("compiling_1")
    assert {name: (part["status"], bool(part["rows"])) for name, part in parts.items()} == dict.fromkeys(
        names, ("ok", True)
    )
    assert {row["what"] for row in parts["rates"]["rows"]} == {"bare physics", "state", "rgb 64x64"}
    assert all(f"## {name}" in (folder / "summary.md").read_text() for name in names)
    with Image.open(folder / "PushCube-v1.png") as picture:
        assert picture.height == 2 * 256
    assert len(decode(next(folder.glob("run/videos/*.mp4")))[0]) == 3
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 2e6


def test_parts_that_run_out_of_time_are_reported_and_the_rest_still_start(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.main([*REHEARSAL, "--compile_minutes=0", "--minutes=0", f"--output={tmp_path}"])
    assert [part["status"] for part in parts_of(tmp_path).values()] == ["OUT OF TIME"] * 9
    with pytest.raises(SystemExit):
        cli.main(["check-gpu", "--device=cpu", f"--output={tmp_path}"])
    assert "already exists" in capsys.readouterr().err


def test_the_deadlines_begin_after_compiling(tmp_path, monkeypatch, capsys):
    """On a pretended clock, by which compiling takes half an hour and nothing else takes any time."""
    now, left = [0], {}

    def run_job(job, device, folder, deadline):
        left[job.part] = deadline - now[0]
        now[0] += 1800 if job.part == "compiling" else 0
        return check_gpu.Finding(job.name, "ok", 0, [])

    monkeypatch.setattr(check_gpu, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(check_gpu, "run_job", run_job)
    cli.main([*REHEARSAL, "--minutes=10", f"--output={tmp_path}"])
    assert (left["compiling"], left["self_test"], left["agreement"], left["threads"]) == (3600, 300, 300, 576)
    assert "Compiling took 30.0 minutes" in capsys.readouterr().out


def test_tasks_that_share_a_collider_compile_in_one_process_with_those_that_every_check_needs():
    assert compile_groups(["PushT-v1", "RollBall-v1", "PlaceSphere-v1", "StackCube-v1", "PushCube-v1"]) == [
        ["PushCube-v1", "PickCube-v1", "StackCube-v1"],
        ["RollBall-v1", "PlaceSphere-v1"],
        ["PushT-v1"],
    ]


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["check-gpu", f"--output={tmp_path / 'check'}"])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    assert not (tmp_path / "check").exists()
