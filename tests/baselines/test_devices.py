"""Choosing the device, with a pretended GPU."""

import contextlib
import dataclasses
import subprocess
import threading
import types

import pytest
import torch

from helpers import NEEDS_MANISKILL, run_ppo
from manibench.baselines import configure, load_policy, parse_args, train
from manibench.baselines.runs.devices import choose_devices, torch_settings
from manibench.cli.probes import PROBES
from manibench.envs import UsageError, backends, make
from manibench.envs.physics import mujoco_warp
from manibench.envs.utils import warp_runtime
from manibench.envs.utils.errors import say_once

CUDA_ERROR = """Traceback (most recent call last):
  File "self_test.py", line 1, in <module>
    env.step(action)
torch.AcceleratorError: CUDA error: an illegal memory access was encountered
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
"""


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Two GPUs. Each self-test is recorded in `runs`, and ends as `outcome` says."""

    class Machine:
        warp_sees, outcome, runs = "Pretended GPU (driver 1)", (0, "[]", ""), ()
        capability, built_for, seconds = (8, 9), ("sm_75", "sm_86", "sm_100", "compute_120"), 1

    def run(command, timeout=None, **_):
        if command[0] == "nvidia-smi":
            return subprocess.CompletedProcess(command, 0, "580.65.06, {}.{}\n".format(*Machine.capability))
        Machine.runs += (command[-1],)
        if Machine.seconds > timeout:
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, *Machine.outcome)

    for name, value in (("is_available", True), ("device_count", 2), ("current_device", 0)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Pretended GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: Machine.capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: Machine.built_for)
    monkeypatch.setattr("manibench.envs.utils.warp_runtime.describe_gpu", lambda _: Machine.warp_sees)
    monkeypatch.setattr(backends.subprocess, "run", run)
    monkeypatch.setenv("MANIBENCH_CACHE_DIR", str(tmp_path))
    backends.automatic_backend.cache_clear()
    say_once.cache_clear()
    yield Machine
    backends.automatic_backend.cache_clear()


def placed(env_id="PushCube-v1", sim_backend="auto", cuda=True, device=None):
    backends.automatic_backend.cache_clear()  # As in a new process.
    backend, learner = choose_devices(env_id, sim_backend, cuda, device)
    return backend.name, str(backend.device), str(learner)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("mujoco_warp", "cuda:0", "cuda:0")),
        ({"device": "cuda:1"}, ("mujoco_warp", "cuda:1", "cuda:1")),
        ({"cuda": False}, ("mujoco_cpu", "cpu", "cpu")),
        ({"sim_backend": "mujoco_cpu"}, ("mujoco_cpu", "cpu", "cuda:0")),
        pytest.param(
            {"sim_backend": "physx_cpu", "device": "cuda:1"}, ("physx_cpu", "cpu", "cuda:1"), marks=NEEDS_MANISKILL
        ),
        ({"sim_backend": "mujoco_warp", "device": "cpu"}, ("mujoco_warp", "cpu", "cpu")),
        pytest.param({"env_id": "PickSingleYCB-v1"}, ("physx_cuda", "cuda:0", "cuda:0"), marks=NEEDS_MANISKILL),
    ],
)
def test_placement_on_a_working_gpu(gpus, flags, expected):
    assert placed(**flags) == expected
    assert len(gpus.runs) == (flags in ({}, {"device": "cuda:1"}))


def test_the_self_test_runs_once_for_a_gpu_and_driver(gpus):
    placed(), placed()
    gpus.warp_sees = "Pretended GPU (driver 2)"
    placed()
    assert gpus.runs == ("cuda:0", "cuda:0")


@pytest.mark.parametrize(
    ("setting", "cause", "runs"),
    [
        ({"warp_sees": None}, "driver 580", 0),
        ({"outcome": (0, '["pixels differ by 0.5"]', "")}, "pixels differ by 0.5", 1),
        ({"outcome": (-11, "", "illegal memory access")}, "exit code -11, after: illegal memory access", 2),
        ({"outcome": (1, "", CUDA_ERROR)}, "crashed: torch.AcceleratorError: CUDA error: an illegal memory", 2),
        ({"seconds": 10**5}, "did not finish in 60 minutes", 2),
    ],
)
def test_auto_falls_back_and_says_why_and_a_named_backend_does_not(gpus, capsys, setting, cause, runs):
    for name, value in setting.items():
        setattr(gpus, name, value)
    assert placed() == placed() == ("mujoco_cpu", "cpu", "cuda:0")
    message = capsys.readouterr().err
    assert (message.count(cause), message.count("--sim_backend physx_cuda"), len(gpus.runs)) == (2, 2, runs)
    assert placed(sim_backend="mujoco_warp") == ("mujoco_warp", "cuda:0", "cuda:0")


def test_a_crashed_self_test_leaves_its_whole_log(gpus, capsys, tmp_path):
    gpus.outcome = (1, "", CUDA_ERROR)
    placed()
    (log,) = tmp_path.glob("*.log")
    assert log.read_text() == CUDA_ERROR
    assert str(log) in capsys.readouterr().err


def test_the_self_test_has_time_to_compile_on_a_slow_machine(gpus):
    gpus.seconds = 45 * 60
    assert placed()[0] == "mujoco_warp"


def test_a_long_wait_for_a_gpus_kernels_is_explained(monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(mujoco_warp, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(mujoco_warp, "say_once", lambda _: said.set())
    with mujoco_warp._explaining_a_long_wait(torch.device("cuda:0")):
        assert said.wait(60)


@pytest.mark.parametrize(
    ("capability", "works"), [((7, 0), False), ((7, 5), True), ((8, 0), False), ((9, 0), False), ((13, 0), True)]
)
def test_a_gpu_is_used_only_if_torch_has_kernels_for_it(gpus, capability, works):
    gpus.capability = capability
    assert placed() == (("mujoco_warp", "cuda:0", "cuda:0") if works else ("mujoco_cpu", "cpu", "cpu"))


def test_a_card_that_is_too_old_for_torch_gets_the_command_that_mends_it(gpus, capsys, monkeypatch):
    gpus.capability = (7, 0)
    monkeypatch.setattr(torch, "__version__", "2.13.0+cu130")
    command = r"pip install torch==2\.13\.0\+cu126"
    with make("PushCube-v1", num_threads=1) as env:
        assert (env.device.type, placed()[2], gpus.runs) == ("cpu", "cpu", ())
    assert capsys.readouterr().err.count("pip install torch==2.13.0+cu126") == 1
    for flags in ({"device": "cuda"}, {"sim_backend": "mujoco_warp"}):
        with pytest.raises(UsageError, match=command):
            placed(**flags)
    with pytest.raises(RuntimeError, match=f"no kernels.*{command}"):
        PROBES["cuda"].run()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=f"nvidia-smi finds a GPU.*{command}"):
        PROBES["cuda"].run()


def test_a_card_that_is_too_old_for_warp_is_refused_before_anything_compiles(monkeypatch):
    card = types.SimpleNamespace(name="Pretended GPU", arch=75)
    answers = {"get_cuda_device_count": 1, "get_cuda_device": card, "get_cuda_supported_archs": [75, 80]}
    warp_runtime.start_warp()
    for name, answer in answers.items():
        monkeypatch.setattr(warp_runtime.wp, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert warp_runtime.describe_gpu(torch.device("cuda:0")).startswith("Pretended GPU")
    card.arch = 70
    with pytest.raises(UsageError, match=r"Warp cannot use cuda:0.*capability 7\.5"):
        mujoco_warp.MujocoWarp(None, 1, 1, torch.device("cuda:0"), 1, 1)


@pytest.fixture
def matmul():
    yield torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    ("switch", "value"), [("fp32_precision", "none"), ("fp32_precision", "tf32"), ("allow_tf32", True)]
)
def test_a_run_sets_tf32_and_puts_back_either_of_torchs_switches(matmul, switch, value, tf32):
    setattr(matmul, switch, value)
    with torch_settings(configure(tf32=tf32), 0, torch.device("cpu")):
        assert (matmul.allow_tf32, matmul.fp32_precision == "tf32") == (tf32, tf32)
    assert getattr(matmul, switch) == value


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_run_puts_back_torchs_overall_precision(matmul, precision):
    torch.set_float32_matmul_precision(precision)
    with torch_settings(configure(tf32=False), 0, torch.device("cpu")):
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == precision


def test_each_rank_takes_its_own_gpu(gpus, monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("manibench.baselines.ranks.all_agree", lambda verdict: verdict)
    assert placed() == ("mujoco_warp", "cuda:1", "cuda:1")
    monkeypatch.setattr("manibench.baselines.ranks.all_agree", lambda verdict: False)  # Another's GPU has failed.
    assert placed() == ("mujoco_cpu", "cpu", "cuda:1")
    with pytest.raises(UsageError, match="multiple"):
        configure(num_envs=6)


def test_the_gpu_has_its_own_tuned_preset(gpus):
    assert (configure().num_envs, configure(cuda=False).num_envs) == (2048, 256)
    with pytest.raises(UsageError, match="finds 2 GPUs"):
        configure(device="cuda:2")


@pytest.mark.parametrize("num_envs", [1024, 2048, 16384])
def test_on_a_gpu_more_envs_change_neither_the_iterations_nor_the_minibatches(gpus, num_envs):
    config = configure(num_envs=num_envs)
    first_phase = config.partial_reset_until // config.batch_size
    assert (config.num_iterations, first_phase, config.num_minibatches) == (244, 34, 8)
    assert (
        dataclasses.replace(
            configure(num_envs=num_envs, cuda=False, sized_for="cuda"), cuda=True, sized_for=None, cudagraphs=True
        )
        == config
    )
    assert configure(num_envs=num_envs, total_timesteps=10**6).total_timesteps == 10**6


def test_graphs_are_on_by_default_wherever_the_networks_are_on_a_gpu(gpus):
    flags = ({}, {"preset": "maniskill"}, {"sim_backend": "mujoco_cpu"}, {"cudagraphs": False}, {"cuda": False})
    assert [configure(**each).cudagraphs for each in flags] == [True, True, True, False, False]


def test_a_verdict_does_not_outlive_the_code(gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "__file__", str(tmp_path / "backends.py"))
    (tmp_path / "kernel.h").write_text("wrong")
    gpus.outcome = (0, '["pixels differ by 0.5"]', "")
    assert placed()[0] == "mujoco_cpu"
    (tmp_path / "kernel.h").write_text("mended")
    gpus.outcome = (0, "[]", "")
    assert placed()[0] == "mujoco_warp"


def test_warp_is_called_with_its_gpu_current_and_torchs_choice_is_put_back(monkeypatch):
    """With a pretended CUDA, on which Warp's calls leave their own device current, as its launches do."""
    current, seen = [0], []

    @contextlib.contextmanager
    def guard(device):
        before, current[0] = current[0], device.index
        yield
        current[0] = before

    def call(*_, stream, **__):
        seen.append((current[0], stream))
        current[0] = 1

    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"stream of {device}")
    monkeypatch.setattr(warp_runtime, "_as_warp_stream", str)
    for name, replacement in (("launch", call), ("capture_launch", call), ("device_from_torch", str)):
        monkeypatch.setattr(warp_runtime.wp, name, replacement)
    warp_runtime.launch_graph(None, torch.device("cuda:1"))
    warp_runtime.launch(None, 1, torch.device("cuda:1"))
    assert (seen, current) == ([(1, "stream of cuda:1")] * 2, [0])


def test_configure_runs_no_self_test_and_the_command_line_follows_its_verdict(gpus):
    gpus.outcome = (0, '["pixels differ by 0.5"]', "")
    assert (configure().num_envs, gpus.runs) == (2048, ())
    assert (parse_args("state", []).num_envs, gpus.runs) == (256, ("cuda:0",))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "cuda"}, "needs an NVIDIA GPU"),
        ({"sim_backend": "mujoco_warp"}, "needs an NVIDIA GPU"),
        ({"device": "tpu"}, "'cpu', 'cuda' or 'cuda:N'"),
        ({"device": "cuda", "cuda": False}, "contradicts"),
        pytest.param({"sim_backend": "physx_cuda", "cuda": False}, "cannot run on", marks=NEEDS_MANISKILL),
        ({"cudagraphs": True}, "--cudagraphs needs"),
    ],
)
def test_asking_for_a_gpu_that_is_not_there(flags, message):
    with pytest.raises(UsageError, match=message):
        train(configure(**flags))


def test_running_out_of_memory_names_the_flags(tmp_path):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    config = configure(num_envs=4, num_steps=2, num_eval_envs=1, capture_video=False, run_dir=str(tmp_path))
    with pytest.raises(UsageError, match=r"Out of memory.*--num_envs \(4\).*--num_minibatches"):
        train(config, extra_loss=exhaust)


@pytest.mark.slow
def test_the_loss_compiles_as_one_graph_and_changes_nothing(tmp_path, monkeypatch):
    """Through torch's tracer and autograd compiler. Generating C++ as well would take a minute."""
    compile_, calls = torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: calls.append(f) or compile_(f, backend="aot_eager", fullgraph=True)
    )
    plain, compiled = (
        run_ppo("rgb", tmp_path, "--no_capture_video", "--num_eval_steps=1", f, name=f)
        for f in ("--no_compile", "--compile")
    )
    assert len(calls) == 1
    torch.testing.assert_close(*(load_policy(folder / "final_ckpt.pt").state_dict() for folder in (plain, compiled)))
