"""Starts Warp quietly, and joins it to torch's devices and streams."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import warp as wp
from torch import Tensor

from manibench.envs.utils.kernel_cache import choose_kernel_cache, drop_damaged_kernels

WARP_NEEDS = "NVIDIA driver 580 or newer, and a card of compute capability 7.5 or higher"
_STDERR = 2


@functools.cache
def start_warp() -> None:
    """Start Warp without its banner, or its warning that a machine has no NVIDIA driver. Other messages get through."""
    if wp.config.log_level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    if wp.config.kernel_cache_dir is None:
        wp.config.kernel_cache_dir = choose_kernel_cache()
    # The warning comes from native code, so only the file descriptor can catch it.
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        original = os.dup(_STDERR)
        os.dup2(captured.fileno(), _STDERR)
        try:
            wp.init()
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            captured.seek(0)
            sys.stderr.writelines(line for line in captured if "find or load the NVIDIA CUDA driver" not in line)
    drop_damaged_kernels(Path(str(wp.config.kernel_cache_dir)))


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make a GPU current for Warp's calls, and afterwards the one that was.

    Warp launches a graph in whichever CUDA context is current, and its other calls leave their own current. The default
    stream has the same handle on every GPU, so only the context tells them apart.
    """
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        yield


def describe_gpu(device: torch.device) -> str | None:
    """The GPU and its driver, or None if Warp cannot use it."""
    start_warp()
    if device.index >= wp.get_cuda_device_count():
        return None
    with using(device):
        gpu = wp.get_cuda_device(device.index)
    if gpu.arch < min(wp.get_cuda_supported_archs()):  # Warp lists such a card, but cannot compile for it.
        return None
    return f"{gpu.name} (CUDA driver {wp.get_cuda_driver_version()})"


def launch(kernel: Any, shape: int | tuple[int, ...], device: torch.device, *inputs: Any) -> None:
    with using(device):
        wp.launch(kernel, shape, inputs, device=wp.device_from_torch(device), stream=_torch_stream(device))


def launch_graph(graph: Any, device: torch.device) -> None:
    with using(device):
        wp.capture_launch(graph, stream=_torch_stream(device))


def _torch_stream(device: torch.device) -> Any:
    """Torch's current stream, for Warp's launches: on one stream, neither has to wait for the other. None on a CPU."""
    return _as_warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None


@functools.cache
def _as_warp_stream(stream: torch.cuda.Stream) -> Any:
    return wp.stream_from_torch(stream)


def to_struct(struct: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """A Warp struct whose arrays share memory with the tensors, once those are on `device`."""
    instance = struct()
    for name, tensor in tensors.items():
        if tensor.numel() == 0:  # Warp refuses its strides, and an array that is never set is empty too.
            continue
        declared = struct.vars[name].type
        one_channel = tensor.ndim > declared.ndim and tensor.shape[-1] == 1
        setattr(instance, name, wp.from_torch((tensor[..., 0] if one_channel else tensor).to(device), declared.dtype))
    return instance
