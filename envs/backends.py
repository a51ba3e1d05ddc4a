"""Chooses the simulator and its device."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import torch

from manibench.envs.core.backend import Backend
from manibench.envs.maniskill.registry import known_ids
from manibench.envs.tasks.registry import OWN_TASK, TASKS
from manibench.envs.utils.assets import NO_MANISKILL, installed_maniskill
from manibench.envs.utils.cache import cache_dir
from manibench.envs.utils.errors import UsageError, check_choice, crash_cause
from manibench.envs.utils.files import atomic_path
from manibench.envs.utils.gpus import has_usable_gpu, missing_kernels
from manibench.envs.utils.kernel_cache import COMPILE_LIMIT_MINUTES, COMPILING_NOTICE

SIM_BACKENDS = ("auto", "mujoco_cpu", "mujoco_warp", "physx", "physx_cpu", "physx_cuda")
"""`physx` is whichever of the next two suits the device."""
_OLDER_NAMES = {"cpu": "physx_cpu", "gpu": "physx_cuda", "cuda": "physx_cuda"}
_CPU = torch.device("cpu")
_MANISKILL_ROBOTS = ("fetch", "widowxai", "widowxai_wristcam", "xarm6_robotiq", "xarm6_robotiq_wristcam")
_PORTED_LATER = ("RotateValveLevel", "TriFingerRotateCubeLevel", "SO100GraspCube-")
"""How the ids begin for which `auto` meant PhysX in the first releases."""


def parse_device(device: str | torch.device) -> torch.device:
    """The CPU, or a CUDA device that torch can run on, with its index."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = torch.device("meta")
    if parsed.type == "cpu":
        return _CPU
    if parsed.type != "cuda":
        raise UsageError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}.")
    if not torch.cuda.is_available():
        raise UsageError(f"device {str(device)!r} needs an NVIDIA GPU, and torch finds none. Try `manibench doctor`.")
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if index >= torch.cuda.device_count():
        raise UsageError(f"device {str(device)!r} does not exist: torch finds {torch.cuda.device_count()} GPUs.")
    if (problem := missing_kernels(index)) is not None:
        raise UsageError(f"device {str(device)!r} cannot be used: {problem}")
    return torch.device("cuda", index)


def is_ported(env_id: str, robot_uids: object = None) -> bool:
    """Whether `auto` means MuJoCo. ManiSkill runs its tasks with robots that we do not have, such as the Fetch."""
    uids = robot_uids if isinstance(robot_uids, list | tuple) else [robot_uids]
    return env_id in TASKS and not any(isinstance(uid, str) and uid in _MANISKILL_ROBOTS for uid in uids)


def is_ported_later(env_id: str) -> bool:
    return env_id.startswith(_PORTED_LATER)


def backend_for_stored(env_id: str, asked: str, is_from_physx: bool) -> str:
    """For a checkpoint or a trajectory. Under `auto`, porting a task does not move what PhysX made of it to MuJoCo."""
    stays = is_from_physx and is_ported_later(env_id) and installed_maniskill()
    return "physx" if asked == "auto" and stays else asked


def choose_backend(
    env_id: str, sim_backend: str, device: str | torch.device | None = None, robot_uids: object = None
) -> Backend:
    """What `make` would use. A backend or a device that was named is never replaced by another."""
    name = check_choice("sim_backend", _OLDER_NAMES.get(str(sim_backend), sim_backend), SIM_BACKENDS)
    if env_id not in TASKS:
        if not env_id.endswith("SceneManipulation-v1"):  # ManiSkill makes up these ids as it is imported.
            others = "" if installed_maniskill() else f" Or is it one of ManiSkill's other tasks? {NO_MANISKILL}"
            check_choice("env_id", env_id, dict.fromkeys([*TASKS, *known_ids()]), advice=OWN_TASK + others)
        if name.startswith("mujoco"):
            raise UsageError(f"{env_id} has not been ported to {name}. Use sim_backend 'physx_cpu' or 'physx_cuda'.")
    if (
        name.startswith("physx") or (name == "auto" and not is_ported(env_id, robot_uids))
    ) and not installed_maniskill():
        raise UsageError(f"This would run {env_id} on PhysX, which is ManiSkill's engine. {NO_MANISKILL}")
    needs_gpu = name in ("mujoco_warp", "physx_cuda")
    if device is None and needs_gpu and not torch.cuda.is_available():
        raise UsageError(f"{name} needs an NVIDIA GPU, and torch finds none. Use sim_backend 'auto'.")
    if device is not None:
        chosen = parse_device(device)
    elif needs_gpu or (not name.endswith("cpu") and has_usable_gpu()):
        chosen = parse_device("cuda")
    else:
        chosen = _CPU
    if name == "physx" or (name == "auto" and not is_ported(env_id, robot_uids)):
        return Backend(f"physx_{chosen.type}", chosen)
    if name == "auto":
        return automatic_backend(chosen) if device is None or chosen == _CPU else Backend("mujoco_warp", chosen)
    if name != "mujoco_warp" and not name.endswith(chosen.type):
        raise UsageError(f"{name} cannot run on device {str(device)!r}.")
    return Backend(name, chosen)


@functools.cache
def automatic_backend(device: torch.device) -> Backend:
    """MuJoCo Warp if `device` is a GPU on which it works, and otherwise MuJoCo on the CPU, saying why."""
    if device.type == "cuda":
        if (problem := gpu_problem(device)) is None:
            return Backend("mujoco_warp", device)
        print(
            f"Simulating on the CPU, because {problem}. Networks can still learn on the GPU. To simulate there with "
            "ManiSkill's own engine, use --sim_backend physx_cuda.",
            file=sys.stderr,
        )
    return Backend("mujoco_cpu", _CPU)


def gpu_problem(device: torch.device) -> str | None:
    """Why Warp cannot be trusted with this GPU, if it cannot. The verdict holds until the GPU or any code changes."""
    from manibench.envs.utils.warp_runtime import WARP_NEEDS, describe_gpu

    if (gpu := describe_gpu(device)) is None:
        return f"torch can use the GPU but Warp cannot (it needs {WARP_NEEDS})"
    packages = ("manibench", "torch", "mujoco-warp", "warp-lang")
    key = " ".join([gpu, *map(importlib.metadata.version, packages), _digest_of_our_code()])
    record = cache_dir() / f"self-test-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        problem = json.loads(record.read_text())["problem"]
    except (OSError, ValueError, KeyError, TypeError):
        print(f"Testing the simulator on {gpu}, once. {COMPILING_NOTICE}", file=sys.stderr)
        problem, final = run_self_test(device)
        if not final:
            return problem
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(record) as scratch:
                scratch.write_text(json.dumps({"key": key, "problem": problem}))
    return problem and f"{problem} (to test again, delete {record})"


def _digest_of_our_code() -> str:
    """A checkout's version number does not change with its code."""
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def run_self_test(device: torch.device) -> tuple[str | None, bool]:
    """The problem, if any, and whether the verdict is worth keeping: a crash may only mean that the GPU was busy.

    It runs in a process of its own, since a fault in a kernel spoils CUDA for the whole process.
    """
    command = [sys.executable, "-m", "manibench.envs.self_test", str(device)]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60 * COMPILE_LIMIT_MINUTES
        )
    except subprocess.TimeoutExpired:
        return f"the GPU's self-test did not finish in {COMPILE_LIMIT_MINUTES} minutes", False
    if process.returncode:
        problem = f"the GPU's self-test crashed: {crash_cause(process.stderr, process.returncode)}"
        log = cache_dir() / f"self-test-cuda{device.index}.log"
        with contextlib.suppress(OSError):
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text(process.stdout + process.stderr, encoding="utf-8")
            problem += f" (the whole log is in {log})"
        return problem, False
    differences = json.loads(process.stdout.splitlines()[-1])
    return f"the GPU's self-test disagrees with the CPU: {'; '.join(differences)}" if differences else None, True
