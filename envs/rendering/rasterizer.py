"""Draws a camera's images for a batch of envs, on a pool of threads."""

import contextlib
import queue
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.rendering import kernels
from manibench.envs.rendering.camera import Camera
from manibench.envs.rendering.geometry import Part, edge_length_for, pack, scene_parts
from manibench.envs.scene import Scene
from manibench.envs.warp_runtime import start_warp

_FORMATS: dict[str, tuple[type, int]] = {"rgb": (np.uint8, 3), "depth": (np.int16, 1), "segmentation": (np.int16, 1)}

_PIXELS_PER_JOB = 64 * 128 * 128
"""A job's images are filled with the backdrop and then drawn on, so they should fit in the CPU's cache."""


class Rasterizer:
    """One fixed camera. What never moves is drawn once, into a backdrop that every image starts from."""

    def __init__(self, scene: Scene, camera: Camera, poses: Tensor, samples: int, num_threads: int) -> None:
        """`poses` is any env's `body_poses` [1, nbody, 7]. A pixel averages `samples` x `samples` samples."""
        start_warp()
        self._size, self._num_threads = (camera.height, camera.width), num_threads
        static, moving = scene_parts(scene, edge_length_for(camera.focal_length))
        height, width = camera.height * samples, camera.width * samples
        self._backdrop_keys = wp.zeros((height, width), dtype=wp.int64, device="cpu")
        self._backdrop_colors = wp.zeros((height, width), dtype=kernels.vec3ub, device="cpu")

        # Drawn with one pixel for each sample, and averaged here.
        fine = {name: np.zeros((1, height, width, channels), dtype) for name, (dtype, channels) in _FORMATS.items()}
        lens = _lens(camera, samples, samples_per_pixel=1)
        self._launch(_Layer(static, lens, 1), 0, _array(poses.numpy()), np.zeros(1, np.int32), _images(fine), True)
        self._backdrop_colors = _array(fine["rgb"][0], kernels.vec3ub)
        self._backdrop = {name: np.ascontiguousarray(image[0, ::samples, ::samples]) for name, image in fine.items()}
        total = sum(fine["rgb"][0, y::samples, x::samples].astype(np.uint16) for y, x in np.ndindex(samples, samples))
        self._backdrop["rgb"] = np.asarray((total + samples**2 // 2) // samples**2, np.uint8)
        self._moving = _Layer(moving, _lens(camera, samples, samples), num_threads)

    def draw(
        self,
        poses: Tensor,
        kinds: Collection[str],
        pool: ThreadPoolExecutor,
        changed: Tensor | None = None,
        previous: dict[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """New images [len(poses), height, width, channels]. Envs outside the mask `changed` copy `previous`."""
        # NumPy asks the kernel for huge pages, which makes fresh memory several times cheaper than torch's.
        images = {kind: np.empty((len(poses), *self._size, _FORMATS[kind][1]), _FORMATS[kind][0]) for kind in kinds}
        pose_array, image_arrays = _array(poses.contiguous().numpy()), _images(images)
        per_job = max(1, min(_PIXELS_PER_JOB // (self._size[0] * self._size[1]), len(poses) // self._num_threads))
        jobs: queue.SimpleQueue[slice] = queue.SimpleQueue()
        for start in range(0, len(poses), per_job):
            jobs.put(slice(start, min(start + per_job, len(poses))))

        def work(slot: int) -> None:
            with contextlib.suppress(queue.Empty):
                while rows := jobs.get_nowait():
                    envs = np.arange(rows.start, rows.stop, dtype=np.int32)
                    if changed is not None and previous is not None:
                        envs = envs[changed.numpy()[rows]]
                        for kind, image in images.items():
                            image[rows] = previous[kind].numpy()[rows]
                    for kind, image in images.items():
                        image[envs] = self._backdrop[kind]
                    self._launch(self._moving, slot, pose_array, envs, image_arrays, False)

        helpers = [pool.submit(work, slot) for slot in range(1, min(self._num_threads, jobs.qsize()))]
        try:
            work(0)
        finally:
            for helper in helpers:
                helper.result()
        return {kind: torch.from_numpy(image) for kind, image in images.items()}

    def _launch(self, layer: "_Layer", slot: int, poses: Any, envs: np.ndarray, images: Any, keep_keys: bool) -> None:
        backdrop = (self._backdrop_colors, self._backdrop_keys, keep_keys)
        inputs = [layer.geometry, layer.lens, poses, _array(envs), *backdrop, slot, *layer.scratch, images]
        wp.launch(kernels.draw_envs, dim=len(envs), inputs=inputs, device="cpu")


class _Layer:
    """Geometry as one lens sees it, with scratch memory for `slots` threads. Pages that stay unused cost nothing."""

    def __init__(self, parts: list[Part], lens: Any, slots: int) -> None:
        self.geometry, self.lens = kernels.Geometry(), lens
        arrays = pack(parts)
        for name, values in arrays.items():
            setattr(self.geometry, name, _array(values, getattr(kernels.Geometry.vars[name].type, "dtype", None)))
        self.scratch = (
            _array(np.zeros((slots, len(arrays["vertices"]), 3), np.float32), wp.vec3),
            _array(np.zeros((slots, len(arrays["faces"])), np.int32)),
            _array(np.zeros((slots, lens.height, lens.width), np.int64)),
            _array(np.zeros((slots, lens.height * lens.width + 1), np.int32)),
        )


def _array(values: np.ndarray, dtype: Any = None) -> Any:
    return wp.array(values, dtype=dtype or wp.dtype_from_numpy(values.dtype), device="cpu", copy=False)


def _images(arrays: dict[str, np.ndarray]) -> Any:
    images = kernels.Images()
    for kind, array in arrays.items():
        setattr(images, kind, _array(array, kernels.vec3ub) if kind == "rgb" else _array(array[..., 0]))
    return images


def _lens(camera: Camera, scale: int, samples_per_pixel: int) -> Any:
    """The camera, on a grid of samples `scale` times as fine as its pixels."""
    parameters = camera.parameters()
    rotation = parameters["extrinsic_cv"][:, :3]
    lens = kernels.Lens()
    lens.projection = wp.mat33(np.diag([scale, scale, 1]) @ parameters["intrinsic_cv"] @ rotation)
    lens.eye, lens.forward = wp.vec3(camera.pose.p), wp.vec3(rotation[2])
    lens.width, lens.height, lens.samples = camera.width * scale, camera.height * scale, samples_per_pixel
    lens.inverse_near, lens.inverse_far = 1 / camera.near, 1 / camera.far
    return lens
