"""Where a run simulates and learns, and torch's settings while it does."""

import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from manibench.baselines import ranks
from manibench.baselines.runs.config import MachineSettings
from manibench.envs.backends import automatic_backend, choose_backend, is_ported, parse_device
from manibench.envs.core.backend import Backend
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.gpus import has_usable_gpu
from manibench.envs.utils.machine import usable_cores


def choose_devices(
    env_id: str, sim_backend: str, cuda: bool, device: str | None, robot_uids: object = None, test_gpu: bool = True
) -> tuple[Backend, torch.device]:
    """The simulator, and the learner's device. Under `torchrun` each rank on a machine takes its own GPU.

    Without `test_gpu`, the simulator is assumed to work on the GPU.
    """
    if not cuda and device not in (None, "cpu"):
        raise UsageError(f"--no_cuda contradicts --device {device}.")
    named = device if cuda else "cpu"
    wanted = named or ("cuda" if has_usable_gpu() else "cpu")
    learner = parse_device(f"cuda:{ranks.index_on_machine()}" if wanted == "cuda" and ranks.count() > 1 else wanted)
    if sim_backend == "auto" and test_gpu and is_ported(env_id, robot_uids):
        return _agreed(automatic_backend(learner), learner), learner
    follows_learner = not sim_backend.endswith("cpu") and (named is not None or learner.type == "cuda")
    return choose_backend(env_id, sim_backend, learner if follows_learner else None, robot_uids), learner


def _agreed(own: Backend, learner: torch.device) -> Backend:
    """The backend decides the preset's sizes, so if one rank's GPU fails its test, all ranks simulate on the CPU."""
    if learner.type != "cuda" or ranks.all_agree(own.device.type == "cuda"):
        return own
    if own.device.type == "cuda":
        print(f"Rank {ranks.index()} simulates on the CPU, because another rank has to.", file=sys.stderr)
    return Backend("mujoco_cpu", torch.device("cpu"))


def cpu_threads(config: MachineSettings) -> int:
    """Ranks on one machine share its cores."""
    return config.num_threads or max(1, usable_cores() // ranks.count_on_machine())


def helper_thread() -> ThreadPoolExecutor:
    """One thread that does its jobs in order, and on which torch starts no further threads."""
    return ThreadPoolExecutor(1, "manibench-helper", initializer=torch.set_num_threads, initargs=(1,))


@contextlib.contextmanager
def torch_settings(config: MachineSettings, seed: int, device: torch.device) -> Iterator[None]:
    """Seed and configure torch for the run, and afterwards leave it as it was found.

    Our own sampling has its own generator. The global one is seeded for layers: their first weights, and dropout.
    """
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    with contextlib.ExitStack() as stack:
        stack.enter_context(_tf32(config.tf32))
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(seed)
        torch.set_num_threads(config.torch_threads or config.num_threads or min(threads, cpu_threads(config)))
        torch.backends.cudnn.deterministic = config.torch_deterministic
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.backends.cudnn.deterministic = deterministic


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in a GPU's matrix products, whichever of torch's switches the caller has used.

    Reading an older switch raises while it disagrees with `fp32_precision`, and torch's compiler reads them. Setting an
    older one keeps them in agreement.
    """
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has set `fp32_precision` alone.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    gpu.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        gpu.fp32_precision, cpu.fp32_precision = before


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Say which flags to lower when torch or Warp runs out of memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        signs = ("out of memory", "failed to allocate", "can't allocate memory")
        if not isinstance(error, MemoryError) and not any(sign in str(error).lower() for sign in signs):
            raise
        raise UsageError(f"Out of memory ({str(error).partition('. ')[0]}). {advice}") from error
