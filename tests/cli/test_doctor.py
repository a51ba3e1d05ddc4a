import re
import sys

import pytest

from helpers import NEEDS_MANISKILL
from manibench import cli
from manibench.cli import doctor


def statuses(output):
    return {name: status for status, name in re.findall(r"^(\w+) +(\w+)", output, re.MULTILINE)}


@pytest.mark.long
def test_a_working_machine(vulkan, capsys):
    cli.main(["doctor"])
    found = statuses(capsys.readouterr().out)
    assert [found[name] for name in ("versions", "cores", "ffmpeg", "mujoco_cpu", "vulkan", "physx_cpu")] == ["ok"] * 6
    assert found["wandb"] == "absent"


@pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX signals.")
@NEEDS_MANISKILL
def test_a_crash_and_a_broken_tool_become_findings_with_fixes(tmp_path, monkeypatch, capsys):
    (tmp_path / "sapien.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGSEGV)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "no-ffmpeg"))
    monkeypatch.setattr(doctor, "PROBES", {name: doctor.PROBES[name] for name in ("ffmpeg", "vulkan")})
    with pytest.raises(SystemExit, match="1"):
        cli.main(["doctor"])
    output = capsys.readouterr().out
    assert statuses(output) == {"ffmpeg": "FAILED", "vulkan": "FAILED"}
    assert all(words in output for words in ("crashed (SIGSEGV)", "mesa-lavapipe", "Unset IMAGEIO_FFMPEG_EXE"))


@pytest.mark.parametrize("status", ["ok", "absent"])
def test_only_a_machine_with_a_gpu_is_warned_of_the_wait_for_its_kernels(monkeypatch, capsys, status):
    monkeypatch.setattr(doctor, "run_probe", lambda name: (status if name == "cuda" else "ok", ""))
    cli.main(["doctor"])
    before_the_wait = capsys.readouterr().out.partition("mujoco_warp")[0]
    assert ("compiles GPU kernels" in before_the_wait) == (status == "ok")
