"""The checks behind `manibench doctor`. Each runs in a process of its own: `python -m manibench.cli.probes NAME`.

A probe returns what it found, or raises. Imports are inside the probes, since an import may be what is broken.
"""

import ctypes
import importlib.metadata
import json
import platform
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass


class Absent(Exception):
    """Something optional that this machine does not have."""


@dataclass(frozen=True)
class Probe:
    run: Callable[[], str]
    fix: str
    essential: bool = False
    """Whether the README's command needs it."""


def _versions() -> str:
    packages = ("manibench", "torch", "mujoco-core", "mujoco-warp", "warp-lang", "gymnasium", "wandb")
    found = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, {found}"


def _maniskill() -> str:
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("mani-skill", "sapien"))
    except importlib.metadata.PackageNotFoundError as error:
        raise Absent(f"{error.name} is not installed") from error


def _cores() -> str:
    from manibench.envs.utils.machine import usable_cores
    from manibench.envs.utils.memory import available_memory

    return f"{usable_cores()} usable cores, {available_memory() / 1e9:.1f} GB of free memory"


def _cuda() -> str:
    import torch

    from manibench.envs.utils.gpus import missing_kernels, reinstall_advice

    if not torch.cuda.is_available():
        if advice := reinstall_advice():
            raise RuntimeError(f"nvidia-smi finds a GPU, and torch {torch.__version__} does not. {advice}")
        raise Absent("this build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU")
    if problem := missing_kernels(torch.cuda.current_device()):
        raise RuntimeError(problem)
    torch.ones(1, device="cuda").sum().item()
    return ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))


def _libraries() -> str:
    if platform.system() != "Linux":
        raise Absent("checked only on Linux")
    names = ("libvulkan.so.1", "libGL.so.1", "libglib-2.0.so.0")
    for name in names:
        ctypes.CDLL(name)
    return ", ".join(names)


def _vulkan() -> str:
    _maniskill()
    import sapien

    from manibench.envs.utils.gpus import has_usable_gpu

    device = sapien.Device("cuda" if has_usable_gpu() else "cpu")
    sapien.render.RenderSystem(device)
    return f"SAPIEN can render on {device.name or device}"


def _ffmpeg() -> str:
    import subprocess

    import imageio_ffmpeg

    encoders = subprocess.run(
        [imageio_ffmpeg.get_ffmpeg_exe(), "-encoders"], capture_output=True, text=True, check=True
    )
    if "libx264" not in encoders.stdout:
        raise RuntimeError("this ffmpeg has no libx264 encoder")
    return f"{imageio_ffmpeg.get_ffmpeg_version()}, with libx264"


def _wandb() -> str:
    import wandb

    if (mode := wandb.setup().settings.mode) != "online":
        raise Absent(f"the mode is {mode}")
    if not wandb.login(prompt=False, verify=False):
        raise Absent("not logged in, so --track logs offline")
    return "credentials found (not sent to the server)"


def _backend(name: str) -> str:
    import torch

    from manibench.envs import make
    from manibench.wrappers import RecordEpisode

    if name.startswith("physx"):
        _maniskill()
    if name in ("mujoco_warp", "physx_cuda") and not torch.cuda.is_available():
        raise Absent("it needs CUDA")
    with (
        tempfile.TemporaryDirectory() as folder,
        make("PushCube-v1", num_envs=2, obs_mode="rgb", render_mode="sensors", sim_backend=name, num_threads=1) as env,
    ):
        recorder, before = RecordEpisode(env, folder, save_trajectory=False), env.render()
        for _ in range(3):
            recorder.step(torch.ones(2, 8))
        video = recorder.flush_video()
        if video is None or torch.equal(before, env.render()):
            raise RuntimeError("the arm moved, but its picture did not")
        size = video.stat().st_size
    return f"stepped, rendered, and encoded {size:,} bytes of video"


_REINSTALL = "Reinstall: delete .venv and use ./run again, or `pip install --force-reinstall` the package."
_VULKAN = (
    "Only the physx backends need Vulkan. With an NVIDIA card, install the driver's Vulkan files. Without one: "
    "`micromamba create -p DIR -c conda-forge mesa-lavapipe`, then "
    "`export VK_ICD_FILENAMES=DIR/share/vulkan/icd.d/lvp_icd.x86_64.json`."
)

PROBES = {
    "versions": Probe(_versions, _REINSTALL, essential=True),
    "cores": Probe(_cores, _REINSTALL, essential=True),
    "ffmpeg": Probe(
        _ffmpeg, "Unset IMAGEIO_FFMPEG_EXE, or `pip install --force-reinstall imageio-ffmpeg`.", essential=True
    ),
    "mujoco_cpu": Probe(lambda: _backend("mujoco_cpu"), f"Fix any failure above first. {_REINSTALL}", essential=True),
    "cuda": Probe(
        _cuda,
        "For a GPU, install NVIDIA driver 580 or newer and a CUDA build of torch, and check CUDA_VISIBLE_DEVICES.",
    ),
    "mujoco_warp": Probe(lambda: _backend("mujoco_warp"), "Fix `cuda` first. The CPU can simulate instead."),
    "wandb": Probe(_wandb, "To log online, run `wandb login` and `wandb online`, and unset WANDB_MODE."),
    "maniskill": Probe(
        _maniskill,
        "Only the physx backends need it: `pip install mani-skill==3.0.1`, which on Linux takes x86-64 and Python "
        "3.11 or 3.12.",
    ),
    "libraries": Probe(
        _libraries, "Only the physx backends need them: `apt-get install libvulkan1 libgl1 libglib2.0-0`."
    ),
    "vulkan": Probe(_vulkan, _VULKAN),
    "physx_cpu": Probe(lambda: _backend("physx_cpu"), "Fix `maniskill`, `libraries` and `vulkan` first."),
    "physx_cuda": Probe(
        lambda: _backend("physx_cuda"), "Fix `cuda` and `vulkan` first. On first use SAPIEN downloads a PhysX library."
    ),
}


if __name__ == "__main__":
    try:
        verdict = "ok", PROBES[sys.argv[1]].run()
    except Absent as reason:
        verdict = "absent", str(reason)
    except Exception as error:
        verdict = "FAILED", f"{type(error).__name__}: {error}"
    print("\nverdict", json.dumps(verdict))
