"""Draws a camera's images on the CPU: each thread takes whole envs."""

import contextlib
import math
import queue
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.rendering.cpu import cpu_kernels
from manibench.envs.rendering.cpu.backdrop import CPU, PreparedCamera
from manibench.envs.rendering.kernels import samples, stages
from manibench.envs.utils.warp_runtime import to_struct

_PIXELS_PER_JOB = 32 * 128 * 128
"""A job's images are filled with the backdrop and then drawn on, so they should fit in the CPU's cache."""


class Rasterizer:
    def __init__(self, prepared: PreparedCamera, num_threads: int) -> None:
        self._camera, self._num_threads = prepared, num_threads
        self._blank = {kind: image.numpy() for kind, image in prepared.blank.items()}
        self._scene = [
            to_struct(stages.Geometry, prepared.moving, CPU),
            prepared.lens,
            to_struct(samples.Backdrop, prepared.backdrop, CPU),
        ]
        self._pool = ThreadPoolExecutor(num_threads, thread_name_prefix="manibench-render")
        self._scratches: list[Any] = []

    def draw(
        self,
        frame: dict[str, Tensor],
        kinds: Collection[str],
        changed: Tensor | None,
        previous: dict[str, Tensor] | None,
    ) -> dict[str, Tensor]:
        """New images [envs, height, width, channels] of a `stages.Frame`.

        Envs not `changed` copy `previous`, and are left unwritten in the kinds of image that it lacks.
        """
        poses = frame["poses"]
        # NumPy asks the kernel for huge pages, which makes fresh memory several times cheaper than torch's.
        images = {kind: np.empty((len(poses), *self._blank[kind].shape), self._blank[kind].dtype) for kind in kinds}
        tensors = {kind: torch.from_numpy(image) for kind, image in images.items()}
        shared, outputs = [*self._scene, to_struct(stages.Frame, frame, CPU)], to_struct(samples.Images, tensors, CPU)
        per_job = max(1, min(_PIXELS_PER_JOB // math.prod(self._camera.size), len(poses) // self._num_threads))
        jobs: queue.SimpleQueue[slice] = queue.SimpleQueue()
        for start in range(0, len(poses), per_job):
            jobs.put(slice(start, min(start + per_job, len(poses))))

        def work(scratch: Any) -> None:
            with contextlib.suppress(queue.Empty):
                while rows := jobs.get_nowait():
                    envs = np.arange(rows.start, rows.stop, dtype=np.int32)
                    if changed is not None and previous is not None:
                        envs = envs[changed.numpy()[rows]]
                        for kind in images.keys() & previous.keys():
                            images[kind][rows] = previous[kind].numpy()[rows]
                    if len(envs):
                        for kind, image in images.items():
                            image[envs] = self._blank[kind]
                        listed = wp.array(envs, dtype=int, device="cpu", copy=False)
                        inputs = [*shared, listed, self._camera.antialias, None, scratch, outputs]
                        wp.launch(cpu_kernels.draw_envs, len(envs), inputs, device="cpu")

        threads = max(1, min(self._num_threads, jobs.qsize()))
        while len(self._scratches) < threads:
            self._scratches.append(to_struct(samples.Scratch, self._camera.scratch(1, CPU, serial=True), CPU))
        helpers = [self._pool.submit(work, scratch) for scratch in self._scratches[1:threads]]
        try:
            work(self._scratches[0])
        finally:
            for helper in helpers:
                helper.result()
        return tensors

    def close(self) -> None:
        self._pool.shutdown()
