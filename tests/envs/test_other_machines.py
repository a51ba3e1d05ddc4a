"""Machines without ManiSkill, with little memory, or with a cache that is read-only or damaged."""

import hashlib
import multiprocessing
import os
import sys
import zipfile

import psutil
import pytest
import torch

from helpers import run_python
from manibench import cli
from manibench.envs import UsageError, make
from manibench.envs.utils import assets, kernel_cache, machine, memory
from manibench.wrappers import FrameStack

STEP_WITH_A_KERNEL = (
    "from manibench.envs import make; make('PushCube-v1', control_mode='pd_ee_delta_pos').step([0] * 4)"
)


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """ManiSkill is not installed, and pip's only source is a folder with a small stand-in for its wheel."""
    path = tmp_path / "index" / assets._WHEEL
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mani_skill/assets/arm.urdf", "an arm")
        archive.writestr("mani_skill/__init__.py", "")
        about = {
            "METADATA": "Metadata-Version: 2.1\nName: mani_skill\nVersion: 3.0.1\n",
            "WHEEL": "Wheel-Version: 1.0\n",
        }
        for name, text in about.items():
            archive.writestr(f"mani_skill-3.0.1.dist-info/{name}", text)
    monkeypatch.setattr(assets, "_WHEEL_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setattr(assets, "installed_maniskill", lambda: None)
    settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": path.parent.as_uri()}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    monkeypatch.setenv("MANIBENCH_CACHE_DIR", str(tmp_path / "cache"))
    return path


def test_the_robots_files_are_fetched_once_through_the_users_pip_settings(wheel, capsys):
    assert (path := assets.maniskill_asset("assets/arm.urdf")).read_text() == "an arm"
    assert "pip is downloading mani-skill 3.0.1" in capsys.readouterr().err
    assert not list(wheel.parent.parent.glob("cache/**/*.py"))
    wheel.unlink()
    assert assets.maniskill_asset("assets/arm.urdf") == path
    assert not capsys.readouterr().err


def test_offline_it_gives_the_command_and_then_takes_the_wheel_only_with_the_right_hash(wheel, tmp_path):
    content = wheel.read_bytes()
    wheel.unlink()
    with pytest.raises(UsageError, match=r"python -m pip download --no-deps .* mani-skill==3\.0\.1 --dest .*cache"):
        assets.maniskill_asset("assets/arm.urdf")
    (tmp_path / "cache" / wheel.name).write_bytes(content + b"\0")
    with pytest.raises(UsageError, match="SHA-256"):
        assets.maniskill_asset("assets/arm.urdf")
    (tmp_path / "cache" / wheel.name).write_bytes(content)
    assets.maniskill_asset("assets/arm.urdf").unlink()
    assert assets.maniskill_asset("assets/arm.urdf").read_text() == "an arm"


@pytest.mark.parametrize("arguments", [{"sim_backend": "physx_cpu"}, {"robot_uids": "fetch"}, {"env_id": "Unheard-v1"}])
def test_physx_without_maniskill_says_what_to_do(monkeypatch, arguments):
    monkeypatch.setattr("manibench.envs.backends.installed_maniskill", lambda: None)
    with pytest.raises(UsageError, match=r"pip install mani-skill==3\.0\.1.*Python 3\.11 or 3\.12"):
        make(**{"env_id": "PushCube-v1"} | arguments)


@pytest.mark.slow
def test_a_home_that_cannot_be_written_does_not_stop_a_run(tmp_path):
    (tmp_path / "file").touch()  # Root can write anywhere, but nobody can make a folder under a file.
    variables = {name: value for name, value in os.environ.items() if name not in ("WARP_CACHE_PATH", "XDG_CACHE_HOME")}
    process = run_python(
        "-c", STEP_WITH_A_KERNEL, env=variables | {"HOME": str(tmp_path / "file"), "TMPDIR": str(tmp_path)}
    )
    assert process.returncode == 0, process.stderr
    assert "Set WARP_CACHE_PATH" in process.stderr
    assert not list(tmp_path.glob("manibench-*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, only an empty object file is noticed.")
def test_a_damaged_kernel_is_compiled_again(tmp_path):
    variables = os.environ | {"WARP_CACHE_PATH": str(tmp_path)}
    run_python("-c", STEP_WITH_A_KERNEL, env=variables, check=True)
    files = [*tmp_path.rglob("*.o"), *tmp_path.rglob("*.meta")]
    assert files
    for path in files:
        whole = path.read_bytes()
        for damaged in (b"", whole[:-1], whole[: len(whole) // 2], bytes(len(whole))):
            path.write_bytes(damaged)
            assert not kernel_cache._is_whole(path)
        path.write_bytes(whole)
        assert kernel_cache._is_whole(path)
    files[0].write_bytes(files[0].read_bytes()[:1000])
    process = run_python("-c", STEP_WITH_A_KERNEL, env=variables)
    assert process.returncode == 0, process.stderr
    assert "will be compiled again" in process.stderr


@pytest.fixture
def little_memory(monkeypatch):
    measured = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: measured._replace(available=300 * 10**6))


def test_what_cannot_fit_is_refused_before_it_is_built(little_memory, make_env, monkeypatch):
    with pytest.raises(UsageError, match=r"7\.9 GB for pictures of 10,000 envs, and 0\.3 GB is free"):
        make_env(num_envs=10_000, render_mode="rgb_array").render()
    with pytest.raises(UsageError, match="Lower num_stack"):
        FrameStack(make_env(), 10**9)
    monkeypatch.setattr("manibench.envs.factory.TaskEnv", None)
    with pytest.raises(UsageError, match=r"GB for simulating 100,000 envs, and 0\.3 GB is free\. Lower num_envs"):
        make_env(num_envs=100_000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "ppo-rgb --preset maniskill --image_size 512 --num_envs 1 --num_minibatches 1 --num_steps 1",
            "for the network",
        ),
        ("demos PushCube-v1 --obs_mode rgb --num_envs 256 --count 256", "for the observations of 256 episodes"),
    ],
)
def test_commands_count_their_networks_and_buffers(little_memory, monkeypatch, tmp_path, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("manibench.baselines.runs.setup._initial_policy", None)
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"job/memory.max": str(2**32), "job/step/memory.max": "max"}, {}),
        ({}, {"SLURM_MEM_PER_NODE": "4096"}),
        ({}, {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "4"}),
    ],
)
def test_free_memory_respects_a_container_and_a_scheduler(tmp_path, monkeypatch, files, variables):
    for name, text in (files | {"membership": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    measured = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: measured._replace(available=10**12))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.available_memory() == pytest.approx(2**32 - psutil.Process().memory_info().rss, abs=10**7)


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
@pytest.mark.parametrize(("num_threads", "status"), [(1, 0), (2, 3)])
def test_an_env_after_a_fork_steps_or_says_why_not(make_env, num_threads, status):
    env = make_env(num_envs=2, num_threads=num_threads)

    def in_the_child():
        try:
            env.step(torch.zeros(2, 8))
        except UsageError as error:
            env.close()
            os._exit(3 if "before the process forked" in str(error) else 1)
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=in_the_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == status
    env.step(torch.zeros(2, 8))
