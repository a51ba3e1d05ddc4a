"""`manibench check-gpu`, rehearsed on Warp's CPU device."""

import json
import sys
import time
import types
from pathlib import Path

import pytest
from PIL import Image

from helpers import ROOT, decode
from manibench import cli
from manibench.cli import check_gpu
from manibench.cli.check_gpu.compiling import compile_groups
from manibench.cli.check_gpu.privacy import make_postable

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
    for path in filter(Path.is_file, folder.rglob("*")):
        content = f"{path.relative_to(folder)} ".encode() + path.read_bytes()
        assert not any(str(local).encode() in content for local in (tmp_path, sys.prefix, ROOT, "tfevents")), path


def test_a_part_that_fails_leaves_a_traceback_without_this_machines_paths(tmp_path):
    (folder := tmp_path / "Zoë's check").mkdir()
    finding = check_gpu.run_job(check_gpu.Job("versions", "versions"), "/srv/alice/gpu", folder, time.monotonic() + 600)
    log = (folder / "versions.log").read_text()
    assert 'File "<manibench>/cli/check_gpu/parts.py"' in log
    assert "<folder>/gpu" in finding.status
    assert not any(str(local) in log + finding.status for local in (tmp_path, sys.prefix, ROOT, "alice"))


def test_a_runs_folder_keeps_only_what_can_be_posted(tmp_path):
    (run := tmp_path / "Zoë's check/run").mkdir(parents=True)
    kept = {"url": "https://example.org/a/b", "rate": "3 steps/s", "ratio": "1 / 2"}
    (run / "config.json").write_text(json.dumps({"run_dir": str(run), "cache": str(Path.home() / ".cache"), **kept}))
    for name in ("events.out.tfevents.1.my-host", "code_1.diff", "final_ckpt.pt", "0.mp4"):
        (run / name).touch()
    make_postable(run, run.parent)
    assert {path.name for path in run.iterdir()} == {"config.json", "0.mp4"}
    assert json.loads((run / "config.json").read_text()) == {
        "run_dir": "<output>/run",
        "cache": "<home>/.cache",
        **kept,
    }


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
