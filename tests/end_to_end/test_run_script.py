"""`./run`, in a copy of the checkout, with a `pip` that only records its arguments and a pretended `nvidia-smi`."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="./run needs bash.")
FOLDERS = ("envs", "data", "wrappers", "baselines", "cli")


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my checkout"
    for folder in (*FOLDERS, "envs/utils"):
        (root / folder).mkdir(parents=True)
    for name in ("run", "pyproject.toml", "envs/utils/torch_build.py"):
        shutil.copy(ROOT / name, root / name)
    venv.create(root / ".venv", symlinks=True)
    write_script(root / ".venv/bin/pip", '[ "$1" = install ] && echo "$@" >>pip.log')
    return root


def run(checkout, *command, cards="No devices were found"):
    write_script(checkout.parent / "nvidia-smi", f"echo '{cards}'")
    variables = {"PATH": f"{checkout.parent}:{os.environ['PATH']}"}
    return subprocess.check_output(["./run", *command], cwd=checkout, env=variables, text=True)


@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ("No devices were found", None),
        ("580.65.06, 7.5", None),
        ("550.54.15, 8.6", "cu126"),
        ("580.65.06, 7.0", "cu126"),
        ("570.133.07, 12.0", "cu129"),
        ("580.65.06, 6.1\n580.65.06, 12.0", None),
    ],
)
def test_torchs_build_suits_the_card_and_its_driver(checkout, cards, build):
    run(checkout, "true", cards=cards)
    suffix = f"+{build} --extra-index-url https://download.pytorch.org/whl/{build}" if build else ""
    assert (checkout / "pip.log").read_text().splitlines()[0] == f"install -q torch==2.13.0{suffix}"


def test_the_folders_are_on_the_path_under_their_installed_names_after_an_update_too(checkout):
    run(checkout, "true")
    (checkout / "pyproject.toml").write_text("# Changed.\n")
    for folder in FOLDERS:
        found = run(checkout, "python", "-c", f"import manibench.{folder} as m; print(*m.__path__, end='')")
        assert (checkout / folder).samefile(found)
        assert not (checkout / folder / folder).exists()


def test_a_command_learns_how_run_was_called(checkout):
    assert run(checkout, "printenv", "MANIBENCH_RUN") == "./run\n"
