import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
from hypothesis import settings

from manibench.baselines import Run
from manibench.cli.doctor import run_probe
from manibench.envs import make
from manibench.envs.tasks import TASKS
from manibench.envs.utils.user_modules import imported_modules

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = torch.cuda.is_available()  # Asking starts the driver, before any test hides the GPU from its subprocesses.


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "vulkan" in item.fixturenames:  # ManiSkill takes seconds to start.
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("It needs an NVIDIA GPU.")


@pytest.fixture(autouse=True)
def hidden_gpu(request, monkeypatch):
    """Tests that are not marked `cuda` run on the CPU, on any machine."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True, scope="session")
def own_wandb_folders(tmp_path_factory):
    """W&B stages artifacts in the home folder."""
    os.environ |= {f"WANDB_{kind}_DIR": str(tmp_path_factory.mktemp(kind)) for kind in ("CONFIG", "CACHE", "DATA")}


@pytest.fixture(autouse=True)
def own_registry():
    """What a test registers is gone after it."""
    before = dict(TASKS)
    yield
    imported_modules.clear()
    TASKS.clear()
    TASKS.update(before)


@pytest.fixture
def backend():
    return {}


@pytest.fixture
def make_env(backend):
    """`make`, for PushCube on `backend` unless told otherwise, with every env closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda env_id="PushCube-v1", **kwargs: stack.enter_context(make(env_id, **backend | kwargs))


@pytest.fixture
def graphs_as_on_a_gpu(monkeypatch):
    """A run decides on CUDA graphs as if it had a GPU, and as if our scripts had no uncommitted edits."""
    allows_graphs = Run.allows_graphs

    def as_on_a_gpu(run, wanted):
        with mock.patch.object(run, "device", torch.device("cuda")):
            return allows_graphs(run, wanted)

    monkeypatch.setattr("manibench.baselines.runs.code_record._git_state", lambda paths: None)
    monkeypatch.setattr(Run, "allows_graphs", as_on_a_gpu)


@pytest.fixture(scope="session")
def vulkan():
    """For tests that run ManiSkill itself. They may be skipped on a user's machine, but never in CI."""
    status, detail = run_probe("vulkan")
    if status != "ok":
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"ManiSkill needs Vulkan ({detail}). Run `manibench doctor` for the fix.")
